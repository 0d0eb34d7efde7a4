// The Python face of one back end. Arrays arrive through DLPack, and torch keeps owning them.
// Everything that could make a kernel leave its arrays is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cstring>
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
    for (int i = 0; i < kFields; ++i)
      fields.of[i] = of[i].sized(scene.count * widths[i], "a field");
    return fields;
  }
};

struct BoundScene {
  FieldArrays<float> values;
  Array<float> rates;
  Scene scene;

  BoundScene(nb::sequence fields, nb::handle sampling_rates, int count, int sh_count, bool raw)
      : values(fields), rates(sampling_rates), scene{{}, nullptr, count, sh_count, raw} {
    if (sh_count != 1 && sh_count != 4 && sh_count != 9 && sh_count != 16) {
      throw std::invalid_argument("sh must have 1, 4, 9 or 16 coefficients");
    }
    scene.values = values.like(scene);
    scene.rates = rates.optional(count, "rates");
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
               const BoundImage& image, bool keep, int shrink, nb::handle wanted) {
    if (shrink < 1 || kTile % shrink || view.width % shrink || view.height % shrink ||
        (keep && shrink > 1)) {
      throw std::invalid_argument("shrink must divide a tile and the image, and has no gradient");
    }
    const size_t tiles = size_t(divide_up(view.width, kTile)) * divide_up(view.height, kTile);
    const Array<uint8_t> flags(wanted);
    kept_count_ = -1;
    pixels_ = size_t(view.width) * view.height;
    const nb::gil_scoped_release release;
    rasterizer_->forward(context, scene.scene, view,
                         {image.of_size(pixels_ / (shrink * shrink)), keep, shrink,
                          flags.optional(tiles, "wanted")});
    if (keep) kept_count_ = scene.scene.count;
  }

  void backward(const BoundContext& context, const BoundScene& bound, const BoundImage& image,
                const BoundImage& gradient, nb::handle into, nb::handle statistics,
                nb::handle view_gradients) {
    const Scene& scene = bound.scene;
    if (scene.count != kept_count_)
      throw std::logic_error("no forward pass of this scene was kept");
    if (gradient.alpha.present() != image.alpha.present()) {
      throw std::invalid_argument("the image and its gradient must have the same parts");
    }
    Sink sink{nb::isinstance<Optimizer>(into)};
    if (sink.fused) sink.update = nb::cast<const Optimizer&>(into).on(scene);
    else sink.gradients = nb::cast<const FieldArrays<float>&>(into).like(scene);
    const Array<float> statistics_array(statistics), view_array(view_gradients);
    sink.statistics = statistics_array.optional(size_t(scene.count) * kStatistics, "statistics");
    sink.view_gradients = view_array.optional(kViewGradients, "view_gradients");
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
                nb::handle results) {
  if (byte_channels != 0 && byte_channels != 3 && byte_channels != 4) {
    throw std::invalid_argument("the target must have 3 or 4 channels");
  }
  const size_t pixels = size_t(width) * height;
  const nb::handle none = nb::none();
  const Array<float> x(image), floats(byte_channels ? none : target), d(gradient), out(results);
  const Array<uint8_t> bytes(byte_channels ? target : none), keep(mask);
  const Loss loss = {x.sized(3 * pixels, "image"),
                     byte_channels ? bytes.sized(byte_channels * pixels, "target") : nullptr,
                     byte_channels ? nullptr : floats.sized(3 * pixels, "target"),
                     keep.optional(pixels, "mask"),
                     width,
                     height,
                     byte_channels,
                     {background[0], background[1], background[2]},
                     ssim_weight,
                     d.optional(3 * pixels, "gradient"),
                     out.sized(2, "results")};
  const nb::gil_scoped_release release;
  photometric_loss(context, loss);
}

void bound_sampling_rates(const BoundContext& context, int count, nb::handle means,
                          int camera_count, nb::handle cameras, nb::handle highest,
                          nb::handle lowest) {
  const Array<float> points(means), table(cameras), high(highest), low(lowest);
  const nb::gil_scoped_release release;
  sampling_rates(context, points.sized(3 * size_t(count), "means"), count,
                 table.sized(size_t(camera_count) * kCameraFloats, "cameras"), camera_count,
                 high.sized(count, "highest"), low.sized(count, "lowest"));
}

// The first 28 floats of a View, in order.
using Geometry = std::array<float, 28>;
static_assert(offsetof(View, width) == sizeof(Geometry));

void bind(nb::module_& m) {
  nb::enum_<Policy>(m, "Policy")
      .value("mip", Policy::kMip)
      .value("analytic", Policy::kAnalytic)
      .value("aaa", Policy::kAaa)
      .value("aaa_unsorted", Policy::kAaaUnsorted)
      .value("aaa_flat", Policy::kAaaFlat)
      .value("aaa_wide", Policy::kAaaWide);
  nb::enum_<Filter>(m, "Filter")
      .value("none", Filter::kNone)
      .value("smoothing", Filter::kSmoothing)
      .value("adaptive", Filter::kAdaptive);
  nb::enum_<Projection>(m, "Projection")
      .value("pinhole", Projection::kPinhole)
      .value("fisheye", Projection::kFisheye)
      .value("equirectangular", Projection::kEquirectangular);

  nb::class_<View>(m, "View").def(
      "__init__",
      [](View* view, Geometry geometry, int width, int height, Projection projection,
         std::array<float, 3> b, Policy policy, Filter filter, float filter_variance,
         float screen_variance, bool compensate, bool culling) {
        *view = {{},
                 {},
                 {},
                 {},
                 0,
                 0,
                 0,
                 0,
                 width,
                 height,
                 projection,
                 {b[0], b[1], b[2]},
                 policy,
                 filter,
                 filter_variance,
                 screen_variance,
                 compensate,
                 culling};
        std::memcpy(view, geometry.data(), sizeof geometry);
      },
      "geometry"_a, "width"_a, "height"_a, "projection"_a, "background"_a, "policy"_a, "filter"_a,
      "filter_variance"_a, "screen_variance"_a, "compensate"_a, "culling"_a);
  nb::class_<BoundContext>(m, "Context")
      .def(nb::init<int, int, uintptr_t, decltype(BoundContext::observer)>(), "threads"_a,
           "device"_a, "stream"_a, "observer"_a.none());
  nb::class_<BoundScene>(m, "Scene")
      .def(nb::init<nb::sequence, nb::handle, int, int, bool>(), "fields"_a, "rates"_a.none(),
           "count"_a, "sh_count"_a, "raw"_a);
  nb::class_<FieldArrays<float>>(m, "Gradients").def(nb::init<nb::sequence>());
  nb::class_<BoundImage>(m, "Image")
      .def(nb::init<nb::handle, nb::handle, nb::handle>(), "rgb"_a, "alpha"_a = nb::none(),
           "depth"_a = nb::none());
  nb::class_<Optimizer>(m, "Optimizer")
      .def(nb::init<nb::sequence>())
      .def(
          "set",
          [](Optimizer& o, std::array<float, kFields + 1> r, float second_correction,
             float opacity_decay, float scale_decay, float ratio_decay, float max_ratio,
             float noise, uint32_t seed) {
            static_cast<Update&>(o) = {{},
                                       {r[0], r[1], r[2], r[3], r[4]},
                                       r[5],
                                       second_correction,
                                       opacity_decay,
                                       scale_decay,
                                       ratio_decay,
                                       max_ratio,
                                       noise,
                                       seed};
          },
          "rates"_a, "second_correction"_a, "opacity_decay"_a, "scale_decay"_a, "ratio_decay"_a,
          "max_ratio"_a, "noise"_a, "seed"_a)
      .def("apply", [](const Optimizer& optimizer, const BoundContext& context,
                       const BoundScene& bound, const FieldArrays<float>& gradients) {
        const nb::gil_scoped_release release;
        apply_update(context, bound.scene, gradients.like(bound.scene), optimizer.on(bound.scene));
      });
  nb::class_<BoundRasterizer>(m, "Rasterizer")
      .def(nb::init<nb::callable>())
      .def("forward", &BoundRasterizer::forward, "context"_a, "scene"_a, "view"_a, "image"_a,
           "keep"_a, "shrink"_a = 1, "wanted"_a = nb::none())
      .def("backward", &BoundRasterizer::backward, "context"_a, "scene"_a, "image"_a, "gradient"_a,
           "into"_a, "statistics"_a.none(), "view_gradients"_a.none())
      .def("fitted", &BoundRasterizer::fitted);
  m.def("loss", bound_loss, "context"_a, "width"_a, "height"_a, "image"_a, "target"_a,
        "byte_channels"_a, "mask"_a.none(), "background"_a, "ssim_weight"_a, "gradient"_a.none(),
        "results"_a);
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
