#include "ir/builder.h"

#include <algorithm>
#include <utility>

#include "ir/ops.h"

namespace tremula {

Value Builder::append(Node node) {
  verify(node);
  return block_->nodes.emplace_back(std::make_unique<Node>(std::move(node))).get();
}

Value Builder::add(Op op, Type type, std::vector<Value> operands, Attrs attrs) {
  return append({op, std::move(type), std::move(operands), std::move(attrs), origin});
}

Value Builder::like(const Node& model, std::vector<Value> operands, Dims shape) {
  return append({model.op,
                 {model.dtype(), std::move(shape)},
                 std::move(operands),
                 model.attrs,
                 model.origin});
}

Value Builder::input(Type type) {
  program_.inputs.push_back(type);
  return add(Op::Input, std::move(type), {}, {.id = std::ssize(program_.inputs) - 1});
}

int64_t Builder::declare(Variable variable) {
  auto& variables = program_.variables;
  const int64_t number =
      std::ranges::find(variables, variable.name, &Variable::name) - variables.begin();
  if (number == std::ssize(variables)) variables.push_back(std::move(variable));
  return number;
}

Value Builder::read(int64_t variable) {
  return add(Op::Read, program_.variables.at(variable).type, {}, {.id = variable});
}

void Builder::write(int64_t variable, Value value) {
  add(Op::Write, {}, {value}, {.id = variable});
}

Value Builder::scalar(DType dtype, Scalar value) {
  return add(Op::Constant, {dtype, {}}, {}, {.scalar = fit(value, dtype)});
}

Value Builder::full(const Type& type, double value) {
  return broadcast(scalar(type.dtype, Scalar::of(value, type.dtype)), type.shape, {});
}

Value Builder::iota(DType dtype, int64_t count) { return add(Op::Iota, {dtype, {count}}); }

Value Builder::literal(Tensor tensor) {
  const Type type = tensor.type();
  if (type.elements() == 1) return broadcast(scalar(type.dtype, tensor.get(0)), type.shape, {});
  return add(Op::Constant, type, {}, {.literal = std::make_shared<Tensor>(std::move(tensor))});
}

Value Builder::apply(Fn fn, std::vector<Value> operands, std::optional<DType> to) {
  require(!operands.empty(), definition(fn).name, " has no operands");
  const Dims shape = std::ranges::max(operands, {}, &Node::rank)->shape();
  for (Value& operand : operands) {
    if (operand->rank() == 0) operand = broadcast(operand, shape, {});
  }
  const bool compares = definition(fn).signature == Signature::Compare;
  const DType dtype = to.value_or(compares ? DType::Bool : operands.back()->dtype());
  return add(Op::Elementwise, {dtype, shape}, std::move(operands), {.fn = fn});
}

Value Builder::convert(Value x, DType to) {
  return x->dtype() == to ? x : apply(Fn::Convert, {x}, to);
}

Value Builder::reshape(Value x, Dims shape) {
  if (x->op == Op::Reshape) x = x->operands[0];
  return x->shape() == shape ? x : add(Op::Reshape, {x->dtype(), std::move(shape)}, {x});
}

Value Builder::transpose(Value x, Dims axes) {
  if (x->op == Op::Transpose) {
    for (int64_t& axis : axes) axis = x->attrs.axes.at(axis);
    x = x->operands[0];
  }
  if (axes == sequence(x->rank())) return x;
  Dims shape;
  for (int64_t axis : axes) shape.push_back(x->shape().at(axis));
  return add(Op::Transpose, {x->dtype(), shape}, {x}, {.axes = std::move(axes)});
}

Value Builder::move_axis(Value x, int from, int to) {
  Dims axes = sequence(x->rank());
  axes.erase(axes.begin() + from);
  axes.insert(axes.begin() + to, from);
  return transpose(x, axes);
}

Value Builder::broadcast(Value x, Dims shape, Dims axes) {
  if (x->shape() == shape) return x;
  if (x->op == Op::Broadcast) {
    Dims composed;
    for (int64_t axis : x->attrs.axes) composed.push_back(axes.at(axis));
    axes = composed;
    x = x->operands[0];
  }
  return add(Op::Broadcast, {x->dtype(), std::move(shape)}, {x}, {.axes = std::move(axes)});
}

namespace {

bool moves_nothing(Value x, const Dims& offsets, const Dims& steps, const Dims& shape) {
  return shape == x->shape() && offsets == Dims(x->rank(), 0) && steps == Dims(x->rank(), 1);
}

}  // namespace

Value Builder::slice(Value x, Dims offsets, Dims steps, Dims shape) {
  if (moves_nothing(x, offsets, steps, shape)) return x;
  return add(Op::Slice, {x->dtype(), std::move(shape)}, {x},
             {.offsets = std::move(offsets), .steps = std::move(steps)});
}

Value Builder::slice_axis(Value x, int axis, int64_t start, int64_t count) {
  Dims offsets(x->rank());
  Dims shape = x->shape();
  offsets.at(axis) = start;
  shape[axis] = count;
  return slice(x, offsets, Dims(x->rank(), 1), shape);
}

Value Builder::pad(Value x, Dims offsets, Dims steps, Dims shape, Scalar fill) {
  if (moves_nothing(x, offsets, steps, shape)) return x;
  return add(Op::Pad, {x->dtype(), std::move(shape)}, {x},
             {.offsets = std::move(offsets), .steps = std::move(steps), .scalar = fill});
}

Value Builder::update(Value x, Value part, Dims offsets, Dims steps) {
  if (part->type == x->type) return part;
  return add(Op::Update, x->type, {x, part},
             {.offsets = std::move(offsets), .steps = std::move(steps)});
}

Value Builder::window(Value x, int axis, int64_t taps, int64_t stride, int64_t dilation) {
  require(stride > 0, "a window's stride must be positive");
  Dims shape = x->shape();
  shape.at(axis) = (shape.at(axis) - (taps - 1) * dilation - 1) / stride + 1;
  shape.push_back(taps);
  return add(Op::Window, {x->dtype(), shape}, {x},
             {.axes = {axis}, .stride = stride, .dilation = dilation});
}

Value Builder::piece(Value x, Value counter) {
  if (counter->op == Op::Constant) return x;  // of a loop with one iteration, which `loop` inlines
  Type type = x->type;
  type.shape.at(0) /= counter->attrs.limit;
  return add(Op::Piece, type, {x, counter});
}

Value Builder::concat(std::vector<Value> parts, int axis) {
  if (parts.size() == 1) return parts[0];
  Type type = parts.at(0)->type;
  type.shape.at(axis) = 0;
  for (Value part : parts) type.shape[axis] += part->shape().at(axis);
  return add(Op::Concat, type, std::move(parts), {.axes = {axis}});
}

Value Builder::reduce(Value x, Dims axes, Reducer reducer) {
  std::ranges::sort(axes);
  Dims shape;
  for (int a = 0; a < x->rank(); ++a) {
    if (!contains(axes, a)) shape.push_back(x->shape()[a]);
  }
  const bool finds = reducer == Reducer::ArgMax;
  if (product(shape) == x->type.elements())
    return finds ? full({DType::I32, shape}, 0) : reshape(x, shape);
  return add(Op::Reduce, {finds ? DType::I32 : x->dtype(), shape}, {x},
             {.reducer = reducer, .axes = std::move(axes)});
}

Value Builder::gather(Value x, Value indices, int axis) {
  return add(Op::Gather, {x->dtype(), indices->shape()}, {x, indices}, {.axes = {axis}});
}

Value Builder::scatter(Value x, Value indices, Value updates, int axis, Reducer reducer) {
  return add(Op::Scatter, x->type, {x, indices, updates}, {.reducer = reducer, .axes = {axis}});
}

Value Builder::scan(Value x, int axis, Reducer reducer) {
  return add(Op::Scan, x->type, {x}, {.reducer = reducer, .axes = {axis}});
}

Value Builder::cholesky(Value x) {
  return add(Op::Cholesky, x->type, {x}, {.axes = {x->rank() - 2, x->rank() - 1}});
}

Value Builder::solve_triangular(Value a, Value b, bool is_upper) {
  return add(Op::SolveTriangular, b->type, {a, b},
             {.axes = {b->rank() - 2}, .descending = is_upper});
}

Value Builder::argsort(Value x, int axis, int64_t count, bool descending) {
  Dims shape = x->shape();
  shape.at(axis) = count;
  return add(Op::ArgSort, {DType::I64, shape}, {x}, {.axes = {axis}, .descending = descending});
}

Value Builder::contract(Value lhs, Value rhs, std::vector<Subscripts> subscripts, Dims shape,
                        std::vector<Value> indices) {
  indices.insert(indices.begin(), {lhs, rhs});
  return add(Op::Contract, {arithmetic_type(lhs->dtype()), std::move(shape)}, std::move(indices),
             {.subscripts = std::move(subscripts)});
}

Value Builder::repair(Value lhs, Value rhs, std::vector<Subscripts> subscripts, Value fast) {
  return add(Op::Repair, fast->type, {lhs, rhs, fast}, {.subscripts = std::move(subscripts)});
}

Value Builder::bound(Value x, Value length, int axis) {
  return add(Op::Bound, x->type, {x, length}, {.axes = {axis}});
}

Value Builder::unbound(Value x, int axis, Scalar fill) {
  return add(Op::Unbound, x->type, {x}, {.axes = {axis}, .scalar = fill});
}

Value Builder::regroup(Value x, std::vector<Value> lengths, Dims shape) {
  lengths.insert(lengths.begin(), x);
  return add(Op::Regroup, {x->dtype(), std::move(shape)}, std::move(lengths));
}

Value Builder::derive_key(Value key, Value stream) {
  // SplitMix64, by Steele, Lea and Flood.
  auto constant = [&](uint64_t n) {
    return scalar(DType::I64, {.integer = static_cast<int64_t>(n)});
  };
  auto xor_shift = [&](Value x, int bits) {
    Value high = apply(Fn::ShiftRight, {x, constant(bits)});
    return apply(Fn::Xor, {x, apply(Fn::And, {high, constant(~uint64_t{0} >> bits)})});
  };
  Value jump =
      apply(Fn::Mul, {apply(Fn::Add, {stream, constant(1)}), constant(0x9e3779b97f4a7c15)});
  Value x = apply(Fn::Add, {key, jump});
  x = apply(Fn::Mul, {xor_shift(x, 30), constant(0xbf58476d1ce4e5b9)});
  x = apply(Fn::Mul, {xor_shift(x, 27), constant(0x94d049bb133111eb)});
  return xor_shift(x, 31);
}

Value Builder::random_bits(Value key, Dims shape) {
  Value positions = iota(DType::I32, product(shape));
  return apply(Fn::RandomBits, {key, reshape(positions, std::move(shape))});
}

std::vector<Value> Builder::add_with_results(Op op, std::vector<Value> operands, Attrs attrs,
                                             std::unique_ptr<Block> body) {
  Value node = append({op, {}, std::move(operands), std::move(attrs), origin, std::move(body)});
  std::vector<Value> results;
  for (const Type& type : result_types(*node)) {
    results.push_back(add(Op::Result, type, {node}, {.id = std::ssize(results)}));
  }
  return results;
}

namespace {

/// Sets a builder's field until it ends, also if a front end's callback throws.
template <class Field>
struct Diversion {
  Diversion(Field& current, Field other) : current(current), saved(std::exchange(current, other)) {}
  ~Diversion() { current = saved; }
  Field& current;
  Field saved;
};

}  // namespace

std::unique_ptr<Block> Builder::nested(const std::function<std::vector<Value>()>& fill) {
  auto body = std::make_unique<Block>();
  const Diversion diversion(block_, body.get());
  const Diversion deeper(depth_, depth_ + 1);
  body->results = fill();
  return body;
}

Value Builder::outermost(const std::function<Value()>& fill) {
  const Diversion diversion(block_, &program_.main);
  return fill();
}

std::vector<Value> Builder::when(Value condition, std::vector<Value> otherwise,
                                 const std::function<std::vector<Value>()>& body) {
  Value skips = apply(Fn::Not, {condition});
  auto block = nested([&] {
    add(Op::Exit, {}, {skips});
    return body();
  });
  for (size_t i = otherwise.size(); i < block->results.size(); ++i)
    otherwise.push_back(full(block->results[i]->type, 0));
  const Attrs attrs{.limit = 1, .yields = std::vector(otherwise.size(), Yield::Carry)};
  return add_with_results(Op::Loop, std::move(otherwise), attrs, std::move(block));
}

std::vector<Value> Builder::loop(int64_t count, std::vector<Value> carries,
                                 std::vector<Yield> yields, const LoopBody& body, int64_t workers,
                                 int64_t in_flight) {
  if (count == 1 && !workers && !in_flight) return body(scalar(DType::I64, {}), carries);
  auto block = nested([&] {
    Value counter = add(Op::Counter, {DType::I64, {}}, {}, {.limit = count});
    std::vector<Value> current;
    current.reserve(carries.size());
    for (Value initial : carries) {
      current.push_back(add(Op::Carry, initial->type, {}, {.id = std::ssize(current)}));
    }
    return body(counter, current);
  });
  yields.insert(yields.begin(), carries.size(), Yield::Carry);
  yields.resize(block->results.size(), Yield::Stack);
  return add_with_results(
      Op::Loop, std::move(carries),
      {.limit = count, .workers = workers, .in_flight = in_flight, .yields = std::move(yields)},
      std::move(block));
}

}  // namespace tremula
