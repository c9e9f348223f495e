#pragma once

#include <array>
#include <cmath>

#include "../support.h"
#include "exact_values.h"
#include "random_program.h"

namespace tremula {

/// The values that a random program has so far, and new inputs and constants.
class ValuePool {
 protected:
  static constexpr double kInf = std::numeric_limits<double>::infinity();

  ValuePool(Program& program, Choices& choices, Palette palette)
      : b_(program),
        c_(choices),
        portable_(palette == Palette::Portable),
        tiny_(palette == Palette::Tiny) {}

  using Range = ExactValues::Range;

  bool wild(int64_t rarity) { return !portable_ && c_.one_in(rarity); }
  int64_t most_elements() const { return tiny_ ? 300 : 6000; }
  int64_t extent() {
    if (tiny_) return c_.among({1, 2, 3, 4, 4, 6, 8});
    return c_.among({1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 12, 16, 17, 33, 64, 131});
  }
  int axis_of(Value x) { return static_cast<int>(c_.between(0, x->rank() - 1)); }
  DType dtype() { return c_.one_in(2) ? static_cast<DType>(c_.between(0, 9)) : DType::F32; }
  DType index_type() { return c_.among({DType::I32, DType::I64, DType::U8, DType::I16}); }
  /// A type that can be added up.
  static DType summable(DType type) {
    return type == DType::Bool ? DType::I32 : arithmetic_type(type);
  }

  Value any() {
    const int64_t last = std::ssize(pool_) - 1;
    return pool_[last - std::max<int64_t>(c_.between(-last, last), 0)];
  }

  Dims shape() {
    Dims dims;
    for (int64_t rank = c_.between(1, 5); rank > 0; --rank) {
      if (const int64_t n = extent(); n * product(dims) <= most_elements() / 3) dims.push_back(n);
    }
    return dims;
  }

  Value fresh(const Dims& dims, DType type) {
    if (wild(5)) return b_.literal(awkward_numbers({type, dims}, c_.generator()));
    if (wild(4)) {  // a weight that is only read, which the prologue prepares
      const int64_t weight = b_.declare(cat("w", weights_++), {type, dims}, VariableRole::Model);
      return exact_.note(b_.outermost([&] { return b_.read(weight); }), ExactValues::kSmall);
    }
    Value x = b_.outermost([&] { return b_.input({portable_ ? DType::F32 : type, dims}); });
    return exact_.convert(exact_.note(x, ExactValues::kSmall), type);
  }

  /// An old value seen in this shape, or a new one.
  Value shaped(const Dims& dims, DType type) {
    Values fitting;
    std::ranges::copy_if(pool_, std::back_inserter(fitting),
                         [&](Value x) { return x->type.elements() == product(dims); });
    const int64_t kind = c_.between(0, 7);
    if (kind > 3 && !fitting.empty())
      return exact_.convert(b_.reshape(fitting[c_.between(0, fitting.size() - 1)], dims), type);
    const int64_t axis = c_.between(0, dims.size() - 1);
    if (kind == 1) return b_.broadcast(fresh({dims[axis]}, type), dims, {axis});
    if (kind == 2) {
      const int number = c_.between(0, 3);
      Value splat = b_.full({type, dims}, number);
      exact_.note(view_source(splat), {3, true});
      return splat;
    }
    if (kind == 3 && wild(2))
      return b_.reshape(b_.convert(b_.iota(DType::I32, product(dims)), type), dims);
    return fresh(dims, type);
  }

  Value first_of(Value x, DType type) {
    Value flat = b_.reshape(x, {x->type.elements()});
    return b_.convert(b_.reshape(b_.slice_axis(flat, 0, 0, 1), {}), type);
  }

  static Tensor awkward_numbers(const Type& type, std::mt19937 random) {
    static const std::array kAwkward = {
        kInf,  -kInf, std::nan(""), -0.0, 0.0,    0.5,  -2.5,   0.1,     1e-7,   1e-40,  127.,
        -128., 255.,  32767.,       63.,  65520., 3e38, 0x1p31, -0x1p31, 0x1p63, -0x1p63};
    Tensor tensor = small_numbers(type, random);
    const unsigned rarity = 1U << random() % 7;
    for (int64_t i = 0; i < type.elements(); ++i) {
      if (random() % rarity == 0)
        tensor.set(i, Scalar::of(kAwkward[random() % kAwkward.size()], type.dtype));
    }
    return tensor;
  }

  Builder b_;
  Choices& c_;
  bool portable_;
  bool tiny_;
  ExactValues exact_{b_, c_};
  Values pool_;  // what later nodes may use; none is 0-d
  int weights_ = 0;
  int depth_ = 0;  // of loops
};

}  // namespace tremula
