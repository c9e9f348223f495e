#include <algorithm>
#include <limits>
#include <map>

#include "ir/ops.h"
#include "stablehlo/writer.h"

namespace tremula::stablehlo {
namespace {

/// Where the name is not the IR's. CHLO is StableHLO's companion, which XLA expands itself.
std::string op_name(Fn fn, DType dtype) {
  static const std::map<Fn, std::string> kRenamed = {{Fn::Bitcast, "bitcast_convert"},
                                                     {Fn::Neg, "negate"},
                                                     {Fn::Sub, "subtract"},
                                                     {Fn::Mul, "multiply"},
                                                     {Fn::Div, "divide"},
                                                     {Fn::Rem, "remainder"},
                                                     {Fn::Max, "maximum"},
                                                     {Fn::Min, "minimum"},
                                                     {Fn::Round, "round_nearest_even"},
                                                     {Fn::Exp, "exponential"},
                                                     {Fn::Expm1, "exponential_minus_one"},
                                                     {Fn::Log1p, "log_plus_one"},
                                                     {Fn::Sin, "sine"},
                                                     {Fn::Cos, "cosine"},
                                                     {Fn::Pow, "power"}};
  if (fn == Fn::ShiftRight)
    return is_signed(dtype) ? "shift_right_arithmetic" : "shift_right_logical";
  if (kRenamed.contains(fn)) return kRenamed.at(fn);
  using enum Fn;
  constexpr std::array kInChlo = {Erf,   Asin,  Acos,  Atan, Sinh,  Cosh,
                                  Asinh, Acosh, Atanh, Erfc, Lgamma};
  return cat(std::ranges::count(kInChlo, fn) ? "chlo." : "", definition(fn).name);
}

/// XLA's float32 quotients and roots are approximate on a GPU, and it turns a constant divisor into
/// a factor everywhere. But a later rounding or comparison, also the user's own, must see 123 / 41
/// as 3. A float64 result is so near that it rounds to IEEE's float32 one.
Ssa write_quotient(Writer& w, const Ssas& in) {
  if (in[0].type.dtype == DType::F64) {
    const Ssa quotient =
        w.apply("divide", w.several("optimization_barrier", in, {in[0].type, in[1].type}));
    // XLA may drop a barrier before its last rewrite, which would join the divisors of a / b / c.
    const Ssa nan = w.full(quotient.type, {.real = std::numeric_limits<double>::quiet_NaN()});
    return w.apply("select", {w.compare(quotient, "NE", quotient), nan, quotient});
  }
  // LLVM would narrow a plain float64 quotient again.
  const Ssa divisor = w.convert(in[1], DType::F64);
  const Ssa inverse = w.apply("divide", {w.full(divisor.type, {.real = 1}), divisor});
  return w.convert(w.apply("multiply", {w.convert(in[0], DType::F64), inverse}), DType::F32);
}

/// As for a quotient. The scaling is exact, and keeps LLVM from narrowing it.
Ssa write_root(Writer& w, const Ssa& x) {
  if (x.type.dtype == DType::F64) return w.apply("sqrt", {x});
  auto scaled = [&](const Ssa& y, double factor) {
    return w.apply("multiply", {y, w.full(y.type, {.real = factor})});
  };
  return w.convert(scaled(w.apply("sqrt", {scaled(w.convert(x, DType::F64), 4)}), 0.5), DType::F32);
}

Ssa write_elementwise(Writer& w, const Node& node, const Ssas& in) {
  if (node.is(Fn::Div) && is_float(node.dtype())) return write_quotient(w, in);
  switch (node.attrs.fn) {
    case Fn::Sqrt: return write_root(w, in[0]);
    case Fn::Eq: return w.compare(in[0], "EQ", in[1]);
    case Fn::Ne: return w.compare(in[0], "NE", in[1]);
    case Fn::Lt: return w.compare(in[0], "LT", in[1]);
    case Fn::Le: return w.compare(in[0], "LE", in[1]);
    default: return w.op(op_name(node.attrs.fn, node.dtype()), in, node.type);
  }
}

Ssa write_slice(Writer& w, const Node& node, const Ssa& x) {
  Dims starts;
  Dims limits;
  Dims strides;
  Dims reversed;
  Type type = node.type;
  for (int a = 0; a < node.rank(); ++a) {
    const int64_t step = node.attrs.steps[a];
    const int64_t first = node.attrs.offsets[a];
    const int64_t last = first + (node.shape()[a] - 1) * step;
    starts.push_back(std::min(first, last));
    limits.push_back(std::max(first, last) + 1);
    strides.push_back(std::max<int64_t>(std::abs(step), 1));
    if (step < 0) reversed.push_back(a);
    if (step == 0) type.shape[a] = 1;
  }
  const Ssa cut = w.op("slice", {x}, type,
                       cat("start_indices = ", array(starts), ", limit_indices = ", array(limits),
                           ", strides = ", array(strides)));
  return w.broadcast(w.reverse(cut, reversed), node.shape(), sequence(node.rank()));
}

Ssa write_pad(Writer& w, const Node& node, const Ssa& x) {
  const Attrs& attrs = node.attrs;
  Dims between;
  Dims after;
  for (int a = 0; a < node.rank(); ++a) {
    between.push_back(attrs.steps[a] - 1);
    after.push_back(node.shape()[a] - attrs.offsets[a] - (x.type.shape[a] - 1) * attrs.steps[a] -
                    1);
  }
  return w.op("pad", {x, w.full({node.dtype(), {}}, attrs.scalar)}, node.type,
              cat("edge_padding_low = ", array(attrs.offsets),
                  ", edge_padding_high = ", array(after), ", interior_padding = ", array(between)));
}

Ssa write_piece(Writer& w, const Node& node, const Ssas& in) {
  Ssas operands = {in[0], w.apply("multiply", {in[1], w.integer(node.shape()[0])})};
  operands.resize(node.rank() + 1, w.integer(0));
  return w.op("dynamic_slice", operands, node.type, "slice_sizes = " + array(node.shape()));
}

/// The indices of a gather or scatter, in range. If they only vary along its axis, whole rows move.
struct Indexing {
  Indexing(Writer& w, const Node& node, const Ssa& given) : indices(w.convert(given, DType::I64)) {
    const Node& source = *node.operands[1];
    const bool by_rows = source.op == Op::Broadcast && source.attrs.axes == node.attrs.axes;
    Dims others = sequence(node.rank());
    std::erase(others, node.axis());
    (by_rows ? row_axes : batch_axes) = listed(others);
    sizes = by_rows ? node.operands[0]->shape() : Dims(node.rank(), 1);
    sizes[node.axis()] = 1;
    if (by_rows) {
      Dims column(node.rank(), 1);
      column[node.axis()] = source.shape()[node.axis()];
      indices = w.op("slice", {indices}, {DType::I64, column},
                     cat("start_indices = ", array(Dims(node.rank(), 0)), ", limit_indices = ",
                         array(column), ", strides = ", array(Dims(node.rank(), 1))));
      indices = w.reshape(indices, {column[node.axis()]});
    }
    const int64_t last = node.operands[0]->shape()[node.axis()] - 1;
    indices = w.op("clamp", {w.integer(0), indices, w.integer(last)}, indices.type);
  }

  Ssa indices;
  std::string row_axes;
  std::string batch_axes;
  Dims sizes;
};

/// Its steps are 1 by now.
Ssa write_update(Writer& w, const Node& node, Ssas in) {
  for (int64_t offset : node.attrs.offsets) in.push_back(w.integer(offset));
  return w.op("dynamic_update_slice", in, node.type);
}

Ssa write_gather(Writer& w, const Node& node, const Ssas& in) {
  const Indexing at(w, node, in[1]);
  return w.op("gather", {in[0], at.indices}, node.type,
              cat("dimension_numbers = #stablehlo.gather<offset_dims = [", at.row_axes,
                  "], collapsed_slice_dims = [", node.axis(), "], operand_batching_dims = [",
                  at.batch_axes, "], start_indices_batching_dims = [", at.batch_axes,
                  "], start_index_map = [", node.axis(), "], index_vector_dim = ",
                  at.indices.type.rank(), ">, slice_sizes = ", array(at.sizes)));
}

Ssa write_scatter(Writer& w, const Node& node, const Ssas& in) {
  const Indexing at(w, node, in[1]);
  return w.several(
      "scatter", {in[0], at.indices, in[2]}, {node.type},
      cat("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [", at.row_axes,
          "], inserted_window_dims = [", node.axis(), "], input_batching_dims = [", at.batch_axes,
          "], scatter_indices_batching_dims = [", at.batch_axes,
          "], scatter_dims_to_operand_dims = [", node.axis(),
          "], index_vector_dim = ", at.indices.type.rank(), '>'),
      {w.joining(node.attrs.reducer, node.dtype())})[0];
}

/// A strict order in which NaN is the largest.
Ssa comes_before(Writer& w, const Ssa& a, const Ssa& b) {
  return w.apply("or", {w.compare(a, "LT", b),
                        w.apply("and", {w.compare(a, "EQ", a), w.compare(b, "NE", b)})});
}

Ssa write_argmax(Writer& w, const Node& node, const Ssa& x) {
  Dims extents;
  for (int64_t axis : node.attrs.axes) extents.push_back(x.type.shape[axis]);
  const Ssa counted = w.reshape(w.iota({DType::I32, {product(extents)}}, 0), extents);
  const Type element{x.type.dtype, {}};
  const Type position{DType::I32, {}};
  auto winner = [&](const Ssas& v) {  // a value and its position, then another such
    const Ssa is_tie_won = w.apply(
        "and", {w.apply("not", {comes_before(w, v[0], v[2])}), w.compare(v[1], "LT", v[3])});
    const Ssa is_first = w.apply("or", {comes_before(w, v[2], v[0]), is_tie_won});
    return Ssas{w.apply("select", {is_first, v[0], v[2]}),
                w.apply("select", {is_first, v[1], v[3]})};
  };
  return w.several("reduce",
                   {x, w.broadcast(counted, x.type.shape, node.attrs.axes),
                    w.full(element, identity(Reducer::Max, element.dtype)),
                    w.full(position, identity(Reducer::Min, DType::I32))},
                   {{element.dtype, node.shape()}, node.type},
                   "dimensions = " + array(node.attrs.axes),
                   {{{element, position, element, position}, winner}})[1];
}

Ssa write_scan(Writer& w, const Node& node, const Ssa& x) {
  Dims window(node.rank(), 1);
  window[node.axis()] = node.shape()[node.axis()];
  std::string padding;
  for (int64_t taps : window) padding += cat(padding.empty() ? "[" : ", [", taps - 1, ", 0]");
  const Reducer reducer = node.attrs.reducer;
  return w.several("reduce_window",
                   {x, w.full({node.dtype(), {}}, identity(reducer, node.dtype()))}, {node.type},
                   cat("window_dimensions = ", array(window), ", padding = dense<[", padding,
                       "]> : tensor<", node.rank(), "x2xi64>"),
                   {w.joining(reducer, node.dtype())})[0];
}

Ssa write_argsort(Writer& w, const Node& node, const Ssa& x) {
  const Type element{x.type.dtype, {}};
  const Type position{DType::I64, {}};
  auto order = [&](const Ssas& v) {
    return Ssas{node.attrs.descending ? comes_before(w, v[1], v[0]) : comes_before(w, v[0], v[1])};
  };
  const Type all{DType::I64, x.type.shape};
  return w.several("sort", {x, w.iota(all, node.axis())}, {x.type, all},
                   cat("dimension = ", node.axis(), " : i64, is_stable = true"),
                   {{{element, element, position, position}, order}})[1];
}

}  // namespace

Ssa write_tensor_op(Writer& w, const Node& node, const Ssas& operands) {
  const Attrs& attrs = node.attrs;
  switch (node.op) {
    case Op::Constant:
      return attrs.literal ? w.literal(*attrs.literal) : w.full(node.type, attrs.scalar);
    case Op::Iota: return w.iota(node.type, 0);
    case Op::Reshape: return w.reshape(operands[0], node.shape());
    case Op::Transpose: return w.transpose(operands[0], attrs.axes);
    case Op::Broadcast: return w.broadcast(operands[0], node.shape(), attrs.axes);
    case Op::Slice: return write_slice(w, node, operands[0]);
    case Op::Piece: return write_piece(w, node, operands);
    case Op::Pad: return write_pad(w, node, operands[0]);
    case Op::Elementwise: return write_elementwise(w, node, operands);
    case Op::Concat:
      return w.op("concatenate", operands, node.type, cat("dimension = ", node.axis(), " : i64"));
    case Op::Update: return write_update(w, node, operands);
    case Op::Gather: return write_gather(w, node, operands);
    case Op::Scatter: return write_scatter(w, node, operands);
    case Op::Reduce:
      if (attrs.reducer == Reducer::ArgMax) return write_argmax(w, node, operands[0]);
      return w.reduce(operands[0], attrs.axes, attrs.reducer);
    case Op::Scan: return write_scan(w, node, operands[0]);
    case Op::ArgSort: return write_argsort(w, node, operands[0]);
    case Op::SolveTriangular:
      return w.op("triangular_solve", operands, node.type,
                  cat("left_side = true, lower = ", attrs.descending ? "false" : "true",
                      ", unit_diagonal = false, transpose_a = #stablehlo<transpose NO_TRANSPOSE>"));
    default:
      throw InternalError(cat(name_of(node), " has no meaning outside a step", located(node)));
  }
}

}  // namespace tremula::stablehlo
