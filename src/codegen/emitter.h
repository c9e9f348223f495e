#pragma once

#include <llvm/IR/IRBuilder.h>

#include <functional>
#include <map>

#include "ir/functions.h"

namespace tremula {

using Reg = llvm::Value*;  // a scalar or a vector
using Regs = std::vector<Reg>;

/// LLVM's builder, with structured control flow and the IR's element types.
///
/// In registers, bool is i1 and the half types are float32 values that they can hold exactly.
class Emitter : public llvm::IRBuilder<> {
 public:
  using llvm::IRBuilder<>::IRBuilder;

  /// Of the processor, which may differ from what the schedule was made for.
  bool has_avx512 = false;
  bool has_masks = true;  // for loads and stores
  /// The function that has been emitted for each repair of the kernel.
  std::map<const void*, llvm::Function*> repairs;

  llvm::Type* register_type(DType dtype, int lanes = 1);
  llvm::Type* memory_type(DType dtype, int lanes = 1);
  static int lanes_of(Reg value);
  static llvm::Type* with_lanes(llvm::Type* element, int lanes);

  Reg constant(Scalar value, DType dtype, int lanes = 1);
  Reg index(int64_t value) { return getInt64(value); }
  Reg plus(Reg index, int64_t offset);
  Reg smaller(Reg a, Reg b);
  /// Leaves a vector as it is.
  Reg splat(Reg value, int lanes);
  Reg lane_numbers(llvm::Type* element, int lanes);
  /// True in the lanes below `count`; null if that is known to be all of them.
  Reg first_lanes(Reg count, int lanes);
  /// Lanes that are off read as zero. Without masks, a tail is a few shorter loads or stores.
  Reg masked_load(llvm::Type* type, Reg address, llvm::Align align, Reg mask);
  void masked_store(Reg value, Reg address, llvm::Align align, Reg mask);

  /// Of as many vectors as each has lanes.
  Regs transposed(Regs rows);

  void prefetch(Reg address, int cache_level);
  Reg from_memory(Reg stored, DType dtype);
  Reg to_memory(Reg value, DType dtype);
  /// Cache-line aligned: in the function's frame or, if it is large, in its thread's scratch
  /// memory.
  Reg local_space(int64_t bytes);
  void set_scratch(Reg scratch) { scratch_ = scratch; }

  llvm::BasicBlock* new_block();
  using LoopBody = std::function<Regs(Reg counter, Regs carried)>;
  /// Runs at least once. A single iteration with constant bounds gets no loop.
  Regs loop(Reg begin, Reg end, int64_t step, Regs carried, const LoopBody& body);
  void loop(Reg begin, Reg end, int64_t step, const std::function<void(Reg)>& body);
  /// Runs at least once, and until its counter reaches `end`. The counter is the last carried
  /// value, so the body chooses each step.
  Regs loop_until(Reg end, Regs carried, const std::function<Regs(Regs)>& body);
  Regs branch(Reg condition, const std::function<Regs()>& then,
              const std::function<Regs()>& otherwise);
  void when(
      Reg condition, const std::function<void()>& then,
      const std::function<void()>& otherwise = [] {});

 private:
  std::optional<int> plain_lanes(Reg mask) const;

  Reg scratch_ = nullptr;
  int64_t scratch_used_ = 0;
};

}  // namespace tremula
