#include "random_bounds.h"

#include <cmath>
#include <map>

#include "../support.h"
#include "ir/ops.h"
#include "ir/rewriter.h"

namespace tremula {
namespace {

struct Size {
  int64_t exact = 1;
  Value length = nullptr;  // of a bounded axis
};
using Sizes = std::vector<Size>;

struct Sized {
  Value value = nullptr;
  Sizes sizes;
};

Sizes static_sizes(const Dims& shape) {
  Sizes sizes;
  for (int64_t extent : shape) sizes.push_back({extent});
  return sizes;
}

/// Changes the sizes of tensors, in ways that give their axes each kind of valid positions.
class Resizer {
 public:
  Resizer(Builder& builder, Choices& choices) : b_(builder), c_(choices) {}

  Size hidden(int64_t exact) {
    Value& length = lengths_[{exact, c_.between(0, 1)}];
    if (!length) {
      Tensor pair = tensor_of(DType::I64, {static_cast<double>(exact), -1. - lengths_.size()});
      length = b_.outermost([&] { return b_.reduce(b_.literal(pair), {0}, Reducer::Max); });
    }
    return {exact, length};
  }

  Size any_size(int64_t extent) {
    return hidden(c_.one_in(4) ? c_.among<int64_t>({0, 1, extent}) : c_.between(1, extent));
  }

  Size joined(Fn fn, std::span<const Size> sizes) {
    Size total{fn == Fn::Mul};
    for (const Size& size : sizes) {
      Size next{fn == Fn::Mul ? total.exact * size.exact : total.exact + size.exact};
      if (total.length || size.length)
        next.length = b_.outermost([&] { return b_.apply(fn, {value_of(total), value_of(size)}); });
      total = next;
    }
    return total.length && c_.one_in(6) ? hidden(total.exact) : total;
  }

  /// Sizes within these extents that have this product, or none.
  std::optional<Sizes> factors(int64_t total, std::span<const int64_t> extents) {
    if (extents.empty()) return total == 1 ? std::optional(Sizes{}) : std::nullopt;
    if (total > product(extents)) return std::nullopt;
    Dims candidates = c_.shuffled(sequence(extents.back() + 1));
    if (c_.one_in(2)) candidates.insert(candidates.begin(), extents.back());
    for (int64_t last : candidates) {
      if (last ? total % last : total) continue;
      const auto outer = extents.first(extents.size() - 1);
      std::optional<Sizes> sizes = factors(last ? total / last : product(outer), outer);
      if (!sizes) continue;
      sizes->push_back(last == extents.back() && !c_.one_in(4) ? Size{last} : hidden(last));
      return sizes;
    }
    return std::nullopt;
  }

  Sized regrouped(const Sized& x, const Sizes& sizes, const Dims& shape) {
    Values lengths;
    for (const Size& size : sizes) lengths.push_back(value_of(size));
    return {b_.regroup(x.value, lengths, shape), sizes};
  }

  Sized unbounded(Sized x, int axis) {
    if (!x.sizes[axis].length) return x;
    x.value = b_.unbound(x.value, axis, Scalar::of(c_.between(0, 1), x.value->dtype()));
    x.sizes[axis] = {x.value->shape()[axis]};
    return x;
  }

  Sized resized(Sized x, int axis, const Size& size) {
    if (!x.sizes[axis].length || x.sizes[axis].exact != size.exact) {
      x = unbounded(x, axis);
      // A broadcast stays one, so that it can take any positions.
      const bool is_uniform = splat_of(x.value) || (x.value->op == Op::Broadcast &&
                                                    !contains(x.value->attrs.axes, axis));
      const int64_t way = is_uniform ? -1 : c_.between(0, 4);
      if (way == 0) x = in_two_parts(x, axis, size);
      if (way == 1) x = in_two_factors(x, axis, size);
      if (way >= 0 && !x.sizes[axis].length) x.value = poisoned(x, axis, size);
    } else if (!c_.one_in(4)) {
      return x;
    }
    x.value = b_.bound(x.value, size.length, axis);
    x.sizes[axis] = size;
    return x;
  }

  /// Merges some axes and splits them again. On the way they may be a dense prefix, as in an input.
  Sized there_and_back(const Sized& x) {
    const int64_t first = c_.between(0, x.value->rank() - 1);
    const int64_t end = c_.between(first + 1, x.value->rank());
    Dims shape = x.value->shape();
    Sizes sizes = x.sizes;
    sizes[first] = joined(Fn::Mul, std::span(x.sizes).subspan(first, end - first));
    shape[first] = product(std::span(shape).subspan(first, end - first));
    sizes.erase(sizes.begin() + first + 1, sizes.begin() + end);
    shape.erase(shape.begin() + first + 1, shape.begin() + end);
    if (sizes[first].length && c_.one_in(4))
      shape[first] = c_.between(std::max<int64_t>(sizes[first].exact, 1), shape[first] + 3);
    Sized merged = regrouped(x, sizes, shape);
    if (sizes[first].length && c_.one_in(2)) {
      const auto axis = static_cast<int>(first);
      merged = resized_prefix(unbounded(merged, axis), axis, sizes[first]);
    }
    return regrouped(merged, x.sizes, x.value->shape());
  }

 private:
  Value value_of(const Size& size) {
    return size.length ? size.length : b_.scalar(DType::I64, {.integer = size.exact});
  }

  Sized resized_prefix(Sized x, int axis, const Size& size) {
    x.value = b_.bound(poisoned(x, axis, size), size.length, axis);
    x.sizes[axis] = size;
    return x;
  }

  Value poisoned(const Sized& x, int axis, const Size& size) {
    const Dims& shape = x.value->shape();
    Value valid = b_.apply(Fn::Lt, {b_.iota(DType::I64, shape[axis]), size.length});
    const double wild = is_float(x.value->dtype())
                            ? c_.among({std::nan(""), std::nan(""), HUGE_VAL, -HUGE_VAL})
                            : c_.among({-1e18, 1e18, -101., 101., 0x1p31 - 1});
    Values operands = {b_.broadcast(valid, shape, {axis}), x.value, b_.full(x.value->type, wild)};
    for (int a = 0; a < std::ssize(shape); ++a) {
      if (!x.sizes[a].length) continue;
      for (int k : {0, 2}) operands[k] = b_.bound(operands[k], x.sizes[a].length, a);
    }
    return b_.apply(Fn::Select, operands);
  }

  Sized in_two_parts(Sized x, int axis, const Size& size) {
    const int64_t extent = x.value->shape()[axis];
    if (extent == 1) return x;
    const int64_t cut = c_.between(1, extent - 1);
    const int64_t first =
        c_.between(std::max<int64_t>(size.exact - (extent - cut), 0), std::min(size.exact, cut));
    auto part = [&](int64_t start, int64_t count, int64_t exact) {
      Sized own{b_.slice_axis(x.value, axis, start, count), x.sizes};
      own.sizes[axis] = {count};
      return exact == count ? own.value : resized(own, axis, hidden(exact)).value;
    };
    x.value = b_.concat({part(0, cut, first), part(cut, extent - cut, size.exact - first)}, axis);
    x.sizes[axis] = size;
    return x;
  }

  Sized in_two_factors(const Sized& x, int axis, const Size& size) {
    Dims shape = x.value->shape();
    int64_t outer = c_.between(1, shape[axis]);
    while (shape[axis] % outer) --outer;
    shape[axis] /= outer;
    shape.insert(shape.begin() + axis, outer);
    const auto lengths = factors(size.exact, std::span(shape).subspan(axis, 2));
    if (!lengths || shape.size() > 7) return x;
    Sizes sizes = x.sizes;
    sizes[axis] = {shape[axis + 1]};
    sizes.insert(sizes.begin() + axis, {outer});
    Sized split = regrouped(x, sizes, shape);
    for (int k : {0, 1}) {
      if ((*lengths)[k].length) split = resized(split, axis + k, (*lengths)[k]);
    }
    sizes = x.sizes;
    sizes[axis] = joined(Fn::Mul, *lengths);
    return regrouped(split, sizes, x.value->shape());
  }

  Builder& b_;
  Choices& c_;
  std::map<std::pair<int64_t, int64_t>, Value> lengths_;
};

/// Does what a front end does: operands get equal lengths, and static axes where an op needs them.
class Bounder : public Rewriter {
 public:
  Bounder(const Program& source, Choices& choices, bool keeps_sums_exact)
      : Rewriter(source), c_(choices), keeps_sums_exact_(keeps_sums_exact) {}

 private:
  Values rewrite_block(const Block& block) override {
    for (const auto& node : block.nodes) visit(node.get());
    return all_static(block.results);
  }

  Sized sized(Value old) {
    const auto found = sizes_.find(old);
    return {mapped(old), found == sizes_.end() ? static_sizes(old->shape()) : found->second};
  }

  Values all_static(const Values& old) {
    Values values;
    for (Value value : old) {
      Sized x = sized(value);
      for (int64_t a : c_.shuffled(sequence(value->rank())))
        x = resizer_.unbounded(x, static_cast<int>(a));
      values.push_back(x.value);
    }
    return values;
  }

  Value rewrite(Value node) override {
    if (node->op == Op::Loop || node->op == Op::HostCall) {
      const Values operands = all_static(node->operands);
      auto body = node->body ? b_.nested([&] { return rewrite_block(*node->body); }) : nullptr;
      results_[node] = b_.add_with_results(node->op, operands, node->attrs, std::move(body));
      return nullptr;
    }
    if (node->op == Op::Write) return b_.like(*node, all_static(node->operands), {});
    if (node->op == Op::Check) return b_.like(*node, {varied(sized(node->operands[0])).value}, {});
    Sized result = !is_pure(node)            ? Sized{clone(node), static_sizes(node->shape())}
                   : node->op == Op::Reshape ? reshape(*node)
                                             : compute(*node);
    if (!is_pure(node) || (is_view(node) && !splat_of(node))) result = varied(result);
    sizes_[node] = result.sizes;
    return result.value;
  }

  /// Never inside an elementwise formula, which may be what keeps its values small.
  Sized varied(Sized x) {
    for (int a = 0; a < x.value->rank(); ++a) {
      if (!x.sizes[a].length && c_.one_in(rarity_))
        x = resizer_.resized(x, a, resizer_.any_size(x.value->shape()[a]));
    }
    return x.value->rank() && c_.one_in(8) ? resizer_.there_and_back(x) : x;
  }

  Sized reshape(const Node& node) {
    Sized x = sized(node.operands[0]);
    const Dims from = x.value->shape();
    const Dims& to = node.shape();
    const Dims labels = axis_map(node).operands[0];
    Sizes sizes = static_sizes(to);
    bool is_plain = true;
    for (size_t a = 0; a < from.size(); ++a) {
      if (!x.sizes[a].length) continue;
      is_plain &= labels[a] != AxisMap::kOpaque && to[labels[a]] == from[a];
      if (is_plain) sizes[labels[a]] = x.sizes[a];
    }
    if (is_plain) return {b_.like(node, {x.value}, to), sizes};
    const Size total = resizer_.joined(Fn::Mul, x.sizes);
    const auto fitting = to.size() == 1 ? Sizes{total} : resizer_.factors(total.exact, to);
    if (fitting) return resizer_.regrouped(x, *fitting, to);
    return {b_.like(node, all_static(node.operands), to), static_sizes(to)};
  }

  Sized compute(const Node& node) {
    const AxisMap map = axis_map(node);
    std::vector<Sized> operands;
    for (Value operand : node.operands)
      operands.push_back(node.op == Op::Elementwise ? sized(operand) : varied(sized(operand)));
    std::map<int64_t, Size> labelled;
    for (int64_t k : c_.shuffled(sequence(std::ssize(operands)))) {
      for (size_t a = 0; a < map.operands[k].size(); ++a) {
        if (operands[k].sizes[a].length && map.operands[k][a] != AxisMap::kOpaque)
          labelled.emplace(map.operands[k][a], operands[k].sizes[a]);
      }
    }
    const bool indexes = node.op == Op::Gather || node.op == Op::Scatter;
    const bool keeps_axis = node.op == Op::Scatter || node.op == Op::Scan || node.op == Op::ArgSort;
    const bool takes_bounded = indexes || keeps_axis || node.op == Op::Concat;
    // No index into an empty axis has a meaning.
    const bool has_indices =
        indexes && (!labelled.contains(node.axis()) || labelled[node.axis()].exact > 0);
    Values values;
    for (size_t k = 0; k < operands.size(); ++k) {
      Sized& x = operands[k];
      for (int a = 0; a < x.value->rank(); ++a) {
        const int64_t label = map.operands[k][a];
        if (labelled.contains(label)) x = resizer_.resized(x, a, labelled[label]);
        if (label == AxisMap::kOpaque && (!takes_bounded || (has_indices && !x.sizes[a].exact)))
          x = resizer_.unbounded(x, a);
      }
      values.push_back(x.value);
    }

    Sized result{b_.like(node, values, node.shape()), static_sizes(node.shape())};
    for (int r = 0; r < node.rank(); ++r) {
      if (labelled.contains(map.result[r])) result.sizes[r] = labelled[map.result[r]];
    }
    if (node.op == Op::Concat) {
      Sizes parts;
      for (const Sized& part : operands) parts.push_back(part.sizes[node.axis()]);
      result.sizes[node.axis()] = resizer_.joined(Fn::Add, parts);
    }
    if (keeps_axis && operands[0].sizes[node.axis()].length) {
      Size& size = result.sizes[node.axis()] = operands[0].sizes[node.axis()];
      if (node.shape()[node.axis()] < values[0]->shape()[node.axis()]) {
        size = resizer_.hidden(std::min(size.exact, node.shape()[node.axis()]));
        result.value = b_.bound(result.value, size.length, node.axis());
      }
    }
    const bool reduces_nothing =
        node.op == Op::Reduce && std::ranges::any_of(node.attrs.axes, [&](int64_t a) {
          return operands[0].sizes[a].exact == 0;
        });
    if (keeps_sums_exact_ && reduces_nothing && !is_arithmetic(node.attrs.reducer))
      return {b_.full(node.type, 0), static_sizes(node.shape())};
    return result;
  }

  Choices& c_;
  bool keeps_sums_exact_;
  int64_t rarity_ = c_.among({2, 4, 10});
  Resizer resizer_{b_, c_};
  std::unordered_map<Value, Sizes> sizes_;
};

}  // namespace

Program with_random_bounds(const Program& program, Choices& choices, bool keeps_sums_exact) {
  return Bounder(program, choices, keeps_sums_exact).run();
}

}  // namespace tremula
