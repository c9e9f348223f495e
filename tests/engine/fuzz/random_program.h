#pragma once

#include "choices.h"
#include "ir/graph.h"

namespace tremula {

enum class Palette : uint8_t {
  Everything,
  /// What another compiler must agree on: small whole numbers, f32 inputs and no calls or checks.
  Portable,
  /// Many ops on tiny tensors, all of which are results: for tests that only interpret.
  Tiny,
};

/// A program of random ops, shapes and types, with loops, variables and effects. If its inputs are
/// small whole numbers, every order of evaluation that the passes may choose gives equal results.
Program random_program(Choices& choices, Palette palette = Palette::Everything);
Program random_program(unsigned seed, Palette palette = Palette::Everything);

}  // namespace tremula
