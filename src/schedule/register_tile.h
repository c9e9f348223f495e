#pragma once

#include <compare>
#include <vector>

#include "target/target.h"

namespace tremula {

/// One loop of `result[..] += lhs[..] * rhs[..]`.
struct ContractionAxis {
  int64_t extent = 1;
  bool in_lhs = false;
  bool in_rhs = false;
  bool reduced = false;
  bool guarded = false;    // decides whether a term counts, so a tile cannot span it
  bool far_apart = false;  // each step is in another cache line of the operand that is broadcast

  auto operator<=>(const ContractionAxis&) const = default;
};

/// The block of results that is accumulated in registers.
struct RegisterTile {
  std::vector<int64_t> sizes;  // along each axis
  double cycles = 0;           // estimated, for the whole contraction on one core
};

/// The fastest tile whose vector lanes run along `vector_axis`, or that has none if that is -1.
/// An operand that has the axis is loaded in vectors; the other is broadcast. If the axis is
/// reduced, the lanes are added up at the end.
RegisterTile best_register_tile(const std::vector<ContractionAxis>& axes, int vector_axis,
                                int lanes, const Target& target);

}  // namespace tremula
