// L1 + SSIM and its gradient in one kernel. A block takes one channel of one patch, and nothing
// between the images and the gradient leaves shared memory.
#include "gpu/launch.cuh"
#include "math/ssim.h"

namespace aag {
namespace {

constexpr int kPatchWidth = 32, kPatchHeight = 20, kThreads = 256;
constexpr int kStrip = 4;  // outputs that a thread blurs at once, from shared loads

// Floats on the patch with kMarginX and kMarginY radii around it. Rows have an odd length, so
// threads that go down a column use different banks, and there is room for a last whole strip.
template <int kMarginX, int kMarginY>
struct Plane {
  static constexpr int kWidth = kPatchWidth + 2 * kRadius * kMarginX;
  static constexpr int kHeight = kPatchHeight + 2 * kRadius * kMarginY;
  float at[kHeight + kStrip - 2][(kWidth + kStrip - 2) | 1];
};

// Blurs kCount planes along one axis. read(along, across, values) gives their inputs at a point,
// and write(along, across, sums) takes the results.
template <int kCount, int kAlong, int kAcross, class Read, class Write>
AAG_FN void blur(Read read, Write write) {
  for (int i = threadIdx.x; i < divide_up(kAlong, kStrip) * kAcross; i += kThreads) {
    const int first = i / kAcross * kStrip, across = i % kAcross;
    float sums[kStrip][kCount] = {};
    AAG_UNROLL for (int step = 0; step < kStrip + 2 * kRadius; ++step) {
      float values[kCount];
      read(first + step, across, values);
      AAG_UNROLL for (int out = 0; out < kStrip; ++out) {
        if (step < out || step - out >= kTaps) continue;
        AAG_UNROLL for (int k = 0; k < kCount; ++k) sums[out][k] += values[k] * tap(step - out);
      }
    }
    AAG_UNROLL for (int out = 0; out < kStrip; ++out) {
      if (first + out < kAlong) write(first + out, across, sums[out]);
    }
  }
  __syncthreads();
}

AAG_FN bool kept(const Loss& loss, size_t pixel) { return !loss.mask || loss.mask[pixel]; }

AAG_FN float gain_at(const Loss& loss, int x, int y, int channel) {
  return loss.gains ? loss.gains[y] * loss.gains[loss.height + 3 * x + channel] : 1.f;
}

// The image's value and the target's.
AAG_FN float2 pair_at(const Loss& loss, int x, int y, int channel) {
  const size_t pixel = size_t(y) * loss.width + x;
  if (x < 0 || x >= loss.width || y < 0 || y >= loss.height || !kept(loss, pixel)) return {0, 0};
  float value = loss.image[3 * pixel + channel];
  if (loss.gains) value = clipped(value * gain_at(loss, x, y, channel));
  if (loss.floats) return {value, loss.floats[3 * pixel + channel]};
  const uint8_t* bytes = loss.bytes + loss.channels * pixel;
  if (loss.channels == 3) return {value, from_byte(bytes[channel])};
  const float* b = loss.background;
  return {value, composited(bytes[channel], bytes[3],
                            channel == 0   ? b[0]
                            : channel == 1 ? b[1]
                                           : b[2])};
}

__global__ void __launch_bounds__(kThreads)
    photometric(const Loss loss, const LossWeights weights) {
  using Outer = Plane<2, 2>;
  using Middle = Plane<1, 1>;
  // Each half is read by one pass while the next is written to the other.
  __shared__ union {
    Outer images[2];
    Middle slopes[kSlopes];
  } a;
  __shared__ union {
    Plane<2, 1> moments[kMoments];
    Plane<0, 1> slopes[kSlopes];
  } b;
  const int channel = blockIdx.x % 3, patch = blockIdx.x / 3;
  const int across = divide_up(loss.width, kPatchWidth);
  const int left = patch % across * kPatchWidth, top = patch / across * kPatchHeight;

  bool differs = false;
  for (int i = threadIdx.x; i < Outer::kWidth * Outer::kHeight; i += kThreads) {
    const int x = i % Outer::kWidth, y = i / Outer::kWidth;
    const float2 pair = pair_at(loss, left + x - 2 * kRadius, top + y - 2 * kRadius, channel);
    a.images[0].at[y][x] = pair.x, a.images[1].at[y][x] = pair.y;
    differs |= pair.x != pair.y;
  }
  float totals[2] = {};
  const auto finish = [&](int y, int x, const float* slopes) {
    x += left, y += top;
    if (x >= loss.width || y >= loss.height) return;
    const size_t pixel = size_t(y) * loss.width + x;
    const float2 pair = pair_at(loss, x, y, channel);
    totals[0] += pointwise_loss(pair.x, pair.y, weights);
    if (!loss.gradient) return;
    const float slope = loss_gradient(pair.x, pair.y, slopes, weights);
    loss.gradient[3 * pixel + channel] =
        kept(loss, pixel) ? slope * gain_at(loss, x, y, channel) : 0;
  };
  // Plain backgrounds match exactly, and have neither loss nor gradient.
  if (!__syncthreads_or(differs)) {
    const float none[kSlopes] = {};
    for (int i = threadIdx.x; i < kPatchWidth * kPatchHeight; i += kThreads) {
      finish(i / kPatchWidth, i % kPatchWidth, none);
    }
    return;
  }

  blur<kMoments, Middle::kHeight, Outer::kWidth>(
      [&](int y, int x, float* values) {
        AAG_UNROLL for (int m = 0; m < kMoments; ++m) {
          values[m] = moment(m, a.images[0].at[y][x], a.images[1].at[y][x]);
        }
      },
      [&](int y, int x, const float* sums) {
        AAG_UNROLL for (int m = 0; m < kMoments; ++m) b.moments[m].at[y][x] = sums[m];
      });
  blur<kMoments, Middle::kWidth, Middle::kHeight>(
      [&](int x, int y, float* values) {
        AAG_UNROLL for (int m = 0; m < kMoments; ++m) values[m] = b.moments[m].at[y][x];
      },
      [&](int column, int row, const float* means) {
        float slopes[kSlopes];
        const float lack = 1 - ssim(means, slopes);
        const int x = left + column - kRadius, y = top + row - kRadius;
        const auto within = [&](int margin) {
          return x >= margin && x < loss.width - margin && y >= margin && y < loss.height - margin;
        };
        AAG_UNROLL for (int k = 0; k < kSlopes; ++k) a.slopes[k].at[row][column] =
            within(0) ? slopes[k] : 0;
        if (x < left || x >= left + kPatchWidth || y < top || y >= top + kPatchHeight) return;
        if (within(0)) totals[0] += lack * weights.ssim;
        if (within(kRadius)) totals[1] += lack * weights.inner;
      });
  blur<kSlopes, kPatchWidth, Middle::kHeight>(
      [&](int x, int y, float* values) {
        AAG_UNROLL for (int k = 0; k < kSlopes; ++k) values[k] = a.slopes[k].at[y][x];
      },
      [&](int x, int y, const float* sums) {
        AAG_UNROLL for (int k = 0; k < kSlopes; ++k) b.slopes[k].at[y][x] = sums[k];
      });
  blur<kSlopes, kPatchHeight, kPatchWidth>(
      [&](int y, int x, float* values) {
        AAG_UNROLL for (int k = 0; k < kSlopes; ++k) values[k] = b.slopes[k].at[y][x];
      },
      finish);

  // One atomic for each block keeps float32's rounding of the total small.
  float* partial = a.images[0].at[0];
  const float sum = warp_sums<2>(totals);
  if (lane() < 2) partial[threadIdx.x / kWarp * 2 + lane()] = sum;
  __syncthreads();
  if (threadIdx.x >= 2) return;
  float total = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) total += partial[2 * warp + threadIdx.x];
  atomicAdd(loss.results + threadIdx.x, total);
}

}  // namespace

void photometric_loss(Context context, const Loss& loss) {
  stage(context, "start");
  const OnDevice on_device(context.device);
  clear(context, loss.results, 2);
  const int patches = divide_up(loss.width, kPatchWidth) * divide_up(loss.height, kPatchHeight);
  launch(context, photometric, 3 * patches, kThreads, loss, LossWeights(loss));
  stage(context, "loss");
}

}  // namespace aag
