// Turns a group into scalar expressions. Views leave no trace but in the indices.

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "ir/ops.h"
#include "lower/factor_masks.h"
#include "lower/group.h"

namespace tremula {
namespace {

using Kind = Expr::Kind;
using AxisKind = Kernel::AxisKind;

constexpr int kAlways = -1;  // in place of a condition

class KernelBuilder {
 public:
  explicit KernelBuilder(const Storage& storage) : storage_(storage) {}

  Kernel build(const Group& group, const std::function<bool(int)>& is_read) {
    Value first = group.front().value;
    if (group.front().defines && scatters(first))
      return first->op == Op::Scatter ? scatter(group.front()) : scattered_product(group.front());
    for (int64_t extent : first->shape()) kernel_.axes.push_back({extent});
    for (const Member& member : group) {
      int value = 0;
      if (member.source) {
        value = load(*member.source, member.value->dtype(), member.index, kAlways);
      } else if (member.defines) {
        value = members_[member.value] = compute(member.value, member.index, kAlways);
      } else {
        value = element(member.value, member.index, kAlways);
      }
      if (member.defines && !is_read(member.place.buffer)) continue;
      kernel_.stores.push_back(
          {member.place.buffer, member.place.address(member.index), value, member.joining});
    }
    return std::move(kernel_);
  }

 private:
  int add(Expr expr) {
    auto [entry, is_new] = numbers_.try_emplace(expr.text(), kernel_.exprs.size());
    if (is_new) kernel_.exprs.push_back(std::move(expr));
    return entry->second;
  }

  int apply(Fn fn, DType dtype, std::vector<int> arguments) {
    return add({.kind = Kind::Apply, .dtype = dtype, .arguments = std::move(arguments), .fn = fn});
  }

  int position(const Index& index, DType dtype) {
    return add({.kind = Kind::Position, .dtype = dtype, .index = index});
  }

  int inside(const Index& index, int64_t limit) {
    if (index.lowest() >= 0 && index.highest() < limit) return kAlways;
    return add({.kind = Kind::Inside, .dtype = DType::Bool, .index = index, .limit = limit});
  }

  int both(int a, int b) {
    return a == kAlways || b == kAlways ? std::max(a, b) : apply(Fn::And, DType::Bool, {a, b});
  }

  int load(const Place& place, DType dtype, const Indices& index, int guard) {
    Expr expr{
        .kind = Kind::Load, .dtype = dtype, .index = place.address(index), .buffer = place.buffer};
    if (guard != kAlways) expr.arguments = {guard};
    return add(std::move(expr));
  }

  /// The index may be out of range where `guard` is false.
  int element(Value value, const Indices& index, int guard) {
    // Fusion has checked that members are only ever used at their own index.
    if (auto member = members_.find(value); member != members_.end()) return member->second;
    if (storage_.stored.contains(value))
      return load(storage_.places.at(value), value->dtype(), index, guard);
    auto [entry, is_new] = computed_.try_emplace({value, index, guard});
    if (is_new) entry->second = compute(value, index, guard);
    return entry->second;
  }

  int compute(Value node, const Indices& index, int guard) {
    if (is_view(node)) return element(node->operands[0], source_index(*node, index), guard);
    switch (node->op) {
      case Op::Constant: return add({.dtype = node->dtype(), .constant = node->attrs.scalar});
      case Op::Iota: return position(index[0], node->dtype());
      case Op::Counter: return position(storage_.counters.at(node), node->dtype());
      case Op::Pad: return pad(*node, index, guard);
      case Op::Gather: return element(node->operands[0], redirected(*node, index, guard), guard);
      case Op::Reduce: return reduce(*node, index);
      case Op::Contract: return contract(*node, index);
      case Op::Repair: return repair(*node, index);
      case Op::Elementwise: break;
      default:
        throw InternalError(cat(name_of(*node), " cannot be part of a kernel", located(*node)));
    }
    std::vector<int> arguments;
    arguments.reserve(node->operands.size());
    for (Value operand : node->operands) arguments.push_back(element(operand, index, guard));
    return node->is(Fn::Copy) ? arguments[0] : apply(node->attrs.fn, node->dtype(), arguments);
  }

  Indices source_index(const Node& view, const Indices& index) const {
    const Attrs& attrs = view.attrs;
    Indices source = index;
    switch (view.op) {
      case Op::Reshape: return reshaped(index, view.shape(), view.operands[0]->shape());
      case Op::Transpose:
        for (int a = 0; a < view.rank(); ++a) source[attrs.axes[a]] = index[a];
        break;
      case Op::Broadcast:
        source.clear();
        for (int64_t axis : attrs.axes) source.push_back(index[axis]);
        break;
      case Op::Slice:
        for (int a = 0; a < view.rank(); ++a)
          source[a] = index[a] * attrs.steps[a] + attrs.offsets[a];
        break;
      case Op::Window:
        source[view.axis()] = index[view.axis()] * attrs.stride + index.back() * attrs.dilation;
        source.pop_back();
        break;
      default: source[0] = index[0] + storage_.counters.at(view.operands[1]) * view.shape()[0];
    }
    return source;
  }

  /// The conditions under which `index` is a multiple of `step` that is below `count` of them.
  std::array<int, 2> on_grid(const Index& index, int64_t step, int64_t count) {
    return {inside(index % step, 1), inside(index / step, count)};
  }

  int pad(const Node& node, Indices index, int guard) {
    Value operand = node.operands[0];
    int present = kAlways;
    for (int a = 0; a < node.rank(); ++a) {
      const Index shifted = index[a] - node.attrs.offsets[a];
      for (int condition : on_grid(shifted, node.attrs.steps[a], operand->shape()[a]))
        present = both(present, condition);
      index[a] = shifted / node.attrs.steps[a];
    }
    const int value = element(operand, index, both(guard, present));
    if (present == kAlways) return value;
    return apply(Fn::Select, node.dtype(),
                 {present, value, add({.dtype = node.dtype(), .constant = node.attrs.scalar})});
  }

  Indices redirected(const Node& node, Indices index, int guard) {
    const int64_t extent = node.operands[0]->shape()[node.axis()];
    index[node.axis()] =
        Index::of(Index::Atom::Kind::Data, element(node.operands[1], index, guard), extent);
    return index;
  }

  Kernel scatter(const Member& member) {
    const Node& node = *member.value;
    const Dims& shape = node.operands[1]->shape();
    for (int a = 0; a < node.rank(); ++a)
      kernel_.axes.push_back({shape[a], a == node.axis() ? AxisKind::Ordered : AxisKind::Parallel});
    const Indices index = axes_of(shape);
    const Index address = member.place.address(redirected(node, index, kAlways));
    kernel_.stores.push_back({member.place.buffer, address,
                              element(node.operands[2], index, kAlways), node.attrs.reducer});
    return std::move(kernel_);
  }

  Index looked_up(const Node& contraction, const Subscript& s, const Index& label, int64_t extent) {
    return Index::of(Index::Atom::Kind::Data,
                     element(contraction.operands[s.indices], {label}, kAlways), extent);
  }

  /// Loops over the entries of the result's index vectors, and adds a product where each points.
  Kernel scattered_product(const Member& member) {
    const Node& node = *member.value;
    const Subscripts& subscripts = node.attrs.subscripts[2];
    Dims shape = node.shape();
    for (int a = 0; a < node.rank(); ++a) {
      const bool looks_up = subscripts[a].is_lookup();
      if (looks_up) shape[a] = node.operands[subscripts[a].indices]->shape()[0];
      kernel_.axes.push_back({shape[a], looks_up ? AxisKind::Ordered : AxisKind::Parallel});
    }
    Indices index = axes_of(shape);
    const int sum = contract(node, index);
    for (int a = 0; a < node.rank(); ++a) {
      if (subscripts[a].is_lookup())
        index[a] = looked_up(node, subscripts[a], index[a], node.shape()[a]);
    }
    // A single term needs no accumulator.
    const bool is_single =
        kernel_.guards.empty() && std::ranges::all_of(kernel_.axes, [](const Kernel::Axis& axis) {
          return axis.kind != AxisKind::Reduced || axis.extent == 1;
        });
    kernel_.stores.push_back({member.place.buffer, member.place.address(index),
                              is_single ? kernel_.exprs[sum].arguments[0] : sum, Reducer::Sum});
    return std::move(kernel_);
  }

  Index reduced_axis(int64_t extent) {
    kernel_.axes.push_back({extent, AxisKind::Reduced});
    return Index::axis(kernel_.rank() - 1, extent);
  }

  int reduce(const Node& node, Indices index) {
    Value operand = node.operands[0];
    Dims extents;
    for (int64_t axis : node.attrs.axes) extents.push_back(operand->shape()[axis]);
    // The reductions of one kernel share their axes.
    if (reduced_.empty())
      std::ranges::transform(extents, std::back_inserter(reduced_),
                             [&](int64_t n) { return reduced_axis(n); });
    for (size_t k = 0; k < reduced_.size(); ++k)
      index.insert(index.begin() + node.attrs.axes[k], reduced_[k]);
    std::vector arguments = {element(operand, index, kAlways)};
    if (node.attrs.reducer == Reducer::ArgMax)
      arguments.push_back(position(dot(reduced_, row_major_strides(extents)), DType::I32));
    return add({.kind = Kind::Reduce,
                .dtype = node.dtype(),
                .arguments = arguments,
                .reducer = node.attrs.reducer});
  }

  void guard_terms(int condition) {
    if (condition != kAlways) kernel_.guards.push_back(condition);
  }

  void mask_terms(const Node& contraction, int factor, const Indices& index) {
    const bool may_overhang = std::ranges::any_of(contraction.attrs.subscripts, [](auto& tensor) {
      return std::ranges::any_of(tensor, &Subscript::is_window);
    });
    for (const FactorMask& mask : factor_masks(contraction, storage_.stored)) {
      if (mask.factor != factor) continue;
      Indices at = index;
      for (Value view : mask.views) at = source_index(*view, at);
      if (may_overhang && (at[0].lowest() < 0 || at[0].highest() >= mask.runs->shape()[0]))
        continue;
      const Place& place = storage_.places.at(mask.runs);
      const TermMask own{place.buffer, place.address(at)};
      if (!std::ranges::count(kernel_.masks, own)) kernel_.masks.push_back(own);
    }
  }

  int contract(const Node& node, const Indices& index) {
    const Dims extents = label_extents(node);
    std::map<int64_t, Index> labels;
    auto label = [&](int64_t number) -> const Index& {
      if (!labels.contains(number)) labels[number] = reduced_axis(extents[number]);
      return labels[number];
    };
    for (int a = 0; a < node.rank(); ++a) {
      const Subscript& s = node.attrs.subscripts[2][a];
      Index at = index[a];
      if (s.is_window()) {
        // Each result gathers its terms: for each tap, the one position that reaches it, if any.
        at = at + s.padding - label(s.tap) * s.dilation;
        for (int condition : on_grid(at, s.stride, extents[s.label])) guard_terms(condition);
        at = at / s.stride;
      }
      labels[s.label] = at;
    }
    std::vector<int> factors;
    for (int t = 0; t < 2; ++t) {
      Value operand = node.operands[t];
      Indices at;
      for (const Subscript& s : node.attrs.subscripts[t]) {
        at.push_back(label(s.label));
        if (s.is_lookup())
          at.back() = looked_up(node, s, at.back(), operand->shape()[at.size() - 1]);
        if (!s.is_window()) continue;
        at.back() = at.back() * s.stride + label(s.tap) * s.dilation - s.padding;
        guard_terms(inside(at.back(), operand->shape()[at.size() - 1]));
      }
      mask_terms(node, t, at);
      const int factor = element(operand, at, kAlways);
      factors.push_back(
          operand->dtype() == node.dtype() ? factor : apply(Fn::Convert, node.dtype(), {factor}));
    }
    return add({.kind = Kind::Reduce,
                .dtype = node.dtype(),
                .arguments = {apply(Fn::Mul, node.dtype(), factors)}});
  }

  /// Elements are numbered in the order of their layout, so that the kernel's axes still merge.
  int repair(const Node& node, const Indices& index) {
    Dims order = sequence(node.rank());
    if (const int64_t minor = node.attrs.minor; minor >= 0)
      std::rotate(order.begin() + minor, order.begin() + minor + 1, order.end());
    const int64_t elements = node.type.elements();
    Index number;
    Indices numbered(node.rank());
    int64_t stride = 1;
    for (int64_t axis : std::views::reverse(order)) {
      number = number + index[axis] * stride;
      numbered[axis] = Index::axis(0, elements) / stride % node.shape()[axis];
      stride *= node.shape()[axis];
    }
    KernelBuilder direct(storage_);
    direct.kernel_.axes.push_back({elements});
    direct.contract(node, numbered);
    return add({.kind = Kind::Repair,
                .dtype = node.dtype(),
                .arguments = {element(node.operands[2], index, kAlways)},
                .index = number,
                .repair = std::make_shared<Kernel>(std::move(direct.kernel_))});
  }

  const Storage& storage_;
  Kernel kernel_;
  Indices reduced_;
  std::unordered_map<std::string, int> numbers_;
  std::unordered_map<Value, int> members_;
  std::map<std::tuple<Value, Indices, int>, int> computed_;
};

}  // namespace

Indices axes_of(const Dims& shape, int first) {
  Indices index;
  for (int64_t extent : shape) index.push_back(Index::axis(first++, extent));
  return index;
}

Indices reshaped(const Indices& index, const Dims& from, const Dims& to) {
  // Runs of axes with equal products are converted apart, which keeps each index as simple as can
  // be.
  Indices result(to.size());
  for (size_t i = 0, j = 0; j < to.size();) {
    const size_t first = j;
    int64_t size = to[j++];
    int64_t covered = 1;
    Index flat;
    while (covered != size) {
      if (covered > size) {
        size *= to[j++];
      } else {
        flat = flat * from[i] + index[i];
        covered *= from[i++];
      }
    }
    for (size_t k = first; k < j; ++k) {
      const Index above = k == first ? 0 : flat / size;
      size /= to[k];
      if (to[k] > 1) result[k] = flat / size - above * to[k];
    }
  }
  return result;
}

int minor_axis(const Group& group) {
  const Member& first = group.front();
  for (int a = 0; a < first.value->rank(); ++a) {
    if (first.place.strides[a] == 1 && first.value->shape()[a] > 1) return a;
  }
  return -1;
}

Kernel build_kernel(const Group& group, const Storage& storage,
                    const std::function<bool(int)>& is_read) {
  return KernelBuilder(storage).build(group, is_read);
}

}  // namespace tremula
