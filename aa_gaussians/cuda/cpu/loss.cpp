// L1 + SSIM and its gradient in one pass over patches that stay in the cache.
// Channels stay interleaved, so horizontal neighbours are three floats apart.
#include <array>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/pool.h"
#include "math/ssim.h"

namespace aag {
namespace {

constexpr int kPatch = 64;  // pixels along a side
// The gradient needs SSIM one radius around the patch, and that needs the images one more.
constexpr int kOuter = kPatch + 4 * kRadius;
constexpr int kStrip = 8;  // rows blurred at once, in registers
constexpr int vectors(int pixels) { return (3 * pixels + kLanes - 1) / kLanes; }

struct Plane {
  static constexpr int kRows = kOuter + kStrip, kPitch = vectors(kOuter) + 1;
  Real rows[kRows][kPitch];

  float* at(int row, int pixel = 0) { return reinterpret_cast<float*>(rows[row]) + 3 * pixel; }
};

struct Scratch {
  Plane x, y, slopes[kSlopes];
  Real strip[kMoments][kStrip][Plane::kPitch];
};

// Blurs rows `row` to `row` + kStrip + 2 kRadius down into kStrip rows.
template <class Value>
AAG_FN void blur_down(Value value, int row, int columns, Real (*strip)[Plane::kPitch]) {
  for (int column = 0; column < columns; ++column) {
    Real sums[kStrip];
    _Pragma("GCC unroll 32") for (int i = 0; i < kStrip + 2 * kRadius; ++i) {
      const Real v = value(row + i, column);
      AAG_UNROLL for (int out = 0; out < kStrip; ++out) {
        if (i == out) sums[out] = v * tap(0);
        else if (i > out && i - out < kTaps) sums[out] += v * tap(i - out);
      }
    }
    AAG_UNROLL for (int out = 0; out < kStrip; ++out) strip[out][column] = sums[out];
  }
}

AAG_FN Real blur_across(const Real* row) {
  const float* from = reinterpret_cast<const float*>(row);
  Real sum = Real::load(from + 3 * kRadius) * tap(kRadius);
  AAG_UNROLL for (int i = 0; i < kRadius; ++i) {
    sum += (Real::load(from + 3 * i) + Real::load(from + 3 * (2 * kRadius - i))) * tap(i);
  }
  return sum;
}

class Patch {
 public:
  Patch(const Loss& loss, int left, int top, Scratch& scratch)
      : loss_(loss),
        left_(left),
        top_(top),
        width_(std::min(kPatch, loss.width - left)),
        height_(std::min(kPatch, loss.height - top)),
        s_(scratch) {}

  // Sums of pointwise_loss, of 1 - SSIM, and of 1 - SSIM where the window lies inside the image.
  using Sums = std::array<double, 3>;

  Sums run() {
    Sums sums{};
    // Plain backgrounds match exactly, and have neither loss nor gradient.
    if (!load()) {
      for (int y = 0; loss_.gradient && y < height_; ++y) std::fill_n(gradient(y), 3 * width_, 0.f);
      return sums;
    }
    similarity(sums);
    difference(sums);
    return sums;
  }

 private:
  float* gradient(int y) const {
    return loss_.gradient + 3 * (size_t(top_ + y) * loss_.width + left_);
  }

  // Whether the floats of a vector in a row that starts at pixel `origin` are in a range of pixels.
  AAG_FN static Mask within(int column, int origin, int begin, int end) {
    const Real index = to_real(lane_index()) + float(column * kLanes + 3 * origin);
    return index >= float(3 * begin) && index < float(3 * end);
  }

  void load_target(size_t pixel, int count, float* __restrict to) const {
    if (loss_.floats) {
      std::copy_n(loss_.floats + 3 * pixel, 3 * count, to);
      return;
    }
    const uint8_t* __restrict from = loss_.bytes + loss_.channels * pixel;
    if (loss_.channels == 3) {
      for (int i = 0; i < 3 * count; ++i) to[i] = from_byte(from[i]);
      return;
    }
    const float background[] = {loss_.background[0], loss_.background[1], loss_.background[2]};
    for (int i = 0; i < count; ++i) {
      uint32_t rgba;
      std::memcpy(&rgba, from + 4 * i, 4);
      for (int c = 0; c < 3; ++c) {
        to[3 * i + c] = composited(rgba >> 8 * c & 255, rgba >> 24, background[c]);
      }
    }
  }

  // Returns whether the images differ anywhere that matters to this patch.
  bool load() {
    const int origin = left_ - 2 * kRadius, begin = std::max(origin, 0);
    const int count = std::min(origin + kOuter, loss_.width) - begin;
    bool differs = false;
    for (int row = 0; row < height_ + 4 * kRadius; ++row) {
      const int y = top_ - 2 * kRadius + row;
      const bool inside = y >= 0 && y < loss_.height;
      if (!inside || count < kOuter) {
        std::fill_n(s_.x.rows[row], Plane::kPitch, 0.f);
        std::fill_n(s_.y.rows[row], Plane::kPitch, 0.f);
      }
      if (!inside) continue;
      const size_t pixel = size_t(y) * loss_.width + begin;
      float *image = s_.x.at(row, begin - origin), *target = s_.y.at(row, begin - origin);
      std::copy_n(loss_.image + 3 * pixel, 3 * count, image);
      if (loss_.gains) apply_gains<true>(begin, y, count, image);
      load_target(pixel, count, target);
      if (loss_.mask) apply_mask(pixel, count, image), apply_mask(pixel, count, target);
      differs = differs || std::memcmp(image, target, 3 * count * sizeof(float)) != 0;
    }
    return differs;
  }

  template <bool kClip>
  void apply_gains(int x, int y, int count, float* __restrict values) const {
    const float of_row = loss_.gains[y], *__restrict across = loss_.gains + loss_.height + 3 * x;
    for (int i = 0; i < 3 * count; ++i) {
      const float value = values[i] * (of_row * across[i]);
      values[i] = kClip ? clipped(value) : value;
    }
  }

  void apply_mask(size_t pixel, int count, float* __restrict values) const {
    const uint8_t* __restrict keep = loss_.mask + pixel;
    for (int i = 0; i < count; ++i) {
      for (int c = 0; c < 3; ++c) values[3 * i + c] = keep[i] ? values[3 * i + c] : 0.f;
    }
  }

  void similarity(Sums& sums) {
    const int rows = height_ + 2 * kRadius, columns = vectors(width_ + 2 * kRadius);
    const int origin = left_ - kRadius;
    Real in_image[Plane::kPitch], own[Plane::kPitch], inner[Plane::kPitch];
    for (int column = 0; column < columns; ++column) {
      in_image[column] = select(within(column, origin, 0, loss_.width), 1.f, 0.f);
      own[column] = select(within(column, origin, left_, left_ + width_), 1.f, 0.f);
      inner[column] =
          select(within(column, origin, kRadius, loss_.width - kRadius), own[column], 0.f);
    }
    for (int first = 0; first < rows; first += kStrip) {
      AAG_UNROLL for (int m = 0; m < kMoments; ++m) {
        blur_down([&](int r, int c)
                      AAG_INLINE { return moment(m, s_.x.rows[r][c], s_.y.rows[r][c]); },
                  first, vectors(width_ + 4 * kRadius), s_.strip[m]);
      }
      Real own_sum = 0.f, inner_sum = 0.f;
      for (int row = first; row < std::min(first + kStrip, rows); ++row) {
        const int y = top_ - kRadius + row;
        const bool row_in_image = y >= 0 && y < loss_.height;
        const bool own_row = y >= top_ && y < top_ + height_;
        const bool inner_row = own_row && y >= kRadius && y < loss_.height - kRadius;
        for (int column = 0; column < columns; ++column) {
          Real means[kMoments], slopes[kSlopes];
          AAG_UNROLL for (int m = 0; m < kMoments; ++m) {
            means[m] = blur_across(&s_.strip[m][row - first][column]);
          }
          const Real lack = 1.f - ssim(means, slopes);
          own_sum = add_where(own[column] > (own_row ? 0.f : 1.f), own_sum, lack);
          inner_sum = add_where(inner[column] > (inner_row ? 0.f : 1.f), inner_sum, lack);
          const Mask counts = in_image[column] > (row_in_image ? 0.f : 1.f);
          AAG_UNROLL for (int i = 0; i < kSlopes; ++i) {
            s_.slopes[i].rows[row][column] = select(counts, slopes[i], 0.f);
          }
        }
      }
      sums[1] += lane_sum(own_sum), sums[2] += lane_sum(inner_sum);
    }
  }

  void difference(Sums& sums) {
    const LossWeights weights(loss_);
    for (int first = 0; first < height_; first += kStrip) {
      for (int i = 0; i < kSlopes; ++i) {
        blur_down([&](int r, int c) AAG_INLINE { return s_.slopes[i].rows[r][c]; }, first,
                  vectors(width_ + 2 * kRadius), s_.strip[i]);
      }
      Real sum = 0.f;
      for (int row = first; row < std::min(first + kStrip, height_); ++row) {
        Real result[vectors(kPatch)];
        for (int column = 0; column < vectors(width_); ++column) {
          Real slopes[kSlopes];
          AAG_UNROLL for (int i = 0; i < kSlopes; ++i) {
            slopes[i] = blur_across(&s_.strip[i][row - first][column]);
          }
          const Real x = Real::load(s_.x.at(row + 2 * kRadius, 2 * kRadius) + column * kLanes);
          const Real y = Real::load(s_.y.at(row + 2 * kRadius, 2 * kRadius) + column * kLanes);
          sum = add_where(within(column, 0, 0, width_), sum, pointwise_loss(x, y, weights));
          result[column] = loss_gradient(x, y, slopes, weights);
        }
        if (!loss_.gradient) continue;
        std::memcpy(gradient(row), result, 3 * width_ * sizeof(float));
        if (loss_.gains) apply_gains<false>(left_, top_ + row, width_, gradient(row));
        if (loss_.mask) apply_mask(size_t(top_ + row) * loss_.width + left_, width_, gradient(row));
      }
      sums[0] += lane_sum(sum);
    }
  }

  const Loss& loss_;
  const int left_, top_, width_, height_;
  Scratch& s_;
};

}  // namespace

void photometric_loss(Context context, const Loss& loss) {
  stage(context, "start");
  const int across = divide_up(loss.width, kPatch);
  std::vector<Patch::Sums> sums(across * divide_up(loss.height, kPatch));
  parallel_for(context.threads, sums.size(), [&](int patch, int) {
    // Its margins keep values from earlier patches, which only reach lanes that are not used.
    thread_local const auto scratch = std::make_unique<Scratch>();
    sums[patch] = Patch(loss, patch % across * kPatch, patch / across * kPatch, *scratch).run();
  });
  Patch::Sums total{};
  for (const Patch::Sums& patch : sums) {
    for (size_t i = 0; i < total.size(); ++i) total[i] += patch[i];
  }
  const LossWeights weights(loss);
  loss.results[0] = total[0] + total[1] * weights.ssim;
  loss.results[1] = total[2] * weights.inner;
  stage(context, "loss");
}

}  // namespace aag
