#pragma once

#include "codegen/evaluator.h"
#include "schedule/packing.h"

namespace tremula {

/// Emits the copies of a schedule's packs, and lets the register tiles read from those.
class PackedFactors {
 public:
  PackedFactors(const KernelContext& original, const Schedule& schedule);

  /// For the reductions. In its kernel, the packed factors are loads from the selected panels.
  const KernelContext& context() const { return context_; }
  /// Packs the block that starts at `origin`.
  void fill(const Regs& origin);
  void select_panels(const Regs& origin, const Regs& corner);

 private:
  struct Packed {
    Schedule::Pack pack;
    PackLayout layout;
    Reg memory;
    int buffer;               // for the panel; the next one is for what is prefetched
    int64_t bytes_ahead = 0;  // that each step prefetches
  };

  void add_stream(Packed& packed);
  void aim_stream(const Packed& packed, Reg chunk, const Regs& origin, const Regs& corner);
  void copy(const Packed& packed, std::span<const int> axes, const Regs& origin, Regs point,
            Reg place);
  void copy_rows(const Packed& packed, int axis, const Regs& origin, Regs point, Reg place);
  void panels(const PackLayout& layout, int axis, Reg origin, Reg place,
              const std::function<void(Reg, Reg)>& body);
  /// How much of a run of `size` from `start` lies inside the axis.
  Reg clipped(int axis, Reg start, int64_t size);
  void copy_vectors(const Packed& packed, const Regs& point, Reg place);
  int64_t extent(int axis) const { return kernel_.axes[axis].extent; }

  const KernelContext& original_;
  Emitter& e_;
  const Schedule& s_;
  Kernel kernel_;
  KernelContext context_;
  std::vector<Packed> packs_;
};

}  // namespace tremula
