#pragma once

#include "ir/graph.h"

namespace tremula {

/// The number of a host call that stands for cuDNN's attention, which only the writer of StableHLO
/// meets. Its `scalar` multiplies the scores, and its `message` is one of the masks below.
///
///   forward:   query, key, value, [bias]                          ->  result, [statistics]
///   backward:  query, key, value, statistics, gradient, [bias], result  ->  three gradients
///
/// The statistics are f32[samples, heads, queries], and the bias is [samples or 1, heads or 1,
/// queries, keys]. All others are [samples, positions, heads, features], in one half type.
inline constexpr int64_t kFusedAttention = -1;
inline constexpr const char* kNoMask = "NO_MASK";
inline constexpr const char* kCausalMask = "CAUSAL";

inline bool is_fused_attention(const Node& node) {
  return node.op == Op::HostCall && node.attrs.id == kFusedAttention;
}

/// A library rounds its float16 results itself, and gives infinity where ours may stop at 65,504.
/// This finite number stands for that: it stops there too, or else rounds to infinity again.
inline constexpr double kFloat16Overflow = 1e6;

}  // namespace tremula
