// Blends each pixel of a tile in its own order of depth, forward and backward.
//
// The hierarchy: entries are sorted by their depth in the tile, then by that in a block
// (block_lists.h), and what is still out of order in a pixel is corrected (layers.h).
#pragma once

#include "cpu/block_lists.h"
#include "cpu/layers.h"
#include "cpu/terms.h"

namespace aag {

// A tile's order is recorded as, for each block: how much of its list each of its cells used, and
// then as much of the list as any did. Calls visit(cell, list, count).
template <class Visit>
AAG_FN void for_each_cell_order(const uint32_t* order, Visit visit) {
  for (int block = 0; block < kBlocks; ++block) {
    const uint32_t* list = order + kCellsPerBlock;
    for (int row = 0; row < kCellsPerBlock; ++row) {
      if (order[row]) visit(cell_of(block, row), list, order[row]);
    }
    order = list + *std::max_element(order, list);
  }
}

template <class Method>
struct PixelOrder {
  // As ListOrder's. It also adds the tile's order to the worker's.
  static uint32_t forward(const Tile& tile, Worker& worker, PixelValue* values) {
    const Output& output = tile.frame.output;
    const size_t first_order = worker.order_count;
    BlockLists<Method> lists(tile, worker);
    size_t weight_count = 0;
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t counts[kCellsPerBlock] = {};
      const uint32_t* list = lists.list(block);
      for (int row = 0; row < kCellsPerBlock; ++row) {
        const int cell = cell_of(block, row);
        if (tile.cell(cell).outside()) continue;
        Layers<Method> layers(tile.cell(cell), tile.frame.view, worker, lists.splats());
        uint32_t count = 0;
        while (layers.open()) {
          const uint32_t size =
              std::min<uint32_t>(lists.settled_beyond(block, count) - count, kGroup);
          if (size == 0) break;
          layers.add_group(list + count, size);
          count += size;
        }
        counts[row] = count;
        PixelValue value;
        Real* weights = nullptr;
        if (output.features.channels) {
          weights =
              worker.listed_weights.reserve(weight_count + count + 1, weight_count) + weight_count;
          weight_count += count;
        }
        for (uint32_t i = 0; i < count; ++i) {
          const auto& splat = splat_in<Method>(lists.splats()[list[i]]);
          const Real weight = layers.weight_of(layers[i]);
          value.add(weight, splat.colour, Method::depth_at(splat, layers[i].order));
          if (weights) weights[i] = weight;
        }
        values[cell] = value;
      }
      if (output.keep || output.features.channels) record(counts, list, worker);
    }
    if (worker.order_count != first_order) {
      index_fragments(tile, lists.dealt(), worker.orders.data() + first_order, worker);
    }
    return lists.dealt();
  }

  template <bool kFull>
  static void backward(const Tile& tile, const TileRecord& record,
                       const PixelGradient<kFull>* gradients, Real* worths, Worker& worker,
                       Row* sums) {
    Row* splats = worker.splats.reserve(record.reached);
    for (uint32_t rank = 0; rank < record.reached; ++rank) {
      __builtin_prefetch(&tile.splat(rank + 32));
      splats[rank] = tile.splat(rank);
    }
    const FragmentIndex index(tile, record.reached, worker);
    FragmentGradient* found = worker.fragments.reserve(index.size());
    const uint32_t* order = tile.frame.workers[record.worker].orders.data() + record.first_order;
    for_each_cell_order(order, [&](int cell, const uint32_t* list, uint32_t count) AAG_INLINE {
      Layers<Method> layers(tile.cell(cell), tile.frame.view, worker, splats);
      for (uint32_t i = 0; i < count; i += kGroup) {
        layers.add_group(list + i, std::min<uint32_t>(count - i, kGroup));
      }
      const PixelGradient<kFull> gradient = gradients[cell];
      Real total = 0.f;
      for (uint32_t first = 0; first < count; first += kGroup) {
        for (uint32_t i = first; i < first + kGroup; ++i) {
          Layer& layer = layers[i];
          const uint32_t rank = list[std::min(i, count - 1)];
          const auto& splat = splat_in<Method>(splats[rank]);
          Real worth = gradient.worth(splat.colour, Method::depth_at(splat, layer.order));
          if (kFull && worths) worth += worths[index(rank, cell)];
          layer.own = layers.weight_of(layer) * worth;
        }
        total = layers.sum_group(first / kGroup, total);
      }
      for (uint32_t i = 0; i < count; ++i) {
        const Layer& layer = layers[i];
        const Real behind = total - layer.earlier - layer.own;
        found[index(list[i], cell)] =
            fragment_gradient(layer.alpha, layers.weight_of(layer), layer.own, behind);
      }
    });
    typename Method::Pixel pixels[kCells];
    find_pixels<Method>(tile, pixels);
    sum_terms<Method>(splats, tile.cells, record.reached, pixels, gradients, found, sums);
    for (uint32_t i = 0; kFull && worths && i < index.size(); ++i) worths[i] = found[i].weight;
  }

 private:
  static void record(const uint32_t* counts, const uint32_t* list, Worker& worker) {
    const uint32_t longest = *std::max_element(counts, counts + kCellsPerBlock);
    const size_t end = worker.order_count + kCellsPerBlock + longest;
    uint32_t* to = worker.orders.reserve(end, worker.order_count) + worker.order_count;
    std::copy_n(list, longest, std::copy_n(counts, kCellsPerBlock, to));
    worker.order_count = end;
  }

  // Fills the tile's cells, and for features puts the weights in the order of FragmentIndex.
  static void index_fragments(const Tile& tile, uint32_t reached, const uint32_t* order,
                              Worker& worker) {
    std::fill_n(tile.cells, reached, 0);
    for_each_cell_order(order, [&](int cell, const uint32_t* list, uint32_t count) {
      for (uint32_t i = 0; i < count; ++i) tile.cells[list[i]] |= CellSet(1) << cell;
    });
    if (!tile.frame.output.features.channels) return;
    const FragmentIndex index(tile, reached, worker);
    Real* weights = worker.weights.reserve(index.size());
    const Real* listed = worker.listed_weights.data();
    for_each_cell_order(order, [&](int cell, const uint32_t* list, uint32_t count) {
      for (uint32_t i = 0; i < count; ++i) weights[index(list[i], cell)] = *listed++;
    });
  }
};

}  // namespace aag
