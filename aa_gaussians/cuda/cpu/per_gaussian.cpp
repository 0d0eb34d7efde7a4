// The loops over Gaussians that need no image.
#include "cpu/gaussians.h"
#include "math/rates.h"

namespace aag {

void apply_update(Context context, const Scene& scene, const Fields<float>& gradients,
                  const Update& update) {
  for_each_group(context.threads, scene.count, [&](int first) {
    Real sh[kMaxShFloats];
    load_sh(gradients, scene, first, sh);
    const Gaussian d = load_gaussians(gradients, first, scene.count);
    const bool seen =
        any_nonzero(&d.mean.x, sizeof d / sizeof(Real)) || any_nonzero(sh, 3 * scene.sh_count);
    if (seen || !skips_unseen(update)) update_gaussians(scene, first, d, sh, update);
  });
}

void sampling_rates(Context context, const float* means, int count, const float* cameras,
                    int camera_count, float near, float* highest, float* lowest) {
  for_each_group(context.threads, count, [&](int first) {
    Vec3 mean;
    Real high, low;
    load_rows<3>(means, first, count, &mean.x);
    rate_range(mean, cameras, camera_count, near, high, low);
    store_rows<1>(&high, highest, first, count);
    store_rows<1>(&low, lowest, first, count);
  });
}

}  // namespace aag
