#include "passes/lengths.h"

#include <algorithm>

namespace tremula {
namespace {

// A formula past these limits counts as one scalar. That is as right, but may cost a gather.
constexpr int kDeepestFormula = 200;
constexpr size_t kMostLengthTerms = 8;
constexpr int64_t kLargestCoefficient = int64_t{1} << 28;

}  // namespace

void Length::add(Dims factors, int64_t coefficient) {
  std::ranges::sort(factors);
  if ((terms_[factors] += coefficient) == 0) terms_.erase(factors);
}

bool Length::is_small() const {
  auto fits = [](int64_t n) { return -kLargestCoefficient < n && n < kLargestCoefficient; };
  return fits(constant_) && terms_.size() <= kMostLengthTerms &&
         std::ranges::all_of(terms_, [&](const auto& term) {
           return term.first.size() <= kMostLengthTerms && fits(term.second);
         });
}

Length Length::operator+(const Length& other) const {
  Length sum = *this;
  sum.constant_ += other.constant_;
  for (const auto& [factors, coefficient] : other.terms_) sum.add(factors, coefficient);
  return sum;
}

Length Length::operator*(const Length& other) const {
  Length result(constant_ * other.constant_);
  for (const auto& [factors, coefficient] : other.terms_)
    result.add(factors, coefficient * constant_);
  for (const auto& [factors, coefficient] : terms_) {
    result.add(factors, coefficient * other.constant_);
    for (const auto& [more, other_coefficient] : other.terms_) {
      Dims all = factors;
      all.insert(all.end(), more.begin(), more.end());
      result.add(std::move(all), coefficient * other_coefficient);
    }
  }
  return result;
}

std::optional<Length> Length::divided_by(int64_t divisor) const {
  if (constant_ % divisor) return std::nullopt;
  Length quotient(constant_ / divisor);
  for (const auto& [factors, coefficient] : terms_) {
    if (coefficient % divisor) return std::nullopt;
    quotient.terms_[factors] = coefficient / divisor;
  }
  return quotient;
}

Length Lengths::of(Value scalar, int depth) {
  if (scalar->op == Op::Constant && !scalar->attrs.literal) return scalar->attrs.scalar.integer;
  if (const auto known = known_.find(scalar); known != known_.end()) return known->second;
  std::optional<Length> length = expanded(scalar, depth);
  if (!length) {
    length.emplace().add({std::ssize(scalars_)}, 1);
    scalars_.push_back(scalar);
  }
  return known_[scalar] = *length;
}

std::optional<Length> Lengths::expanded(Value scalar, int depth) {
  const bool is_polynomial = scalar->is(Fn::Add) || scalar->is(Fn::Sub) || scalar->is(Fn::Mul);
  if (!is_polynomial || depth == kDeepestFormula) return std::nullopt;
  const Length x = of(scalar->operands[0], depth + 1);
  const Length y = of(scalar->operands[1], depth + 1);
  if (!x.is_small() || !y.is_small()) return std::nullopt;
  return scalar->is(Fn::Mul) ? x * y : x + y * (scalar->is(Fn::Sub) ? -1 : 1);
}

Value Lengths::value_of(const Length& length, DType dtype) {
  auto number = [&](int64_t n) { return b_.scalar(DType::I64, {.integer = n}); };
  auto join = [&](Fn fn, Value x, Value y) { return x ? b_.apply(fn, {x, y}) : y; };
  Value sum = length.constant_ || length.terms_.empty() ? number(length.constant_) : nullptr;
  for (const auto& [factors, coefficient] : length.terms_) {
    Value term = coefficient == 1 ? nullptr : number(coefficient);
    for (int64_t factor : factors) term = join(Fn::Mul, term, scalars_[factor]);
    sum = join(Fn::Add, sum, term);
  }
  return b_.convert(sum, dtype);
}

}  // namespace tremula
