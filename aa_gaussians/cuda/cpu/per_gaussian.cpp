// The loops over Gaussians that need no image.
#include "cpu/gaussians.h"
#include "math/rates.h"

namespace aag {

namespace {

bool any_gradient(const Scene& scene, const Fields<float>& gradients, size_t group) {
  const size_t end = std::min<size_t>(group + kGroupSize, scene.count);
  bool found = false;
  const auto look = [&](Field field, size_t width, int = 0) {
    const float* values = gradients.of[field];
    found = found || std::any_of(values + group * width, values + end * width,
                                 [](float value) { return value != 0; });
  };
  for_each_shape_field(look);
  look(kSh, 3 * scene.sh_count);
  return found;
}

}  // namespace

void apply_update(Context context, const Scene& scene, const Fields<float>& gradients,
                  const Update& update) {
  for_each_group(context.threads, scene.count, [&](int group) {
    if (skips_unseen(update) && !any_gradient(scene, gradients, group)) return;
    for_each_vector(group, scene.count, [&](int first) {
      Real sh[kMaxShFloats];
      load_sh(gradients, scene, first, sh);
      update_gaussians(scene, first, load_gaussians(gradients, first, scene.count), sh, update);
    });
  });
}

void sampling_rates(Context context, const float* means, int count, const float* cameras,
                    int camera_count, float near, float* highest, float* lowest) {
  for_each_group(context.threads, count, [&](int group) {
    for_each_vector(group, count, [&](int first) {
      Vec3 mean;
      Real high, low;
      load_rows<3>(means, first, count, &mean.x);
      rate_range(mean, cameras, camera_count, near, high, low);
      store_rows<1>(&high, highest, first, count);
      store_rows<1>(&low, lowest, first, count);
    });
  });
}

}  // namespace aag
