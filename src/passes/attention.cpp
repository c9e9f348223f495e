#include "passes/attention.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/remarks.h"

namespace tremula {
namespace {

using Part = Attention::Part;
using Users = std::unordered_map<Value, std::vector<Value>>;  // null stands for the block's end

// The backward pass computes the scores again, which a deep product is not worth.
constexpr int64_t kDeepestProduct = 256;

/// A product of matrices, with the same leading axes on all three tensors.
bool is_batched_product(Value node) {
  if (node->op != Op::Contract || node->operands.size() != 2 || node->rank() < 2) return false;
  const auto& subscripts = node->attrs.subscripts;
  Dims labels;
  for (const Subscripts& tensor : subscripts) {
    if (tensor.size() != subscripts[2].size() ||
        !std::equal(tensor.begin(), tensor.end() - 2, subscripts[2].begin()) ||
        std::ranges::any_of(tensor, [](auto& s) { return s.is_window() || s.is_lookup(); }))
      return false;
    labels.insert(labels.end(), {tensor.end()[-2].label, tensor.back().label});
  }
  return std::ranges::all_of(labels,
                             [&](int64_t label) { return std::ranges::count(labels, label) == 2; });
}

bool reduces_rows(Value node) {
  return node->op == Op::Reduce && node->attrs.axes == Dims{node->operands[0]->rank() - 1};
}

class Finder {
 public:
  Finder(const Users& users, Value scores) : users_(users) {
    attention.queries = scores->shape().end()[-2];
    attention.keys = scores->shape().back();
    attention.heads = scores->type.elements() / attention.queries / attention.keys;
    add_sources(scores);
    while (!pending_.empty() && !obstacle) {
      Value node = pending_.back();
      pending_.pop_back();
      for (Value user : users.at(node)) follow(node, user);
    }
  }

  Attention attention;
  std::optional<Value> obstacle;

 private:
  bool has_shape(Value node, int64_t rows, int64_t columns) const {
    return node->rank() >= 2 && node->shape().end()[-2] == rows &&
           node->shape().back() == columns &&
           node->type.elements() == attention.heads * rows * columns;
  }
  bool is_like_scores(Value node) const {
    return has_shape(node, attention.queries, attention.keys);
  }

  void add(Value node, Part part) {
    const auto [entry, is_new] = attention.parts.try_emplace(node, part);
    if (entry->second != part) obstacle = node;
    if (!is_new) return;
    if (part != Part::Product) pending_.push_back(node);
    if (part == Part::Scores && node->op == Op::Elementwise)
      std::ranges::for_each(node->operands, [&](Value operand) { add_sources(operand); });
  }

  /// The products that it is computed from, element by element.
  void add_sources(Value start) {
    for (std::vector pending = {start}; !pending.empty();) {
      Value node = pending.back();
      pending.pop_back();
      if (!users_.contains(node) || !is_like_scores(node) || !searched_.insert(node).second)
        continue;
      if (node->op == Op::Elementwise || node->op == Op::Reshape)
        pending.insert(pending.end(), node->operands.begin(), node->operands.end());
      if (!is_batched_product(node) || attention.parts.contains(node)) continue;
      const int64_t depth = node->operands[0]->type.elements() *
                            node->operands[1]->type.elements() / attention.heads /
                            node->type.elements();
      if (depth <= kDeepestProduct * kDeepestProduct) add(node, Part::Scores);
    }
  }

  void follow(Value node, Value user) {
    const Part part = attention.parts.at(node);
    const Op op = user ? user->op : Op::Result;
    if (part == Part::Rows) {
      if (op == Op::Elementwise || op == Op::Reshape) add(user, Part::Rows);
      if (op == Op::Broadcast && is_like_scores(user) &&
          !contains(user->attrs.axes, user->rank() - 1))
        add(user, Part::Scores);
      return;
    }
    Dims swapped = sequence(node->rank());
    std::swap(swapped.back(), swapped.end()[-2]);
    const bool is_plain = part == Part::Scores;
    if (user && is_batched_product(user) && user->operands[0] != user->operands[1]) {
      add(user, Part::Product);
    } else if ((op == Op::Reshape &&
                has_shape(user, node->shape().end()[-2], node->shape().back())) ||
               (is_plain && op == Op::Elementwise)) {
      add(user, part);
    } else if (is_plain && op == Op::Transpose && user->attrs.axes == swapped) {
      add(user, Part::Transposed);
    } else if (is_plain && user && reduces_rows(user) && has_joining_fn(user->attrs.reducer)) {
      add(user, Part::Rows);
    } else {
      obstacle = user;
    }
  }

  const Users& users_;
  std::vector<Value> pending_;
  std::unordered_set<Value> searched_;
};

/// Each product must take one operand from the scores, and the first scores none.
bool has_plain_products(const Attention& attention) {
  bool has_any = false;
  for (const auto& [node, part] : attention.parts) {
    if (node->op != Op::Contract) continue;
    const auto own = std::ranges::count_if(node->operands, [&](Value x) {
      return attention.has(x, Part::Scores) || attention.has(x, Part::Transposed);
    });
    if (own != (part == Part::Product)) return false;
    has_any |= part == Part::Product;
  }
  return has_any;
}

}  // namespace

std::pair<int64_t, int64_t> labels_of(const Attention& attention, Value product) {
  const int tensor = attention.has(product, Part::Product) ? attention.scores_in(product) : 2;
  const Subscripts& subscripts = product->attrs.subscripts[tensor];
  const int64_t first = subscripts.end()[-2].label;
  const int64_t second = subscripts.back().label;
  if (tensor < 2 && attention.has(product->operands[tensor], Part::Transposed))
    return {second, first};
  return {first, second};
}

int axis_of(Value product, int tensor, int64_t label) {
  const Subscripts& subscripts = product->attrs.subscripts[tensor];
  if (subscripts.back().label == label) return 2;
  return subscripts.end()[-2].label == label ? 1 : -1;
}

Value without_reshapes(Value value) {
  while (value->op == Op::Reshape) value = value->operands[0];
  return value;
}

bool is_plain_product(Value node) {
  if (node->op != Op::Contract) return false;
  const std::vector<Subscripts> plain = {{{0}, {1}, {2}}, {{0}, {2}, {3}}, {{0}, {1}, {3}}};
  return node->attrs.subscripts == plain && node->operands[0]->dtype() == node->dtype();
}

std::pair<Value, Dims> as_transposition(Value value) {
  return value->op == Op::Transpose ? std::pair(value->operands[0], value->attrs.axes)
                                    : std::pair(value, sequence(3));
}

std::vector<Attention> find_attentions(const Block& block, int64_t least_scores) {
  std::vector<Value> softmaxes;
  for (const auto& node : block.nodes) {
    if (reduces_rows(node.get()) && node->attrs.reducer == Reducer::Max && node->rank() > 0 &&
        is_float(node->dtype()) && node->operands[0]->type.elements() >= least_scores)
      softmaxes.push_back(node.get());
  }
  if (softmaxes.empty()) return {};
  Users users;
  auto note = [&](const std::vector<Value>& used, Value user) {
    for (Value value : used) {
      if (auto own = users.find(value); own != users.end()) own->second.push_back(user);
    }
  };
  for (const auto& node : block.nodes) {
    note(inputs_of(node.get()), node.get());
    users[node.get()];
  }
  note(block.results, nullptr);

  std::vector<Attention> found;
  std::unordered_set<Value> taken;
  for (Value softmax : softmaxes) {
    if (taken.contains(softmax)) continue;
    Finder finder(users, softmax->operands[0]);
    const auto nodes = std::views::keys(finder.attention.parts);
    if (finder.obstacle) {
      remark(*finder.obstacle, "attention is not tiled: this needs all the scores at once");
    } else if (has_plain_products(finder.attention) &&
               std::ranges::none_of(nodes, [&](Value x) { return taken.contains(x); })) {
      taken.insert(nodes.begin(), nodes.end());
      found.push_back(std::move(finder.attention));
    }
  }
  return found;
}

}  // namespace tremula
