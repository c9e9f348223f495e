#include "codegen/emitter.h"

#include <llvm/Analysis/VectorUtils.h>

#include <bit>
#include <utility>

#include "ir/error.h"
#include "schedule/schedule.h"

namespace tremula {
namespace {

constexpr int64_t kMostStackBytes = 32 << 10;
constexpr unsigned kPartBits = 128;

}  // namespace

llvm::Type* Emitter::with_lanes(llvm::Type* element, int lanes) {
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

llvm::Type* Emitter::register_type(DType dtype, int lanes) {
  return dtype == DType::Bool ? with_lanes(getInt1Ty(), lanes)
                              : memory_type(arithmetic_type(dtype), lanes);
}

llvm::Type* Emitter::memory_type(DType dtype, int lanes) {
  if (dtype == DType::F32) return with_lanes(getFloatTy(), lanes);
  if (dtype == DType::F64) return with_lanes(getDoubleTy(), lanes);
  return with_lanes(getIntNTy(8 * size_of(dtype)), lanes);
}

int Emitter::lanes_of(Reg value) {
  auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector ? static_cast<int>(vector->getNumElements()) : 1;
}

Reg Emitter::constant(Scalar value, DType dtype, int lanes) {
  llvm::Type* type = register_type(dtype, lanes);
  return is_float(dtype) ? llvm::ConstantFP::get(type, value.real)
                         : llvm::ConstantInt::get(type, value.integer, is_signed(dtype));
}

Reg Emitter::plus(Reg index, int64_t offset) {
  return offset ? CreateNSWAdd(index, llvm::ConstantInt::getSigned(index->getType(), offset))
                : index;
}

Reg Emitter::smaller(Reg a, Reg b) { return CreateSelect(CreateICmpSLT(a, b), a, b); }

Reg Emitter::splat(Reg value, int lanes) {
  return lanes_of(value) == lanes ? value : CreateVectorSplat(lanes, value);
}

Reg Emitter::lane_numbers(llvm::Type* element, int lanes) {
  std::vector<llvm::Constant*> numbers(lanes);
  for (int lane = 0; lane < lanes; ++lane) numbers[lane] = llvm::ConstantInt::get(element, lane);
  return llvm::ConstantVector::get(numbers);
}

Reg Emitter::first_lanes(Reg count, int lanes) {
  auto* known = llvm::dyn_cast<llvm::ConstantInt>(count);
  if (lanes == 1 || (known && known->getSExtValue() >= lanes)) return nullptr;
  return CreateICmpSLT(lane_numbers(getInt32Ty(), lanes),
                       splat(CreateTrunc(count, getInt32Ty()), lanes));
}

/// How many lanes are on, if that is known and they are the first.
std::optional<int> Emitter::plain_lanes(Reg mask) const {
  auto* known = llvm::dyn_cast<llvm::Constant>(mask);
  if (has_masks || !known) return std::nullopt;
  int count = 0;
  for (int lane = 0; lane < lanes_of(mask); ++lane) {
    const llvm::Constant* bit = known->getAggregateElement(lane);
    if (!bit || !llvm::isa<llvm::ConstantInt>(bit) || (bit->isOneValue() && count++ != lane))
      return std::nullopt;
  }
  return count ? std::optional(count) : std::nullopt;
}

Reg Emitter::masked_load(llvm::Type* type, Reg address, llvm::Align align, Reg mask) {
  const std::optional<int> count = plain_lanes(mask);
  Reg vector = llvm::Constant::getNullValue(type);
  if (!count) return CreateMaskedLoad(type, address, align, mask, vector);
  llvm::Type* element = type->getScalarType();
  // In runs of a power of two, since LLVM may widen a load of any other length.
  for (int done = 0, run = 0; done < *count; done += run) {
    run = static_cast<int>(std::bit_floor(static_cast<unsigned>(*count - done)));
    Reg part = CreateAlignedLoad(llvm::FixedVectorType::get(element, run),
                                 CreateGEP(element, address, index(done)), align);
    for (int lane = 0; lane < run; ++lane)
      vector = CreateInsertElement(vector, CreateExtractElement(part, lane), done + lane);
  }
  return vector;
}

void Emitter::masked_store(Reg value, Reg address, llvm::Align align, Reg mask) {
  const std::optional<int> count = plain_lanes(mask);
  if (count) {
    CreateAlignedStore(CreateShuffleVector(value, llvm::createSequentialMask(0, *count, 0)),
                       address, align);
  } else {
    CreateMaskedStore(value, address, align, mask);
  }
}

/// x86 shuffles cheaply only within parts of 128 bits, or whole parts. LLVM searches long for such
/// a form of any other shuffle, so this transposes the small squares first, and then their grid.
Regs Emitter::transposed(Regs rows) {
  const int lanes = lanes_of(rows[0]);
  const int side = std::min<int>(lanes, kPartBits / rows[0]->getType()->getScalarSizeInBits());
  const int parts = lanes / side;
  std::vector<int> low(lanes);
  std::vector<int> high(lanes);
  // In each square, interleaving row i with row i + side/2, log2(side) times over, transposes.
  for (int i = 0; i < lanes; ++i) {
    low[i] = i / side * side + i % side / 2 + i % 2 * lanes;
    high[i] = low[i] + side / 2;
  }
  for (int width = side; width > 1; width /= 2) {
    Regs mixed;
    for (int first = 0; first < lanes; first += side) {
      for (int i = first; i < first + side / 2; ++i) {
        mixed.push_back(CreateShuffleVector(rows[i], rows[i + side / 2], low));
        mixed.push_back(CreateShuffleVector(rows[i], rows[i + side / 2], high));
      }
    }
    rows = mixed;
  }
  // In the grid, so does parting the even squares of two neighbouring rows from the odd ones.
  for (int i = 0; i < lanes; ++i) {
    low[i] = i / side * 2 * side + i % side;
    high[i] = low[i] + side;
  }
  for (int width = parts; width > 1; width /= 2) {
    Regs mixed(lanes);
    for (int i = 0; i < lanes / 2; ++i) {
      mixed[i] = CreateShuffleVector(rows[low[i]], rows[high[i]], low);
      mixed[i + lanes / 2] = CreateShuffleVector(rows[low[i]], rows[high[i]], high);
    }
    rows = mixed;
  }
  return rows;
}

void Emitter::prefetch(Reg address, int cache_level) {
  // A read of data. LLVM counts locality down from 3, for the first level.
  CreateIntrinsic(llvm::Intrinsic::prefetch, {getPtrTy()},
                  {address, getInt32(0), getInt32(4 - cache_level), getInt32(1)});
}

Reg Emitter::from_memory(Reg stored, DType dtype) {
  const int lanes = lanes_of(stored);
  llvm::Type* single = register_type(DType::F32, lanes);
  switch (dtype) {
    case DType::Bool: return CreateIsNotNull(stored);
    case DType::F16:
      return CreateFPExt(CreateBitCast(stored, with_lanes(getHalfTy(), lanes)), single);
    case DType::BF16:
      return CreateBitCast(CreateShl(CreateZExt(stored, register_type(DType::I32, lanes)), 16),
                           single);
    default: return stored;
  }
}

Reg Emitter::to_memory(Reg value, DType dtype) {
  const int lanes = lanes_of(value);
  llvm::Type* type = memory_type(dtype, lanes);
  switch (dtype) {
    case DType::Bool: return CreateZExt(value, type);
    case DType::F16:
      return CreateBitCast(CreateFPTrunc(value, with_lanes(getHalfTy(), lanes)), type);
    case DType::BF16:
      return CreateTrunc(CreateLShr(CreateBitCast(value, register_type(DType::I32, lanes)), 16),
                         type);
    default: return value;
  }
}

Reg Emitter::local_space(int64_t bytes) {
  llvm::BasicBlock& entry = GetInsertBlock()->getParent()->getEntryBlock();
  llvm::IRBuilder<> at_entry(&entry, entry.begin());
  if (bytes > kMostStackBytes) {
    const int64_t offset =
        std::exchange(scratch_used_, scratch_used_ + round_up(bytes, kLineBytes));
    require(scratch_used_ <= kScratchBytes, "a kernel needs too much scratch memory");
    return at_entry.CreateGEP(getInt8Ty(), scratch_, index(offset));
  }
  llvm::AllocaInst* space = at_entry.CreateAlloca(getInt8Ty(), index(bytes));
  space->setAlignment(llvm::Align(64));
  return space;
}

llvm::BasicBlock* Emitter::new_block() {
  return llvm::BasicBlock::Create(getContext(), "", GetInsertBlock()->getParent());
}

Regs Emitter::loop(Reg begin, Reg end, int64_t step, Regs carried, const LoopBody& body) {
  auto* first = llvm::dyn_cast<llvm::ConstantInt>(begin);
  auto* last = llvm::dyn_cast<llvm::ConstantInt>(end);
  if (first && last && last->getSExtValue() - first->getSExtValue() <= step)
    return body(begin, std::move(carried));

  carried.push_back(begin);
  Regs results = loop_until(end, std::move(carried), [&](Regs values) {
    Reg counter = values.back();
    values.pop_back();
    values = body(counter, std::move(values));
    values.push_back(plus(counter, step));
    return values;
  });
  results.pop_back();
  return results;
}

Regs Emitter::loop_until(Reg end, Regs carried, const std::function<Regs(Regs)>& body) {
  llvm::BasicBlock* before = GetInsertBlock();
  llvm::BasicBlock* top = new_block();
  CreateBr(top);
  SetInsertPoint(top);
  auto enter = [&](Reg& value) {
    llvm::PHINode* phi = CreatePHI(value->getType(), 2);
    phi->addIncoming(value, before);
    value = phi;
  };
  enter(carried.back());  // strength reduction looks for the counter first
  std::for_each(carried.begin(), carried.end() - 1, enter);
  Regs results = body(carried);
  for (size_t i = 0; i < carried.size(); ++i)
    llvm::cast<llvm::PHINode>(carried[i])->addIncoming(results[i], GetInsertBlock());
  llvm::BasicBlock* after = new_block();
  CreateCondBr(CreateICmpSLT(results.back(), end), top, after);
  SetInsertPoint(after);
  return results;
}

void Emitter::loop(Reg begin, Reg end, int64_t step, const std::function<void(Reg)>& body) {
  loop(begin, end, step, {}, [&](Reg counter, Regs none) {
    body(counter);
    return none;
  });
}

Regs Emitter::branch(Reg condition, const std::function<Regs()>& then,
                     const std::function<Regs()>& otherwise) {
  if (auto* known = llvm::dyn_cast<llvm::ConstantInt>(condition))
    return known->isOne() ? then() : otherwise();
  llvm::BasicBlock* yes = new_block();
  llvm::BasicBlock* no = new_block();
  llvm::BasicBlock* after = new_block();
  CreateCondBr(condition, yes, no);
  auto arm = [&](llvm::BasicBlock*& block, const std::function<Regs()>& fill) {
    SetInsertPoint(block);
    Regs values = fill();
    block = GetInsertBlock();
    CreateBr(after);
    return values;
  };
  Regs results = arm(yes, then);
  const Regs others = arm(no, otherwise);
  SetInsertPoint(after);
  for (size_t i = 0; i < results.size(); ++i) {
    llvm::PHINode* phi = CreatePHI(results[i]->getType(), 2);
    phi->addIncoming(results[i], yes);
    phi->addIncoming(others[i], no);
    results[i] = phi;
  }
  return results;
}

void Emitter::when(Reg condition, const std::function<void()>& then,
                   const std::function<void()>& otherwise) {
  auto without_values = [](const std::function<void()>& arm) {
    return [&arm] {
      arm();
      return Regs{};
    };
  };
  branch(condition, without_values(then), without_values(otherwise));
}

}  // namespace tremula
