// Each product is replaced on its own, by an identity. So whatever else needs the scores, such as a
// returned attention map, still gets them.

#include <algorithm>
#include <cmath>
#include <map>

#include "ir/fused_attention.h"
#include "ir/rewriter.h"
#include "passes/attention.h"
#include "passes/value_ranges.h"

namespace tremula {
namespace {
namespace fused {

using Values = std::vector<Value>;

constexpr double kHidden = -ValueRanges::kInfinity;
// What cuDNN takes on every GPU since Ampere.
constexpr int64_t kMostFeatures = 128;
constexpr int64_t kFeatureStep = 8;
constexpr int64_t kMostBlocks = 65535;  // of a grid's second and third axes
// Of a batch whose mask is worked out from constant positions.
constexpr int64_t kMostTokens = 1 << 18;

/// Operand k, if `x` applies this function; else null. Here and below, reshapes are passed over,
/// and null gives null.
Value operand_of(Value x, Fn fn, int k) {
  return x && x->is(fn) ? without_reshapes(x->operands[k]) : nullptr;
}

bool is_filled(Value x, double number) { return x && is_splat(x, number); }

/// What `x` repeats along its rows, which are so long.
Value repeated_in(Value x, int64_t keys) {
  const bool fits = x && x->op == Op::Broadcast && x->shape().back() == keys &&
                    !contains(x->attrs.axes, x->rank() - 1) &&
                    x->operands[0]->type.elements() * keys == x->type.elements();
  return fits ? without_reshapes(x->operands[0]) : nullptr;
}

/// What `x` reduces along its rows.
Value reduced_in(Value x, Reducer reducer, int64_t keys) {
  const bool fits = x && x->op == Op::Reduce && x->attrs.reducer == reducer &&
                    x->attrs.axes == Dims{x->rank()} && x->operands[0]->shape().back() == keys;
  return fits ? without_reshapes(x->operands[0]) : nullptr;
}

/// Of PyTorch's softmax for attention, which gives zeros for a row that is all hidden.
Value logits_of(Value weights, int64_t keys) {
  Value powers = operand_of(weights, Fn::Mul, 0);
  Value shifted = operand_of(powers, Fn::Exp, 0);
  Value logits = operand_of(shifted, Fn::Sub, 0);
  auto unless_hidden = [&](Value spread) -> Value {
    Value rows = repeated_in(spread, keys);
    Value test = operand_of(rows, Fn::Select, 0);
    const bool fits = reduced_in(operand_of(test, Fn::Eq, 0), Reducer::Max, keys) == logits &&
                      is_filled(operand_of(test, Fn::Eq, 1), kHidden) &&
                      is_filled(operand_of(rows, Fn::Select, 1), 0);
    return fits ? operand_of(rows, Fn::Select, 2) : nullptr;
  };
  Value peak = unless_hidden(operand_of(shifted, Fn::Sub, 1));
  Value inverse = unless_hidden(operand_of(weights, Fn::Mul, 1));
  const bool fits = reduced_in(peak, Reducer::Max, keys) == logits &&
                    is_filled(operand_of(inverse, Fn::Div, 0), 1) &&
                    reduced_in(operand_of(inverse, Fn::Div, 1), Reducer::Sum, keys) == powers;
  return fits ? logits : nullptr;
}

/// The weights' gradient, if `x` is the logits'.
Value weights_gradient_in(Value x, Value weights, int64_t keys) {
  Value centred = operand_of(x, Fn::Mul, 1);
  Value gradient = operand_of(centred, Fn::Sub, 0);
  Value terms = reduced_in(repeated_in(operand_of(centred, Fn::Sub, 1), keys), Reducer::Sum, keys);
  const bool fits = operand_of(x, Fn::Mul, 0) == weights &&
                    operand_of(terms, Fn::Mul, 0) == gradient &&
                    operand_of(terms, Fn::Mul, 1) == weights;
  return fits ? gradient : nullptr;
}

bool are_transposed(Value a, Value b) {
  auto swapped = as_transposition(b);
  std::swap(swapped.second[1], swapped.second[2]);
  return as_transposition(a) == swapped;
}

bool is_movable(Value view) { return is_view(view) && view->op != Op::Piece; }
bool is_scaling(Value x) { return x->is(Fn::Mul) && splat_of(x->operands[1]); }

/// A float32 tensor as a multiple of halves. Its type is not a half if it is no such thing.
struct Halves {
  explicit Halves(Value x) {
    for (; is_movable(x) || is_scaling(x); x = x->operands[0]) {
      if (is_scaling(x)) factor *= splat_of(x->operands[1])->attrs.scalar.real;
    }
    if (x->is(Fn::Convert)) dtype = x->operands[0]->dtype();
  }

  DType dtype = DType::F32;
  double factor = 1;
};

/// Whether it is made of nothing but zeros and hiding infinities, as a boolean mask becomes.
bool only_hides(Value mask, int depth = 8) {
  mask = view_source(mask);
  if (is_splat(mask, 0) || is_splat(mask, kHidden)) return true;
  if (depth == 0 || !(mask->is(Fn::Select) || mask->is(Fn::Convert))) return false;
  return std::all_of(mask->operands.begin() + mask->is(Fn::Select), mask->operands.end(),
                     [&](Value x) { return only_hides(x, depth - 1); });
}

struct Match {
  Value result;  // weights @ values
  Value scores;  // queries @ transposed keys
  Value mask = nullptr;
  bool is_causal = false;
  int64_t samples = 1;
  int64_t heads = 1;
  bool is_trained = false;

  // In the new program.
  Values operands;
  Values outputs;
  Value bias = nullptr;
  Value is_empty = nullptr;           // for each element of the result
  std::map<Value, Values> gradients;  // by the result's gradient

  int64_t queries() const { return scores->shape()[1]; }
  int64_t keys() const { return scores->shape()[2]; }
  DType dtype() const { return Halves(result->operands[1]).dtype; }
  /// Of the queries (0) or the keys (1).
  double factor(int k) const { return Halves(scores->operands[k]).factor; }
  bool is_exact(Value x) const { return Halves(x).dtype == dtype() && Halves(x).factor == 1; }
};

/// A product that gives the gradient of the queries (0), the transposed keys (1) or the values (2).
struct Gradient {
  Match* match;
  int of;
  Value given;  // the result's gradient
};

class Fuser : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  Values rewrite_block(const Block& block) override {
    std::map<Value, Match> matches;  // by their weights
    for (const auto& node : block.nodes) {
      if (!is_plain_product(node.get()) || node->dtype() != DType::F32) continue;
      find_gradient(node.get(), matches);
      Value weights = without_reshapes(node->operands[0]);
      if (auto match = matches.contains(weights) ? std::nullopt : find_forward(node.get()))
        forward_[node.get()] = &matches.emplace(weights, *match).first->second;
    }
    return Rewriter::rewrite_block(block);
  }

  std::optional<Match> find_forward(Value product) {
    Value weights = product->operands[0];
    Value logits = logits_of(without_reshapes(weights), weights->shape()[2]);
    if (!logits) return std::nullopt;
    const bool is_masked = logits->is(Fn::Add);
    Match match{product, is_masked ? operand_of(logits, Fn::Add, 0) : logits};
    if (!is_plain_product(match.scores) || match.scores->type != weights->type) return std::nullopt;
    const Dims& shape = (is_masked ? logits : without_reshapes(weights))->shape();
    if (shape.size() < 2 || shape.back() != match.keys() || shape.end()[-2] != match.queries())
      return std::nullopt;
    match.heads = shape.size() > 3 ? shape.end()[-3] : 1;
    match.samples = weights->shape()[0] / match.heads;
    if (!suits_cudnn(match) || (is_masked && !take_mask(match, logits->operands[1])))
      return std::nullopt;
    return match;
  }

  static bool suits_cudnn(const Match& match) {
    const int64_t features = match.result->shape()[2];
    return is_half(match.dtype()) && match.is_exact(match.result->operands[1]) &&
           std::ranges::all_of(match.scores->operands,
                               [&](Value x) { return Halves(x).dtype == match.dtype(); }) &&
           match.factor(0) > 0 && match.factor(1) > 0 &&
           std::isnormal(static_cast<float>(match.factor(0) * match.factor(1))) &&
           match.scores->operands[0]->shape()[2] == features && features % kFeatureStep == 0 &&
           features <= kMostFeatures && std::min(match.queries(), match.keys()) > 1 &&
           std::max(match.samples, match.heads) <= kMostBlocks;
  }

  bool take_mask(Match& match, Value mask) {
    if (ranges_.of(mask, ValueRanges::whole(mask->shape())).is(0)) return true;
    match.is_causal = match.queries() == match.keys() && is_causal(mask, 0, match.keys());
    if (match.is_causal) return true;
    match.mask = mask;
    // With a bias, cuDNN's backward pass needs even lengths.
    return only_hides(mask) && match.queries() % 2 == 0 && match.keys() % 2 == 0;
  }

  /// Of the square on the diagonal between these positions.
  bool is_causal(Value mask, int64_t first, int64_t end) {
    using Span = std::pair<int64_t, int64_t>;
    auto holds = [&](Span rows, Span columns, double number) {
      ValueRanges::Box box = ValueRanges::whole(mask->shape());
      box.end()[-2] = rows;
      box.back() = columns;
      return ranges_.of(mask, box).is(number);
    };
    if (end - first == 1) return holds({first, end}, {first, end}, 0);
    const int64_t middle = (first + end) / 2;
    return holds({middle, end}, {first, middle}, 0) &&
           holds({first, middle}, {middle, end}, kHidden) && is_causal(mask, first, middle) &&
           is_causal(mask, middle, end);
  }

  void find_gradient(Value product, std::map<Value, Match>& matches) {
    const Values& factors = product->operands;
    auto note = [&](Match& match, int of, Value given) {
      if (given->type != match.result->type || !match.is_exact(given)) return;
      match.is_trained = true;
      backward_[product] = {&match, of, given};
    };
    const auto found = matches.find(without_reshapes(as_transposition(factors[0]).first));
    if (found != matches.end() && are_transposed(factors[0], found->second.result->operands[0]))
      note(found->second, 2, factors[1]);
    for (int k = 0; k < 2; ++k) {
      Value of_logits = without_reshapes(factors[k]);
      const auto entry = matches.find(operand_of(of_logits, Fn::Mul, 0));
      if (entry == matches.end()) continue;
      auto& [weights, match] = *entry;
      Value of_weights = weights_gradient_in(of_logits, weights, match.keys());
      if (of_weights && is_plain_product(of_weights) && factors[k]->type == match.scores->type &&
          are_transposed(of_weights->operands[1], match.result->operands[1]) &&
          are_transposed(factors[1 - k], match.scores->operands[1 - k]))
        note(match, k, of_weights->operands[0]);
    }
  }

  Value rewrite(Value node) override {
    if (forward_.contains(node)) return forward(*forward_.at(node));
    return backward_.contains(node) ? backward(backward_.at(node)) : clone(node);
  }

  /// The halves that `x` is a multiple of.
  Value halves_in(Value x) {
    if (is_scaling(x)) return halves_in(x->operands[0]);
    if (!is_movable(x)) return mapped(x->operands[0]);
    Value source = halves_in(x->operands[0]);
    return b_.add(x->op, {source->dtype(), x->shape()}, {source}, x->attrs);
  }

  /// From [samples * heads, positions, features] to cuDNN's axes.
  Value by_position(const Match& match, Value x) {
    const Dims split = {match.samples, match.heads, x->shape()[1], x->shape()[2]};
    return b_.transpose(b_.reshape(x, split), {0, 2, 1, 3});
  }

  Value by_head(Value x) {
    const Dims& shape = x->shape();
    x = b_.reshape(b_.transpose(x, {0, 2, 1, 3}), {shape[0] * shape[2], shape[1], shape[3]});
    return b_.convert(x, DType::F32);
  }

  Value zero_where_empty(const Match& match, Value x) {
    return match.mask ? b_.apply(Fn::Select, {match.is_empty, b_.full(x->type, 0), x}) : x;
  }

  /// cuDNN gets a finite bias, as from JAX. A row that is all hidden is shown, and zeroed later.
  void add_bias(Match& match) {
    Value mask = mapped(match.mask);
    Dims shape = {match.samples, match.heads, match.queries(), match.keys()};
    if (mask->op == Op::Broadcast) {
      const int heads_axis = mask->rank() > 3 ? mask->rank() - 3 : -1;
      const Dims& axes = mask->attrs.axes;
      const bool by_sample = std::ranges::any_of(
          axes, [&](int64_t axis) { return axis < mask->rank() - 2 && axis != heads_axis; });
      Dims small = mask->shape();
      if (!by_sample) shape[0] = 1;
      if (!contains(axes, heads_axis)) shape[1] = 1;
      for (int a = 0; a < mask->rank() - 2; ++a) {
        if (shape[a == heads_axis] == 1) small[a] = 1;
      }
      mask = b_.slice(mask, Dims(small.size(), 0), Dims(small.size(), 1), small);
    }
    mask = b_.reshape(mask, shape);
    Value peaks = b_.reduce(mask, {3}, Reducer::Max);
    const Type type{match.dtype(), shape};
    match.bias =
        b_.apply(Fn::Select,
                 {b_.apply(Fn::Lt, {mask, b_.broadcast(peaks, shape, {0, 1, 2})}),
                  b_.full(type, type.dtype == DType::F16 ? -0x1p15 : -0x1p41), b_.full(type, 0)});
    Value is_empty = b_.apply(Fn::Eq, {peaks, b_.full(peaks->type, kHidden)});
    Dims axes;
    Dims varying;
    const Dims placed = {shape[0], shape[2], shape[1]};
    for (int a = 0; a < 3; ++a) {
      if (placed[a] == 1) continue;
      axes.push_back(a);
      varying.push_back(placed[a]);
    }
    match.is_empty = b_.broadcast(b_.reshape(b_.transpose(is_empty, {0, 2, 1}), varying),
                                  match.operands[0]->shape(), axes);
  }

  Values call(const Match& match, const Values& operands, std::vector<Type> results) {
    return b_.add_with_results(Op::HostCall, operands,
                               {.id = kFusedAttention,
                                .scalar = {.real = match.factor(0) * match.factor(1)},
                                .results = std::move(results),
                                .message = match.is_causal ? kCausalMask : kNoMask});
  }

  Value forward(Match& match) {
    match.operands = {halves_in(match.scores->operands[0]),
                      b_.transpose(halves_in(match.scores->operands[1]), {0, 2, 1}),
                      halves_in(match.result->operands[1])};
    for (Value& x : match.operands) x = by_position(match, x);
    Values operands = match.operands;
    if (match.mask) {
      add_bias(match);
      operands.push_back(match.bias);
    }
    std::vector<Type> results = {operands[0]->type};
    if (match.is_trained)
      results.push_back({DType::F32, {match.samples, match.heads, match.queries()}});
    match.outputs = call(match, operands, results);
    return by_head(zero_where_empty(match, match.outputs[0]));
  }

  Value backward(const Gradient& wanted) {
    Match& match = *wanted.match;
    Values& gradients = match.gradients[wanted.given];
    if (gradients.empty()) {
      Values operands = match.operands;
      operands.push_back(match.outputs[1]);
      operands.push_back(zero_where_empty(match, by_position(match, halves_in(wanted.given))));
      if (match.mask) operands.push_back(match.bias);
      operands.push_back(match.outputs[0]);
      gradients = call(match, operands, {operands[0]->type, operands[1]->type, operands[2]->type});
    }
    Value x = by_head(gradients[wanted.of]);
    if (match.dtype() == DType::F16) {
      x = b_.apply(Fn::Max, {x, b_.full(x->type, -kFloat16Overflow)});
      x = b_.apply(Fn::Min, {x, b_.full(x->type, kFloat16Overflow)});
    }
    if (wanted.of == 2) return x;
    // The product is the gradient of scaled halves, and cuDNN's is that of the halves.
    x = b_.apply(Fn::Mul, {x, b_.full(x->type, 1 / match.factor(wanted.of))});
    return wanted.of == 1 ? b_.transpose(x, {0, 2, 1}) : x;
  }

  ValueRanges ranges_{kMostTokens};
  std::unordered_map<Value, Match*> forward_;
  std::unordered_map<Value, Gradient> backward_;
};

}  // namespace fused
}  // namespace

Program fuse_attention(const Program& program) { return fused::Fuser(program).run(); }

}  // namespace tremula
