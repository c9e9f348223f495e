#pragma once

#include "ir/ops.h"
#include "value_pool.h"

namespace tremula {

/// Each function adds one kind of computation on `x`, with random attributes and other operands.
class RandomOps : public ValuePool {
 protected:
  using ValuePool::ValuePool;

  Value arithmetic(Value x) {
    DType type = c_.one_in(3) ? dtype() : x->dtype();
    if (type == DType::Bool || (portable_ && !is_float(type))) type = DType::I32;
    const Fn fn = c_.among({Fn::Add, Fn::Sub, Fn::Mul, Fn::Max, Fn::Min});
    const double room = ExactValues::capacity(type);
    const Range range = {fn == Fn::Mul ? std::sqrt(room) : room / 2};
    Value a = exact_.within(x, type, range);
    Value c = exact_.within(shaped(x->shape(), type), type, range);
    const auto [p, q] = std::pair(exact_.of(a), exact_.of(c));
    const Range joint = {std::max(fn == Fn::Mul ? p.bound * q.bound : p.bound + q.bound, p.bound),
                         p.finite && q.finite};
    Value joined = exact_.note(b_.apply(fn, {a, c}), joint);
    if (!c_.one_in(3)) return joined;
    return exact_.note(b_.apply(Fn::Select, {b_.apply(Fn::Lt, {a, c}), joined, a}), joint);
  }

  Value any_function(Value x) {
    // The last, Valid, makes a promise that only mask_padding keeps.
    const auto fn = static_cast<Fn>(c_.between(0, kFnCount - 2));
    if (fn == Fn::RandomBits) return b_.random_bits(first_of(x, DType::I64), x->shape());
    if (fn == Fn::RoundStochastic) {
      return b_.apply(fn, {b_.convert(x, DType::F32), shaped(x->shape(), DType::I32)},
                      c_.among({DType::F16, DType::BF16}));
    }
    using enum Fn;
    // These are approximated, so only their first digits count.
    if (is_transcendental(fn)) {
      const DType type = c_.among({DType::F32, DType::F64});
      Value y =
          b_.apply(fn, Values(definition(fn).arity, exact_.within(x, type, {fn == Pow ? 3. : 4.})));
      y = b_.apply(Fn::Add, {b_.apply(Fn::Mul, {y, b_.full({type}, 16)}), b_.full({type}, 0.3)});
      return exact_.note(b_.apply(Fn::Floor, {y}), {1000});
    }
    if (fn == Fn::Bitcast) {
      // To an integer, since a float's signalling NaNs need not survive.
      const int size = size_of(x->dtype());
      if (x->dtype() == DType::Bool) return x;
      return b_.apply(fn, {exact_.canonical(x, true)},
                      std::array{DType::I8, DType::I16, DType::I32, DType::I64}[std::ilogb(size)]);
    }
    const FnDef& def = definition(fn);
    DType type = x->dtype();
    if (def.signature == Signature::Float && !is_float(type)) type = DType::F32;
    if (def.signature == Signature::Integer && is_float(type)) type = index_type();
    const bool adds = fn == Fn::Add || fn == Fn::Sub;
    if (is_float(type) && (fn == Fn::Mul || (adds && depth_))) return arithmetic(x);
    Values operands = {b_.convert(x, type), shaped(x->shape(), type)};
    if (fn == Fn::Select) operands.insert(operands.begin(), shaped(x->shape(), DType::Bool));
    operands.resize(def.arity);
    std::vector<DType> types;
    for (Value& operand : operands) {
      if (fn == Fn::Div || fn == Fn::Pow || fn == Fn::Atan2)
        operand = exact_.canonical(operand, false);
      types.push_back(operand->dtype());
    }
    const DType result = def.signature == Signature::Compare ? DType::Bool : type;
    return accepts(fn, types, result) ? b_.apply(fn, operands, result) : x;
  }

  Value reshape(Value x) {
    Dims dims = c_.shuffled(x->shape());
    switch (c_.between(0, 4)) {
      case 0: return b_.reshape(x, {x->type.elements()});
      case 1: return b_.reshape(x, prepend(1, dims));
      case 2: return b_.reshape(x, {dims[0], x->type.elements() / dims[0]});
      case 3: return b_.broadcast(x, prepend(c_.between(1, 4), x->shape()), shifted(x->rank()));
      default: return b_.reshape(x, dims);
    }
  }

  static Dims shifted(int rank) {
    Dims axes = sequence(rank + 1);
    return {axes.begin() + 1, axes.end()};
  }

  Value slice(Value x) {
    Dims offsets(x->rank());
    Dims steps(x->rank(), 1);
    Dims dims = x->shape();
    for (int a : {axis_of(x), axis_of(x)}) {
      const int64_t whole = x->shape()[a];
      offsets[a] = c_.between(0, whole - 1);
      steps[a] = c_.among({1, 1, 2, 3, -1, -2});
      dims[a] = (steps[a] > 0 ? whole - 1 - offsets[a] : offsets[a]) / std::abs(steps[a]) + 1;
      dims[a] = std::max<int64_t>(dims[a] - c_.one_in(3), 1);
    }
    return b_.slice(x, offsets, steps, dims);
  }

  Value pad(Value x) {
    Dims offsets(x->rank());
    Dims steps(x->rank(), 1);
    Dims dims = x->shape();
    for (int a : {axis_of(x), axis_of(x)}) {
      offsets[a] = c_.among({0, 1, 2, 3, -1, -3});
      steps[a] = c_.among({1, 1, 2, 3});
      dims[a] = std::max<int64_t>(x->shape()[a] * steps[a] + c_.between(-1, 4), 1);
    }
    const double fill = wild(4) ? -kInf : c_.between(0, 1);
    const Range range = exact_.of(x);
    return exact_.note(b_.pad(x, offsets, steps, dims, Scalar::of(fill, x->dtype())),
                       {std::max(range.bound, 1.0), range.finite && fill >= 0});
  }

  Value concat(Value x) {
    const int axis = axis_of(x);
    Values parts = {x};
    c_.repeat(1, [&] {
      Dims dims = x->shape();
      if (c_.one_in(2)) dims[axis] = c_.between(1, 5);
      parts.push_back(shaped(dims, x->dtype()));
    });
    return b_.concat(c_.shuffled(parts), axis);
  }

  Reducer reducer() {
    return c_.among({Reducer::Sum, Reducer::Sum, Reducer::Max, Reducer::Min, Reducer::Product});
  }

  /// `x`, such that joining this many of its elements is exact.
  Value joinable(Value x, Reducer reducer, int64_t terms) {
    if (!is_arithmetic(reducer)) return x;
    const DType type = summable(x->dtype());
    return exact_.within(x, type,
                         {reducer == Reducer::Sum ? ExactValues::capacity(type) / terms : 1});
  }

  Value joined(Value result, Value x, Reducer reducer, int64_t terms) {
    const auto [bound, finite] = exact_.of(x);
    if (reducer == Reducer::ArgMax) return exact_.note(result, {static_cast<double>(terms), true});
    return exact_.note(result, {reducer == Reducer::Sum ? bound * terms : bound, finite});
  }

  Value pool(Value x) {
    const int a = axis_of(x);
    const int64_t dilation = c_.between(1, 2);
    const int64_t taps = c_.between(1, std::min<int64_t>(4, (x->shape()[a] - 1) / dilation + 1));
    Value windows = b_.window(x, a, taps, c_.between(1, 3), dilation);
    return c_.one_in(4) ? windows : reduced(windows, {x->rank()});
  }

  Value reduced(Value x, const Dims& axes) {
    const Reducer how = c_.one_in(5) ? Reducer::ArgMax : reducer();
    int64_t terms = 1;
    for (int64_t axis : axes) terms *= x->shape()[axis];
    x = joinable(x, how, terms);
    return joined(b_.reduce(x, axes, how), x, how, terms);
  }

  Value reduce(Value x) {
    Dims axes = c_.shuffled(sequence(x->rank()));
    axes.resize(c_.between(1, x->rank()));
    Value small = reduced(x, axes);
    if (!c_.one_in(2)) return small;
    Dims kept = sequence(x->rank());
    std::erase_if(kept, [&](int64_t a) { return contains(axes, a); });
    pool_.push_back(b_.broadcast(small, x->shape(), kept));
    return arithmetic(pool_.back());
  }

  /// A few writes of slices, between which other values may read what is written so far.
  Value update(Value x) {
    for (int64_t writes = c_.between(1, 3); writes > 0; --writes) {
      Dims offsets;
      Dims steps;
      Dims dims;
      for (int64_t extent : x->shape()) {
        const bool is_whole = c_.one_in(2);
        offsets.push_back(is_whole ? 0 : c_.between(0, extent - 1));
        steps.push_back(is_whole ? 1 : c_.among({1, 1, 2}));
        const int64_t most = (extent - offsets.back() - 1) / steps.back() + 1;
        dims.push_back(is_whole ? most : c_.between(1, most));
      }
      if (c_.one_in(2)) pool_.push_back(x);
      if (c_.one_in(2)) pool_.push_back(arithmetic(x));
      x = b_.update(x, shaped(dims, x->dtype()), offsets, steps);
    }
    return x;
  }

  Value index(Value x) {
    if (c_.one_in(3)) return update(x);
    const int a = axis_of(x);
    Dims dims = x->shape();
    dims[a] = c_.among({1, 2, 3, 6, 17});
    Value indices = shaped(dims, portable_ ? DType::I32 : index_type());
    if (!c_.one_in(2)) {
      return exact_.note(b_.add(Op::Gather, {x->dtype(), dims}, {x, indices}, {.axes = {a}}),
                         exact_.of(x));
    }
    const Reducer how = c_.one_in(3) ? Reducer::Replace : reducer();
    x = joinable(x, how, dims[a] + 1);
    Value updates = joinable(shaped(dims, x->dtype()), how, dims[a] + 1);
    return b_.add(Op::Scatter, x->type, {x, indices, updates}, {.reducer = how, .axes = {a}});
  }

  /// A diagonal of ones among numbers up to 1 keeps every step whole.
  Value triangular(Value x) {
    const DType type = c_.among({DType::F32, DType::F64});
    const int last = x->rank() - 1;
    const int64_t rows = x->shape()[last - 1];
    Dims square = x->shape();
    square[last] = rows;
    if (rows > 18 || product(square) > most_elements()) return x;
    auto positions = [&](int axis) {
      return b_.broadcast(b_.iota(DType::I32, rows), square, {axis});
    };
    Value a = b_.apply(
        Fn::Select, {b_.apply(Fn::Eq, {positions(last - 1), positions(last)}), b_.full({type}, 1),
                     exact_.within(shaped(square, type), type, {1, true})});
    if (c_.one_in(3)) return b_.cholesky(a);
    return b_.solve_triangular(a, exact_.within(x, type, ExactValues::kSmall), c_.one_in(2));
  }

  Value along_axis(Value x) {
    if (x->rank() >= 2 && c_.one_in(4)) return triangular(x);
    const int a = axis_of(x);
    if (c_.one_in(2)) {
      const int64_t length = x->shape()[a];
      const int64_t count = c_.one_in(2) ? length : c_.between(1, (length + 15) / 16);
      return b_.argsort(x, a, count, c_.one_in(2));
    }
    const Reducer how = reducer();
    x = joinable(x, how, x->shape()[a]);
    return joined(b_.add(Op::Scan, x->type, {x}, {.reducer = how, .axes = {a}}), x, how,
                  x->shape()[a]);
  }

  /// Padding that stands for skipped taps, and a sum that is taken before a product, multiply by
  /// zero: only a plain product outside loops keeps infinities apart from NaN.
  Value contract(Value x, const std::vector<Subscripts>& subscripts, const Dims& other,
                 const Dims& result, const Values& indices = {}) {
    const int64_t work = x->type.elements() * std::min(product(other), product(result));
    if (std::max(product(other), product(result)) > most_elements() || work > 400 * most_elements())
      return x;
    DType type = c_.one_in(3) ? dtype() : c_.among({DType::F32, DType::F32, DType::F64});
    if (type == DType::Bool || (portable_ && !is_float(type))) type = DType::F32;
    const bool finite = depth_ || std::ranges::any_of(subscripts, [](const Subscripts& tensor) {
                          return std::ranges::any_of(tensor, &Subscript::is_window);
                        });
    const auto terms = static_cast<double>(x->type.elements() + product(other));
    const double room = ExactValues::capacity(DType::F32) / terms;
    Value rhs = exact_.within(shaped(other, type), type, {7, finite});
    Value lhs = exact_.within(x, type, {std::min(room / 7, ExactValues::capacity(type)), finite});
    const auto [p, q] = std::pair(exact_.of(lhs), exact_.of(rhs));
    return exact_.note(b_.contract(lhs, rhs, subscripts, result, indices),
                       {p.bound * q.bound * terms, p.finite && q.finite});
  }

  Value contract(Value x, const std::vector<Subscripts>& subscripts, const Dims& extents) {
    std::array<Dims, 3> shapes;
    for (int t = 1; t < 3; ++t) {
      for (const Subscript& s : subscripts[t]) shapes[t].push_back(extents[s.label]);
    }
    return contract(x, subscripts, shapes[1], shapes[2]);
  }

  /// Each axis of `x` is summed, kept, or a batch axis.
  Value multiply(Value x) {
    Dims extents = x->shape();
    extents.push_back(extent());
    std::vector<Subscripts> subscripts = {{}, {{x->rank()}}, {{x->rank()}}};
    for (int a = 0; a < x->rank(); ++a) {
      subscripts[0].push_back({a});
      const int64_t use = c_.between(0, 4);
      if (tiny_ && c_.one_in(6)) continue;  // `x` alone is summed along it
      if (use <= 2) subscripts[1].push_back({a});
      if (use >= 2) subscripts[2].push_back({a});
    }
    for (int t : {1, 2}) subscripts[t] = c_.shuffled(subscripts[t]);
    return contract(x, subscripts, extents);
  }

  /// Over the last one or two axes, with the first as channels: forward, or either gradient.
  Value convolve(Value x) {
    if (x->rank() < 2) return x;
    const int64_t feature = x->rank();
    Dims extents = x->shape();
    extents.push_back(extent());
    std::vector<Subscripts> subscripts = {{{0}}, {{feature}, {0}}, {{feature}}};
    if (c_.one_in(5)) subscripts = {{{0}}, {{0}}, {{0}}};  // depthwise
    const int64_t form = c_.between(0, 2);
    const int64_t first_place = x->rank() - c_.between(1, std::min(2, x->rank() - 1));
    for (int64_t a = 1; a < x->rank(); ++a) {
      for (int t : {0, 2}) subscripts[t].push_back({a});
      if (a < first_place) continue;
      const int64_t tap = std::ssize(extents);
      extents.push_back(c_.between(1, 3));
      subscripts[1].push_back({tap});
      subscripts[form == 1 ? 2 : 0].back() = {a, tap, c_.between(1, 2), c_.between(1, 2),
                                              c_.between(0, 2)};
    }
    if (form == 2) std::swap(subscripts[1], subscripts[2]);
    return contract(x, subscripts, extents);
  }

  /// With `x` as the inputs of a sparse layer: its outputs, or the gradient of its values.
  Value sparse_product(Value x) {
    const int64_t block = x->shape().back() <= 16 && x->rank() > 2 ? x->shape().back() : 1;
    x = b_.reshape(x, {x->shape()[0], x->type.elements() / x->shape()[0] / block, block});
    const Dims outputs = {x->shape()[0], c_.between(1, 4), block};
    const Dims values = {extent(), block, block};
    const Values indices = {shaped({values[0]}, DType::I32), shaped({values[0]}, DType::I64)};
    std::vector<Subscripts> subscripts = {{{0}, {.label = 1, .indices = 2}, {2}},
                                          {{1}, {3}, {2}},
                                          {{0}, {.label = 1, .indices = 3}, {3}}};
    if (!c_.one_in(2)) return contract(x, subscripts, values, outputs, indices);
    std::swap(subscripts[1], subscripts[2]);
    return contract(x, subscripts, outputs, values, indices);
  }
};

}  // namespace tremula
