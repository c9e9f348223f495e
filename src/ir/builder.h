#pragma once

#include "ir/graph.h"

namespace tremula {

/// Appends checked nodes to a program. The helpers work out result types and skip no-ops.
class Builder {
 public:
  explicit Builder(Program& program) : program_(program), block_(&program.main) {}
  virtual ~Builder() = default;

  /// Given to the nodes that follow.
  std::shared_ptr<const Origin> origin;

  Value add(Op op, Type type, std::vector<Value> operands = {}, Attrs attrs = {});
  /// Adds a node like `model`, with other operands and shape.
  Value like(const Node& model, std::vector<Value> operands, Dims shape);
  Block& block() { return *block_; }

  Value input(Type type);
  /// The number of the variable with this name, which is added if it is new.
  int64_t declare(Variable variable);
  int64_t declare(std::string name, Type type, VariableRole role = VariableRole::Other) {
    return declare({std::move(name), std::move(type), role});
  }
  const Variable& variable(int64_t number) const { return program_.variables.at(number); }
  Value read(int64_t variable);
  void write(int64_t variable, Value value);

  Value scalar(DType dtype, Scalar value);
  Value full(const Type& type, double value);
  Value iota(DType dtype, int64_t count);
  Value literal(Tensor tensor);

  /// 0-d operands are broadcast. `to` is needed only by the functions that change the type freely.
  Value apply(Fn fn, std::vector<Value> operands, std::optional<DType> to = {});
  Value convert(Value x, DType to);

  Value reshape(Value x, Dims shape);
  Value transpose(Value x, Dims axes);
  Value move_axis(Value x, int from, int to);
  Value broadcast(Value x, Dims shape, Dims axes);
  Value slice(Value x, Dims offsets, Dims steps, Dims shape);
  Value slice_axis(Value x, int axis, int64_t start, int64_t count);
  Value pad(Value x, Dims offsets, Dims steps, Dims shape, Scalar fill = {});
  Value update(Value x, Value part, Dims offsets, Dims steps);
  Value window(Value x, int axis, int64_t taps, int64_t stride, int64_t dilation);
  Value piece(Value x, Value counter);
  Value concat(std::vector<Value> parts, int axis);
  Value reduce(Value x, Dims axes, Reducer reducer = Reducer::Sum);
  Value gather(Value x, Value indices, int axis);
  Value scatter(Value x, Value indices, Value updates, int axis, Reducer reducer);
  Value scan(Value x, int axis, Reducer reducer);
  /// The first `count` of the order.
  Value argsort(Value x, int axis, int64_t count, bool descending = false);
  /// Both work on the last two axes: see ops_triangular.cpp.
  Value cholesky(Value x);
  Value solve_triangular(Value a, Value b, bool is_upper);
  Value contract(Value lhs, Value rhs, std::vector<Subscripts> subscripts, Dims shape,
                 std::vector<Value> indices = {});
  /// `fast` where it is finite, and elsewhere the contraction that it stands for.
  Value repair(Value lhs, Value rhs, std::vector<Subscripts> subscripts, Value fast);

  /// For sizes that vary: see ops_sizes.cpp. A length is an i64 scalar.
  Value bound(Value x, Value length, int axis);
  Value unbound(Value x, int axis, Scalar fill = {});
  Value regroup(Value x, std::vector<Value> lengths, Dims shape);

  /// The key of one of the independent random streams under `key`. Both are i64.
  Value derive_key(Value key, Value stream);
  /// An i32 of random bits for each element, which depends on the key and its position alone.
  Value random_bits(Value key, Dims shape);

  /// Adds a loop or host call, and a result node for each of its values.
  std::vector<Value> add_with_results(Op op, std::vector<Value> operands, Attrs attrs,
                                      std::unique_ptr<Block> body = nullptr);
  /// Collects the nodes that `fill` adds, and the values that it returns, in a new block.
  std::unique_ptr<Block> nested(const std::function<std::vector<Value>()>& fill);

  /// Adds the nodes that `fill` adds to the main block, ahead of any loop that is being built.
  Value outermost(const std::function<Value()>& fill);

  using LoopBody = std::function<std::vector<Value>(Value counter, std::vector<Value> carries)>;
  /// `yields` leaves out the carries, which the body returns first. Any further values are stacked.
  std::vector<Value> loop(int64_t count, std::vector<Value> carries, std::vector<Yield> yields,
                          const LoopBody& body, int64_t workers = 0, int64_t in_flight = 0);
  /// What `body` returns if `condition` is true, and only then does it run; else `otherwise`, or
  /// zeros.
  std::vector<Value> when(Value condition, std::vector<Value> otherwise,
                          const std::function<std::vector<Value>()>& body);

 protected:
  virtual Value append(Node node);
  /// How many bodies are being built.
  int depth() const { return depth_; }

 private:
  Program& program_;
  Block* block_;
  int depth_ = 0;
};

}  // namespace tremula
