#include "passes/value_ranges.h"

#include <algorithm>
#include <cmath>

#include "ir/ops.h"

namespace tremula {
namespace {

using Range = ValueRanges::Range;
using Box = ValueRanges::Box;

constexpr int kDeepest = 200;
constexpr double kLargestWhole = 0x1p30;  // sums of two such neither wrap nor round

Range exactly(double value) { return {value, value}; }
Range hull(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }
Range truth(bool surely, bool surely_not) { return {surely ? 1. : 0., surely_not ? 0. : 1.}; }
bool is_small(Range range) { return -kLargestWhole < range.low && range.high < kLargestWhole; }

Range range_in(const Tensor& tensor, const Box& box) {
  const DType dtype = tensor.type().dtype;
  const Dims strides = row_major_strides(tensor.type().shape);
  Dims extents;
  for (auto [first, end] : box) extents.push_back(end - first);
  Range range{ValueRanges::kInfinity, -ValueRanges::kInfinity};
  for_each_index(extents, [&](const Dims& index) {
    int64_t at = 0;
    for (size_t a = 0; a < box.size(); ++a) at += (box[a].first + index[a]) * strides[a];
    const double value = convert(tensor.get(at), dtype, DType::F64).real;
    range = hull(range, std::isnan(value) ? Range{} : exactly(value));
  });
  return range;
}

/// One that holds the elements which the view shows in `box`.
Box operand_box(const Node& view, const Box& box) {
  const Dims& shape = view.operands[0]->shape();
  Box source = ValueRanges::whole(shape);
  const Dims from = row_major_strides(shape);
  const Dims to = row_major_strides(view.shape());
  for (int a = 0; a < std::ssize(shape); ++a) {
    if (view.op == Op::Transpose) source[view.attrs.axes[a]] = box[a];
    if (view.op == Op::Broadcast) source[a] = box[view.attrs.axes[a]];
    if (view.op == Op::Slice) {
      auto at = [&](int64_t i) { return view.attrs.offsets[a] + i * view.attrs.steps[a]; };
      const int64_t first = at(box[a].first);
      const int64_t last = at(box[a].second - 1);
      source[a] = {std::min(first, last), std::max(first, last) + 1};
    }
    for (int b = 0; view.op == Op::Reshape && b < view.rank(); ++b) {
      if (from[a] == to[b] && shape[a] == view.shape()[b]) source[a] = box[b];
    }
  }
  return source;
}

Range of_floats(Fn fn, Range a, Range b) {
  const Range nothing = exactly(-ValueRanges::kInfinity);
  const bool a_is_masked = a.is(nothing.low);
  switch (fn) {
    case Fn::Add:
      if (b.is(nothing.low)) return nothing;
      [[fallthrough]];
    case Fn::Sub:
      if (a_is_masked) return nothing;
      return a.is(0) && b.is(0) ? a : Range{};
    case Fn::Mul:
      if (b.is(0)) return b;
      [[fallthrough]];
    case Fn::Div: return a.is(0) || (a_is_masked && b.low > 0) ? a : Range{};
    case Fn::Neg: return a.is(0) ? a : Range{};
    case Fn::Exp: return a_is_masked ? exactly(0) : Range{};
    default: return {};
  }
}

Range of_booleans(Fn fn, Range a, Range b) {
  switch (fn) {
    case Fn::Not: return truth(a.is(0), a.is(1));
    case Fn::And: return truth(a.is(1) && b.is(1), a.is(0) || b.is(0));
    case Fn::Or: return truth(a.is(1) || b.is(1), a.is(0) && b.is(0));
    default: return {};
  }
}

Range of_integers(Fn fn, Range a, Range b) {
  if (!is_small(a) || !is_small(b)) return {};
  switch (fn) {
    case Fn::Add: return {a.low + b.low, a.high + b.high};
    case Fn::Sub: return {a.low - b.high, a.high - b.low};
    case Fn::Lt: return truth(a.high < b.low, a.low >= b.high);
    case Fn::Le: return truth(a.high <= b.low, a.low > b.high);
    case Fn::Eq: return truth(a.is(b.low) && b.is(a.low), a.high < b.low || b.high < a.low);
    default: return {};
  }
}

}  // namespace

Box ValueRanges::whole(const Dims& shape) {
  Box box;
  for (int64_t extent : shape) box.emplace_back(0, extent);
  return box;
}

Range ValueRanges::of(Value value, const Box& box) {
  if (auto known = ranges_.find({value, box}); known != ranges_.end()) return known->second;
  const Range range = ++depth_ < kDeepest ? find(value, box) : Range{};
  --depth_;
  return ranges_[{value, box}] = range;
}

Range ValueRanges::find(Value value, const Box& box) {
  if (value->op == Op::Iota)
    return {static_cast<double>(box[0].first), static_cast<double>(box[0].second - 1)};
  // A box does not survive splitting or merging its axes.
  if (is_view(value) && !(value->op == Op::Reshape && evaluated(value)))
    return of(value->operands[0], operand_box(*value, box));
  if (const Tensor* tensor = evaluated(value)) return range_in(*tensor, box);
  return value->op == Op::Elementwise ? of_elementwise(value, box) : Range{};
}

Range ValueRanges::of_elementwise(Value value, const Box& box) {
  const Fn fn = value->attrs.fn;
  auto operand = [&](size_t k) {
    return of(value->operands[std::min(k, value->operands.size() - 1)], box);
  };
  const Range a = operand(0);
  if (fn == Fn::Select) {
    if (a.is(1)) return operand(1);
    return a.is(0) ? operand(2) : hull(operand(1), operand(2));
  }
  const DType from = value->operands[0]->dtype();
  if (fn == Fn::Convert || fn == Fn::Copy || fn == Fn::RoundStochastic)
    return a.is(0) || a.is(1) || (a.is(-kInfinity) && is_float(value->dtype())) ? a : Range{};
  if (from == DType::Bool) return of_booleans(fn, a, operand(1));
  if (is_float(from)) return of_floats(fn, a, operand(1));
  return size_of(from) >= 4 ? of_integers(fn, a, operand(1)) : Range{};
}

const Tensor* ValueRanges::evaluated(Value value) {
  if (value->attrs.literal) return value->attrs.literal.get();
  if (auto known = tensors_.find(value); known != tensors_.end()) return known->second.get();
  const auto evaluate = definition(value->op).evaluate;
  bool is_known = evaluate && value->op != Op::Contract &&
                  value->type.elements() <= most_evaluated_ && depth_ < kDeepest;
  std::vector<const Tensor*> operands;
  ++depth_;
  for (Value operand : value->operands)
    is_known = is_known && operand->type.elements() <= most_evaluated_ &&
               operands.emplace_back(evaluated(operand));
  --depth_;
  std::shared_ptr<Tensor> result = is_known ? std::make_shared<Tensor>(value->type) : nullptr;
  if (result) evaluate(*value, operands, *result);
  return (tensors_[value] = result).get();
}

}  // namespace tremula
