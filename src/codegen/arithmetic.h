#pragma once

#include "codegen/emitter.h"

namespace tremula {

/// Applies `fn` to operands with equal lanes. `from` is the last operand's type.
Reg emit_fn(Emitter& e, Fn fn, const Regs& operands, DType from, DType to);

Reg multiply_add(Emitter& e, Reg a, Reg b, Reg c);

/// The symbol under which generated code calls a function's reference, one lane at a time.
std::string reference_symbol(Fn fn);

}  // namespace tremula
