#pragma once

#include "codegen/evaluator.h"

namespace tremula {

/// Emits the reductions of one tile, in registers, and keeps their results on the stack until the
/// tile's stores pick them up.
class TileReduction {
 public:
  /// With `whole_block`, all the tiles of a block can wait on the stack at once.
  TileReduction(const KernelContext& context, const Schedule& schedule, bool whole_block);

  /// How far apart on the stack two tiles lie that are neighbours along `axis`.
  int64_t slot_stride(int axis) const { return slot_strides_[axis]; }

  /// Where a product's tile keeps its sums, and how far apart those lie along `axis`.
  Reg sums_in(Reg slot) { return spill_address(sums_[0], slot, e_.index(0)); }
  int64_t sum_stride(int axis) const { return spill_strides_[axis]; }

  bool empty() const { return sums_.empty(); }

  /// Step `i` of the sum is to ask for the address at `requests[i]`.
  void set_requests(Reg requests) { requests_ = requests; }

  /// Reduces the tile of these `sizes` at `point`, over the block of the outermost reduced axis
  /// that starts there. `resumes`, unless null, says whether earlier blocks are in the slot.
  void accumulate(const Regs& point, const Dims& sizes, Reg slot, Reg resumes);
  /// Binds the results for the lanes that start at `within` the tile.
  void bind_results(Evaluator& evaluator, Reg slot, const Regs& within);

 private:
  /// One register's worth of state. ArgMax has two: the largest value, then its position.
  struct Sum {
    int expr;
    DType dtype;
    Reg spill;
  };

  Regs level(size_t depth, Regs point, Regs partial);
  Regs loop_over(size_t depth, const Regs& point, Regs partial);
  void look_ahead(const Regs& point, int steps);
  Regs add_terms(const Regs& point, Regs partial, int64_t lanes_in_use);
  Regs join(const Regs& a, const Regs& b);
  Regs across_lanes(std::vector<Regs> vectors);
  /// `values` has one for each sum at each of the offsets.
  void spill(const Regs& values, const Dims& offsets, Reg slot, Reg resumes);
  Reg spill_address(const Sum& sum, Reg slot, Reg offset);
  std::vector<Dims> tile_offsets() const;
  std::vector<std::pair<int64_t, Dims>> terms_in_order() const;
  const Expr& expr(const Sum& sum) const { return context_.kernel.exprs[sum.expr]; }

  const KernelContext& context_;
  Emitter& e_;
  const Schedule& schedule_;
  bool lanes_are_reduced_;
  std::vector<Sum> sums_;
  Dims spill_strides_;
  Dims slot_strides_;
  // Of the tile in hand:
  Dims sizes_;
  int unroll_ = 1;
  Reg requests_ = nullptr;
  std::vector<Dims> offsets_;  // of each accumulator
};

}  // namespace tremula
