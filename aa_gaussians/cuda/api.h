// What every back end implements. A module is bindings.cpp linked with one of cpu/ and gpu/.
// All pointers are to contiguous memory on the back end's device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace aag {

constexpr int divide_up(int64_t count, int64_t size) { return int((count + size - 1) / size); }

enum class Filter { kNone, kSmoothing, kAdaptive };
enum class Projection { kPinhole, kFisheye, kEquirectangular };

// The camera and the method: all that a frame depends on besides the Gaussians.
struct View {
  float rotation[3][3], translation[3];  // world to camera
  float inverse[3][3], position[3];      // camera to world
  float fx, fy, cx, cy;
  float near;  // nothing at a smaller depth is drawn
  int width, height;
  Projection projection;
  float background[3];
  int policy;  // a place in policy_names()
  Filter filter;
  float filter_variance;  // of the 3D filter, in squared sampling intervals
  float screen_variance;  // added to a 2D covariance, in square pixels
  bool compensate;        // keep a splat's integral when adding that
  bool culling;
};

enum Field { kMeans, kQuats, kScales, kOpacities, kSh, kFields };

// One array for each of a Gaussian's parameters: values, gradients or Adam's moments.
template <class T>
struct Fields {
  T* of[kFields];
};

struct Scene {
  Fields<float> values;
  const float* rates;  // may be null
  int count;
  int sh_count;  // coefficients per channel
  bool raw;      // scales are logarithms and opacities logits
  // If not null, float16 in place of `values.of[kSh]`. Only a GPU's forward pass reads it.
  const uint16_t* half_sh;
};

// An image or its gradient. In training, alpha and depth are null.
struct Image {
  float *rgb, *alpha, *depth;
};

constexpr int kTile = 16;  // pixels along a tile's side

// Channels of any number and sign that are blended with the same weights as colour, over zeros.
// The same type holds their gradients.
struct Features {
  int channels;   // 0 if there are none
  float* values;  // [N, channels]
  float* image;   // [H, W, channels]
};

struct Output {
  Image image;
  Features features;  // only where shrink is 1
  bool keep;          // a backward pass may follow
  int shrink;         // divides kTile; the image is the mean of that many pixels squared
};

constexpr int kGroupSize = 16;  // consecutive Gaussians; see Update::sparse

// One optimizer step on a raw scene.
struct Update {
  Fields<uint32_t> moments;
  float rates[kFields];  // learning rates over Adam's first bias correction; kSh is the DC term's
  float sh_rest_rate;
  float size_power, log_size;  // a mean's rate follows its Gaussian's size; see means_pace
  float beta1, beta2;          // Adam's
  float second_correction;     // 1 / (1 - beta2^step)
  float opacity_decay, scale_decay;
  float ratio_decay, max_ratio;
  float noise;
  uint32_t seed;
  // Leave a group whose gradients are all zero as it is, moments too. Regularisers and noise act
  // on every Gaussian, so they override this.
  bool sparse;
};

constexpr int kStatistics = 3;      // screen gradient, absolute screen gradient, times seen
constexpr int kViewGradients = 15;  // rotation, translation, position
// The gradient of the position on the screen in pixels, x and y; then the sums of each pixel's
// absolute share in those.
constexpr int kScreenGradients = 4;

// Where a backward pass leaves its results: in `gradients`, or if fused, straight in `update`.
struct Sink {
  bool fused;
  Fields<float> gradients;
  Update update;
  float* statistics;      // [N, kStatistics], added to; may be null
  float* view_gradients;  // [kViewGradients]; may be null
  float* screen;          // [N, kScreenGradients], overwritten; may be null
  // Those of the forward pass, and their gradients: `d_features.image` is read and
  // `d_features.values` overwritten. They come only with gradients for alpha and depth.
  Features features, d_features;
};

struct Loss {
  const float* image;    // [H, W, 3]
  const uint8_t* bytes;  // the target: [H, W, channels], straight alpha if 4 ...
  const float* floats;   // ... or [H, W, 3]
  const uint8_t* mask;   // [H, W]; may be null
  // [H + 3 W]: a gain for each row, then for each column and channel; may be null. The image is
  // multiplied by both and clipped at 1, as a camera would. The gradient passes the clipping.
  const float* gains;
  int width, height, channels;
  float background[3];
  float ssim_weight, l2_weight;
  float* gradient;  // [H, W, 3]; may be null
  float* results;   // [2]: the loss, and 1 - SSIM over the windows that lie inside the image
};

// A row of the camera table: 3 x 4 from the world to (x z, y z, z), with x and y as fractions of
// the image, then the focal length.
constexpr int kCameraFloats = 13;

struct Context {
  int threads;  // CPU
  int device;   // GPU
  uintptr_t stream;
  const std::function<void(const char*)>* observer;  // may be null
};

// Tells a benchmark that a stage has been run or, on a GPU, queued.
inline void stage(Context context, const char* name) {
  if (context.observer) (*context.observer)(name);
}

// Gives device memory that stays valid until the same slot is asked for again.
using Allocator = std::function<void*(int slot, size_t bytes)>;
constexpr int kAllocatorSlots = 3;

// Holds what a forward pass leaves for its backward pass, and reuses the memory between frames.
class Rasterizer {
 public:
  virtual ~Rasterizer() = default;
  virtual void forward(Context, const Scene&, const View&, const Output&) = 0;
  virtual void backward(Context, const Scene&, const Image& image, const Image& gradient,
                        const Sink&) = 0;
  // A GPU queues its work before it knows how many tiles the Gaussians touch. False means that
  // the guess was short: nothing was changed, there is room now, and the work must be repeated.
  virtual bool fitted() = 0;
};

std::vector<std::string> policy_names();
// Empty if the kernels can run on that device, or else the reason.
std::string device_fault(int device);
std::unique_ptr<Rasterizer> make_rasterizer(Allocator);
void photometric_loss(Context, const Loss&);
void apply_update(Context, const Scene&, const Fields<float>& gradients, const Update&);
// The highest and lowest rate at which the cameras see each mean; 0 and infinity if none does.
void sampling_rates(Context, const float* means, int count, const float* cameras, int camera_count,
                    float near, float* highest, float* lowest);

}  // namespace aag
