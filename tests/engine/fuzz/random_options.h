#pragma once

#include "choices.h"
#include "compiler/executable.h"

namespace tremula {

/// A machine and a mix of passes. LLVM builds vectors of any width from this machine's own.
CompileOptions random_options(Choices& choices);

std::string to_text(const CompileOptions& options);
CompileOptions parse_options(const std::string& text);

}  // namespace tremula
