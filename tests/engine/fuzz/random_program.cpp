#include "random_program.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "../support.h"
#include "exact_values.h"
#include "ir/ops.h"
#include "ir/rewriter.h"

namespace tremula {
namespace {

constexpr int64_t kMostElements = 6000;
constexpr double kInf = std::numeric_limits<double>::infinity();

Tensor awkward_numbers(const Type& type, std::mt19937 random) {
  static const std::array kAwkward = {kInf, -kInf,  std::nan(""), -0.0,   0.0,     0.5,    -2.5,
                                      0.1,  1e-7,   1e-40,        127.,   -128.,   255.,   32767.,
                                      63.,  65520., 3e38,         0x1p31, -0x1p31, 0x1p63, -0x1p63};
  Tensor tensor = small_numbers(type, random);
  const unsigned rarity = 1U << random() % 7;
  for (int64_t i = 0; i < type.elements(); ++i) {
    if (random() % rarity == 0)
      tensor.set(i, Scalar::of(kAwkward[random() % kAwkward.size()], type.dtype));
  }
  return tensor;
}

class Generator {
 public:
  Generator(Program& program, Choices& choices, Palette palette)
      : program_(program), b_(program), c_(choices), portable_(palette == Palette::Portable) {}

  void fill() {
    program_.main.results = in_block(true, [&] {
      pool_.push_back(fresh(shape(), dtype()));
      grow(7);
      Values results = {pool_.back()};
      c_.repeat(1, [&] { results.push_back(any()); });
      for (Value& result : results) result = portable_ ? b_.convert(result, DType::F32) : result;
      return results;
    });
    remove_dead_nodes(program_);
  }

 private:
  using Range = ExactValues::Range;

  bool wild(int64_t rarity) { return !portable_ && c_.one_in(rarity); }
  int64_t extent() { return c_.among({1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 12, 16, 17, 33, 64, 131}); }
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
      if (const int64_t n = extent(); n * product(dims) <= kMostElements / 3) dims.push_back(n);
    }
    return dims;
  }

  Value fresh(const Dims& dims, DType type) {
    if (wild(5)) return b_.literal(awkward_numbers({type, dims}, c_.generator()));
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

  /// Runs `body` with a variable that this block reads and writes, if it may have one.
  Values in_block(bool may_write, const std::function<Values()>& body) {
    const Values outer = pool_;
    Dims variables;
    auto add_variable = [&] {
      const Type type{portable_ ? DType::F32 : dtype(), shape()};
      variables.push_back(b_.declare(cat("v", program_.variables.size()), type));
      Value value = b_.read(variables.back());
      pool_.push_back(portable_ ? exact_.note(value, ExactValues::kSmall) : value);
    };
    if (may_write) c_.repeat(1, add_variable);
    Values results = body();
    for (int64_t variable : variables) {
      const Type type = b_.variable(variable).type;
      Value next = shaped(type.shape, type.dtype);
      b_.write(variable, portable_ ? exact_.within(next, type.dtype, ExactValues::kSmall) : next);
    }
    pool_ = outer;
    return results;
  }

  void grow(int64_t usual) {
    c_.repeat(usual, [&] {
      if (c_.one_in(3)) move_on();
      Value made = derive(any());
      if (made->rank() == 0) made = b_.reshape(made, {1});
      if (portable_) made = exact_.within(made, DType::F32, {100, true});
      if (made->type.elements() <= kMostElements) pool_.push_back(made);
    });
  }

  /// To another IPU, past a checkpoint, or into the backward pass.
  void move_on() {
    Origin next = b_.origin ? *b_.origin : Origin{};
    next.stage = next.ipu = static_cast<int>(c_.between(0, 2));
    next.backward |= c_.one_in(4);
    next.region += !next.backward && c_.one_in(2);
    b_.origin = std::make_shared<Origin>(next);
  }

  Value derive(Value x) {
    const int64_t kind = c_.between(0, 25);
    switch (kind) {
      case 0: return b_.transpose(x, c_.shuffled(sequence(x->rank())));
      case 1: return reshape(x);
      case 2: return slice(x);
      case 3: return pad(x);
      case 4: return pool(x);
      case 5: return concat(x);
      case 6: return index(x);
      case 7:
      case 8: return reduce(x);
      case 9:
      case 10: return multiply(x);
      case 11: return convolve(x);
      case 12: return along_axis(x);
      case 13: return sparse_product(x);
      case 14: return exact_.convert(x, dtype());
      case 15: return portable_ ? x : effect(x);
      case 16: return depth_ < 2 ? leaving_loop(x) : x;
      case 17:
      case 18:
      case 19: return depth_ < 3 ? loop(x) : x;
      default: return kind > 22 && !portable_ ? any_function(x) : arithmetic(x);
    }
  }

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
    const auto fn = static_cast<Fn>(c_.between(0, kFnCount - 1));
    if (fn == Fn::RandomBits) return b_.random_bits(first_of(x, DType::I64), x->shape());
    if (fn == Fn::RoundStochastic) {
      return b_.apply(fn, {b_.convert(x, DType::F32), shaped(x->shape(), DType::I32)},
                      c_.among({DType::F16, DType::BF16}));
    }
    if (fn >= Fn::Exp && fn <= Fn::Erf) {  // approximated, so only its first digits count
      const DType type = c_.among({DType::F32, DType::F64});
      Value y = b_.apply(fn, {exact_.within(x, type, {4})});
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
    if (reducer > Reducer::Product) return x;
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

  Value index(Value x) {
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

  Value along_axis(Value x) {
    const int a = axis_of(x);
    if (c_.one_in(2)) return b_.add(Op::ArgSort, {DType::I64, x->shape()}, {x}, {.axes = {a}});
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
    if (std::max(product(other), product(result)) > kMostElements || work > 400 * kMostElements)
      return x;
    DType type = c_.one_in(3) ? dtype() : DType::F32;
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
      const int64_t role = c_.between(0, 4);
      if (role <= 2) subscripts[1].push_back({a});
      if (role >= 2) subscripts[2].push_back({a});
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

  Value effect(Value x) {
    if (!c_.one_in(2)) {
      Value low = b_.apply(Fn::And, {b_.convert(x, DType::I32), b_.full({DType::I32}, 7)});
      b_.add(Op::Check, {}, {low}, {.limit = c_.among({8, 8, 8, 7}), .message = "failed"});
      return x;
    }
    const std::vector results(c_.between(0, 1), Type{dtype(), x->shape()});
    const Values given =
        b_.add_with_results(Op::HostCall, {x}, {.id = calls_++, .results = results});
    return given.empty() ? x : exact_.note(given[0], ExactValues::kSmall);
  }

  Value first_of(Value x, DType type) {
    Value flat = b_.reshape(x, {x->type.elements()});
    return b_.convert(b_.reshape(b_.slice_axis(flat, 0, 0, 1), {}), type);
  }

  Value condition(Value x) {
    return b_.apply(Fn::Lt, {first_of(x, DType::F32), b_.full({DType::F32}, 1)});
  }

  Values in_loop(const std::function<Values()>& body) {
    ++depth_;
    Values results = in_block(c_.one_in(4), body);
    --depth_;
    return results;
  }

  /// A conditional, or a while loop.
  Value leaving_loop(Value x) {
    if (!c_.one_in(2)) {
      return b_.when(condition(x), {},
                     [&] { return in_loop([&] { return grow(2), Values{pool_.back()}; }); })[0];
    }
    return b_.loop(c_.between(2, 5), {x}, {}, [&](Value, const Values& carries) {
      return in_loop([&] {
        pool_.push_back(carries[0]);
        grow(1);
        b_.add(Op::Exit, {}, {condition(pool_.back())});
        grow(1);
        return Values{shaped(x->shape(), x->dtype())};
      });
    })[0];
  }

  /// In each of the forms that the passes treat in their own way. `carry` started within kSmall.
  Value next_carry(Value carry) {
    const DType type = carry->dtype();
    switch (c_.between(0, 3)) {
      case 0: return carry;
      case 1:
        if (type == DType::Bool) return carry;
        return b_.apply(Fn::Add, {carry, exact_.within(shaped(carry->shape(), type), type, {7})});
      default: return shaped(carry->shape(), type);
    }
  }

  Value loop(Value x) {
    int64_t turns = c_.between(2, 8);
    while (x->shape()[0] % turns) --turns;
    if (turns == 1) {
      if (x->type.elements() > kMostElements / 3) return x;
      turns = c_.between(2, 3);
      x = b_.concat({x, shaped(x->shape(), x->dtype())}, 0);
      x = b_.slice_axis(x, 0, 0, x->shape()[0] / 2 > 1 ? x->shape()[0] / turns* turns : turns = 2);
    }
    Values carried;
    while (carried.size() < 3 && c_.one_in(2)) {
      Value initial = any();
      carried.push_back(exact_.within(initial, initial->dtype(), ExactValues::kSmall));
    }
    const Yield yield = c_.among({Yield::Stack, Yield::Sum, Yield::Last});
    const int64_t in_flight = !depth_ && wild(4) ? c_.between(1, 3) : 0;
    auto body = [&](Value counter, Values carries) {
      return in_loop([&] {
        if (c_.one_in(4)) pool_.push_back(b_.reshape(counter, {1}));
        for (Value carry : carries) {
          if (c_.one_in(2)) pool_.push_back(carry);
        }
        pool_.push_back(b_.piece(x, counter));
        grow(3);
        for (Value& carry : carries) carry = next_carry(carry);
        carries.push_back(yield == Yield::Sum ? joinable(pool_.back(), Reducer::Sum, turns)
                                              : pool_.back());
        return carries;
      });
    };
    const Values results = b_.loop(turns, carried, {yield}, body, 0, in_flight);
    pool_.insert(pool_.end(), results.begin(), results.end() - 1);
    return results.back();
  }

  Program& program_;
  Builder b_;
  Choices& c_;
  bool portable_;
  ExactValues exact_{b_, c_};
  Values pool_;  // what later nodes may use; none is 0-d
  int depth_ = 0;
  int64_t calls_ = 0;
};

}  // namespace

Program random_program(Choices& choices, Palette palette) {
  Program program;
  Generator(program, choices, palette).fill();
  return program;
}

Program random_program(unsigned seed, Palette palette) {
  Choices choices(seed);
  return random_program(choices, palette);
}

}  // namespace tremula
