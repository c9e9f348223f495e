#pragma once

#include "codegen/emitter.h"

namespace tremula {

/// Applies `fn` to operands with equal lanes. `from` is the last operand's type.
Reg emit_fn(Emitter& e, Fn fn, const Regs& operands, DType from, DType to);

/// A float32 function as a polynomial, within a few units in the last place; or else `reference()`.
Reg emit_approximation(Emitter& e, Fn fn, Reg x, Reg y, const std::function<Reg()>& reference);

Reg multiply_add(Emitter& e, Reg a, Reg b, Reg c);

/// The symbol under which generated code calls a function's reference, one lane at a time.
std::string reference_symbol(Fn fn);

}  // namespace tremula
