// Ops that compute. The reference sums in double precision and rounds once.

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/ops.h"

namespace tremula {
namespace {

DType widest(DType dtype) { return is_float(dtype) ? DType::F64 : DType::I64; }

Scalar join(Reducer reducer, Scalar a, Scalar b, DType dtype) {
  return evaluate(joining_fn(reducer), std::array{a, b}, widest(dtype), widest(dtype));
}

/// A strict order in which NaN is the largest.
bool precedes(Scalar a, Scalar b) {
  return a.integer < b.integer || a.real < b.real || (std::isnan(b.real) && !std::isnan(a.real));
}

// Elementwise: `fn` on operands that all have the result's shape.

bool valid_elementwise(const Node& node) {
  std::vector<DType> dtypes;
  for (Value operand : node.operands) {
    if (operand->shape() != node.shape()) return false;
    dtypes.push_back(operand->dtype());
  }
  return node.attrs.axes.empty() && accepts(node.attrs.fn, dtypes, node.dtype());
}

void evaluate_elementwise(const Node& node, Operands in, Tensor& out) {
  std::vector<Scalar> arguments(in.size());
  for (int64_t i = 0, count = node.type.elements(); i < count; ++i) {
    for (size_t k = 0; k < in.size(); ++k) arguments[k] = in[k]->get(i);
    out.set(i, evaluate(node.attrs.fn, arguments, in.back()->type().dtype, node.dtype()));
  }
}

// reduce: removes `axes`. ArgMax gives the row-major position, among those axes, of the first
// largest element.

Dims without_axes(const Dims& dims, const Dims& axes) {
  Dims kept;
  for (int a = 0; a < std::ssize(dims); ++a) {
    if (!contains(axes, a)) kept.push_back(dims[a]);
  }
  return kept;
}

bool accumulates(const Node& node) {
  const Reducer reducer = node.attrs.reducer;
  if (node.dtype() != node.operands[0]->dtype() || !has_joining_fn(reducer)) return false;
  return !is_arithmetic(reducer) || (!is_half(node.dtype()) && node.dtype() != DType::Bool);
}

bool valid_reduce(const Node& node) {
  Value x = node.operands[0];
  const Dims& axes = node.attrs.axes;
  return distinct_axes(axes, x->rank()) && std::ranges::is_sorted(axes) &&
         without_axes(x->shape(), axes) == node.shape() &&
         (node.attrs.reducer == Reducer::ArgMax ? node.dtype() == DType::I32 : accumulates(node));
}

AxisMap reduce_axes(const Node& node) {
  const Dims labels = sequence(node.operands[0]->rank());
  return {{labels}, without_axes(labels, node.attrs.axes)};
}

void evaluate_reduce(const Node& node, Operands in, Tensor& out) {
  const Type& type = in[0]->type();
  const Reducer reducer = node.attrs.reducer;
  std::vector partial(node.type.elements(), identity(reducer, type.dtype));
  Dims seen(partial.size());
  for_each_index(type.shape, [&](const Dims& index) {
    const int64_t at = out.offset(without_axes(index, node.attrs.axes));
    const Scalar value = in[0]->get(index);
    if (reducer != Reducer::ArgMax) {
      out.set(at, partial[at] = join(reducer, partial[at], value, type.dtype));
    } else if (precedes(partial[at], value)) {
      partial[at] = value;
      out.set(at, {.integer = seen[at]});
    }
    ++seen[at];
  });
}

// contract: for every combination of labels, adds lhs[..] * rhs[..] to result[..]. This is matmul
// and einsum and, with windows on an operand or on the result, a convolution and both gradients.
// With lookups, whose index vectors are further operands, it is a sparse product and its gradients.

const Dims& shape_at(const Node& node, int tensor) {
  return tensor < 2 ? node.operands[tensor]->shape() : node.shape();
}

bool valid_lookup(const Node& node, const Subscript& s) {
  return !s.is_window() && s.indices >= 2 && s.indices < std::ssize(node.operands) &&
         node.operands[s.indices]->rank() == 1 && !is_float(node.operands[s.indices]->dtype());
}

bool valid_contract(const Node& node) {
  const auto& subscripts = node.attrs.subscripts;
  if (node.operands.size() < 2 || subscripts.size() != 3 || node.dtype() == DType::Bool)
    return false;
  for (int t = 0; t < 3; ++t) {
    if (subscripts[t].size() != shape_at(node, t).size()) return false;
    if (t < 2 && arithmetic_type(node.operands[t]->dtype()) != node.dtype()) return false;
    Dims labels;
    for (const Subscript& s : subscripts[t]) {
      labels.push_back(s.label);
      if (s.is_window()) labels.push_back(s.tap);
      if (s.is_lookup() && !valid_lookup(node, s)) return false;
    }
    if (!distinct_axes(labels, 64)) return false;
  }
  const Dims extents = label_extents(node);
  for (int t = 0; t < 3; ++t) {
    auto fits = [&](const Subscript& s, int64_t extent) {
      if (s.is_lookup()) return extents[s.label] == node.operands[s.indices]->shape()[0];
      if (!s.is_window()) return extents[s.label] == extent;
      return s.stride > 0 && extents[s.label] > 0 && extents[s.tap] > 0;
    };
    if (!std::ranges::equal(subscripts[t], shape_at(node, t), fits)) return false;
  }
  return true;
}

AxisMap contract_axes(const Node& node) {
  Dims whole;
  for (const Subscripts& tensor : node.attrs.subscripts) {
    for (const Subscript& s : tensor) {
      if (s.is_window()) whole.insert(whole.end(), {s.label, s.tap});
      if (s.is_lookup()) whole.push_back(s.label);
    }
  }
  auto labels = [&](int tensor) {
    Dims result;
    for (const Subscript& s : node.attrs.subscripts[tensor]) {
      result.push_back(contains(whole, s.label) ? AxisMap::kOpaque : s.label);
    }
    return result;
  };
  AxisMap map{{labels(0), labels(1)}, labels(2)};
  map.operands.resize(node.operands.size(), {AxisMap::kOpaque});
  return map;
}

void evaluate_contract(const Node& node, Operands in, Tensor& out) {
  Dims extents = label_extents(node);
  std::ranges::replace(extents, 0, 1);
  std::vector<Scalar> sums(node.type.elements());
  for_each_index(extents, [&](const Dims& labels) {
    std::array<int64_t, 3> offsets{};
    for (int t = 0; t < 3; ++t) {
      const Dims& shape = shape_at(node, t);
      for (size_t a = 0; a < shape.size(); ++a) {
        const Subscript& s = node.attrs.subscripts[t][a];
        int64_t at = labels[s.label];
        if (s.is_window()) at = at * s.stride + labels[s.tap] * s.dilation - s.padding;
        if (s.is_lookup())
          at = std::clamp<int64_t>(in[s.indices]->get(at).integer, 0, shape[a] - 1);
        if (at < 0 || at >= shape[a]) return;
        offsets[t] = offsets[t] * shape[a] + at;
      }
    }
    const Scalar term =
        join(Reducer::Product, in[0]->get(offsets[0]), in[1]->get(offsets[1]), node.dtype());
    sums[offsets[2]] = join(Reducer::Sum, sums[offsets[2]], term, node.dtype());
  });
  for (int64_t i = 0; i < std::ssize(sums); ++i) out.set(i, sums[i]);
}

// repair(lhs, rhs, fast): the elements of `fast` that are finite, and elsewhere those of the
// contraction. `fast` is that contraction by a method that spreads NaN or overflows too early.

bool valid_repair(const Node& node) {
  return is_float(node.dtype()) && node.operands[2]->type == node.type && valid_contract(node);
}

void evaluate_repair(const Node& node, Operands in, Tensor& out) {
  evaluate_contract(node, in, out);
  for (int64_t i = 0, count = node.type.elements(); i < count; ++i) {
    if (std::isfinite(in[2]->get(i).real)) out.set(i, in[2]->get(i));
  }
}

// scan: the running reduction along one axis.
// argsort: the start of the stable order along one axis, as far as the result reaches. NaN is the
// largest.

bool along_one_axis(const Node& node) {
  return node.attrs.axes.size() == 1 && distinct_axes(node.attrs.axes, node.rank()) &&
         without_axes(node.operands[0]->shape(), node.attrs.axes) ==
             without_axes(node.shape(), node.attrs.axes) &&
         node.operands[0]->rank() == node.rank();
}

bool valid_scan(const Node& node) {
  return along_one_axis(node) && node.operands[0]->shape() == node.shape() && accumulates(node);
}

bool valid_argsort(const Node& node) {
  return along_one_axis(node) && node.dtype() == DType::I64 &&
         node.shape()[node.axis()] <= node.operands[0]->shape()[node.axis()];
}

/// Replaces each line along the node's axis by what `change` makes of it.
template <class Change>
void map_lines(const Node& node, const Tensor& in, Tensor& out, Change change) {
  const int64_t length = in.type().shape[node.axis()];
  const int64_t kept = node.shape()[node.axis()];
  const int64_t stride = row_major_strides(node.shape())[node.axis()];
  std::vector<Scalar> line(length);
  for (int64_t n = 0, lines = node.type.elements() / kept; n < lines; ++n) {
    auto at = [&](int64_t extent, int64_t i) {
      return (n / stride * extent + i) * stride + n % stride;
    };
    for (int64_t i = 0; i < length; ++i) line[i] = in.get(at(length, i));
    change(line);
    for (int64_t i = 0; i < kept; ++i) out.set(at(kept, i), line[i]);
  }
}

void evaluate_scan(const Node& node, Operands in, Tensor& out) {
  map_lines(node, *in[0], out, [&](std::vector<Scalar>& line) {
    for (size_t i = 1; i < line.size(); ++i) {
      line[i] = join(node.attrs.reducer, line[i - 1], line[i], node.dtype());
    }
  });
}

void evaluate_argsort(const Node& node, Operands in, Tensor& out) {
  map_lines(node, *in[0], out, [&](std::vector<Scalar>& line) {
    Dims order = sequence(std::ssize(line));
    std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
      return node.attrs.descending ? precedes(line[j], line[i]) : precedes(line[i], line[j]);
    });
    for (size_t i = 0; i < line.size(); ++i) line[i] = {.integer = order[i]};
  });
}

constexpr std::array kComputeOps = {
    OpDef{Op::Elementwise, "elementwise", OpKind::Compute, -1, valid_elementwise, aligned_axes,
          evaluate_elementwise},
    OpDef{Op::Reduce, "reduce", OpKind::Compute, 1, valid_reduce, reduce_axes, evaluate_reduce},
    OpDef{Op::Contract, "contract", OpKind::Compute, -1, valid_contract, contract_axes,
          evaluate_contract},
    OpDef{Op::Repair, "repair", OpKind::Compute, 3, valid_repair, nullptr, evaluate_repair},
    OpDef{Op::Scan, "scan", OpKind::Compute, 1, valid_scan, aligned_axes, evaluate_scan, true},
    OpDef{Op::ArgSort, "argsort", OpKind::Compute, 1, valid_argsort, aligned_axes, evaluate_argsort,
          true},
};

}  // namespace

std::span<const OpDef> compute_ops() { return kComputeOps; }

Dims label_extents(const Node& contraction) {
  Dims extents;
  for (int t = 0; t < 3; ++t) {
    const Subscripts& subscripts = contraction.attrs.subscripts[t];
    for (size_t a = 0; a < subscripts.size(); ++a) {
      const Subscript& s = subscripts[a];
      extents.resize(std::max({std::ssize(extents), s.label + 1, s.tap + 1}));
      if (s.is_window()) continue;
      extents[s.label] =
          s.is_lookup() ? contraction.operands[s.indices]->shape()[0] : shape_at(contraction, t)[a];
    }
  }
  return extents;
}

double share_inside(const Subscript& window, const Dims& extents, int64_t extent) {
  int64_t inside = 0;
  for_each_index({extents[window.label], extents[window.tap]}, [&](const Dims& index) {
    const int64_t at = index[0] * window.stride + index[1] * window.dilation - window.padding;
    inside += at >= 0 && at < extent;
  });
  return static_cast<double>(inside) /
         static_cast<double>(extents[window.label] * extents[window.tap]);
}

double terms_of(const Node& contraction) {
  double terms = 1;
  for (int64_t extent : label_extents(contraction)) terms *= std::max<int64_t>(extent, 1);
  return terms;
}

bool overhangs(const Subscript& window, const Dims& label_extents, int64_t extent) {
  const int64_t reach = (label_extents[window.tap] - 1) * window.dilation;
  const int64_t last = (label_extents[window.label] - 1) * window.stride;
  return std::min<int64_t>(reach, 0) < window.padding ||
         last + std::max<int64_t>(reach, 0) - window.padding >= extent;
}

}  // namespace tremula
