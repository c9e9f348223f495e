#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ir/functions.h"

namespace tremula {

/// Each op's meaning, checks and reference evaluation are in one of the `ops_*.cpp` files.
// clang-format off
enum class Op : uint8_t {
  Input, Constant, Iota, Read, Counter, Carry, Result,             // sources
  Reshape, Transpose, Broadcast, Slice, Window, Piece, Pad,        // views
  Elementwise, Concat, Update, Gather, Scatter, Reduce, Contract, Repair, Scan, ArgSort,
  Cholesky, SolveTriangular, AllGather,
  Bound, Unbound, Regroup,                                         // sizes that vary
  Loop, Write, Check, Exit, HostCall,                              // control and effects
};
// clang-format on

/// How one axis of a contraction's tensor is indexed: by `label` alone or, in a convolution, by
/// `label * stride + tap * dilation - padding`. Terms that fall outside the tensor are left out.
/// In a sparse product it is `indices[label]`, clamped into range.
struct Subscript {
  int64_t label = 0;
  int64_t tap = -1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
  int64_t indices = 0;  // the number of that operand, from 2

  bool is_window() const { return tap >= 0; }
  bool is_lookup() const { return indices > 0; }
  bool operator==(const Subscript&) const = default;
};
using Subscripts = std::vector<Subscript>;

/// What a loop makes of the values that its iterations yield.
enum class Yield : uint8_t {
  Carry,  // passes it to the next iteration; the loop gives the last
  Stack,  // concatenates on axis 0
  Sum,    // adds up; with `workers`, gives one partial sum for each on a new axis 0
  Last,
};

/// The attributes of all ops. None repeats an extent, so a pass can resize an axis by changing
/// types alone.
struct Attrs {
  Fn fn = Fn::Copy;
  Reducer reducer = Reducer::Sum;
  int64_t id = 0;  // of an input, variable, carry, result or host function
  Dims axes;
  Dims offsets;  // one for each axis
  Dims steps;    // one for each axis
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t limit = 0;  // a loop's trip count; the end of a checked range
  int64_t workers = 0;
  int64_t in_flight = 0;  // of a staged loop: how many iterations its stages may work on at once
  int64_t minor = -1;     // the axis that is contiguous in memory, if not the last
  int64_t descending = 0;
  Scalar scalar;
  std::shared_ptr<const Tensor> literal;
  std::vector<Subscripts> subscripts;  // of both operands and the result
  std::vector<Yield> yields;
  std::vector<Type> results;  // of a host call
  std::string message;

  bool operator==(const Attrs&) const = default;
};

/// Where a node came from.
struct Origin {
  std::string line;    // file:line in the user's program
  std::string module;  // path of the layer
  int stage = -1;
  int ipu = -1;
  int region = 0;    // counts the recomputation checkpoints before it
  int backward = 0;  // 1 in the backward pass

  bool operator==(const Origin&) const = default;
};

struct Node;
using Value = const Node*;

/// Nodes in an order in which operands come first. They may use values of enclosing blocks.
struct Block {
  // Spelled out, since a vector claims to be copyable whatever it holds.
  Block() = default;
  Block(Block&&) = default;
  Block& operator=(Block&&) = default;

  std::vector<std::unique_ptr<Node>> nodes;
  std::vector<Value> results;
};

struct Node {
  Op op = Op::Constant;
  Type type;
  std::vector<Value> operands;
  Attrs attrs;
  std::shared_ptr<const Origin> origin;
  std::unique_ptr<Block> body;  // of a loop

  const Dims& shape() const { return type.shape; }
  DType dtype() const { return type.dtype; }
  int rank() const { return type.rank(); }
  int axis() const { return static_cast<int>(attrs.axes.front()); }
  bool is(Fn fn) const { return op == Op::Elementwise && attrs.fn == fn; }
};

/// What a variable is for. It changes no result: it says what is saved, shared or streamed.
enum class VariableRole : uint8_t {
  Other,
  Model,      // a parameter or buffer
  Optimizer,  // a moment or step count
  Setting,    // a hyper-parameter, which only the host writes
  Random,
};
inline constexpr std::array<std::string_view, 5> kRoleNames = {"other", "model", "optimizer",
                                                               "setting", "random"};

/// State that outlives a call. Programs that share a state find their variables by name.
struct Variable {
  std::string name;
  Type type;
  VariableRole role = VariableRole::Other;
  /// The caller owns its memory, which is dense and row-major, and gives its address to each run.
  bool is_bound = false;
};

/// A block's writes take effect together when it ends, and only if nothing in it failed. So every
/// read in a block sees the old value, and the end of a block is a commit point.
struct Program {
  std::vector<Type> inputs;
  std::vector<Variable> variables;
  Block main;
};

/// Visits each node, a loop after its body.
void walk(const Block& block, const std::function<void(Value)>& visit);
/// The first call of each host function that has a name of its own.
std::vector<Value> host_calls(const Program& program);
/// True if running the node changes state, calls out or can fail.
bool has_effect(Value node);
/// True for the ops whose every element is an element of their first operand.
bool is_view(Value node);
/// True for views and computations: the value follows from the operands alone.
bool is_pure(Value node);
/// False for loops and effects, which no node uses as a tensor.
bool has_value(Value node);
/// True for the ops that join terms into their result at places that data chooses.
bool scatters(Value node);
/// True for the ops whose result is their first operand with some elements changed.
inline bool changes_part(Value node) { return node->op == Op::Scatter || node->op == Op::Update; }
/// Its operands and, if it is a loop, the values of enclosing blocks that its body uses.
std::vector<Value> inputs_of(Value node);
/// The value behind any chain of views.
Value view_source(Value node);
/// The scalar constant that fills `node`, or null.
Value splat_of(Value node);
bool is_splat(Value node, double value);
/// The types that `Op::Result` picks from a loop or host call.
std::vector<Type> result_types(const Node& node);
/// The user's file:line, or nothing.
std::string location_of(const Node& node);
/// " (at file:line)", or nothing.
std::string located(const Node& node);

}  // namespace tremula
