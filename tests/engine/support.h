#pragma once

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "compiler/executable.h"
#include "ir/builder.h"
#include "ir/error.h"

namespace tremula {

using Values = std::vector<Value>;
using Tensors = std::vector<Tensor>;

/// Whole numbers from -3 to 4. Their sums and products are exact in any order, so results can be
/// compared for equality.
Tensor small_numbers(const Type& type, std::mt19937& random);

Tensor tensor_of(DType dtype, const std::vector<double>& elements);
std::vector<double> elements_of(const Tensor& tensor);

/// Throws InternalError, which names the result by its `number`.
void require_equal(const Tensor& got, const Tensor& wanted, double tolerance, size_t number);

/// A pointer that does not own the program.
std::shared_ptr<const Program> borrowed(const Program& program);

Tensors call(Executable& executable, Tensors inputs, const Callbacks& callbacks = {});

/// This machine, and shapes of machine that it can stand in for: other thread counts, caches so
/// small that every kernel is blocked, and narrower vectors.
std::vector<Target> test_targets();

inline constexpr double kAnyValues = std::numeric_limits<double>::infinity();

/// Runs both twice on small numbers, and compares outputs, variables, what host functions got and
/// whether a check failed. Then runs the kernels between guard pages. Throws InternalError.
/// If the options have a cache, the program that runs is the one that comes back from it.
void check_against_interpreter(const Program& program, const CompileOptions& options,
                               double tolerance = 0);

int count_nodes(const Program& program, Op op);

}  // namespace tremula
