#include "passes/padded.h"

#include <algorithm>

namespace tremula {
namespace {

/// What is known of the axis that a reshape of `x` has between the strides `low` and `high`.
PaddedAxis axis_between(const Padded& x, int64_t low, int64_t high, Positions positions) {
  PaddedAxis axis{std::move(positions), true, true};
  const Dims& shape = x.value->shape();
  const Dims strides = row_major_strides(shape);
  bool has_bounded = false;
  for (int a = 0; a < x.value->rank(); ++a) {
    const int64_t first = strides[a];
    const int64_t end = first * shape[a];
    // A bounded axis of one position has no width, but it may still be what bounds this one.
    if (x.axes[a].is_bounded() && (first == end || (first < high && low < end))) {
      has_bounded = true;
      axis.has_zero_padding &= x.is_zero_in_padding(a);
    }
    // A step along the new axis must leave the position along this one as it is.
    if (first != end && !x.axes[a].is_uniform)
      axis.is_uniform &= low % end == 0 || first % high == 0;
  }
  axis.has_zero_padding &= has_bounded && axis.is_bounded();
  return axis;
}

Length product_of(std::span<const Length> lengths) {
  Length result = 1;
  for (const Length& length : lengths) result = result * length;
  return result;
}

/// Takes axes from the end of `rest`, as long as they are those that a reshape asks for. Gives
/// their positions, and leaves in `rest` what lies before them.
std::vector<Positions> split_off_axes(Positions& rest, const std::vector<Length>& lengths,
                                      const Dims& shape) {
  const bool one_varies = std::ranges::count(lengths, false, &Length::is_positive_constant) == 1;
  std::vector<Positions> axes;
  for (size_t count = shape.size(); count > 0; --count) {
    const Length& length = lengths[count - 1];
    if (rest.is_prefix()) rest.length = product_of({lengths.data(), count});
    auto halves = count == 1 ? std::pair(Positions::all(1), rest) : rest.split(shape[count - 1]);
    if (!halves || halves->second.extent != shape[count - 1]) break;
    auto& [outer, inner] = *halves;
    // If only this length varies, it follows from the number of elements.
    const bool is_implied = one_varies && !length.is_positive_constant() &&
                            outer.length == product_of({lengths.data(), count - 1});
    if (inner.length != length && !is_implied) break;
    axes.insert(axes.begin(), std::move(inner));
    rest = std::move(outer);
  }
  return axes;
}

}  // namespace

Padded Padded::whole(Value value) {
  Padded padded{value};
  padded.axes.reserve(value->rank());
  for (int64_t extent : value->shape()) padded.axes.push_back({Positions::all(extent)});
  return padded;
}

Dims Padded::bounded_axes() const {
  Dims bounded = sequence(value->rank());
  std::erase_if(bounded, [&](int64_t a) { return !axes[a].is_bounded(); });
  return bounded;
}

Padded PaddingBuilder::masked(Padded x, const Dims& axes, Scalar fill, bool is_factor) {
  const bool is_zero = fill == Scalar{};
  const Dims& shape = x.value->shape();
  Value mask = nullptr;
  for (int64_t a : axes) {
    PaddedAxis& axis = x.axes[a];
    if (!axis.is_bounded() || (is_zero && x.is_zero_in_padding(a))) continue;
    Value at = every_position(shape[a]);
    Value valid = is_factor && at->dtype() == DType::I32
                      ? b_.apply(Fn::Valid, {run_at(axis.positions, at)}, DType::Bool)
                      : is_valid(axis.positions, at);
    Value own = b_.broadcast(valid, shape, {a});
    mask = mask ? b_.apply(Fn::And, {mask, own}) : own;
    axis.is_uniform = false;
    axis.has_zero_padding = true;
  }
  if (!mask) return x;
  for (PaddedAxis& axis : x.axes) axis.has_zero_padding &= is_zero;
  return {b_.apply(Fn::Select, {mask, x.value, b_.scalar(x.value->dtype(), fill)}),
          std::move(x.axes)};
}

Padded PaddingBuilder::moved(Padded x, int axis, const Positions& to) {
  PaddedAxis& own = x.axes[axis];
  if (!own.positions.agrees_with(to)) {
    own.has_zero_padding = false;
    x.producer = nullptr;
    if (!own.is_uniform) {
      Value sources = physical_of(own.positions, logical_of(to, every_position(to.extent)));
      x.value = b_.gather(x.value, b_.broadcast(sources, x.value->shape(), {axis}), axis);
    }
  }
  own.positions = to;
  return x;
}

Padded PaddingBuilder::compacted(const Padded& x, int axis) {
  const Positions& now = x.axes[axis].positions;
  return moved(x, axis, Positions::prefix(now.extent, now.length));
}

Value PaddingBuilder::spread_rows(Value rows, const Positions& from,
                                  const std::vector<Positions>& to) {
  Dims extents;
  for (const Positions& axis : to) extents.push_back(axis.extent);
  const DType dtype = position_type(std::max(from.extent, product(extents)));
  Value logical = nullptr;
  for (int a = 0; a < std::ssize(to); ++a) {
    Value own = b_.broadcast(b_.iota(dtype, extents[a]), extents, {a});
    logical = logical ? b_.apply(Fn::Add, {apply(Fn::Mul, logical, to[a].length), own}) : own;
  }
  Dims shape = rows->shape();
  shape[0] = product(extents);
  Value sources = b_.reshape(physical_of(from, logical), {shape[0]});
  return b_.gather(rows, b_.broadcast(sources, shape, {0}), 0);
}

Padded PaddingBuilder::regrouped(const Padded& x, const std::vector<Length>& lengths,
                                 const Dims& shape) {
  if (shape.empty()) return {b_.reshape(regrouped(x, {1}, {1}).value, {})};
  std::vector<Positions> old;
  old.reserve(x.axes.size());
  for (const PaddedAxis& axis : x.axes) old.push_back(axis.positions);
  Positions rest = Positions::merged(old);
  const std::vector<Positions> kept = split_off_axes(rest, lengths, shape);
  const auto moving = std::ssize(shape) - std::ssize(kept);

  const Dims strides = row_major_strides(shape);
  Padded result{.axes = std::vector<PaddedAxis>(moving)};
  for (int64_t a = moving; a < std::ssize(shape); ++a)
    result.axes.push_back(axis_between(x, strides[a], strides[a] * shape[a], kept[a - moving]));
  if (!moving) return {b_.reshape(x.value, shape), std::move(result.axes), x.producer};

  const Dims row(shape.begin() + moving, shape.end());
  const bool is_uniform = axis_between(x, product(row), x.value->type.elements(), rest).is_uniform;
  std::vector<Positions> prefixes;
  for (int64_t a = 0; a < moving; ++a)
    result.axes[a] = {prefixes.emplace_back(Positions::prefix(shape[a], lengths[a])), is_uniform};
  Value rows = b_.reshape(x.value, prepend(rest.extent, row));
  if (is_uniform) {
    const Dims axes = sequence(std::ssize(shape));
    result.value = b_.broadcast(b_.reshape(b_.slice_axis(rows, 0, 0, 1), row), shape,
                                {axes.begin() + moving, axes.end()});
  } else {
    result.value = b_.reshape(spread_rows(rows, rest, prefixes), shape);
  }
  return result;
}

}  // namespace tremula
