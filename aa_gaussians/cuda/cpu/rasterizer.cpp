// The CPU rasterizer's passes.
#include "cpu/blend.h"
#include "cpu/blend_sorted.h"
#include "cpu/cull.h"
#include "cpu/features.h"
#include "cpu/gradients.h"
#include "cpu/project.h"
#include "cpu/sort.h"
#include "methods/all.h"

namespace aag {
namespace {

template <class Method>
using Order = std::conditional_t<Method::kSortsPixels, PixelOrder<Method>, ListOrder<Method>>;

constexpr uint32_t kMostPrefetched = 1024;

template <class Method>
void tile_forward(Frame& frame, int index, int worker_index) {
  Worker& worker = frame.workers[worker_index];
  const Tile tile(frame, index);
  TileRecord& record = frame.records[index] = {0, 0, worker_index, worker.order_count};
  PixelValue values[kCells];
  if (frame.output.shrink == 1) tile.prefetch(frame.output.image);
  if (tile.size) {
    // While they are sorted. A long list is mostly hidden, and would not stay in the cache.
    if (tile.size <= kMostPrefetched) tile.prefetch_splats(0, tile.size);
    sort_entries(&frame.entries[frame.begin(index)], tile.size, worker);
    record.reached = Order<Method>::forward(tile, worker, values);
  }
  store_tile(tile, values);
  if (frame.output.features.channels) {
    TileFeatures(tile, record.reached, frame.output.features, worker).blend(worker.weights.data());
  }
  if (!frame.output.keep) worker.order_count = 0;
}

template <bool kFull>
using TileBackward = void (*)(const Tile&, const TileRecord&, const PixelGradient<kFull>*, Real*,
                              Worker&, Row*);

template <bool kFull>
void tile_backward(Frame& frame, int index, Worker& worker, const Image& image,
                   const Image& gradient, const Sink& sink, TileBackward<kFull> unblend) {
  const Tile tile(frame, index);
  const TileRecord& record = frame.records[index];
  uint32_t* sum_of = frame.sum_of.data() + frame.begin(index);
  std::fill_n(sum_of, tile.size, 0);
  if (record.reached == 0) return;
  tile.prefetch(image), tile.prefetch(gradient);
  for (uint32_t rank = 0; rank < record.reached; ++rank) {
    if (rank < kMostPrefetched) tile.prefetch_splats(rank, rank + 1);
    sum_of[tile.entries[rank].key] = tile.cells[rank] ? record.first_sum + rank : 0;
  }
  PixelGradient<kFull> gradients[kCells];
  for (int i = 0; i < kCells; ++i) {
    gradients[i] = {tile.cell(i).load(image), tile.cell(i).load(gradient), frame.view};
  }
  Row* sums = frame.sums.data() + record.first_sum;
  const size_t feature_rows = divide_up(sink.features.channels, kRowFloats);
  if (feature_rows == 0) return unblend(tile, record, gradients, nullptr, worker, sums);

  TileFeatures features(tile, record.reached, sink.features, worker);
  Real totals[kCells];
  Real* worths = features.worths(sink.d_features.image, totals);
  for (int i = 0; i < kCells; ++i) gradients[i].total += totals[i];
  unblend(tile, record, gradients, worths, worker, sums);
  features.sum_gradients(worths, frame.feature_sums.data() + record.first_sum * feature_rows);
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
    for (Worker& worker : frame_.workers) worker.order_count = 0;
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
    frame_.feature_sums.reserve(size_t(rows) * divide_up(sink.features.channels, kRowFloats));
    frame_.sum_of.reserve(entries);
    std::vector<ViewTotals> totals(frame_.chunks.size());
    const bool full = gradient.alpha != nullptr;
    with_method(frame_.view.policy, [&](auto method) {
      using Method = decltype(method);
      const auto unblend_tiles = [&](auto unblend) {
        for_each_tile([&](int tile, int worker) {
          tile_backward(frame_, tile, frame_.workers[worker], image, gradient, sink, unblend);
        });
      };
      if (full) unblend_tiles(Order<Method>::template backward<true>);
      else unblend_tiles(Order<Method>::template backward<false>);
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
