#pragma once

#include <array>

#include "schedule/accesses.h"

namespace tremula {

/// A dot instruction reads *words*, each of two terms. The sum is cut into *slabs* of this many
/// terms: those of one tile of the reduced axes, filled up with zeros.
inline constexpr int64_t kSlabTerms = 32;
inline constexpr int64_t kSlabWords = kSlabTerms / 2;

/// Where a factor lies once it is packed for a dot instruction, counted in words. A tile's panel
/// has slab after slab. A slab of the rows' factor is [row][word], and one of the lanes' factor is
/// [vector][word][lane].
struct DotLayout {
  DotLayout(const Expr& load, int own_axis, const Schedule& schedule);

  const Expr* load;
  int own_axis;           // the one of the tile's two that it has
  std::vector<int> axes;  // its kept ones, and all that are reduced
  Dims strides;           // to the next tile, or the next slab
  int64_t slab_words;
  int64_t words;
};

/// Those of the rows' factor and of the lanes'.
std::array<DotLayout, 2> dot_layouts(const Kernel& kernel, const Schedule& schedule);

/// Gives the schedule a tile of dot instructions, if that takes fewer cycles than `to_beat`.
/// Returns the cycles of its arithmetic.
std::optional<double> choose_dot_tile(const Accesses& accesses,
                                      std::span<const Accesses::Access> factors,
                                      const Target& target, double to_beat, Schedule& schedule);

}  // namespace tremula
