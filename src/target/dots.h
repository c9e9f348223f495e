#pragma once

#include <span>
#include <string_view>

namespace tremula {

/// An instruction that multiplies bfloat16 factors and adds several products to each float32 sum.
/// One factor is spread over the lanes, and the other over the rows. All of them treat subnormal
/// numbers as zero.
struct DotInstruction {
  std::string_view name;
  int rows;   // of sums; with more than one, they live in tile registers
  int lanes;  // in each row
  int depth;  // terms for each sum
  double cycles;
  // Of a register tile:
  int accumulators;
  int most_vectors;
  int most_rows;

  bool (*is_present)();
  bool (*is_fast)();  // beside float32's multiply-adds
};

/// The fastest comes first.
std::span<const DotInstruction> dot_instructions();

}  // namespace tremula
