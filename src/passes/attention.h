#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace tremula {

/// A softmax of a product, with all that works on its scores, forward and backward. Scores have the
/// shape [..., queries, keys]; the leading axes together count heads.
struct Attention {
  enum class Part : uint8_t {
    Scores,
    Transposed,  // a view of scores, for a product
    Rows,        // one value for each query, such as the largest score
    Product,     // of scores and something else, over the keys or over the queries
  };

  int64_t heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  std::unordered_map<Value, Part> parts;

  bool has(Value node, Part part) const {
    auto found = parts.find(node);
    return found != parts.end() && found->second == part;
  }
  /// The operand of a product that is scores, or their transposition.
  int scores_in(Value product) const {
    return has(product->operands[0], Part::Scores) || has(product->operands[0], Part::Transposed)
               ? 0
               : 1;
  }
};

/// The labels of the queries and the keys, in a product that makes or takes scores.
std::pair<int64_t, int64_t> labels_of(const Attention& attention, Value product);
/// Of a product's tensor, once its leading axes are one; or -1.
int axis_of(Value product, int tensor, int64_t label);
Value without_reshapes(Value value);
/// Of a product of matrices as PyTorch's `bmm` has it.
bool is_plain_product(Value node);
/// A tensor of three axes, as the order in which it shows those of a source.
std::pair<Value, Dims> as_transposition(Value value);

/// Gives PyTorch's attention of halves to cuDNN: see ir/fused_attention.h.
Program fuse_attention(const Program& program);

/// Drops the parts of masks that are the same everywhere. In a softmax's gradient, takes the sum
/// over each row from the attention's result, so that no tile needs a whole row.
Program simplify_attention(const Program& program);

/// Those with at least so many scores, of which nothing else needs all at once.
std::vector<Attention> find_attentions(const Block& block, int64_t least_scores);

}  // namespace tremula
