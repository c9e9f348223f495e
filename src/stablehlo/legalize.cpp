#include <algorithm>
#include <limits>
#include <utility>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "stablehlo/writer.h"

namespace tremula::stablehlo {
namespace {

using Values = std::vector<Value>;

constexpr int64_t kMaxSlicedTaps = 16;

class Legalizer : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  Value rewrite(Value node) override {
    switch (node->op) {
      case Op::Elementwise:
        return elementwise(node->attrs.fn, mapped(node->operands), node->dtype());
      case Op::Window: return window(*node, mapped(node->operands[0]));
      case Op::Contract: return contract(*node);
      case Op::Update: return update(*node);
      case Op::ArgSort: return argsort(*node);
      case Op::Cholesky: return cholesky(mapped(node->operands[0]));
      case Op::Scatter:
        return node->attrs.reducer == Reducer::Replace ? replace(*node) : clone(node);
      default: return clone(node);
    }
  }

  /// Applies `fn` with a constant as the second operand.
  Value with(Fn fn, Value x, double constant) {
    return b_.apply(fn, {x, b_.full({x->dtype(), {}}, constant)});
  }

  Value elementwise(Fn fn, Values in, DType to) {
    Value x = in.front();
    switch (fn) {
      case Fn::Copy: return x;
      case Fn::Select:
      case Fn::Bitcast: return b_.apply(fn, in, to);
      case Fn::Convert:
        if (to == DType::Bool) return with(Fn::Ne, x, 0);
        return b_.convert(is_float(x->dtype()) && !is_float(to) ? b_.convert(x, DType::I64) : x,
                          to);
      case Fn::RandomBits: return random_bits(x, in[1]);
      case Fn::RoundStochastic: return round_stochastic(x, in[1], to);
      case Fn::Valid: return b_.apply(Fn::Lt, {b_.full(x->type, 0), x});
      default: break;
    }
    if (is_half(x->dtype())) {
      for (Value& operand : in) operand = b_.convert(operand, DType::F32);
      return b_.convert(elementwise(fn, in, arithmetic_type(to)), to);
    }
    if (fn == Fn::Trunc) {
      return b_.apply(Fn::Select,
                      {with(Fn::Lt, x, 0), b_.apply(Fn::Ceil, in), b_.apply(Fn::Floor, in)});
    }
    if (to == DType::U8 && fn == Fn::Abs) return x;
    if (to == DType::U8 && fn == Fn::Neg) return b_.apply(Fn::Sub, {b_.full({to, {}}, 0), x});
    Value result = b_.apply(fn, in, to);
    if (is_float(to) || (fn != Fn::Div && fn != Fn::Rem)) return result;
    return b_.apply(Fn::Select, {with(Fn::Eq, in[1], 0), b_.full({to, {}}, 0), result});
  }

  Value random_bits(Value key, Value position) {
    auto xor_shift = [&](Value x, int bits) {
      Value high = with(Fn::And, with(Fn::ShiftRight, x, bits), (1U << (32 - bits)) - 1);
      return b_.apply(Fn::Xor, {x, high});
    };
    auto mix = [&](Value x) {
      x = with(Fn::Mul, xor_shift(x, 16), static_cast<int32_t>(kMixFirst));
      return xor_shift(with(Fn::Mul, xor_shift(x, 15), static_cast<int32_t>(kMixSecond)), 16);
    };
    Value first = mix(b_.apply(Fn::Add, {position, b_.convert(key, DType::I32)}));
    return mix(b_.apply(Fn::Xor, {first, b_.convert(with(Fn::ShiftRight, key, 32), DType::I32)}));
  }

  /// Adds noise to the bits that the half type lacks, and cuts them off.
  Value round_stochastic(Value x, Value bits, DType to) {
    const int lost = to == DType::BF16 ? 0xFFFF : 0x1FFF;
    auto jolted = [&](Value whole) {
      return with(Fn::And, b_.apply(Fn::Add, {whole, with(Fn::And, bits, lost)}), ~lost);
    };
    Value size = b_.apply(Fn::Abs, {x});
    Value rounded =
        b_.apply(Fn::Bitcast, {jolted(b_.apply(Fn::Bitcast, {size}, DType::I32))}, DType::F32);
    if (to == DType::F16) {  // whose subnormal numbers are evenly spaced
      Value units = jolted(b_.convert(with(Fn::Mul, size, 0x1p37), DType::I32));
      Value tiny = with(Fn::Mul, b_.convert(units, DType::F32), 0x1p-37);
      rounded = b_.apply(Fn::Select, {with(Fn::Lt, size, 0x1p-14), tiny, rounded});
    }
    rounded = b_.apply(Fn::Select, {with(Fn::Lt, x, 0), b_.apply(Fn::Neg, {rounded}), rounded});
    Value is_finite = with(Fn::Lt, size, std::numeric_limits<double>::infinity());
    return b_.convert(b_.apply(Fn::Select, {is_finite, rounded, x}), to);
  }

  Value take(Value x, int axis, Value indices) {
    Dims shape = x->shape();
    shape[axis] = indices->shape()[0];
    return b_.add(Op::Gather, {x->dtype(), shape}, {x, b_.broadcast(indices, shape, {axis})},
                  {.axes = {axis}});
  }

  /// For each place and then each tap, where it falls.
  Value window_indices(const Subscript& s, int64_t places, int64_t taps) {
    auto steps = [&](int64_t count, int axis, int64_t step) {
      return b_.broadcast(with(Fn::Mul, b_.iota(DType::I64, count), step), {places, taps}, {axis});
    };
    Value both = b_.apply(Fn::Add, {steps(places, 0, s.stride), steps(taps, 1, s.dilation)});
    return b_.reshape(with(Fn::Sub, both, s.padding), {places * taps});
  }

  static Dims split_axis(Dims shape, int axis, int64_t outer, int64_t inner) {
    shape[axis] = inner;
    shape.insert(shape.begin() + axis, outer);
    return shape;
  }

  Value window(const Node& node, Value x) {
    const int axis = node.axis();
    const int64_t places = node.shape()[axis];
    const int64_t taps = node.shape().back();
    if (taps > kMaxSlicedTaps) {
      const Subscript s{.stride = node.attrs.stride, .dilation = node.attrs.dilation};
      Value taken = take(x, axis, window_indices(s, places, taps));
      taken = b_.reshape(taken, split_axis(x->shape(), axis, places, taps));
      return b_.move_axis(taken, axis + 1, x->rank());
    }
    Dims shape = node.shape();
    shape.back() = 1;
    Values slices;
    for (int64_t tap = 0; tap < taps; ++tap) {
      Dims offsets(x->rank());
      Dims steps(x->rank(), 1);
      offsets[axis] = tap * node.attrs.dilation;
      steps[axis] = node.attrs.stride;
      slices.push_back(
          b_.reshape(b_.slice(x, offsets, steps, {shape.begin(), shape.end() - 1}), shape));
    }
    return b_.concat(slices, x->rank());
  }

  Value update(const Node& node) {
    const Attrs& attrs = node.attrs;
    if (attrs.steps == Dims(node.rank(), 1)) return clone(&node);
    const Values in = mapped(node.operands);
    auto spread = [&](Value part) {
      return b_.pad(part, attrs.offsets, attrs.steps, node.shape());
    };
    return b_.apply(Fn::Select,
                    {spread(b_.full({DType::Bool, in[1]->shape()}, 1)), spread(in[1]), in[0]});
  }

  Value argsort(const Node& node) {
    Value x = mapped(node.operands[0]);
    Value order = b_.argsort(x, node.axis(), x->shape()[node.axis()], node.attrs.descending);
    return b_.slice_axis(order, node.axis(), 0, node.shape()[node.axis()]);
  }

  /// Row by row, since XLA's own gives NaN throughout for a failure, and so hides where it was.
  Value cholesky(Value given) {
    const Dims& shape = given->shape();
    const int last = given->rank() - 1;
    auto select = [&](Value is, Value yes, Value no) {
      return b_.apply(Fn::Select, {is, yes, no});
    };
    auto positions = [&](int axis) {
      return b_.broadcast(b_.iota(DType::I64, shape[axis]), shape, {axis});
    };
    Value rows = positions(last - 1);
    Value columns = positions(last);
    Value zero = b_.full(given->type, 0);
    // The elements at which `is_chosen` holds, repeated along the axis.
    auto spread = [&](Value x, Value is_chosen, int axis) {
      Dims others = sequence(last + 1);
      others.erase(others.begin() + axis);
      return b_.broadcast(b_.reduce(select(is_chosen, x, zero), {axis}), shape, others);
    };
    Dims swapped = sequence(last + 1);
    std::swap(swapped[last - 1], swapped[last]);
    auto step = [&](Value k, const Values& carried) -> Values {
      Value rest = carried[0];
      Value was_sound = carried[1];
      Value is_row = b_.apply(Fn::Eq, {rows, k});
      Value is_column = b_.apply(Fn::Eq, {columns, k});
      Value row = spread(rest, is_row, last - 1);
      Value pivot = spread(row, is_column, last);
      Value root = b_.apply(Fn::Sqrt, {pivot});
      row = select(is_column, root, b_.apply(Fn::Div, {row, root}));
      Value is_sound = b_.apply(Fn::And, {was_sound, b_.apply(Fn::Lt, {zero, pivot})});
      Value stopped = select(b_.apply(Fn::And, {was_sound, is_column}), pivot, given);
      Value below = b_.apply(Fn::Sub, {rest, b_.apply(Fn::Mul, {row, b_.transpose(row, swapped)})});
      rest = select(b_.apply(Fn::Lt, {k, rows}), below, rest);
      return {select(is_row, select(is_sound, row, stopped), rest), is_sound};
    };
    Value factor = b_.loop(shape[last], {given, b_.full({DType::Bool, shape}, 1)}, {}, step)[0];
    return select(b_.apply(Fn::Le, {rows, columns}), factor, zero);
  }

  /// XLA lets any of the updates to one place win, so this finds the last of them first.
  Value replace(const Node& node) {
    const Values in = mapped(node.operands);
    const Dims& shape = in[1]->shape();
    Value order = b_.broadcast(b_.iota(DType::I32, shape[node.axis()]), shape, node.attrs.axes);
    const Type places{DType::I32, node.shape()};
    Value last = b_.add(Op::Scatter, places, {b_.full(places, -1), in[1], order},
                        {.reducer = Reducer::Max, .axes = node.attrs.axes});
    Value updates = b_.add(Op::Gather, node.type, {in[2], last}, {.axes = node.attrs.axes});
    return b_.apply(Fn::Select, {with(Fn::Lt, last, 0), in[0], updates});
  }

  /// An axis that is indexed by a vector: for a window, of an axis with a spare element at each
  /// end.
  struct Indexed {
    int axis;
    Value indices;
    bool is_window;
  };

  /// Leaves plain subscripts, one for each axis of `shape`, which grows to match.
  std::vector<Indexed> make_plain(const Node& node, Subscripts& subscripts, Dims& shape) {
    const Dims extents = label_extents(node);
    std::vector<Indexed> found;
    for (int a = static_cast<int>(shape.size()); a-- > 0;) {
      Subscript s = std::exchange(subscripts[a], {subscripts[a].label});
      if (s.is_lookup()) {
        found.push_back({a, mapped(node.operands[s.indices]), false});
        shape[a] = extents[s.label];
      } else if (s.is_window()) {
        --s.padding;
        found.push_back({a, window_indices(s, extents[s.label], extents[s.tap]), true});
        subscripts.insert(subscripts.begin() + a + 1, {s.tap});
        shape = split_axis(shape, a, extents[s.label], extents[s.tap]);
      }
    }
    return found;
  }

  Value with_spare_ends(Value x, int axis) {
    Dims offsets(x->rank());
    Dims shape = x->shape();
    offsets[axis] = 1;
    shape[axis] += 2;
    return b_.pad(x, offsets, Dims(x->rank(), 1), shape);
  }

  /// What is not one convolution becomes gathers, a plain contraction, and scatters.
  Value contract(const Node& node) {
    if (image_operand(node) >= 0) return clone(&node);
    std::vector<Subscripts> subscripts = node.attrs.subscripts;
    Values factors;
    for (int t = 0; t < 2; ++t) {
      Value x = mapped(node.operands[t]);
      Dims shape = x->shape();
      for (const auto& [axis, indices, is_window] : make_plain(node, subscripts[t], shape))
        x = take(is_window ? with_spare_ends(x, axis) : x, axis, indices);
      factors.push_back(b_.reshape(x, shape));
    }
    Dims shape = node.shape();
    const std::vector<Indexed> scattered = make_plain(node, subscripts[2], shape);
    Value terms = b_.contract(factors[0], factors[1], subscripts, shape);
    shape = node.shape();
    for (const Indexed& each : scattered) shape[each.axis] = each.indices->shape()[0];
    terms = b_.reshape(terms, shape);
    for (const auto& [axis, indices, is_window] : scattered) {
      Type type = terms->type;
      type.shape[axis] = node.shape()[axis] + (is_window ? 2 : 0);
      terms = b_.add(Op::Scatter, type,
                     {b_.full(type, 0), b_.broadcast(indices, terms->shape(), {axis}), terms},
                     {.axes = {axis}});
      terms = b_.slice_axis(terms, axis, is_window, node.shape()[axis]);
    }
    return terms;
  }
};

}  // namespace

Program legalize(const Program& program) { return Legalizer(program).run(); }

}  // namespace tremula::stablehlo
