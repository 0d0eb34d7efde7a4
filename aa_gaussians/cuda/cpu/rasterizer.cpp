// The CPU rasterizer's passes.
#include <optional>

#include "cpu/blend_sorted.h"
#include "cpu/cull.h"
#include "cpu/features.h"
#include "cpu/gradients.h"
#include "cpu/project.h"
#include "methods/all.h"

namespace aag {
namespace {

template <class Method>
using Order = std::conditional_t<Method::kSortsPixels, PixelOrder<Method>, ListOrder<Method>>;

template <class Method>
void tile_forward(Frame& frame, int tile, int worker_index) {
  const Output& output = frame.output;
  Worker& worker = frame.workers[worker_index];
  const bool empty = frame.size(tile) == 0;
  if (!empty) sort_entries(&frame.entries[frame.begin(tile)], frame.size(tile), worker);
  TileLists<Method> lists(frame, tile, worker);
  worker.weights.reserve(frame.size(tile) + 1);
  TileRecord record = {worker_index, worker.blended_count};
  std::optional<Shrinker> shrinker;
  if (output.shrink > 1) shrinker.emplace(frame, tile);
  for (int index = 0; index < kBlocks && !(empty && shrinker); ++index) {
    const Block block(frame, tile, index);
    if (block.outside()) continue;
    uint32_t& count = record.counts[index];
    const PixelValue value =
        empty ? PixelValue()
              : Order<Method>::forward(lists, index, block, frame.view, worker, count);
    if (shrinker) shrinker->add(index, value);
    else block.store(value.finished(frame.view), output.image);
    if (output.features.channels) {
      BlockFeatures(frame, block, frame.entries.data() + frame.begin(tile), lists.list(index),
                    count, output.features)
          .blend(worker.weights.data());
    }
    if (!output.keep || count == 0) continue;
    uint32_t* blended = worker.blended.reserve(worker.blended_count + count, worker.blended_count);
    std::copy_n(lists.list(index), count, blended + worker.blended_count);
    worker.blended_count += count;
  }
  if (shrinker) shrinker->store();
  record.reached = lists.dealt();
  frame.records[tile] = record;
}

template <class Method, bool kFull>
void tile_backward(Frame& frame, int tile, Worker& worker, const Image& image,
                   const Image& gradient, const Sink& sink) {
  const TileRecord& record = frame.records[tile];
  const Entry* entries = frame.entries.data() + frame.begin(tile);
  Entry* sum_of = frame.sum_of.data() + frame.begin(tile);
  Row *splats = worker.splats.reserve(record.reached), *sums = frame.sums.data() + record.first_sum;
  std::fill_n(sum_of, frame.size(tile), Entry{});
  for (uint32_t rank = 0; rank < record.reached; ++rank) {
    __builtin_prefetch(&frame.splats[entries[std::min(rank + 32, record.reached - 1)].slot]);
    splats[rank] = frame.splats[entries[rank].slot];
    sums[rank] = 0.f;
    sum_of[entries[rank].key] = {record.first_sum + rank, entries[rank].slot};
  }
  const size_t feature_rows = divide_up(sink.features.channels, kLanes);
  Row* feature_sums = frame.feature_sums.data() + record.first_sum * feature_rows;
  std::fill_n(feature_sums, record.reached * feature_rows, 0.f);
  Real* d_channels = worker.channels.reserve(feature_rows * kLanes);
  Real* worths = feature_rows ? worker.weights.reserve(record.reached) : nullptr;
  const uint32_t* list = frame.workers[record.worker].blended.data() + record.first;
  for (int index = 0; index < kBlocks; list += record.counts[index++]) {
    if (record.counts[index] == 0) continue;
    const Block block(frame, tile, index);
    const uint32_t count = record.counts[index];
    PixelGradient<kFull> pixels(block.load(image), block.load(gradient), frame.view);
    const BlockFeatures features(frame, block, entries, list, count, sink.features);
    if (worths) pixels.total += features.worths(sink.d_features.image, d_channels, worths);
    Order<Method>::backward(list, count, block, frame.view, pixels, worths, worker, sums);
    if (worths) features.add_gradients(d_channels, worths, feature_sums);
  }
}

class CpuRasterizer : public Rasterizer {
 public:
  void forward(Context context, const Scene& scene, const View& view,
               const Output& output) override {
    stage(context, "start");
    frame_.view = view, frame_.output = output;
    frame_.tiles_across = divide_up(view.width, kTile);
    frame_.tiles = frame_.tiles_across * divide_up(view.height, kTile);
    frame_.workers.resize(context.threads);
    for (Worker& worker : frame_.workers) worker.blended_count = 0;
    frame_.records.reserve(frame_.tiles);
    cull(frame_, scene, context.threads);
    with_method(view.policy, [&](auto method) {
      using Method = decltype(method);
      project<Method>(frame_, scene, context.threads);
      stage(context, "project");
      for_each_tile([&](int tile, int worker) { tile_forward<Method>(frame_, tile, worker); });
      stage(context, "blend");
    });
  }

  void backward(Context context, const Scene& scene, const Image& image, const Image& gradient,
                const Sink& sink) override {
    uint32_t rows = 1, entries = 0;
    for (int tile = 0; tile < frame_.tiles; ++tile) {
      frame_.records[tile].first_sum = rows;
      rows += frame_.records[tile].reached, entries += frame_.size(tile);
    }
    frame_.sums.reserve(rows);
    frame_.feature_sums.reserve(size_t(rows) * divide_up(sink.features.channels, kLanes));
    frame_.sum_of.reserve(entries);
    std::vector<ViewTotals> totals(frame_.chunks.size());
    const bool full = gradient.alpha != nullptr;
    with_method(frame_.view.policy, [&](auto method) {
      using Method = decltype(method);
      const auto pass = full ? tile_backward<Method, true> : tile_backward<Method, false>;
      for_each_tile([&](int tile, int worker) {
        pass(frame_, tile, frame_.workers[worker], image, gradient, sink);
      });
      stage(context, "blend backward");
      parallel_for(frame_.workers.size(), totals.size(), [&](int chunk, int worker) {
        totals[chunk] =
            chunk_backward<Method>(frame_, scene, sink, full, chunk, frame_.workers[worker]);
      });
      groups_out_of_view_backward(frame_, scene, sink);
      stage(context, "project backward");
    });
    for (int i = 0; sink.view_gradients && i < kViewGradients; ++i) {
      double total = 0;
      for (const ViewTotals& chunk : totals) total += chunk[i];
      sink.view_gradients[i] = total;
    }
  }

  bool fitted() override { return true; }

 private:
  // Tiles are handed out in short runs: neighbours share cache lines of the image, and Gaussians.
  template <class Body>
  void for_each_tile(Body body) {
    const int threads = frame_.workers.size(), heavy = frame_.heavy_tiles;
    const int run = std::clamp((frame_.tiles - heavy) / (64 * threads), 1, 16);
    parallel_for(threads, heavy + divide_up(frame_.tiles - heavy, run), [&](int task, int worker) {
      const int first = task < heavy ? task : heavy + (task - heavy) * run;
      const int end = task < heavy ? task + 1 : std::min(first + run, frame_.tiles);
      for (int i = first; i < end; ++i) body(frame_.schedule[i], worker);
    });
  }

  Frame frame_;
};

}  // namespace

std::vector<std::string> policy_names() { return Policies::names(); }

std::string device_fault(int) { return {}; }

// Its scratch grows inside the worker threads, so it does not come from the allocator.
std::unique_ptr<Rasterizer> make_rasterizer(Allocator) { return std::make_unique<CpuRasterizer>(); }

}  // namespace aag
