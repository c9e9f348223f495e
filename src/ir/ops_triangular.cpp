// Ops on stacks of triangular matrices, which are the last two axes.

#include <array>
#include <cmath>

#include "ir/ops.h"

namespace tremula {
namespace {

bool is_stack_of_squares(const Type& type) {
  return (type.dtype == DType::F32 || type.dtype == DType::F64) && type.rank() >= 2 &&
         type.shape.back() == type.shape[type.rank() - 2];
}

std::vector<double> reals_of(const Tensor& tensor) {
  std::vector<double> reals(tensor.type().elements());
  for (int64_t i = 0; i < std::ssize(reals); ++i) reals[i] = tensor.get(i).real;
  return reals;
}

void set_reals(Tensor& tensor, const std::vector<double>& reals) {
  for (int64_t i = 0; i < std::ssize(reals); ++i) tensor.set(i, {.real = reals[i]});
}

// cholesky: the upper triangle `u` for which u' u is the operand, whose upper triangle alone is
// read. As LAPACK does, it stops at a pivot that is not positive: that goes on the diagonal, and
// the rest of the triangle stays as it was.

bool valid_cholesky(const Node& node) {
  return is_stack_of_squares(node.type) && node.operands[0]->type == node.type &&
         node.attrs.axes == Dims{node.rank() - 2, node.rank() - 1};
}

void evaluate_cholesky(const Node& node, Operands in, Tensor& out) {
  const int64_t n = node.shape().back();
  std::vector<double> all = reals_of(*in[0]);
  for (int64_t start = 0; start < std::ssize(all); start += n * n) {
    auto u = [&](int64_t i, int64_t j) -> double& { return all[start + i * n + j]; };
    bool has_failed = false;
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < i; ++j) u(i, j) = 0;
      for (int64_t j = i; j < n && !has_failed; ++j) {
        for (int64_t k = 0; k < i; ++k) u(i, j) -= u(k, i) * u(k, j);
        has_failed = !(u(i, i) > 0);
        if (!has_failed) u(i, j) = j == i ? std::sqrt(u(i, i)) : u(i, j) / u(i, i);
      }
    }
  }
  set_reals(out, all);
}

// solve_triangular(a, b): the x for which a x = b. It reads the lower triangle of `a` or, if it is
// `descending` through the rows, the upper.

bool valid_solve_triangular(const Node& node) {
  if (node.rank() < 2 || node.operands[1]->type != node.type) return false;
  Type square = node.type;
  square.shape.back() = square.shape[node.rank() - 2];
  return is_stack_of_squares(square) && node.operands[0]->type == square &&
         node.attrs.axes == Dims{node.rank() - 2};
}

AxisMap solve_triangular_axes(const Node& node) {
  AxisMap map = aligned_axes(node);
  map.operands[0].back() = AxisMap::kOpaque;
  return map;
}

void evaluate_solve_triangular(const Node& node, Operands in, Tensor& out) {
  const int64_t n = node.shape()[node.axis()];
  const int64_t columns = node.shape().back();
  const std::vector<double> a = reals_of(*in[0]);
  std::vector<double> x = reals_of(*in[1]);
  auto in_turn = [&](int64_t i) { return node.attrs.descending ? n - 1 - i : i; };
  for (int64_t start = 0; start * columns < std::ssize(x); start += n) {
    auto factor = [&](int64_t i, int64_t k) { return a[(start + in_turn(i)) * n + in_turn(k)]; };
    for (int64_t j = 0; j < columns; ++j) {
      auto unknown = [&](int64_t i) -> double& { return x[(start + in_turn(i)) * columns + j]; };
      for (int64_t i = 0; i < n; ++i) {
        for (int64_t k = 0; k < i; ++k) unknown(i) -= factor(i, k) * unknown(k);
        unknown(i) /= factor(i, i);
      }
    }
  }
  set_reals(out, x);
}

constexpr std::array kTriangularOps = {
    OpDef{Op::Cholesky, "cholesky", OpKind::Compute, 1, valid_cholesky, aligned_axes,
          evaluate_cholesky, true},
    OpDef{Op::SolveTriangular, "solve_triangular", OpKind::Compute, 2, valid_solve_triangular,
          solve_triangular_axes, evaluate_solve_triangular, true},
};

}  // namespace

std::span<const OpDef> triangular_ops() { return kTriangularOps; }

}  // namespace tremula
