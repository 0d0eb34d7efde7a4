// The loops over Gaussians that need no image.
#include "cpu/gaussians.h"
#include "cpu/pool.h"
#include "math/rates.h"

namespace aag {
namespace {

template <class Body>
void for_each_group(Context context, int count, Body body) {
  constexpr int kTask = 4096;
  parallel_for(context.threads, divide_up(count, kTask), [&](int task, int) {
    const int begin = task * kTask, end = begin + std::min(kTask, count - begin);
    for (int first = begin; first < end; first += kLanes) body(first);
  });
}

}  // namespace

void apply_update(Context context, const Scene& scene, const Fields<float>& gradients,
                  const Update& update) {
  for_each_group(context, scene.count, [&](int first) {
    Real sh[kMaxShFloats];
    load_sh(gradients, scene, first, sh);
    update_gaussians(scene, first, load_gaussians(gradients, first, scene.count), sh, update);
  });
}

void sampling_rates(Context context, const float* means, int count, const float* cameras,
                    int camera_count, float* highest, float* lowest) {
  for_each_group(context, count, [&](int first) {
    Vec3 mean;
    Real high, low;
    load_rows<3>(means, first, count, &mean.x);
    rate_range(mean, cameras, camera_count, high, low);
    store_rows<1>(&high, highest, first, count);
    store_rows<1>(&low, lowest, first, count);
  });
}

}  // namespace aag
