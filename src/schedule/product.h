#pragma once

#include "schedule/accesses.h"

// The steps that schedule a product share this. contractions.cpp takes them in order.

namespace tremula {

/// A kernel whose one reduction is a sum of products of two loads, and its schedule so far.
struct Product {
  using Access = Accesses::Access;

  int64_t extent(int axis) const { return kernel.axes[axis].extent; }
  Dims extents() const;
  int64_t pieces(const Dims& block, int axis) const { return ceil_div(extent(axis), block[axis]); }
  double elements_of(const Access& access) const;
  /// How many register tiles read each of the factor's elements.
  double readers_of(const Access& factor) const;

  bool is_fixed(const Access& factor) const { return kernel.exprs[factor.load].is_fixed; }
  bool is_packable_factor(const Access& access) const;
  const Schedule::Pack* pack_of(const Access& access) const;
  bool is_packed_by_block(const Access& access) const;
  /// In bytes, as the tiles read it.
  double footprint(const Access& factor, const Dims& sizes) const;

  /// Some of the ways to cut an axis into equal blocks of whole tiles, from the smallest.
  std::vector<int64_t> block_sizes(int axis) const;
  /// The share of all points that the busiest thread has with such blocks.
  double busiest_share(const Dims& block) const;
  bool fits_scratch(const Dims& block) const;

  const Accesses& accesses;
  const Kernel& kernel;
  const Target& target;
  const Costs& costs;
  std::vector<Access> factors;
  int sum_bytes;
  Schedule s;
  double cycles = 0;  // of the arithmetic, on one core
};

/// Whether it has no quotient and no index from data.
bool is_plain(const Index& index);

/// Short blocks of the sum, whose operands stay in the first level of cache. It drops the packs if
/// they do not fit, and is false if it cannot do without them.
bool choose_blocks(Product& product);
/// Blocks for a product that adds to places which the data decide.
void choose_scattering_blocks(Product& product);

/// Whether it is a matrix product with rows enough to go through one packed block.
bool suits_strips(const Product& product);
/// Long blocks of the sum, which tiles stream from the second level. False if none fits.
bool choose_strips(Product& product);

void choose_prefetches(Product& product);

}  // namespace tremula
