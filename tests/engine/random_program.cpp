#include "random_program.h"

#include <algorithm>
#include <array>

#include "support.h"

namespace tremula {
namespace {

constexpr int64_t kMaxElements = 6000;
constexpr std::array kExtents = {1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 33};
constexpr std::array kStorage = {DType::I8,  DType::I16,  DType::I32, DType::I64,
                                 DType::F16, DType::BF16, DType::F64};

/// Every value in the pool is f32, and holds whole numbers from -3 to 4.
class Generator {
 public:
  Generator(Program& program, unsigned seed) : program_(program), b_(program), random_(seed) {}

  void fill() {
    const int64_t variable = b_.declare("state", {DType::F32, shape()});
    pool_ = {b_.read(variable), fresh(shape())};
    grow(between(2, 9));
    b_.write(variable, shaped(pool_.front()->shape()));
    program_.main.results = {pool_.back(), any()};
  }

 private:
  int between(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }
  int64_t extent() { return kExtents[random_() % kExtents.size()]; }
  int axis_of(Value x) { return between(0, x->rank() - 1); }
  Value number(double value) { return b_.full({DType::F32, {}}, value); }
  Value any() { return pool_[between(between(0, 1) * (pool_.size() - 1), pool_.size() - 1)]; }

  Dims shape() {
    Dims dims(between(1, 4));
    do std::ranges::generate(dims, [&] { return extent(); });
    while (product(dims) > kMaxElements / 4);
    return dims;
  }

  Dims shuffled(Dims dims) {
    std::ranges::shuffle(dims, random_);
    return dims;
  }

  Value fresh(const Dims& dims) {
    const Type type{DType::F32, dims};
    return depth_ ? b_.literal(small_numbers(type, random_)) : b_.input(type);
  }

  /// An old value, seen in this shape if one fits.
  Value shaped(const Dims& dims) {
    for (int64_t i : shuffled(sequence(std::ssize(pool_)))) {
      if (pool_[i]->type.elements() == product(dims)) return b_.reshape(pool_[i], dims);
    }
    const int axis = between(0, dims.size() - 1);
    return between(0, 2) ? fresh(dims) : b_.broadcast(fresh({dims[axis]}), dims, {axis});
  }

  Value wrapped(Value x) {
    Value eighths = b_.apply(Fn::Floor, {b_.apply(Fn::Mul, {x, number(0.125)})});
    Value rest = b_.apply(Fn::Sub, {x, b_.apply(Fn::Mul, {eighths, number(8)})});
    Value small = b_.apply(Fn::Sub, {rest, number(3)});
    return small->rank() ? small : b_.reshape(small, {1});
  }

  void grow(int count) {
    while (count > 0) {
      Value made = derive(any());
      if (made->type.elements() > kMaxElements) continue;
      pool_.push_back(made);
      --count;
    }
  }

  Value derive(Value x) {
    switch (between(0, 18)) {
      case 0: return b_.transpose(x, shuffled(sequence(x->rank())));
      case 1: return b_.reshape(x, between(0, 2) ? shuffled(x->shape()) : Dims{x->type.elements()});
      case 2: return slice(x);
      case 3: return pad(x);
      case 4: return pool(x);
      case 5: return b_.concat({x, shaped(x->shape())}, axis_of(x));
      case 6: return index(x);
      case 7:
      case 8: return reduce(x);
      case 9:
      case 10: return multiply(x);
      case 11: return convolve(x);
      case 12: return depth_ < 2 ? loop(x) : along_axis(x);
      case 13: return along_axis(x);
      case 14: return sparse_product(x);
      case 15: return depth_ < 2 ? conditional(x) : x;
      case 16: return depth_ < 2 ? loop(x) : x;
      default: return elementwise(x);
    }
  }

  Value elementwise(Value x) {
    const DType dtype = kStorage[random_() % kStorage.size()];
    Value a = b_.convert(x, dtype);
    Value c = b_.convert(shaped(x->shape()), dtype);
    Value joined = b_.apply(std::array{Fn::Add, Fn::Sub, Fn::Mul, Fn::Max}[between(0, 3)], {a, c});
    if (between(0, 1)) joined = b_.apply(Fn::Select, {b_.apply(Fn::Lt, {a, c}), joined, a});
    return wrapped(b_.convert(joined, DType::F32));
  }

  Value slice(Value x) {
    Dims offsets(x->rank());
    Dims steps(x->rank(), 1);
    Dims dims = x->shape();
    const int a = axis_of(x);
    offsets[a] = between(0, dims[a] - 1);
    steps[a] = std::array{1, 1, 2, 3, -1, -2}[between(0, 5)];
    dims[a] = (steps[a] > 0 ? dims[a] - 1 - offsets[a] : offsets[a]) / std::abs(steps[a]) + 1;
    return b_.slice(x, offsets, steps, dims);
  }

  Value pad(Value x) {
    Dims offsets(x->rank());
    Dims steps(x->rank(), 1);
    Dims dims = x->shape();
    const int a = axis_of(x);
    offsets[a] = between(-1, 3);
    steps[a] = between(1, 2);
    dims[a] = dims[a] * steps[a] + between(0, 4);
    return b_.pad(x, offsets, steps, dims, Scalar::of(between(0, 1), DType::F32));
  }

  Value pool(Value x) {
    const int a = axis_of(x);
    const int dilation = between(1, 2);
    const int taps = between(1, std::min<int64_t>(4, (x->shape()[a] - 1) / dilation + 1));
    return reduced(b_.window(x, a, taps, between(1, 3), dilation), {x->rank()});
  }

  Value reduced(Value x, const Dims& axes) {
    const Reducer reducer =
        std::array{Reducer::Sum, Reducer::Sum, Reducer::Max, Reducer::ArgMax}[between(0, 3)];
    return wrapped(b_.convert(b_.reduce(x, axes, reducer), DType::F32));
  }

  Value reduce(Value x) {
    Dims axes = shuffled(sequence(x->rank()));
    axes.resize(between(1, x->rank()));
    Value small = reduced(x, axes);
    if (std::ssize(axes) == x->rank() || between(0, 1)) return small;
    Dims kept = sequence(x->rank());
    std::erase_if(kept, [&](int64_t a) { return contains(axes, a); });
    return wrapped(b_.apply(Fn::Sub, {x, b_.broadcast(small, x->shape(), kept)}));
  }

  Value index(Value x) {
    const int a = axis_of(x);
    Dims dims = x->shape();
    dims[a] = between(1, 6);
    Value indices = b_.convert(shaped(dims), between(0, 1) ? DType::I32 : DType::I64);
    if (between(0, 1)) return b_.add(Op::Gather, {DType::F32, dims}, {x, indices}, {.axes = {a}});
    const Reducer reducer = std::array{Reducer::Sum, Reducer::Max, Reducer::Replace}[between(0, 2)];
    return wrapped(b_.add(Op::Scatter, x->type, {x, indices, shaped(dims)},
                          {.reducer = reducer, .axes = {a}}));
  }

  Value along_axis(Value x) {
    const Attrs attrs{.axes = {axis_of(x)}};
    if (between(0, 1)) return wrapped(b_.add(Op::Scan, x->type, {x}, attrs));
    return wrapped(
        b_.convert(b_.add(Op::ArgSort, {DType::I64, x->shape()}, {x}, attrs), DType::F32));
  }

  Value contract(Value x, const std::vector<Subscripts>& subscripts, const Dims& extents) {
    std::array<Dims, 3> shapes;
    for (int t = 1; t < 3; ++t) {
      for (const Subscript& s : subscripts[t]) shapes[t].push_back(extents[s.label]);
    }
    if (product(shapes[1]) > kMaxElements || product(shapes[2]) > kMaxElements) return x;
    const DType dtype = std::array{DType::F32, DType::F32, DType::F16, DType::BF16}[between(0, 3)];
    return wrapped(b_.contract(b_.convert(x, dtype), b_.convert(shaped(shapes[1]), dtype),
                               subscripts, shapes[2]));
  }

  /// Each axis of `x` is summed, kept, or a batch axis.
  Value multiply(Value x) {
    Dims extents = x->shape();
    extents.push_back(extent());
    std::vector<Subscripts> subscripts = {{}, {{x->rank()}}, {{x->rank()}}};
    for (int a = 0; a < x->rank(); ++a) {
      subscripts[0].push_back({a});
      const int role = between(0, 4);
      if (role <= 2) subscripts[1].push_back({a});
      if (role >= 2) subscripts[2].push_back({a});
    }
    for (int t : {1, 2}) std::ranges::shuffle(subscripts[t], random_);
    return contract(x, subscripts, extents);
  }

  /// Over the last axis, with the first as channels: forward, or either gradient.
  Value convolve(Value x) {
    if (x->rank() < 2) return x;
    const int64_t place = x->rank() - 1;
    const int64_t tap = place + 1;
    const int64_t feature = place + 2;
    const Subscript window{place, tap, between(1, 2), between(1, 2), between(0, 2)};
    Dims extents = x->shape();
    extents.insert(extents.end(), {between(1, 3), extent()});
    std::vector<Subscripts> subscripts = {{{0}}, {{feature}, {0}, {tap}}, {{feature}}};
    for (int a = 1; a < x->rank(); ++a) {
      for (int t : {0, 2}) subscripts[t].push_back({a});
    }
    const int form = between(0, 2);
    subscripts[form == 1 ? 2 : 0].back() = window;
    if (form == 2) std::swap(subscripts[1], subscripts[2]);
    return contract(x, subscripts, extents);
  }

  /// With `x` as the inputs of a sparse layer: its outputs, or the gradient of its values.
  Value sparse_product(Value x) {
    const int64_t block = x->shape().back() <= 16 && x->rank() > 2 ? x->shape().back() : 1;
    x = b_.reshape(x, {x->shape()[0], x->type.elements() / x->shape()[0] / block, block});
    const Dims outputs = {x->shape()[0], between(1, 4), block};
    const Dims values = {extent(), block, block};
    if (product(outputs) > kMaxElements || product(values) > kMaxElements) return x;
    const Values indices = {b_.convert(shaped({values[0]}), DType::I32),
                            b_.convert(shaped({values[0]}), DType::I64)};
    std::vector<Subscripts> subscripts = {{{0}, {.label = 1, .indices = 2}, {2}},
                                          {{1}, {3}, {2}},
                                          {{0}, {.label = 1, .indices = 3}, {3}}};
    if (between(0, 1)) return wrapped(b_.contract(x, shaped(values), subscripts, outputs, indices));
    std::swap(subscripts[1], subscripts[2]);
    return wrapped(b_.contract(x, shaped(outputs), subscripts, values, indices));
  }

  Value conditional(Value x) {
    const Values outer = pool_;
    Value first = b_.reshape(b_.slice_axis(b_.reshape(x, {x->type.elements()}), 0, 0, 1), {});
    const Values results = b_.when(b_.apply(Fn::Lt, {first, number(1)}), {}, [&] {
      ++depth_;
      grow(between(1, 3));
      --depth_;
      return Values{pool_.back()};
    });
    pool_ = outer;
    return results[0];
  }

  /// In each of the forms that the passes treat in their own way.
  Value next_carry(Value carry) {
    switch (between(0, 5)) {
      case 0: return carry;
      case 1: return shaped(carry->shape());
      case 2: return b_.apply(Fn::Add, {carry, shaped(carry->shape())});
      case 3:
        return b_.loop(2, {carry}, {}, [&](Value, const Values& inner) {
          return Values{wrapped(b_.apply(Fn::Mul, {inner[0], number(3)}))};
        })[0];
      default:
        return pool_.emplace_back(wrapped(b_.apply(Fn::Add, {carry, shaped(carry->shape())})));
    }
  }

  Value loop(Value x) {
    int64_t turns = between(2, 4);
    while (x->shape()[0] % turns) --turns;
    if (turns == 1) return x;
    const Values outer = pool_;
    const Values carried = between(0, 1) ? Values{any()} : Values{};
    const Yield yield = std::array{Yield::Stack, Yield::Sum, Yield::Last}[between(0, 2)];
    const Values results = b_.loop(turns, carried, {yield}, [&](Value counter, Values carries) {
      ++depth_;
      pool_.push_back(b_.piece(x, counter));
      grow(between(1, 4));
      for (Value& carry : carries) carry = next_carry(carry);
      carries.push_back(pool_.back());
      --depth_;
      return carries;
    });
    pool_ = outer;
    if (!carried.empty()) pool_.push_back(wrapped(results.front()));
    return wrapped(results.back());
  }

  Program& program_;
  Builder b_;
  std::mt19937 random_;
  Values pool_;
  int depth_ = 0;
};

}  // namespace

Program random_program(unsigned seed) {
  Program program;
  Generator(program, seed).fill();
  return program;
}

}  // namespace tremula
