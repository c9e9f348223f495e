#include "codegen/evaluator.h"

#include <llvm/IR/Module.h>

#include <algorithm>

#include "codegen/arithmetic.h"
#include "codegen/repair.h"
#include "ir/error.h"

namespace tremula {
namespace {

using AtomKind = Index::Atom::Kind;

constexpr int kWidestVectorBytes = 16 * 8;

/// Lanes of 32 bits are twice as fast, and divide by constants without leaving the vector unit.
bool fits_32_bits(const Index& index) {
  int64_t reach = std::abs(index.constant());
  for (const auto& [atom, coefficient] : index.terms()) {
    const int64_t most =
        atom.dividend
            ? std::max(-atom.dividend->lowest(), atom.dividend->highest()) / atom.extent + 1
            : atom.extent;
    reach += std::abs(coefficient) * (most + kWidestVectorBytes);
  }
  return reach < (int64_t{1} << 30);
}

/// Memory that a load can read when its guard is false.
Reg harmless_address(Emitter& e) {
  llvm::Module& module = *e.GetInsertBlock()->getModule();
  llvm::Type* type = llvm::ArrayType::get(e.getInt8Ty(), kWidestVectorBytes);
  return module.getOrInsertGlobal("zeros", type, [&] {
    auto* zeros = new llvm::GlobalVariable(module, type, true, llvm::GlobalValue::PrivateLinkage,
                                           llvm::Constant::getNullValue(type), "zeros");
    zeros->setAlignment(llvm::Align(64));
    return zeros;
  });
}

}  // namespace

KernelContext load_arguments(Emitter& e, llvm::Function& function, const Kernel& kernel) {
  KernelContext context{e, kernel, Dependencies(kernel)};
  auto load = [&](llvm::Type* type, int argument, Reg at) {
    return e.CreateLoad(type, e.CreateGEP(type, function.getArg(argument), at));
  };
  auto note = [&](int buffer, const Index& index) {
    while (std::ssize(context.buffers) <= buffer) {
      context.buffers.push_back(
          load(e.getPtrTy(), 0, load(e.getInt32Ty(), 1, e.index(std::ssize(context.buffers)))));
    }
    index.for_each_level([&](const Index& level, int64_t) {
      for (const Index::Term& term : level.terms()) {
        while (term.atom.kind == Index::Atom::Kind::Counter &&
               std::ssize(context.counters) <= term.atom.id) {
          context.counters.push_back(
              load(e.getInt64Ty(), 2, e.index(std::ssize(context.counters))));
        }
      }
    });
  };
  for (const Expr& expr : kernel.exprs) note(expr.buffer, expr.index);
  for (const TermMask& mask : kernel.masks) note(mask.buffer, mask.index);
  for (const Store& store : kernel.stores) note(store.buffer, store.index);
  context.written.resize(context.buffers.size());
  for (const Store& store : kernel.stores) context.written[store.buffer] = true;
  return context;
}

Evaluator::Evaluator(const KernelContext& context, Regs point, Schedule::Lanes lanes)
    : context_(context),
      e_(context.e),
      point_(std::move(point)),
      lanes_(lanes.count > 1 ? lanes : Schedule::Lanes{}),
      offsets_(point_.size()) {}

void Evaluator::move_to(Dims offsets, Reg mask) {
  offsets_ = std::move(offsets);
  mask_ = mask;
}

std::pair<int, Dims> Evaluator::key(int expr) const {
  // Overlapping windows meet the same element at different offsets.
  const Expr& load = context_.kernel.exprs[expr];
  if (load.kind == Expr::Kind::Load && load.arguments.empty() &&
      std::ranges::all_of(load.index.terms(), [](auto& term) { return term.atom.is_loop(); })) {
    int64_t distance = 0;
    for (int a = 0; a < std::ssize(offsets_); ++a)
      distance += load.index.coefficient(a) * offsets_[a];
    return {expr, {distance, varies(context_.dependencies.of(expr)) ? offsets_[lanes_.axis] : 0}};
  }
  Dims relevant = offsets_;
  for (int a = 0; a < std::ssize(relevant); ++a) {
    if (!has(context_.dependencies.of(expr), a)) relevant[a] = 0;
  }
  return {expr, relevant};
}

Reg Evaluator::value(int expr) {
  Reg& known = known_[key(expr)];
  if (!known)
    known = compute(context_.kernel.exprs[expr],
                    varies(context_.dependencies.of(expr)) ? lanes_.count : 1);
  return known;
}

Reg Evaluator::compute(const Expr& expr, int lanes) {
  Regs arguments;
  for (int argument : expr.arguments) arguments.push_back(value(argument));
  switch (expr.kind) {
    case Expr::Kind::Constant: return e_.constant(expr.constant, expr.dtype);
    case Expr::Kind::Position:
      return e_.CreateSExtOrTrunc(position(expr.index, true), e_.register_type(expr.dtype, lanes));
    case Expr::Kind::Inside: {
      Reg at = position(expr.index, true);
      return e_.CreateICmpULT(at, llvm::ConstantInt::get(at->getType(), expr.limit));
    }
    case Expr::Kind::Load: {
      Reg stored =
          raw_load(expr.buffer, expr.dtype, expr.index, arguments.empty() ? nullptr : arguments[0]);
      return e_.splat(e_.from_memory(stored, expr.dtype), lanes);
    }
    case Expr::Kind::Apply:
      for (Reg& argument : arguments) argument = e_.splat(argument, lanes);
      return emit_fn(e_, expr.fn, arguments, context_.kernel.exprs[expr.arguments.back()].dtype,
                     expr.dtype);
    case Expr::Kind::Repair:
      return emit_repair(e_, *expr.repair, e_.splat(arguments[0], lanes),
                         lanes > 1 ? mask_ : nullptr, [&] { return position(expr.index, true); });
    case Expr::Kind::Reduce: break;
  }
  throw InternalError("a reduction is used before it is finished");
}

Reg Evaluator::atom(const Index::Atom& atom) {
  if (atom.kind == AtomKind::Axis) return point_[atom.id];
  if (atom.kind == AtomKind::Counter) return context_.counters[atom.id];
  if (atom.kind == AtomKind::Data) {
    Reg data = value(atom.id);
    const bool has_sign = is_signed(context_.kernel.exprs[atom.id].dtype);
    data = e_.CreateIntCast(data, e_.register_type(DType::I64, Emitter::lanes_of(data)), has_sign);
    data = e_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, data,
                                    llvm::Constant::getNullValue(data->getType()));
    return e_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, data,
                                    llvm::ConstantInt::get(data->getType(), atom.extent - 1));
  }
  // Lifting the dividend above zero lets an unsigned division round down.
  const int64_t lift = ceil_div(std::max<int64_t>(-atom.dividend->lowest(), 0), atom.extent);
  Reg dividend = position(*atom.dividend + lift * atom.extent, true);
  return e_.plus(e_.CreateUDiv(dividend, llvm::ConstantInt::get(dividend->getType(), atom.extent)),
                 -lift);
}

Reg Evaluator::position(const Index& index, bool all_lanes) {
  llvm::Type* lane_type = fits_32_bits(index) ? e_.getInt32Ty() : e_.getInt64Ty();
  llvm::Type* lanes_type = Emitter::with_lanes(lane_type, lanes_.count);
  Reg uniform = nullptr;
  Reg by_lane = nullptr;
  auto add = [&](Reg term, int64_t coefficient) {
    const bool is_vector = Emitter::lanes_of(term) > 1;
    if (is_vector) term = e_.CreateSExtOrTrunc(term, lanes_type);
    if (coefficient != 1)
      term = e_.CreateNSWMul(term, llvm::ConstantInt::getSigned(term->getType(), coefficient));
    Reg& sum = is_vector ? by_lane : uniform;
    sum = sum ? e_.CreateNSWAdd(sum, term) : term;
  };
  // The offsets go into one constant, so that a tile's addresses share their base.
  int64_t constant = index.constant();
  for (const auto& [part, coefficient] : index.terms()) {
    add(atom(part), coefficient);
    if (part.kind != AtomKind::Axis) continue;
    constant += coefficient * offsets_[part.id];
    if (all_lanes && part.id == lanes_.axis)
      add(e_.lane_numbers(lane_type, lanes_.count), coefficient);
  }
  uniform = uniform ? e_.plus(uniform, constant) : e_.index(constant);
  return by_lane ? e_.CreateAdd(by_lane, e_.splat(e_.CreateTrunc(uniform, lane_type), lanes_.count))
                 : uniform;
}

Reg Evaluator::address(int buffer, DType dtype, const Index& index, bool all_lanes) {
  llvm::Type* element = e_.memory_type(dtype);
  if (all_lanes) return e_.CreateGEP(element, context_.buffers[buffer], position(index, true));
  int64_t constant = index.constant();
  for (int a = 0; a < std::ssize(offsets_); ++a) constant += index.coefficient(a) * offsets_[a];
  Reg base = e_.CreateGEP(element, context_.buffers[buffer], position(index - constant, false));
  return e_.CreateGEP(element, base, e_.index(constant));
}

Reg Evaluator::raw_load(int buffer, DType dtype, const Index& index, Reg guard) {
  const llvm::Align align(size_of(dtype));
  const std::optional<int64_t> stride = context_.dependencies.stride(index, lanes_.axis);
  const bool guard_varies = guard && Emitter::lanes_of(guard) > 1;
  const bool uniform = stride == 0 && !guard_varies;
  Reg mask = uniform ? nullptr : mask_;
  if (guard_varies || (guard && !uniform && stride != 1)) {
    guard = e_.splat(guard, lanes_.count);
    mask = mask ? e_.CreateAnd(mask, guard) : guard;
    guard = nullptr;
  }
  llvm::Type* type = e_.memory_type(dtype, uniform ? 1 : lanes_.count);
  Reg zero = llvm::Constant::getNullValue(type);
  if (!uniform && stride != 1) {
    return e_.CreateMaskedGather(type, e_.splat(address(buffer, dtype, index, true), lanes_.count),
                                 align, mask, zero);
  }
  Reg pointer = address(buffer, dtype, index, false);
  if (guard) pointer = e_.CreateSelect(guard, pointer, harmless_address(e_));
  if (mask) return e_.masked_load(type, pointer, align, mask);
  llvm::LoadInst* load = e_.CreateAlignedLoad(type, pointer, align);
  if (!context_.written[buffer]) {
    load->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(e_.getContext(), {}));
  }
  return load;
}

void Evaluator::prefetch(int buffer, DType dtype, const Index& index, int cache_level) {
  e_.prefetch(address(buffer, dtype, index, false), cache_level);
}

void Evaluator::store(const Store& store, Reg value) {
  const DType dtype = context_.kernel.exprs[store.value].dtype;
  if (store.joining != Reducer::Replace) {
    Reg old = e_.from_memory(raw_load(store.buffer, dtype, store.index), dtype);
    value = emit_fn(e_, joining_fn(store.joining), {old, value}, dtype, dtype);
  }
  value = e_.to_memory(value, dtype);
  const llvm::Align align(size_of(dtype));
  if (lanes_.count > 1 && context_.dependencies.stride(store.index, lanes_.axis) != 1) {
    e_.CreateMaskedScatter(value, address(store.buffer, dtype, store.index, true), align, mask_);
  } else if (mask_) {
    e_.masked_store(value, address(store.buffer, dtype, store.index, false), align, mask_);
  } else {
    e_.CreateAlignedStore(value, address(store.buffer, dtype, store.index, false), align);
  }
}

}  // namespace tremula
