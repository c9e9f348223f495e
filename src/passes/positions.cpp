#include "passes/positions.h"

namespace tremula {
namespace {

std::vector<Positions> flattened(const std::vector<Positions>& axes, Positions::Kind kind) {
  std::vector<Positions> parts;
  for (const Positions& axis : axes) {
    if (axis.kind == kind) {
      parts.insert(parts.end(), axis.parts.begin(), axis.parts.end());
    } else {
      parts.push_back(axis);
    }
  }
  return parts;
}

/// How far a part reaches in the logical numbering, or in the physical one.
Length span_of(const Positions& part, bool is_logical) {
  return is_logical ? part.length : part.extent;
}

}  // namespace

Positions Positions::merged(const std::vector<Positions>& axes) {
  Positions whole{Kind::Product};
  std::vector<Positions>& factors = whole.parts;
  for (const Positions& next : flattened(axes, Kind::Product)) {
    whole.extent *= next.extent;
    whole.length = whole.length * next.length;
    if (next.is_static() && next.extent == 1) continue;
    if (next.is_static() && !factors.empty() && factors.back().is_prefix()) {
      factors.back() =
          prefix(factors.back().extent * next.extent, factors.back().length * next.extent);
    } else {
      factors.push_back(next);
    }
  }
  if (factors.empty()) return all(1);
  return factors.size() == 1 ? factors[0] : whole;
}

Positions Positions::concatenated(const std::vector<Positions>& axes) {
  Positions whole{Kind::Concat, 0, 0};
  std::vector<Positions>& parts = whole.parts;
  for (const Positions& next : flattened(axes, Kind::Concat)) {
    whole.extent += next.extent;
    whole.length = whole.length + next.length;
    if (next.is_prefix() && !parts.empty() && parts.back().is_static()) {
      parts.back() = prefix(parts.back().extent + next.extent, parts.back().length + next.length);
    } else {
      parts.push_back(next);
    }
  }
  return parts.size() == 1 ? parts[0] : whole;
}

bool Positions::agrees_with(const Positions& other) const {
  if (kind != other.kind || extent != other.extent || parts.size() != other.parts.size())
    return false;
  int unproven = 0;  // the length of one part follows from all the others
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].agrees_with(other.parts[i])) return false;
    unproven += parts[i].length != other.parts[i].length;
  }
  return unproven <= 1;
}

std::optional<std::pair<Positions, Positions>> Positions::split(int64_t inner_extent) const {
  std::vector<Positions> outer = flattened({*this}, Kind::Product);
  std::vector<Positions> inner;
  for (int64_t left = inner_extent; left > 1; left /= inner.front().extent) {
    if (outer.empty()) return std::nullopt;
    Positions& last = outer.back();
    if (left % last.extent == 0) {
      inner.insert(inner.begin(), last);
      outer.pop_back();
      continue;
    }
    const std::optional<Length> rest = last.length.divided_by(left);
    if (!last.is_prefix() || last.extent % left || !rest) return std::nullopt;
    inner.insert(inner.begin(), all(left));
    last = prefix(last.extent / left, *rest);
  }
  return std::pair(merged(outer), merged(inner));
}

Value PositionBuilder::apply(Fn fn, Value x, const Length& length) {
  return b_.apply(fn, {x, lengths.value_of(length, x->dtype())});
}

std::vector<Value> PositionBuilder::digits(const Positions& product, Value position,
                                           bool is_logical) {
  std::vector<Value> result(product.parts.size());
  for (size_t i = result.size() - 1; i > 0; --i) {
    const Length base = span_of(product.parts[i], is_logical);
    Value quotient = apply(Fn::Div, position, base);
    result[i] = b_.apply(Fn::Sub, {position, apply(Fn::Mul, quotient, base)});
    position = quotient;
  }
  result[0] = position;
  return result;
}

Value PositionBuilder::by_part(
    const Positions& concat, Value position, bool is_logical,
    const std::function<Value(const Positions&, Value, const Length&)>& in_part) {
  Value result = nullptr;
  Length start;
  Length other_start;
  for (const Positions& part : concat.parts) {
    Value own = in_part(part, result ? apply(Fn::Sub, position, start) : position, other_start);
    result = result ? b_.apply(Fn::Select, {apply(Fn::Lt, position, start), result, own}) : own;
    start = start + span_of(part, is_logical);
    other_start = other_start + span_of(part, !is_logical);
  }
  return result;
}

Value PositionBuilder::run_at(const Positions& positions, Value physical) {
  if (positions.is_prefix()) {
    Value valid =
        b_.apply(Fn::Sub, {lengths.value_of(positions.length, physical->dtype()), physical});
    if (positions.is_static()) return valid;
    return b_.apply(Fn::Select, {apply(Fn::Lt, physical, positions.length), valid,
                                 apply(Fn::Sub, physical, positions.extent)});
  }
  if (positions.kind == Positions::Kind::Concat) {
    return by_part(positions, physical, false, [&](const Positions& part, Value at, const Length&) {
      return run_at(part, at);
    });
  }
  const std::vector<Value> places = digits(positions, physical, false);
  Value run = run_at(positions.parts[0], places[0]);
  for (size_t i = 1; i < places.size(); ++i) {
    const Positions& part = positions.parts[i];
    Value own = run_at(part, places[i]);
    Value padding = b_.apply(Fn::Add, {apply(Fn::Mul, run, part.extent), places[i]});
    const bool has_no_padding = i == 1 && positions.parts[0].is_static();
    run = has_no_padding ? own : b_.apply(Fn::Select, {apply(Fn::Lt, run, 0), padding, own});
  }
  return run;
}

Value PositionBuilder::is_valid(const Positions& positions, Value physical) {
  if (positions.is_prefix()) return apply(Fn::Lt, physical, positions.length);
  return b_.apply(Fn::Lt, {b_.full(physical->type, 0), run_at(positions, physical)});
}

Value PositionBuilder::translated(const Positions& positions, Value position, bool is_logical) {
  if (positions.is_prefix()) return position;
  if (positions.kind == Positions::Kind::Concat) {
    return by_part(positions, position, is_logical,
                   [&](const Positions& part, Value at, const Length& start) {
                     return apply(Fn::Add, translated(part, at, is_logical), start);
                   });
  }
  const std::vector<Value> places = digits(positions, position, is_logical);
  Value result = translated(positions.parts[0], places[0], is_logical);
  for (size_t i = 1; i < places.size(); ++i) {
    const Positions& part = positions.parts[i];
    Value outer = apply(Fn::Mul, result, span_of(part, !is_logical));
    result = b_.apply(Fn::Add, {outer, translated(part, places[i], is_logical)});
  }
  return result;
}

Value PositionBuilder::logical_of(const Positions& positions, Value physical) {
  return translated(positions, physical, false);
}

Value PositionBuilder::physical_of(const Positions& positions, Value logical) {
  return translated(positions, logical, true);
}

}  // namespace tremula
