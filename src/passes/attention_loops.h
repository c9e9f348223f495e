#pragma once

#include "ir/builder.h"
#include "passes/attention.h"

namespace tremula {

/// Queries that see the same keys. A tile of scores has `rows` of the first and `columns` of the
/// second.
struct Band {
  int64_t first_query, queries, rows;
  int64_t first_key, keys, columns;
};

/// Rows and products of one attention that share loops, in the program's order.
struct AttentionPhase {
  const Attention& attention;
  std::vector<Value> results;

  /// If all that it sums over the keys is a multiple of one `exp(scores - row)`, and it also finds
  /// the largest of those scores, that exponential; else null.
  Value softmax() const;
  /// Whether a tile can do with some of a row's keys.
  bool can_cut_keys() const;
};

/// Adds the loops, and gives the phase's results. `outside` gives what stands for any other value.
std::vector<Value> add_attention_loops(Builder& b, const AttentionPhase& phase,
                                       const std::vector<Band>& bands, int64_t heads_per_turn,
                                       int threads, const std::function<Value(Value)>& outside);

}  // namespace tremula
