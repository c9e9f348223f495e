#pragma once

#include <unordered_set>

#include "stablehlo/stablehlo.h"

namespace tremula::stablehlo {

/// What a GPU may round, so that its tensor cores can do a contraction.
enum class Rounding : uint8_t {
  None,
  Factors,  // to TF32, which holds a half exactly
  Result,   // to the factors' half type
};

class Roundings {
 public:
  Roundings(const Program& program, Tf32 tf32);
  Rounding of(const Node& contraction, bool is_convolution) const;

 private:
  Tf32 tf32_;
  std::unordered_set<Value> within_float16_;  // rounded to it, or held to its range, soon after
};

}  // namespace tremula::stablehlo
