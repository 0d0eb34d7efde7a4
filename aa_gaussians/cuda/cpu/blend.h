// Blends a tile in the order of its entries, forward and backward.
#pragma once

#include "cpu/batch.h"
#include "cpu/terms.h"

namespace aag {

template <class Method>
struct ListOrder {
  using Entries = Batch<Method>;

  // Fills the tile's cells and returns how many entries it reached. With features, the worker gets
  // each fragment's weight.
  static uint32_t forward(const Tile& tile, Worker& worker, PixelValue* values) {
    typename Method::Pixel pixels[kCells];
    find_pixels<Method>(tile, pixels);
    Real transmittances[kCells];
    CellSet open = 0;
    for (int i = 0; i < kCells; ++i) {
      transmittances[i] = tile.cell(i).transmittance();
      open |= CellSet(!tile.cell(i).outside()) << i;
    }
    const bool weighs = tile.frame.output.features.channels != 0;
    size_t weight_count = 0;
    uint32_t reached = 0;
    while (reached < tile.size && open) {
      Entries batch(tile, reached, tile.size);
      CellSet found[Entries::kSize], *cells = tile.cells + reached;
      for (uint32_t i = 0; i < batch.size; i += kLanes) {
        find_cells<Method>(tile, batch.splats() + i, found + i);
      }
      const CellSet forced = tile.frame.view.culling ? 0 : open;
      for (uint32_t i = 0; i < batch.size; ++i) cells[i] = (found[i] & open) | forced;
      const uint32_t fragments = batch.deal(cells);
      Real* weights = nullptr;
      if (weighs) {
        weights = worker.weights.reserve(weight_count + fragments + 1, weight_count) + weight_count;
        weight_count += fragments;
      }
      for (CellSet left = open; left; left &= left - 1) {
        const int cell = first_cell(left);
        Real transmittance = transmittances[cell];
        PixelValue value = values[cell];
        const auto blend = [&](const auto& item, const auto& splat, Real alpha,
                               Real depth) AAG_INLINE {
          const Real weight = pass_through(alpha, transmittance);
          value.add(weight, splat.colour, depth);
          if (!weights) return any(transmittance >= kMinTransmittance);
          weights[item.fragment()] = weight;
          return true;  // features want every fragment that has been numbered
        };
        const CellSet others = ~(CellSet(1) << cell);
        for (size_t i = batch.walk(cell, pixels[cell], blend); i < batch.length(cell); ++i) {
          cells[batch.list(cell)[i].place()] &= others;
        }
        transmittances[cell] = transmittance, values[cell] = value;
        if (!any(transmittance >= kMinTransmittance)) open &= others;
      }
      reached += batch.size;
    }
    return reached;
  }

  // `worths`, if given, adds to each fragment's worth, and is replaced by its weight.
  template <bool kFull>
  static void backward(const Tile& tile, const TileRecord& record,
                       const PixelGradient<kFull>* gradients, Real* worths, Worker& worker,
                       Row* sums) {
    typename Method::Pixel pixels[kCells];
    find_pixels<Method>(tile, pixels);
    Unblending states[kCells];
    for (int i = 0; i < kCells; ++i) states[i] = {tile.cell(i).transmittance(), gradients[i].total};
    FragmentGradient* found = worker.fragments.reserve(Entries::kSize * kCells);
    for (uint32_t first = 0; first < record.reached; first += Entries::kSize) {
      Entries batch(tile, first, record.reached);
      const uint32_t fragments = batch.deal(tile.cells + first);
      for (int cell = 0; cell < kCells; ++cell) {
        const PixelGradient<kFull> gradient = gradients[cell];
        Unblending state = states[cell];
        batch.walk(cell, pixels[cell],
                   [&](const auto& item, const auto& splat, Real alpha, Real depth) AAG_INLINE {
                     Real worth = gradient.worth(splat.colour, depth);
                     if (kFull && worths) worth += worths[item.fragment()];
                     found[item.fragment()] = state.after(alpha, worth);
                     return true;
                   });
        states[cell] = state;
      }
      sum_terms<Method>(batch.splats(), tile.cells + first, batch.size, pixels, gradients, found,
                        sums + first);
      for (uint32_t i = 0; kFull && worths && i < fragments; ++i) *worths++ = found[i].weight;
    }
  }
};

}  // namespace aag
