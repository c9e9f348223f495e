// A repair seldom runs, so it is a plain scalar loop, which compiles quickly. It stops at the first
// NaN, so a model that has diverged, and is NaN throughout, takes one term for each result.

#include "codegen/repair.h"

#include <llvm/IR/CFG.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>

#include "codegen/evaluator.h"
#include "schedule/accesses.h"

namespace tremula {
namespace {

constexpr int kSharedArguments = 3;  // a `KernelCode`'s table, buffers and counters

Reg is_spoiled(Emitter& e, Reg value) {
  Reg difference = e.CreateFSub(value, value);
  return e.CreateFCmpUNO(difference, difference);
}

/// Adds up the terms at one point, in double precision.
class SumEmitter {
 public:
  SumEmitter(const KernelContext& context, Reg point)
      : context_(context),
        e_(context.e),
        kernel_(context.kernel),
        order_(Accesses(kernel_, Costs{}).by_stride(true)),
        point_(kernel_.rank(), point),
        done_(e_.new_block()) {}

  Reg emit() {
    Reg sum = add_terms(0, llvm::ConstantFP::getZero(e_.getDoubleTy()));
    llvm::BasicBlock* after_all = e_.GetInsertBlock();
    e_.CreateBr(done_);
    e_.SetInsertPoint(done_);
    llvm::PHINode* result = e_.CreatePHI(e_.getDoubleTy(), 2);
    for (llvm::BasicBlock* from : llvm::predecessors(done_))
      result->addIncoming(from == after_all ? sum : llvm::ConstantFP::getNaN(sum->getType()), from);
    return result;
  }

 private:
  Reg add_terms(size_t depth, Reg sum) {
    if (depth == order_.size()) return add_term(sum);
    const int axis = order_[depth];
    return e_.loop(e_.index(0), e_.index(kernel_.axes[axis].extent), 1, {sum},
                   [&](Reg counter, Regs sums) {
                     point_[axis] = counter;
                     return Regs{add_terms(depth + 1, sums[0])};
                   })[0];
  }

  Reg add_term(Reg sum) {
    Evaluator evaluator(context_, point_);
    Reg counts = e_.getTrue();
    for (int guard : kernel_.guards) counts = e_.CreateAnd(evaluator.value(guard), counts);
    auto with_term = [&] {
      Reg term = evaluator.value(kernel_.exprs.back().arguments[0]);
      Reg next = e_.CreateFAdd(sum, e_.CreateFPCast(term, sum->getType()));
      llvm::BasicBlock* goes_on = e_.new_block();
      e_.CreateCondBr(e_.CreateFCmpUNO(next, next), done_, goes_on);
      e_.SetInsertPoint(goes_on);
      return Regs{next};
    };
    return e_.branch(counts, with_term, [&] { return Regs{sum}; })[0];
  }

  const KernelContext& context_;
  Emitter& e_;
  const Kernel& kernel_;
  std::vector<int> order_;
  Regs point_;
  llvm::BasicBlock* done_;
};

/// Its further arguments are an array of values, one of their points, and the length of both.
llvm::Function* emit_function(const Emitter& caller, const Kernel& repair) {
  Emitter e(caller.getContext());
  e.has_avx512 = caller.has_avx512;
  e.has_masks = caller.has_masks;
  llvm::Type* pointer = e.getPtrTy();
  auto* type = llvm::FunctionType::get(
      e.getVoidTy(), {pointer, pointer, pointer, pointer, pointer, e.getInt64Ty()}, false);
  auto* function = llvm::Function::Create(type, llvm::Function::PrivateLinkage, "repair",
                                          caller.GetInsertBlock()->getModule());
  function->setDoesNotThrow();
  function->addFnAttr(llvm::Attribute::Cold);
  e.SetInsertPoint(llvm::BasicBlock::Create(e.getContext(), "", function));
  const KernelContext context = load_arguments(e, *function, repair);
  Reg values = function->getArg(kSharedArguments);
  Reg points = function->getArg(kSharedArguments + 1);
  llvm::Type* element = e.register_type(repair.exprs.back().dtype);
  e.loop(e.index(0), function->getArg(kSharedArguments + 2), 1, [&](Reg lane) {
    Reg address = e.CreateGEP(element, values, lane);
    e.when(is_spoiled(e, e.CreateLoad(element, address)), [&] {
      Reg point = e.CreateLoad(e.getInt64Ty(), e.CreateGEP(e.getInt64Ty(), points, lane));
      e.CreateStore(e.CreateFPCast(SumEmitter(context, point).emit(), element), address);
    });
  });
  e.CreateRetVoid();
  return function;
}

Reg call_function(Emitter& e, const Kernel& repair, Reg fast, Reg points) {
  llvm::Function*& function = e.repairs[&repair];
  if (!function) function = emit_function(e, repair);
  const int lanes = Emitter::lanes_of(fast);
  auto in_memory = [&](Reg value) {
    Reg space = e.local_space(lanes * size_of(DType::I64));
    e.CreateAlignedStore(value, space, llvm::Align(64));
    return space;
  };
  Reg values = in_memory(fast);
  points = e.CreateSExt(e.splat(points, lanes), e.register_type(DType::I64, lanes));
  llvm::Function& kernel = *e.GetInsertBlock()->getParent();
  e.CreateCall(function, {kernel.getArg(0), kernel.getArg(1), kernel.getArg(2), values,
                          in_memory(points), e.index(lanes)});
  return e.CreateAlignedLoad(fast->getType(), values, llvm::Align(64));
}

}  // namespace

Reg emit_repair(Emitter& e, const Kernel& repair, Reg fast, Reg mask,
                const std::function<Reg()>& emit_points) {
  if (mask) fast = e.CreateSelect(mask, fast, llvm::Constant::getNullValue(fast->getType()));
  Reg spoiled = is_spoiled(e, fast);
  if (Emitter::lanes_of(fast) > 1) spoiled = e.CreateOrReduce(spoiled);
  llvm::BasicBlock* before = e.GetInsertBlock();
  llvm::BasicBlock* slow = e.new_block();
  llvm::BasicBlock* after = e.new_block();
  e.CreateCondBr(spoiled, slow, after,
                 llvm::MDBuilder(e.getContext()).createUnlikelyBranchWeights());
  e.SetInsertPoint(slow);
  Reg repaired = call_function(e, repair, fast, emit_points());
  e.CreateBr(after);
  e.SetInsertPoint(after);
  llvm::PHINode* result = e.CreatePHI(fast->getType(), 2);
  result->addIncoming(fast, before);
  result->addIncoming(repaired, slow);
  return result;
}

}  // namespace tremula
