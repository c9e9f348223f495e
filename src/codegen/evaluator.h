#pragma once

#include <map>

#include "codegen/emitter.h"
#include "schedule/schedule.h"

namespace tremula {

/// What all the code of one kernel shares.
struct KernelContext {
  /// Bytes that each step of a reduction asks for, long before they are needed.
  struct Stream {
    int buffer;
    Index index;
    int64_t bytes;
  };

  Emitter& e;
  const Kernel& kernel;
  Dependencies dependencies;
  Regs buffers;
  Regs counters;
  std::vector<bool> written;  // for each buffer
  std::vector<Stream> streams;
};

/// Loads the kernel's buffers and counters. The function's first arguments are a `KernelCode`'s.
KernelContext load_arguments(Emitter& e, llvm::Function& function, const Kernel& kernel);

/// Emits a kernel's expressions around one point, in straight-line code. An expression is emitted
/// once for all the offsets that it cannot tell apart, which is what makes a register tile reuse
/// its loads. It is a vector only if it depends on the lanes' axis.
class Evaluator {
 public:
  Evaluator(const KernelContext& context, Regs point, Schedule::Lanes lanes = {});

  /// Moves to `point + offsets`. Lanes that are false in `mask` touch no memory.
  void move_to(Dims offsets, Reg mask = nullptr);
  /// Supplies an expression's value at the current offsets.
  void bind(int expr, Reg value) { known_[key(expr)] = value; }

  Reg value(int expr);
  /// With all the lanes.
  Reg vector(int expr) { return e_.splat(value(expr), lanes_.count); }
  /// As it is in memory.
  Reg raw_load(int buffer, DType dtype, const Index& index, Reg guard = nullptr);
  void store(const Store& store, Reg value);
  /// In all lanes if it varies and `all_lanes` is set, else in the first.
  Reg position(const Index& index, bool all_lanes);
  Reg address(int buffer, DType dtype, const Index& index, bool all_lanes);
  /// The index may be out of range.
  void prefetch(int buffer, DType dtype, const Index& index, int cache_level);

 private:
  std::pair<int, Dims> key(int expr) const;
  bool varies(AxisSet axes) const { return has(axes, lanes_.axis); }
  Reg compute(const Expr& expr, int lanes);
  Reg atom(const Index::Atom& atom);

  const KernelContext& context_;
  Emitter& e_;
  Regs point_;
  Schedule::Lanes lanes_;
  Dims offsets_;
  Reg mask_ = nullptr;
  std::map<std::pair<int, Dims>, Reg> known_;
};

}  // namespace tremula
