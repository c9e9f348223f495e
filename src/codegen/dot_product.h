#pragma once

#include "codegen/evaluator.h"
#include "schedule/dot_tile.h"

namespace tremula {

/// Emits a product whose schedule has a dot instruction: the packing of its factors, and its tiles.
class DotProduct {
 public:
  /// Readies the registers; `finish` hands them back.
  DotProduct(const KernelContext& context, const Schedule& schedule);
  void finish();

  /// Packs the block that starts at `origin`.
  void fill(const Regs& origin);
  /// Reduces that block for one tile, into float32 `sums` whose rows lie `row_stride` apart.
  /// `resumes`, unless null, says whether they hold those of earlier blocks.
  void accumulate(const Regs& origin, const Regs& corner, Reg sums, int64_t row_stride,
                  Reg resumes);

 private:
  struct Factor {
    DotLayout layout;
    Reg memory;
  };
  struct Tile {
    Reg row_panel;
    Reg lane_panel;
    Reg slabs;
    Reg sums;
    int64_t row_stride;
    Reg resumes;
  };

  void copy(const Factor& factor, std::span<const int> axes, const Regs& origin, Regs point,
            Reg place);
  void copy_square(const Factor& factor, const Regs& point, int64_t count, Reg place);
  Reg words_along_sum(const Factor& factor, const Regs& point);
  Reg term_across_sum(const Factor& factor, Regs point, int64_t number);
  void in_vector_registers(const Tile& tile);
  void in_tile_registers(const Tile& tile);
  void configure_tile_registers();

  Reg panel_of(const Factor& factor, const Regs& origin, const Regs& corner);
  Reg length_of_block(int axis, const Regs& origin);
  Reg at(Reg words, Reg offset) { return e_.CreateGEP(e_.getInt32Ty(), words, offset); }
  Reg at(Reg words, int64_t offset) { return at(words, e_.index(offset)); }
  int64_t extent(int axis) const { return context_.kernel.axes[axis].extent; }

  const KernelContext& context_;
  Emitter& e_;
  const Schedule& s_;
  const DotInstruction& dot_;
  int depth_axis_;
  int64_t rows_;
  int64_t vectors_;
  std::vector<Factor> factors_;  // of the rows, and of the lanes
};

}  // namespace tremula
