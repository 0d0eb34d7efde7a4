// The GPU rasterizer's passes. They only queue work; the host waits nowhere but in `fitted`.
#include <thrust/iterator/transform_iterator.h>
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "gpu/bin.cuh"
#include "gpu/blend.cuh"
#include "gpu/blend_sorted.cuh"
#include "gpu/project.cuh"
#include "methods/all.h"

namespace aag {
namespace {

// Device memory that is cut into arrays anew for each frame, and only grows.
class Arena {
 public:
  Arena(const Allocator& allocate, int slot) : allocate_(allocate), slot_(slot) {}

  // `plan` calls `take` for each array. It runs twice: to measure, and to place.
  template <class Plan>
  void lay_out(Plan plan) {
    used_ = 0, placing_ = false;
    plan();
    if (used_ > size_) {
      size_ = 0;  // in case the allocation throws
      const size_t wanted = used_ + used_ / 8;
      base_ = reinterpret_cast<uintptr_t>(allocate_(slot_, wanted));
      size_ = wanted;
    }
    used_ = 0, placing_ = true;
    plan();
  }

  template <class T>
  void take(T*& array, size_t count) {
    constexpr size_t kAlignment = 256;
    array = reinterpret_cast<T*>(base_ + used_);
    const size_t bytes = count * sizeof(T), padded = (bytes / kAlignment + 1) * kAlignment;
    used_ += padded;
#ifdef AAG_EMULATED
    if (placing_) emulator::poison_array(array, bytes, padded);
#endif
  }

  template <class T>
  void take(cub::DoubleBuffer<T>& pair, size_t count) {
    take(pair.d_buffers[0], count), take(pair.d_buffers[1], count);
  }

 private:
  const Allocator& allocate_;
  const int slot_;
  uintptr_t base_ = 0;
  size_t size_ = 0, used_ = 0;
  bool placing_ = false;
};

class GpuRasterizer : public Rasterizer {
 public:
  explicit GpuRasterizer(Allocator allocate) : allocate_(std::move(allocate)) {}

  ~GpuRasterizer() override {
    if (counted_) cudaEventDestroy(counted_);
    if (entry_count_) cudaFreeHost(entry_count_);
  }

  void forward(Context context, const Scene& scene, const View& view,
               const Output& output) override {
    const OnDevice on_device(context.device);
    if (!entry_count_) check(cudaMallocHost(&entry_count_, sizeof *entry_count_));
    if (!counted_) check(cudaEventCreateWithFlags(&counted_, cudaEventDisableTiming));
    stage(context, "start");
    frame_.view = view, frame_.output = output, frame_.count = scene.count;
    frame_.tiles_across = divide_up(view.width, kTile);
    frame_.tiles = frame_.tiles_across * divide_up(view.height, kTile);
    frame_.capacity = std::min(expected_ + expected_ / 8 + 1024, kMaxEntries);
    with_method(view.policy, [&](auto method) {
      using Method = decltype(method);
      bin<Method>(context, scene);
      if constexpr (Method::kSortsPixels) {
        launch(context, blend_sorted<Method>, frame_.tiles, kTilePixels, frame_);
      } else {
        launch(context, blend<Method>, frame_.tiles, kTilePixels, frame_);
      }
      stage(context, "blend");
    });
  }

  void backward(Context context, const Scene& scene, const Image& image, const Image& gradient,
                const Sink& sink) override {
    const OnDevice on_device(context.device);
    const size_t sums = size_t(scene.count) * kMaxSums;
    sums_.lay_out([&] { sums_.take(frame_.sums, sums); });
    clear(context, frame_.sums, sums);
    if (sink.view_gradients) clear(context, sink.view_gradients, kViewGradients);
    const bool full = gradient.alpha != nullptr;
    with_method(frame_.view.policy, [&](auto method) {
      using Method = decltype(method);
      if constexpr (Method::kSortsPixels) {
        launch(context,
               full ? blend_sorted_backward<Method, true> : blend_sorted_backward<Method, false>,
               frame_.tiles * kWarpsPerTile, kWarp, frame_, image, gradient);
      } else {
        launch(context, full ? blend_backward<Method, true> : blend_backward<Method, false>,
               frame_.tiles, kTilePixels, frame_, image, gradient);
      }
      stage(context, "blend backward");
      launch(context, project_backward<Method>, divide_up(scene.count, kGaussiansPerBlock),
             kGaussiansPerBlock, frame_, scene, sink, full);
      stage(context, "project backward");
    });
  }

  // The count left the GPU after the first kernel, so this waits for none of the later ones.
  bool fitted() override {
    if (!counted_) return true;
    check(cudaEventSynchronize(counted_));
    const uint64_t count = *entry_count_;
    if (count > kMaxEntries) throw std::length_error(kTooManyEntries);
    // Spare room is sorted too, so the guess is a recent maximum that slowly forgets.
    expected_ = std::max(count, count < expected_ / 4 ? expected_ / 2 : expected_ - expected_ / 64);
    return count <= frame_.capacity;
  }

 private:
  template <class Method>
  void bin(Context context, const Scene& scene) {
    const cudaStream_t stream = stream_of(context);
    const int count = scene.count, capacity = frame_.capacity;
    int key_bits = kDepthBits<Method>;
    for (int tiles = frame_.tiles; tiles; tiles >>= 1) ++key_bits;
    cub::DoubleBuffer<uint32_t> depths, order, entries;
    cub::DoubleBuffer<KeyOf<Method>> keys;
    uint32_t* ends = nullptr;

    // With no scratch memory, CUB only says how much it needs.
    uint8_t* scratch = nullptr;
    size_t bytes[3] = {};
    const auto sort_gaussians = [&] {
      check(
          cub::DeviceRadixSort::SortPairs(scratch, bytes[0], depths, order, count, 0, 31, stream));
    };
    const auto add_up_areas = [&] {
      const auto areas = thrust::make_transform_iterator(order.Current(), AreaOf{frame_.boxes});
      check(cub::DeviceScan::InclusiveSum(scratch, bytes[1], areas, ends, count, stream));
    };
    const auto sort_entries = [&] {
      check(cub::DeviceRadixSort::SortPairs(scratch, bytes[2], keys, entries, capacity, 0, key_bits,
                                            stream));
    };
    sort_gaussians(), add_up_areas(), sort_entries();

    gaussians_.lay_out([&] {
      gaussians_.take(frame_.splats, size_t(count) * sizeof(SplatOf<Method>) / sizeof(float4));
      gaussians_.take(frame_.boxes, count);
      gaussians_.take(depths, count), gaussians_.take(order, count), gaussians_.take(ends, count);
    });
    entries_.lay_out([&] {
      // One clear serves both: the count is the range after the last tile's.
      entries_.take(frame_.ranges, frame_.tiles + 1);
      entries_.take(frame_.disordered, size_t(frame_.tiles) * kWarpsPerTile);
      entries_.take(keys, capacity), entries_.take(entries, capacity);
      entries_.take(scratch, *std::max_element(bytes, bytes + 3));
    });
    frame_.entry_count = reinterpret_cast<unsigned long long*>(frame_.ranges + frame_.tiles);
    clear(context, frame_.ranges, frame_.tiles + 1);

    launch(context, project<Method>, divide_up(count, kGaussiansPerBlock), kGaussiansPerBlock,
           frame_, scene, depths.Current(), order.Current());
    check(cudaMemcpyAsync(entry_count_, frame_.entry_count, sizeof *entry_count_,
                          cudaMemcpyDeviceToHost, stream));
    check(cudaEventRecord(counted_, stream));
    stage(context, "project");

    if (!Method::kSortsPixels) sort_gaussians();
    add_up_areas();
    const int blocks = divide_up(capacity, kEntriesPerBlock);
    launch(context, list_entries<Method>, blocks, kEntriesPerBlock, frame_, order.Current(), ends,
           keys.Current(), entries.Current());
    sort_entries();
    frame_.entries = entries.Current();
    launch(context, find_ranges<KeyOf<Method>>, blocks, kEntriesPerBlock, frame_, keys.Current(),
           kDepthBits<Method>);
    stage(context, "sort");
  }

  const Allocator allocate_;
  Arena gaussians_{allocate_, 0}, entries_{allocate_, 1}, sums_{allocate_, 2};
  Frame frame_ = {};
  uint64_t expected_ = 0;
  unsigned long long* entry_count_ = nullptr;  // pinned
  cudaEvent_t counted_ = nullptr;
};

}  // namespace

std::unique_ptr<Rasterizer> make_rasterizer(Allocator allocate) {
  return std::make_unique<GpuRasterizer>(std::move(allocate));
}

std::vector<std::string> policy_names() { return Policies::names(); }

std::string device_fault(int device) {
  try {
    const OnDevice on_device(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, blend<Mip>));
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace aag
