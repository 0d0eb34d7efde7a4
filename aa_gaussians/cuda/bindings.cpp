// The Python face of one back end. Arrays arrive through DLPack, and torch keeps owning them.
// Everything that could make a kernel leave its arrays is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "api.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace aag {
namespace {

#if defined(AAG_GPU) && !defined(AAG_EMULATED)
using Device = nb::device::cuda;
#else
using Device = nb::device::cpu;
#endif

#ifdef AAG_GPU
constexpr bool kReadsHalfSh = true;
#else
constexpr bool kReadsHalfSh = false;
#endif

// A pointer and a size, and the reference that keeps them valid.
template <class T>
struct Array {
  nb::ndarray<T, nb::c_contig, Device> owner;

  Array() = default;
  // Never converts, since a kernel's output would go to the copy.
  explicit Array(nb::handle object) {
    if (!object.is_none()) owner = nb::cast<decltype(owner)>(object, false);
  }
  bool present() const { return owner.is_valid(); }
  T* sized(size_t size, const char* name) const {
    if (!present() || owner.size() != size) {
      throw std::invalid_argument(std::string(name) + " has the wrong size");
    }
    return owner.data();
  }
  T* optional(size_t size, const char* name) const {
    return present() ? sized(size, name) : nullptr;
  }
};

template <class T>
struct FieldArrays {
  Array<T> of[kFields];

  explicit FieldArrays(nb::sequence arrays) {
    for (int field = 0; field < kFields; ++field) of[field] = Array<T>(arrays[field]);
  }
  Fields<T> like(const Scene& scene) const {
    const size_t widths[] = {3, 4, 3, 1, 3 * size_t(scene.sh_count)};
    Fields<T> fields;
    for (int i = 0; i < kFields; ++i) {
      fields.of[i] =
          i == kSh && scene.half_sh ? nullptr : of[i].sized(scene.count * widths[i], "a field");
    }
    return fields;
  }
};

struct BoundScene {
  FieldArrays<float> values;
  Array<float> rates;
  Array<uint16_t> half_sh;
  Scene scene;

  BoundScene(nb::sequence fields, nb::handle sampling_rates, int count, int sh_count, bool raw,
             nb::handle half)
      : values(fields),
        rates(sampling_rates),
        half_sh(half),
        scene{{}, nullptr, count, sh_count, raw} {
    if (sh_count != 1 && sh_count != 4 && sh_count != 9 && sh_count != 16) {
      throw std::invalid_argument("sh must have 1, 4, 9 or 16 coefficients");
    }
    if (kReadsHalfSh) scene.half_sh = half_sh.optional(size_t(count) * 3 * sh_count, "half_sh");
    scene.values = values.like(scene);
    scene.rates = rates.optional(count, "rates");
  }
  const Scene& in_full_precision() const {
    if (scene.half_sh) throw std::invalid_argument("float16 SH are only for viewing");
    return scene;
  }
};

struct BoundImage {
  Array<float> rgb, alpha, depth;

  BoundImage(nb::handle r, nb::handle a, nb::handle d) : rgb(r), alpha(a), depth(d) {}
  Image of_size(size_t pixels) const {
    return {rgb.sized(3 * pixels, "rgb"), alpha.optional(pixels, "alpha"),
            alpha.present() ? depth.sized(pixels, "depth") : nullptr};
  }
};

struct BoundFeatures {
  Array<float> values, image;
  int channels;

  BoundFeatures(nb::handle v, nb::handle i, int count) : values(v), image(i), channels(count) {
    if (channels < 1) throw std::invalid_argument("features need a channel");
  }
  static Features of(const BoundFeatures* bound, size_t count, size_t pixels) {
    if (!bound) return {};
    return {bound->channels, bound->values.sized(count * bound->channels, "features"),
            bound->image.sized(pixels * bound->channels, "the features' image")};
  }
};

struct Optimizer : Update {
  FieldArrays<uint32_t> arrays;

  explicit Optimizer(nb::sequence moment_arrays) : Update{}, arrays(moment_arrays) {}
  Update on(const Scene& scene) const {
    Update update = *this;
    update.moments = arrays.like(scene);
    return update;
  }
};

struct BoundContext {
  int threads, device;
  uintptr_t stream;
  std::optional<std::function<void(const char*)>> observer;

  operator Context() const {
    return {std::max(threads, 1), device, stream, observer ? &*observer : nullptr};
  }
};

class BoundRasterizer {
 public:
  explicit BoundRasterizer(nb::callable allocate)
      : allocate_(allocate), rasterizer_(make_rasterizer([this](int slot, size_t bytes) {
          const nb::gil_scoped_acquire gil;
          slots_.at(slot) = {};
          slots_[slot] = Array<uint8_t>(allocate_(bytes));
          return slots_[slot].sized(bytes, "an allocation");
        })) {}

  void forward(const BoundContext& context, const BoundScene& scene, const View& view,
               const BoundImage& image, bool keep, int shrink, const BoundFeatures* features) {
    if (shrink < 1 || kTile % shrink || view.width % shrink || view.height % shrink ||
        ((keep || features) && shrink > 1)) {
      throw std::invalid_argument(
          "shrink must divide a tile and the image, and has neither gradients nor features");
    }
    kept_count_ = -1;
    pixels_ = size_t(view.width) * view.height;
    const nb::gil_scoped_release release;
    rasterizer_->forward(context, scene.scene, view,
                         {image.of_size(pixels_ / (shrink * shrink)),
                          BoundFeatures::of(features, scene.scene.count, pixels_), keep, shrink});
    if (keep) kept_count_ = scene.scene.count;
  }

  void backward(const BoundContext& context, const BoundScene& bound, const BoundImage& image,
                const BoundImage& gradient, nb::handle into, nb::handle statistics,
                nb::handle view_gradients, nb::handle screen, const BoundFeatures* features,
                const BoundFeatures* d_features) {
    const Scene& scene = bound.in_full_precision();
    if (scene.count != kept_count_)
      throw std::logic_error("no forward pass of this scene was kept");
    if (gradient.alpha.present() != image.alpha.present()) {
      throw std::invalid_argument("the image and its gradient must have the same parts");
    }
    Sink sink{nb::isinstance<Optimizer>(into)};
    if (sink.fused) sink.update = nb::cast<const Optimizer&>(into).on(scene);
    else sink.gradients = nb::cast<const FieldArrays<float>&>(into).like(scene);
    const Array<float> statistics_array(statistics), view_array(view_gradients),
        screen_array(screen);
    sink.statistics = statistics_array.optional(size_t(scene.count) * kStatistics, "statistics");
    sink.view_gradients = view_array.optional(kViewGradients, "view_gradients");
    sink.screen = screen_array.optional(size_t(scene.count) * kScreenGradients, "screen");
    sink.features = BoundFeatures::of(features, scene.count, pixels_);
    sink.d_features = BoundFeatures::of(d_features, scene.count, pixels_);
    if (sink.features.channels != sink.d_features.channels ||
        (features && !image.alpha.present())) {
      throw std::invalid_argument("features need gradients of their own, and of alpha and depth");
    }
    const nb::gil_scoped_release release;
    rasterizer_->backward(context, scene, image.of_size(pixels_), gradient.of_size(pixels_), sink);
  }

  bool fitted() {
    const nb::gil_scoped_release release;
    return rasterizer_->fitted();
  }

 private:
  nb::callable allocate_;
  std::array<Array<uint8_t>, kAllocatorSlots> slots_;
  std::unique_ptr<Rasterizer> rasterizer_;
  size_t pixels_ = 0;
  int kept_count_ = -1;
};

void bound_loss(const BoundContext& context, int width, int height, nb::handle image,
                nb::handle target, int byte_channels, nb::handle mask,
                std::array<float, 3> background, float ssim_weight, nb::handle gradient,
                nb::handle results, float l2_weight, nb::handle gains) {
  if (byte_channels != 0 && byte_channels != 3 && byte_channels != 4) {
    throw std::invalid_argument("the target must have 3 or 4 channels");
  }
  const size_t pixels = size_t(width) * height;
  const nb::handle none = nb::none();
  const Array<float> x(image), floats(byte_channels ? none : target), d(gradient), out(results);
  const Array<float> factors(gains);
  const Array<uint8_t> bytes(byte_channels ? target : none), keep(mask);
  const Loss loss = {x.sized(3 * pixels, "image"),
                     byte_channels ? bytes.sized(byte_channels * pixels, "target") : nullptr,
                     byte_channels ? nullptr : floats.sized(3 * pixels, "target"),
                     keep.optional(pixels, "mask"),
                     factors.optional(height + 3 * size_t(width), "gains"),
                     width,
                     height,
                     byte_channels,
                     {background[0], background[1], background[2]},
                     ssim_weight,
                     l2_weight,
                     d.optional(3 * pixels, "gradient"),
                     out.sized(2, "results")};
  const nb::gil_scoped_release release;
  photometric_loss(context, loss);
}

void bound_sampling_rates(const BoundContext& context, int count, nb::handle means,
                          int camera_count, nb::handle cameras, float near, nb::handle highest,
                          nb::handle lowest) {
  const Array<float> points(means), table(cameras), high(highest), low(lowest);
  const nb::gil_scoped_release release;
  sampling_rates(context, points.sized(3 * size_t(count), "means"), count,
                 table.sized(size_t(camera_count) * kCameraFloats, "cameras"), camera_count, near,
                 high.sized(count, "highest"), low.sized(count, "lowest"));
}

using Vector3 = std::array<float, 3>;
using Matrix3 = std::array<Vector3, 3>;

void make_view(View* view, Matrix3 to_camera, Vector3 translation, Matrix3 to_world,
               Vector3 position, std::array<float, 2> focal, std::array<float, 2> centre,
               float near, int width, int height, Projection projection, Vector3 background,
               const std::string& policy, Filter filter, float filter_variance,
               float screen_variance, bool compensate, bool culling) {
  static const std::vector<std::string> names = policy_names();
  view->policy = std::find(names.begin(), names.end(), policy) - names.begin();
  if (view->policy == int(names.size())) {
    throw std::invalid_argument("this build has no kernels for the policy '" + policy + "'");
  }
  for (int i = 0; i < 3; ++i) {
    std::copy_n(to_camera[i].data(), 3, view->rotation[i]);
    std::copy_n(to_world[i].data(), 3, view->inverse[i]);
    view->translation[i] = translation[i], view->position[i] = position[i];
    view->background[i] = background[i];
  }
  view->fx = focal[0], view->fy = focal[1], view->cx = centre[0], view->cy = centre[1];
  view->near = near, view->width = width, view->height = height, view->projection = projection;
  view->filter = filter, view->filter_variance = filter_variance;
  view->screen_variance = screen_variance, view->compensate = compensate, view->culling = culling;
}

void set_update(Optimizer& o, std::array<float, kFields + 1> rates, std::array<float, 2> betas,
                float second_correction, float opacity_decay, float scale_decay, float ratio_decay,
                float max_ratio, float noise, uint32_t seed, bool sparse, float size_power,
                float log_size) {
  o.beta1 = betas[0], o.beta2 = betas[1];
  o.size_power = size_power, o.log_size = log_size;
  std::copy_n(rates.data(), kFields, o.rates);
  o.sh_rest_rate = rates.back(), o.second_correction = second_correction;
  o.opacity_decay = opacity_decay, o.scale_decay = scale_decay;
  o.ratio_decay = ratio_decay, o.max_ratio = max_ratio;
  o.noise = noise, o.seed = seed, o.sparse = sparse;
}

void bind(nb::module_& m) {
  m.attr("TILE") = kTile;
  m.attr("STATISTICS") = kStatistics;
  m.attr("VIEW_GRADIENTS") = kViewGradients;
  m.attr("SCREEN_GRADIENTS") = kScreenGradients;
  m.attr("READS_HALF_SH") = kReadsHalfSh;
  m.attr("POLICIES") = policy_names();
  nb::enum_<Filter>(m, "Filter")
      .value("none", Filter::kNone)
      .value("smoothing", Filter::kSmoothing)
      .value("adaptive", Filter::kAdaptive);
  nb::enum_<Projection>(m, "Projection")
      .value("pinhole", Projection::kPinhole)
      .value("fisheye", Projection::kFisheye)
      .value("equirectangular", Projection::kEquirectangular);

  nb::class_<View>(m, "View").def(
      "__init__", make_view, "to_camera"_a, "translation"_a, "to_world"_a, "position"_a, "focal"_a,
      "centre"_a, "near"_a, "width"_a, "height"_a, "projection"_a, "background"_a, "policy"_a,
      "filter"_a, "filter_variance"_a, "screen_variance"_a, "compensate"_a, "culling"_a);
  nb::class_<BoundContext>(m, "Context")
      .def(nb::init<int, int, uintptr_t, decltype(BoundContext::observer)>(), "threads"_a,
           "device"_a, "stream"_a, "observer"_a.none());
  nb::class_<BoundScene>(m, "Scene")
      .def(nb::init<nb::sequence, nb::handle, int, int, bool, nb::handle>(), "fields"_a,
           "rates"_a.none(), "count"_a, "sh_count"_a, "raw"_a, "half_sh"_a = nb::none());
  nb::class_<FieldArrays<float>>(m, "Gradients").def(nb::init<nb::sequence>());
  nb::class_<BoundImage>(m, "Image")
      .def(nb::init<nb::handle, nb::handle, nb::handle>(), "rgb"_a, "alpha"_a = nb::none(),
           "depth"_a = nb::none());
  nb::class_<BoundFeatures>(m, "Features")
      .def(nb::init<nb::handle, nb::handle, int>(), "values"_a, "image"_a, "channels"_a);
  nb::class_<Optimizer>(m, "Optimizer")
      .def(nb::init<nb::sequence>())
      .def("set", set_update, "rates"_a, "betas"_a, "second_correction"_a, "opacity_decay"_a,
           "scale_decay"_a, "ratio_decay"_a, "max_ratio"_a, "noise"_a, "seed"_a, "sparse"_a = false,
           "size_power"_a = 0.f, "log_size"_a = 0.f)
      .def("apply", [](const Optimizer& optimizer, const BoundContext& context,
                       const BoundScene& bound, const FieldArrays<float>& gradients) {
        const nb::gil_scoped_release release;
        const Scene& scene = bound.in_full_precision();
        apply_update(context, scene, gradients.like(scene), optimizer.on(scene));
      });
  nb::class_<BoundRasterizer>(m, "Rasterizer")
      .def(nb::init<nb::callable>())
      .def("forward", &BoundRasterizer::forward, "context"_a, "scene"_a, "view"_a, "image"_a,
           "keep"_a, "shrink"_a = 1, "features"_a = nb::none())
      .def("backward", &BoundRasterizer::backward, "context"_a, "scene"_a, "image"_a, "gradient"_a,
           "into"_a, "statistics"_a.none(), "view_gradients"_a.none(), "screen"_a = nb::none(),
           "features"_a = nb::none(), "d_features"_a = nb::none())
      .def("fitted", &BoundRasterizer::fitted);
  m.def("loss", bound_loss, "context"_a, "width"_a, "height"_a, "image"_a, "target"_a,
        "byte_channels"_a, "mask"_a.none(), "background"_a, "ssim_weight"_a, "gradient"_a.none(),
        "results"_a, "l2_weight"_a, "gains"_a.none());
  m.def("device_fault", device_fault);
  m.def("sampling_rates", bound_sampling_rates);
}

}  // namespace
}  // namespace aag

// One more expansion, so that AAG_MODULE is replaced before it is pasted.
#define AAG_DEFINE_MODULE(name) NB_MODULE(name, module)
AAG_DEFINE_MODULE(AAG_MODULE) {
  nb::set_leak_warnings(false);  // rasterizers wait in a pool until the process ends
  aag::bind(module);
}
