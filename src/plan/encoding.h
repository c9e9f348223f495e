#pragma once

#include "plan/plan.h"

// Programs and plans as bytes, for the disk cache. Only the same build reads them back.

namespace tremula {

/// The bytes give source lines by number, so they stay equal when the user's code only moves.
struct EncodedProgram {
  std::string bytes;
  std::vector<std::string> lines;
  /// Its origins and literals, which a plan refers to by number too.
  std::vector<std::shared_ptr<const void>> shared;
};

EncodedProgram encode(const Program& program);
/// Throws InternalError if the bytes end early, or name a line that is not given.
Program decode_program(std::string_view bytes, const std::vector<std::string>& lines);

/// `source` is the program that the plan was made from.
std::string encode(const Plan& plan, const EncodedProgram& source);
/// The plan gets the lines and literals of `source`, which must have the same bytes as then.
Plan decode_plan(std::string_view bytes, const EncodedProgram& source);

/// Equal for those that lead to the same plans.
std::string encode(const Target& target, const Streaming& streaming, const ForcedSchedules& forced);

}  // namespace tremula
