#pragma once

#include "choices.h"
#include "compiler/executable.h"

namespace tremula {

/// A machine that this one can stand in for, and a mix of passes.
CompileOptions random_options(Choices& choices);

std::string to_text(const CompileOptions& options);
/// Vectors that this machine lacks become its own.
CompileOptions parse_options(const std::string& text);

}  // namespace tremula
