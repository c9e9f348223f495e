#include "exact_values.h"

namespace tremula {

ExactValues::Range ExactValues::of(Value x) const {
  if (x->dtype() == DType::Bool) return {1, true};
  const auto found = ranges_.find(view_source(x));
  return found == ranges_.end() ? Range{.finite = !is_float(x->dtype())} : found->second;
}

Value ExactValues::note(Value x, Range range) {
  const DType dtype = x->dtype();
  const double limit = is_float(dtype)                    ? capacity(dtype)
                       : is_signed(dtype) && range.finite ? 127
                                                          : -1;
  if (range.bound <= limit && !is_view(x)) ranges_.try_emplace(x, range);
  return x;
}

Value ExactValues::within(Value x, DType dtype, Range range) {
  const Range now = of(x);
  if (!is_float(dtype) || (now.bound <= range.bound && now.finite >= range.finite))
    return convert(x, dtype);
  // From -3 to 4, or else -1 and 1.
  const bool roomy = range.bound >= 4;
  Value bits = b_.apply(Fn::And, {b_.convert(x, DType::I32), b_.full({DType::I32}, roomy ? 7 : 2)});
  Value small = b_.apply(Fn::Sub, {b_.convert(bits, dtype), b_.full({dtype}, roomy ? 3 : 1)});
  const double bound = roomy ? 4 : 1;
  if (range.finite || now.finite || !choices_.one_in(2)) return note(small, {bound, true});
  Value infinity = b_.full({x->dtype()}, std::numeric_limits<double>::infinity());
  Value is_finite = b_.apply(Fn::Lt, {b_.apply(Fn::Abs, {x}), infinity});
  return note(b_.apply(Fn::Select, {is_finite, small, b_.convert(x, dtype)}), {bound, false});
}

Value ExactValues::canonical(Value x, bool without_nan) {
  if (!is_float(x->dtype())) return x;
  Value zero = b_.full({x->dtype()}, 0);
  Value keeps =
      without_nan ? b_.apply(Fn::Lt, {zero, b_.apply(Fn::Abs, {x})}) : b_.apply(Fn::Ne, {zero, x});
  return note(b_.apply(Fn::Select, {keeps, x, zero}), of(x));
}

}  // namespace tremula
