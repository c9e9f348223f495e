#include "codegen/arithmetic.h"

#include <llvm/IR/Module.h>
#include <llvm/IR/PatternMatch.h>

#include "codegen/approximations.h"
#include "ir/error.h"

namespace tremula {
namespace {

namespace intrinsic = llvm::Intrinsic;

Reg whole(Reg like, int64_t value) { return llvm::ConstantInt::getSigned(like->getType(), value); }
Reg real(Reg like, double value) { return llvm::ConstantFP::get(like->getType(), value); }
Reg is_nan(Emitter& e, Reg x) { return e.CreateFCmpUNO(x, x); }
Reg bits_of(Emitter& e, Reg x) {
  return e.CreateBitCast(x, e.register_type(DType::I32, Emitter::lanes_of(x)));
}

/// Adds `nudge` to the bits of a float32, and clears the lowest `dropped`.
Reg truncate_after(Emitter& e, Reg x, Reg nudge, int dropped) {
  Reg bits = e.CreateAnd(e.CreateAdd(bits_of(e, x), nudge), whole(nudge, -(int64_t{1} << dropped)));
  return e.CreateSelect(is_nan(e, x), llvm::ConstantFP::getNaN(x->getType()),
                        e.CreateBitCast(bits, x->getType()));
}

Reg round_to(Emitter& e, Reg x, DType dtype) {
  if (dtype == DType::F16) return e.from_memory(e.to_memory(x, dtype), dtype);
  if (dtype != DType::BF16) return x;
  Reg odd = e.CreateAnd(e.CreateLShr(bits_of(e, x), 16), 1);
  return truncate_after(e, x, e.CreateAdd(odd, whole(odd, 0x7fff)), 16);
}

Reg round_stochastic(Emitter& e, Reg x, Reg bits, DType to) {
  if (to == DType::BF16) return truncate_after(e, x, e.CreateAnd(bits, 0xffff), 16);
  Reg noise = e.CreateAnd(bits, 0x1fff);
  // Below 2^-14 the steps are all 2^-24, so count in 2^-13ths of those.
  Reg size = e.CreateUnaryIntrinsic(intrinsic::fabs, x);
  Reg fine = e.CreateFPToSI(e.CreateFMul(size, real(x, 0x1p37)), bits->getType());
  Reg steps = e.CreateSIToFP(e.CreateLShr(e.CreateAdd(fine, noise), 13), x->getType());
  Reg subnormal = e.CreateCopySign(e.CreateFMul(steps, real(x, 0x1p-24)), x);
  return round_to(e,
                  e.CreateSelect(e.CreateFCmpOLT(size, real(x, 0x1p-14)), subnormal,
                                 truncate_after(e, x, noise, 13)),
                  to);
}

Reg random_bits(Emitter& e, Reg key, Reg counter) {
  auto mix = [&](Reg x) {
    x = e.CreateMul(e.CreateXor(x, e.CreateLShr(x, 16)),
                    llvm::ConstantInt::get(x->getType(), kMixFirst));
    x = e.CreateMul(e.CreateXor(x, e.CreateLShr(x, 15)),
                    llvm::ConstantInt::get(x->getType(), kMixSecond));
    return e.CreateXor(x, e.CreateLShr(x, 16));
  };
  Reg low = e.CreateTrunc(key, counter->getType());
  Reg high = e.CreateTrunc(e.CreateLShr(key, 32), counter->getType());
  return mix(e.CreateXor(mix(e.CreateAdd(counter, low)), high));
}

Reg convert(Emitter& e, Reg x, DType from, DType to) {
  const int lanes = Emitter::lanes_of(x);
  llvm::Type* type = e.register_type(to, lanes);
  if (to == DType::Bool)
    return is_float(from) ? e.CreateFCmpUNE(x, real(x, 0)) : e.CreateIsNotNull(x);
  if (is_float(to)) {
    if (is_float(from)) return round_to(e, e.CreateFPCast(x, type), to);
    return round_to(e, is_signed(from) ? e.CreateSIToFP(x, type) : e.CreateUIToFP(x, type), to);
  }
  if (is_float(from)) {
    // LLVM's own saturating conversion goes lane by lane.
    llvm::Type* wide = e.register_type(DType::I64, lanes);
    Reg fits = e.CreateFCmpOLT(e.CreateUnaryIntrinsic(intrinsic::fabs, x), real(x, 0x1p63));
    Reg whole = e.CreateFPToSI(e.CreateSelect(fits, x, real(x, 0)),
                               from == DType::F16 ? e.register_type(DType::I32, lanes) : wide);
    whole =
        e.CreateSelect(e.CreateFCmpOGE(x, real(x, 0x1p63)),
                       llvm::ConstantInt::getSigned(wide, INT64_MAX), e.CreateSExt(whole, wide));
    x = e.CreateSelect(e.CreateFCmpOLE(x, real(x, -0x1p63)),
                       llvm::ConstantInt::getSigned(wide, INT64_MIN), whole);
  }
  return e.CreateIntCast(x, type, is_signed(from));
}

Reg call_reference(Emitter& e, Fn fn, Reg a, Reg b) {
  llvm::Type* wide = e.getDoubleTy();
  const llvm::FunctionCallee callee =
      e.GetInsertBlock()->getModule()->getOrInsertFunction(reference_symbol(fn), wide, wide, wide);
  auto call = [&](Reg x, Reg y) {
    return e.CreateFPCast(e.CreateCall(callee, {e.CreateFPCast(x, wide), e.CreateFPCast(y, wide)}),
                          x->getType());
  };
  const int lanes = Emitter::lanes_of(a);
  if (lanes == 1) return call(a, b);
  return e.loop(e.index(0), e.index(lanes), 1, {a}, [&](Reg lane, const Regs& result) {
    return Regs{e.CreateInsertElement(
        result[0], call(e.CreateExtractElement(a, lane), e.CreateExtractElement(b, lane)), lane)};
  })[0];
}

Reg float_fn(Emitter& e, Fn fn, Reg a, Reg b) {
  auto unary = [&](intrinsic::ID id) { return e.CreateUnaryIntrinsic(id, a); };
  // The inner select is one instruction, which gives its second operand if either is NaN.
  auto extreme = [&](llvm::CmpInst::Predicate a_wins) {
    if (llvm::PatternMatch::match(b, llvm::PatternMatch::m_NonNaN()))  // a constant
      return e.CreateSelect(e.CreateFCmp(llvm::CmpInst::getUnorderedPredicate(a_wins), a, b), a, b);
    return e.CreateSelect(is_nan(e, a), a, e.CreateSelect(e.CreateFCmp(a_wins, a, b), a, b));
  };
  switch (fn) {
    case Fn::Neg: return e.CreateFNeg(a);
    case Fn::Abs: return unary(intrinsic::fabs);
    case Fn::Add: return e.CreateFAdd(a, b);
    case Fn::Sub: return e.CreateFSub(a, b);
    case Fn::Mul: return e.CreateFMul(a, b);
    case Fn::Div: return e.CreateFDiv(a, b);
    case Fn::Max: return extreme(llvm::CmpInst::FCMP_OGT);
    case Fn::Min: return extreme(llvm::CmpInst::FCMP_OLT);
    case Fn::Eq: return e.CreateFCmpOEQ(a, b);
    case Fn::Ne: return e.CreateFCmpUNE(a, b);
    case Fn::Lt: return e.CreateFCmpOLT(a, b);
    case Fn::Le: return e.CreateFCmpOLE(a, b);
    case Fn::Floor: return unary(intrinsic::floor);
    case Fn::Ceil: return unary(intrinsic::ceil);
    case Fn::Round: return unary(intrinsic::nearbyint);
    case Fn::Trunc: return unary(intrinsic::trunc);
    case Fn::Sqrt: return unary(intrinsic::sqrt);
    default: break;
  }
  const int lanes = Emitter::lanes_of(a);
  const auto approximations = a->getType()->getScalarType()->isFloatTy()
                                  ? float32_approximations(e, lanes)
                                  : float64_approximations(e, lanes);
  return approximations->emit(fn, a, b, [&] { return call_reference(e, fn, a, b); });
}

Reg divide(Emitter& e, Fn fn, Reg a, Reg b, bool is_signed) {
  Reg by_zero = e.CreateIsNull(b);
  Reg negates = is_signed ? e.CreateICmpEQ(b, whole(b, -1)) : by_zero;
  Reg safe = e.CreateSelect(e.CreateOr(by_zero, negates), whole(b, 1), b);
  if (fn == Fn::Rem) return is_signed ? e.CreateSRem(a, safe) : e.CreateURem(a, safe);
  Reg quotient = is_signed ? e.CreateSDiv(a, safe) : e.CreateUDiv(a, safe);
  return e.CreateSelect(by_zero, whole(a, 0), e.CreateSelect(negates, e.CreateNeg(a), quotient));
}

Reg shift(Emitter& e, Fn fn, Reg a, Reg b, bool is_signed) {
  Reg most = whole(b, a->getType()->getScalarSizeInBits() - 1);
  Reg in_range = e.CreateICmpULE(b, most);
  if (fn == Fn::ShiftRight && is_signed) return e.CreateAShr(a, e.CreateSelect(in_range, b, most));
  return e.CreateSelect(in_range, fn == Fn::ShiftLeft ? e.CreateShl(a, b) : e.CreateLShr(a, b),
                        whole(a, 0));
}

Reg integer_fn(Emitter& e, Fn fn, Reg a, Reg b, bool is_signed) {
  auto less = [&](Reg x, Reg y) {
    return is_signed ? e.CreateICmpSLT(x, y) : e.CreateICmpULT(x, y);
  };
  switch (fn) {
    case Fn::Neg: return e.CreateNeg(a);
    case Fn::Abs: return e.CreateSelect(less(a, whole(a, 0)), e.CreateNeg(a), a);
    case Fn::Add: return e.CreateAdd(a, b);
    case Fn::Sub: return e.CreateSub(a, b);
    case Fn::Mul: return e.CreateMul(a, b);
    case Fn::Div:
    case Fn::Rem: return divide(e, fn, a, b, is_signed);
    case Fn::Max: return e.CreateSelect(less(b, a), a, b);
    case Fn::Min: return e.CreateSelect(less(a, b), a, b);
    case Fn::Eq: return e.CreateICmpEQ(a, b);
    case Fn::Ne: return e.CreateICmpNE(a, b);
    case Fn::Lt: return less(a, b);
    case Fn::Le: return e.CreateNot(less(b, a));
    case Fn::Not: return e.CreateNot(a);
    case Fn::And: return e.CreateAnd(a, b);
    case Fn::Or: return e.CreateOr(a, b);
    case Fn::Xor: return e.CreateXor(a, b);
    case Fn::ShiftLeft:
    case Fn::ShiftRight: return shift(e, fn, a, b, is_signed);
    default: throw InternalError(cat(definition(fn).name, " has no integer form"));
  }
}

}  // namespace

Reg emit_fn(Emitter& e, Fn fn, const Regs& operands, DType from, DType to) {
  Reg a = operands.front();
  Reg b = operands.back();
  switch (fn) {
    case Fn::Copy: return a;
    case Fn::Convert: return convert(e, a, from, to);
    case Fn::Bitcast:
      return e.from_memory(
          e.CreateBitCast(e.to_memory(a, from), e.memory_type(to, Emitter::lanes_of(a))), to);
    case Fn::Select: return e.CreateSelect(a, operands[1], b);
    case Fn::RandomBits: return random_bits(e, a, b);
    case Fn::RoundStochastic: return round_stochastic(e, a, b, to);
    case Fn::Valid: return e.CreateICmpSGT(a, llvm::Constant::getNullValue(a->getType()));
    default: break;
  }
  if (!is_float(from)) return integer_fn(e, fn, a, b, is_signed(from));
  const bool exact = fn == Fn::Neg || fn == Fn::Abs || fn == Fn::Max || fn == Fn::Min;
  return round_to(e, float_fn(e, fn, a, b), exact ? arithmetic_type(to) : to);
}

Reg multiply_add(Emitter& e, Reg a, Reg b, Reg c) {
  return e.CreateIntrinsic(intrinsic::fmuladd, {a->getType()}, {a, b, c});
}

std::string reference_symbol(Fn fn) { return cat("tremula_", definition(fn).name); }

}  // namespace tremula
