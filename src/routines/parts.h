#pragma once

#include <algorithm>

#include "ir/interpreter.h"
#include "routines/routines.h"

// What the routines share.

namespace tremula {

Routine scan_routine(const Node& scan, int threads);
Routine sort_routine(const Node& argsort, int threads);
Routine triangular_routine(const Node& node, int threads);

/// A tensor as [outer, length, inner], around one axis.
struct Lines {
  Lines(const Dims& shape, int axis)
      : outer(product(std::span(shape).first(axis))),
        length(shape[axis]),
        inner(product(std::span(shape).subspan(axis + 1))) {}

  int64_t outer;
  int64_t length;
  int64_t inner;
};

/// How many threads are worth waking for `parts` pieces of work, of so many `cycles` in all.
inline int shares_for(int64_t cycles, int64_t parts, int threads) {
  constexpr int64_t kLeastCyclesEach = 16'000;
  return static_cast<int>(
      std::clamp<int64_t>(std::min(cycles / kLeastCyclesEach, parts), 1, threads));
}

/// Calls `visit` with a value of the C++ type that stores the element type. A half is its bits.
auto with_element(DType dtype, const auto& visit) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return visit(uint8_t{});
    case DType::I8: return visit(int8_t{});
    case DType::I16: return visit(int16_t{});
    case DType::I32: return visit(int32_t{});
    case DType::I64: return visit(int64_t{});
    case DType::F32: return visit(float{});
    case DType::F64: return visit(double{});
    case DType::F16:
    case DType::BF16: break;
  }
  return visit(uint16_t{});
}

}  // namespace tremula
