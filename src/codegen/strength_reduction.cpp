// A kernel's addresses are linear in its loops' counters, so no search is needed. The addresses of
// a loop that differ only by a constant form a stream, whose start is computed before the loop.

#include "codegen/strength_reduction.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/PatternMatch.h>
#include <llvm/Transforms/Utils/Local.h>

#include <algorithm>
#include <map>
#include <vector>

namespace tremula {
namespace {

namespace patterns = llvm::PatternMatch;

// In a loop that keeps sums, so many streams each advance a pointer, since Intel's cores split a
// multiply-add with an indexed operand in two. Elsewhere streams share an index, and its addition.
constexpr size_t kMostPointers = 4;

/// The addresses `base + sum of terms + slope * counter + some constant`, in bytes.
struct Stream {
  llvm::Value* base;
  std::vector<std::pair<llvm::Value*, int64_t>> terms;  // fixed in the loop, with their factors
  int64_t slope = 0;

  bool operator==(const Stream&) const = default;
};

struct Address {
  llvm::GetElementPtrInst* old;
  size_t stream;
  int64_t constant;
};

class LoopReducer {
 public:
  LoopReducer(const llvm::LoopInfo& loops, llvm::Loop& loop, llvm::PHINode& counter, int64_t step)
      : loops_(loops),
        loop_(loop),
        counter_(counter),
        step_(step),
        before_(loop.getLoopPreheader()->getTerminator()),
        b_(before_) {}

  void run() {
    for (llvm::BasicBlock* block : loop_.blocks()) {
      for (llvm::Instruction& instruction : *block) {
        if (auto* address = llvm::dyn_cast<llvm::GetElementPtrInst>(&instruction)) note(*address);
      }
    }
    const bool keeps_sums = !llvm::hasSingleElement(loop_.getHeader()->phis());
    const bool has_pointers = keeps_sums && streams_.size() <= kMostPointers;
    std::vector<llvm::Value*> currents;
    currents.reserve(streams_.size());
    for (const Stream& stream : streams_)
      currents.push_back(has_pointers ? advancing(start_of(stream), stream.slope)
                                      : indexed(stream));
    llvm::SmallVector<llvm::WeakTrackingVH> unused;
    for (const auto& [old, stream, constant] : addresses_) {
      b_.SetInsertPoint(old);
      llvm::Value* current = currents[stream];
      old->replaceAllUsesWith(constant ? b_.CreatePtrAdd(current, b_.getInt64(constant)) : current);
      unused.emplace_back(old);
    }
    llvm::RecursivelyDeleteTriviallyDeadInstructions(unused);
    if (has_pointers && !streams_.empty()) end_by_pointer(currents[0], streams_[0].slope);
  }

 private:
  void note(llvm::GetElementPtrInst& address) {
    Stream stream{address.getPointerOperand()};
    if (address.getNumIndices() != 1 || address.getType()->isVectorTy() ||
        !address.getOperand(1)->getType()->isIntegerTy(64) || !loop_.isLoopInvariant(stream.base))
      return;
    const auto bytes = static_cast<int64_t>(
        address.getModule()->getDataLayout().getTypeAllocSize(address.getSourceElementType()));
    int64_t constant = 0;
    if (!add(address.getOperand(1), bytes, stream, constant) || stream.slope == 0) return;
    const size_t number = std::ranges::find(streams_, stream) - streams_.begin();
    if (number == streams_.size()) streams_.push_back(std::move(stream));
    addresses_.push_back({&address, number, constant});
  }

  /// Adds `factor * value` to the stream and the constant. False if it is not linear.
  bool add(llvm::Value* value, int64_t factor, Stream& stream, int64_t& constant) const {
    using namespace patterns;
    llvm::Value* x = nullptr;
    llvm::Value* y = nullptr;
    llvm::ConstantInt* number = nullptr;
    if (value == &counter_) {
      stream.slope += factor;
    } else if (match(value, m_ConstantInt(number))) {
      constant += factor * number->getSExtValue();
    } else if (match(value, m_c_Add(m_Value(x), m_ConstantInt(number)))) {
      return add(x, factor, stream, constant) && add(number, factor, stream, constant);
    } else if (loop_.isLoopInvariant(value)) {
      stream.terms.emplace_back(value, factor);
    } else if (match(value, m_Add(m_Value(x), m_Value(y)))) {
      return add(x, factor, stream, constant) && add(y, factor, stream, constant);
    } else if (match(value, m_UDiv(m_Specific(&counter_), m_ConstantInt(number)))) {
      const int64_t divisor = number->getSExtValue();
      if (!match(begin(), m_Zero()) || step_ % divisor != 0 || factor % divisor != 0) return false;
      stream.slope += factor / divisor;
    } else {
      return match(value, m_c_Mul(m_Value(x), m_ConstantInt(number))) &&
             add(x, factor * number->getSExtValue(), stream, constant);
    }
    return true;
  }

  llvm::Value* begin() const { return counter_.getIncomingValueForBlock(before_->getParent()); }

  llvm::Value* times(llvm::Value* value, int64_t factor) {
    return factor == 1 ? value : b_.CreateMul(value, b_.getInt64(factor));
  }

  /// Moves a new value out of as many enclosing loops as it can leave.
  llvm::Value* hoisted(llvm::Value* value) const {
    bool has_moved = false;
    llvm::Loop* outer = loop_.getParentLoop();
    while (outer && outer->makeLoopInvariant(value, has_moved)) outer = outer->getParentLoop();
    return value;
  }

  /// Where the stream would be if the counter were zero.
  llvm::Value* start_of(Stream stream) {
    // The terms of outer loops come first, so that their sum can leave the inner ones.
    std::ranges::stable_sort(stream.terms, {}, [&](const auto& term) {
      auto* instruction = llvm::dyn_cast<llvm::Instruction>(term.first);
      return instruction ? loops_.getLoopDepth(instruction->getParent()) : 0;
    });
    b_.SetInsertPoint(before_);
    llvm::Value* start = stream.base;
    for (const auto& [value, factor] : stream.terms)
      start = hoisted(b_.CreatePtrAdd(start, times(value, factor)));
    return start;
  }

  /// `start + slope * counter`, for a pointer or an integer, as a new variable of the loop.
  llvm::Value* advancing(llvm::Value* start, int64_t slope) {
    auto moved = [&](llvm::Value* from, llvm::Value* by) {
      return from->getType()->isPointerTy() ? b_.CreatePtrAdd(from, by) : b_.CreateAdd(from, by);
    };
    b_.SetInsertPoint(before_);
    llvm::Value* first = moved(start, times(begin(), slope));
    b_.SetInsertPoint(&counter_);
    llvm::PHINode* current = b_.CreatePHI(start->getType(), 2);
    llvm::Instruction* branch = loop_.getLoopLatch()->getTerminator();
    b_.SetInsertPoint(branch);
    current->addIncoming(first, before_->getParent());
    current->addIncoming(moved(current, b_.getInt64(slope * step_)), branch->getParent());
    return current;
  }

  llvm::Value* indexed(const Stream& stream) {
    llvm::Value* start = start_of(stream);
    const bool is_scale = stream.slope > 0 && 8 % stream.slope == 0;  // which addressing applies
    if (!is_scale && std::ranges::count(streams_, stream.slope, &Stream::slope) == 1)
      return advancing(start, stream.slope);
    llvm::Value*& offset = offsets_[stream.slope];
    if (!offset && !is_scale) offset = advancing(b_.getInt64(0), stream.slope);
    b_.SetInsertPoint(loop_.getHeader()->getFirstInsertionPt());
    return b_.CreatePtrAdd(start, is_scale ? times(&counter_, stream.slope) : offset);
  }

  /// If the counter only ends the loop now, a pointer can do that instead.
  void end_by_pointer(llvm::Value* pointer, int64_t slope) {
    llvm::BasicBlock* latch = loop_.getLoopLatch();
    llvm::Value* next = counter_.getIncomingValueForBlock(latch);
    auto* branch = llvm::cast<llvm::BranchInst>(latch->getTerminator());
    if (slope < 0 || !counter_.hasOneUse() || !next->hasNUses(2) || !branch->isConditional())
      return;
    auto* test = llvm::dyn_cast<llvm::ICmpInst>(branch->getCondition());
    if (!test || test->getPredicate() != llvm::ICmpInst::ICMP_SLT || test->getOperand(0) != next ||
        !test->hasOneUse() || !loop_.isLoopInvariant(test->getOperand(1)))
      return;
    llvm::Value* start = start_of(streams_[0]);
    llvm::Value* end = b_.CreatePtrAdd(start, times(test->getOperand(1), slope));
    b_.SetInsertPoint(branch);
    // The comparison is signed, since a guarded address may lie below zero.
    branch->setCondition(
        b_.CreateICmpSLT(llvm::cast<llvm::PHINode>(pointer)->getIncomingValueForBlock(latch), end));
    test->eraseFromParent();
    llvm::RecursivelyDeleteDeadPHINode(&counter_);
  }

  const llvm::LoopInfo& loops_;
  llvm::Loop& loop_;
  llvm::PHINode& counter_;
  int64_t step_;
  llvm::Instruction* before_;  // the branch into the loop
  llvm::IRBuilder<> b_;
  std::vector<Stream> streams_;
  std::vector<Address> addresses_;
  std::map<int64_t, llvm::Value*> offsets_;  // by slope
};

}  // namespace

void reduce_strength(const llvm::LoopInfo& loops) {
  using namespace patterns;
  for (llvm::Loop* loop : loops.getLoopsInPreorder()) {
    if (!loop->isInnermost() || !loop->getLoopPreheader() || !loop->getLoopLatch()) continue;
    for (llvm::PHINode& phi : loop->getHeader()->phis()) {
      llvm::ConstantInt* step = nullptr;
      if (!phi.getType()->isIntegerTy(64) ||
          !match(phi.getIncomingValueForBlock(loop->getLoopLatch()),
                 m_Add(m_Specific(&phi), m_ConstantInt(step))))
        continue;
      LoopReducer(loops, *loop, phi, step->getSExtValue()).run();
      break;
    }
  }
}

}  // namespace tremula
