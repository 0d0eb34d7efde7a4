// The GPU rasterizer's passes. They only queue work; the host waits nowhere but in `fitted`.
#include <thrust/iterator/transform_iterator.h>
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <utility>

#include "gpu/arena.cuh"
#include "gpu/bin.cuh"
#include "gpu/blend.cuh"
#include "gpu/blend_sorted.cuh"
#include "gpu/project.cuh"
#include "methods/all.h"

namespace aag {
namespace {

using Buffers = cub::DoubleBuffer<uint32_t>;

class GpuRasterizer : public Rasterizer {
 public:
  explicit GpuRasterizer(Allocator allocate) : allocate_(std::move(allocate)) {}

  ~GpuRasterizer() override {
    if (reported_) cudaEventDestroy(reported_);
    if (sizes_) cudaFreeHost(sizes_);
  }

  void forward(Context context, const Scene& scene, const View& view,
               const Output& output) override {
    const OnDevice on_device(context.device);
    if (!sizes_) check(cudaMallocHost(&sizes_, sizeof *sizes_));
    if (!reported_) check(cudaEventCreateWithFlags(&reported_, cudaEventDisableTiming));
    stage(context, "start");
    frame_ = {view, output};
    frame_.tiles_across = divide_up(view.width, kTile);
    frame_.tiles = frame_.tiles_across * divide_up(view.height, kTile);
    frame_.room.entries = entry_guess_.room(kMaxEntries);
    frame_.room.visible = visible_guess_.room(scene.count);
    sums_are_zero_ = true;
    with_method(view.policy, [&](auto method) {
      using Method = decltype(method);
      if (Method::kSortsPixels && (output.keep || output.features.channels)) lay_out_record();
      bin<Method>(context, scene);
      if constexpr (Method::kSortsPixels) {
        launch(context, blend_sorted<Method>, frame_.tiles, kTilePixels, frame_);
        if (recording()) report_sizes(context);
      } else {
        launch(context, blend<Method>, frame_.tiles, kTilePixels, frame_);
      }
      for (int first = 0; first < output.features.channels; first += kChannelsPerPass) {
        launch(context, blend_features<WalkOf<Method>>, frame_.tiles, kTilePixels, frame_, first);
      }
      stage(context, "blend");
    });
  }

  void backward(Context context, const Scene& scene, const Image& image, const Image& gradient,
                const Sink& sink) override {
    const OnDevice on_device(context.device);
    const size_t count = scene.count;
    if (!std::exchange(sums_are_zero_, false)) clear(context, frame_.sums, count * kMaxSums);
    if (sink.view_gradients) clear(context, sink.view_gradients, kViewGradients);
    clear(context, sink.d_features.values, count * sink.d_features.channels);
    const bool full = gradient.alpha != nullptr;
    with_method(frame_.view.policy, [&](auto method) {
      using Method = decltype(method);
      launch(context, full ? blend_backward<Method, true> : blend_backward<Method, false>,
             frame_.tiles, kTilePixels, frame_, image, gradient, sink.features, sink.d_features);
      stage(context, "blend backward");
      launch(context, project_backward<Method>, divide_up(count, kGaussiansPerBlock),
             kGaussiansPerBlock, frame_, scene, sink, full);
      stage(context, "project backward");
    });
  }

  // The sizes left the GPU as soon as they were known, so this waits for no later kernel.
  bool fitted() override {
    if (!reported_) return true;
    check(cudaEventSynchronize(reported_));
    const Sizes sizes = *sizes_;
    if (sizes.entries > kMaxEntries) throw std::length_error(kTooManyEntries);
    entry_guess_.learn(sizes.entries), visible_guess_.learn(sizes.visible);
    if (sizes.pages) page_guess_.learn(sizes.pages);
    return sizes.within(frame_.room);
  }

 private:
  bool recording() const { return frame_.record.lengths != nullptr; }

  void report_sizes(Context context) {
    const cudaStream_t stream = stream_of(context);
    check(cudaMemcpyAsync(sizes_, frame_.sizes, sizeof *sizes_, cudaMemcpyDeviceToHost, stream));
    check(cudaEventRecord(reported_, stream));
  }

  void lay_out_record() {
    const size_t patches = size_t(frame_.tiles) * kWarpsPerTile;
    const size_t pages = frame_.room.pages = page_guess_.room(UINT32_MAX);
    Record& record = frame_.record;
    record_.lay_out([&] {
      record_.take(record.lengths, patches * kWarp), record_.take(record.first, patches);
      record_.take(record.next, pages), record_.take(record.gaussians, pages * kPageRows * kWarp);
    });
  }

  // All that must start a frame as zeros lies in one array, so that one clear serves.
  class Zeroed {
   public:
    Zeroed(int tiles, int count)
        : tiles_(tiles),
          warps_(divide_up(count, kWarp)),
          chunks_(divide_up(warps_, kWarpsPerChunk)) {}

    size_t words() const { return (sizeof(Sizes) + tiles_ * sizeof(uint2)) / 4 + warps_ + chunks_; }

    void place(Frame& frame, uint32_t* words) const {
      frame.sizes = reinterpret_cast<Sizes*>(words);
      frame.ranges = reinterpret_cast<uint2*>(frame.sizes + 1);
      frame.seen = reinterpret_cast<uint32_t*>(frame.ranges + tiles_);
      frame.seen_in_chunk = frame.seen + warps_;
    }

   private:
    const size_t tiles_, warps_, chunks_;
  };

  template <class Method>
  void bin(Context context, const Scene& scene) {
    const cudaStream_t stream = stream_of(context);
    const size_t count = scene.count;
    const int visible = frame_.room.visible, places = frame_.room.entries;
    int tile_bits = 0;
    for (int tiles = frame_.tiles; tiles; tiles >>= 1) ++tile_bits;
    const int depth_bits = Method::kSortsPixels ? 32 - tile_bits : 0;
    Buffers depths, order, keys, entries;
    uint32_t *ends = nullptr, *zeros = nullptr;

    // With no scratch memory, CUB only says how much it needs.
    uint8_t* scratch = nullptr;
    size_t bytes[3] = {};
    const auto sort_gaussians = [&] {
      if (Method::kSortsPixels) return;
      check(cub::DeviceRadixSort::SortPairs(scratch, bytes[0], depths, order, visible, 0, 31,
                                            stream));
    };
    const auto add_up_areas = [&] {
      const auto areas = thrust::make_transform_iterator(order.Current(), AreaOf{frame_.boxes});
      check(cub::DeviceScan::InclusiveSum(scratch, bytes[1], areas, ends, visible, stream));
    };
    const auto sort_entries = [&] {
      check(cub::DeviceRadixSort::SortPairs(scratch, bytes[2], keys, entries, places, 0,
                                            tile_bits + depth_bits, stream));
    };
    sort_gaussians(), add_up_areas(), sort_entries();

    gaussians_.lay_out([&] {
      gaussians_.take(frame_.splats, count * sizeof(SplatOf<Method>) / sizeof(float4));
      gaussians_.take(frame_.boxes, count), gaussians_.take(frame_.depths, count);
      if (frame_.output.keep) gaussians_.take(frame_.sums, count * kMaxSums);
    });
    const Zeroed zeroed(frame_.tiles, scene.count);
    lists_.lay_out([&] {
      lists_.take(zeros, zeroed.words()), lists_.take(ends, visible);
      for (const int half : {0, 1}) {
        lists_.take(depths.d_buffers[half], visible), lists_.take(order.d_buffers[half], visible);
        lists_.take(keys.d_buffers[half], places), lists_.take(entries.d_buffers[half], places);
      }
      lists_.take(scratch, *std::max_element(bytes, bytes + 3));
    });
    zeroed.place(frame_, zeros);
    clear(context, zeros, zeroed.words());

    launch(context, project<Method>, divide_up(count, kGaussiansPerBlock), kGaussiansPerBlock,
           frame_, scene, Frustum(frame_.view));
    if (!recording()) report_sizes(context);
    stage(context, "project");

    launch(context, compact, divide_up(count, kBinThreads), kBinThreads, frame_, count,
           depths.Current(), order.Current());
    sort_gaussians(), add_up_areas();
    const int blocks = divide_up(places, kBinThreads);
    launch(context, list_entries<Method>, blocks, kBinThreads, frame_, order.Current(), ends,
           depth_bits, keys.Current(), entries.Current());
    sort_entries();
    frame_.entries = entries.Current();
    launch(context, find_ranges, blocks, kBinThreads, frame_, keys.Current(), depth_bits);
    stage(context, "sort");
  }

  const Allocator allocate_;
  Arena gaussians_{allocate_, 0}, lists_{allocate_, 1}, record_{allocate_, 2};
  Frame frame_ = {};
  Guess entry_guess_, visible_guess_, page_guess_;
  bool sums_are_zero_ = false;  // projection leaves them so, but only for the first backward pass
  Sizes* sizes_ = nullptr;      // pinned
  cudaEvent_t reported_ = nullptr;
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
