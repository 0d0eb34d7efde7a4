// The kernels over Gaussians that need no image.
#include "gpu/gaussians.cuh"
#include "math/rates.h"

namespace aag {
namespace {

__global__ void __launch_bounds__(kGaussiansPerBlock)
    update_from(const Scene scene, const Fields<float> gradients, const Update update) {
  __shared__ GaussianWarp::Rows rows;
  const GaussianWarp warp(scene, rows);
  warp.load_sh(gradients, warp.all());
  const Gaussian d = warp.present() ? load_gaussian(gradients, warp.index()) : Gaussian{};
  const bool touched = warp.present() && (any_nonzero(reinterpret_cast<const float*>(&d),
                                                      GaussianWarp::kShapeFloats) ||
                                          any_nonzero(warp.sh(), 3 * scene.sh_count));
  warp.update(d, update, warp.updated(__ballot_sync(kWholeWarp, touched), update));
}

__global__ void __launch_bounds__(kGaussiansPerBlock)
    find_rates(const float* means, size_t count, const float* cameras, int camera_count, float near,
               float* highest, float* lowest) {
  const size_t i = size_t(blockIdx.x) * kGaussiansPerBlock + threadIdx.x;
  if (i >= count) return;
  float high, low;
  rate_range(vec3(means + 3 * i), cameras, camera_count, near, high, low);
  highest[i] = high, lowest[i] = low;
}

}  // namespace

void apply_update(Context context, const Scene& scene, const Fields<float>& gradients,
                  const Update& update) {
  const OnDevice on_device(context.device);
  launch(context, update_from, divide_up(scene.count, kGaussiansPerBlock), kGaussiansPerBlock,
         scene, gradients, update);
}

void sampling_rates(Context context, const float* means, int count, const float* cameras,
                    int camera_count, float near, float* highest, float* lowest) {
  const OnDevice on_device(context.device);
  launch(context, find_rates, divide_up(count, kGaussiansPerBlock), kGaussiansPerBlock, means,
         count, cameras, camera_count, near, highest, lowest);
}

}  // namespace aag
