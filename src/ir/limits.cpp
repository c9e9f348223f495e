#include "ir/limits.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/error.h"

namespace tremula {
namespace {

/// Overflows nothing, unlike `product`.
double size_of_shape(const Dims& shape) {
  double size = 1;
  for (int64_t extent : shape) size *= std::max(std::abs(static_cast<double>(extent)), 1.0);
  return size;
}

/// How far the node's strides, offsets and iterations can carry an index.
double farthest_reach(const Node& node) {
  const Attrs& attrs = node.attrs;
  Dims factors = {attrs.stride, attrs.dilation, attrs.workers};
  if (node.op != Op::Check) factors.push_back(attrs.limit);
  factors.insert(factors.end(), attrs.offsets.begin(), attrs.offsets.end());
  factors.insert(factors.end(), attrs.steps.begin(), attrs.steps.end());
  for (const Subscripts& tensor : attrs.subscripts) {
    for (const Subscript& s : tensor)
      factors.insert(factors.end(), {s.stride, s.dilation, s.padding});
  }
  double size = size_of_shape(node.shape());
  for (Value operand : node.operands) {
    if (node.op != Op::Loop) size = std::max(size, size_of_shape(operand->shape()));
  }
  for (size_t i = 0; node.body && i < std::min(attrs.yields.size(), node.body->results.size());
       ++i) {
    if (attrs.yields[i] == Yield::Stack)
      size = std::max(size, size_of_shape(node.body->results[i]->shape()));
  }
  double factor = 1;
  for (int64_t n : factors) factor = std::max(factor, std::abs(static_cast<double>(n)));
  return size * factor;
}

}  // namespace

void check_limits(const Type& type, const std::string& where) {
  if (type.rank() > kMaxRank) {
    throw UserError(cat("A tensor has ", type.rank(), " dimensions, and the limit is ", kMaxRank,
                        ". Merge some of them."),
                    where);
  }
  if (size_of_shape(type.shape) > static_cast<double>(kMaxElements)) {
    throw UserError(
        cat("A tensor of type ", type, " is past the limit of 2^44 elements. Work on parts of it."),
        where);
  }
}

void check_limits(const Node& node, int64_t number, int depth, int64_t most_nodes) {
  const std::string where = location_of(node);
  check_limits(node.type, where);
  for (const Type& type : node.attrs.results) check_limits(type, where);
  if (number > most_nodes) {
    throw UserError(cat("The graph is past the limit of ", most_nodes,
                        " operations. A Python loop is unrolled: shorten it, or make it a loop on "
                        "the device, such as poptorch.for_loop.",
                        most_nodes < kMaxNodes ? " Or raise TREMULA_MAX_OPERATIONS." : ""),
                    where);
  }
  if (depth > kMaxNesting) {
    throw UserError(cat("Loops and conditionals are nested past the limit of ", kMaxNesting,
                        " levels. Join some of them."),
                    where);
  }
  if (node.attrs.in_flight > kMaxInFlight) {
    throw UserError(cat("A pipeline is past the limit of ", kMaxInFlight,
                        " micro-batches in flight. Use fewer stages."),
                    where);
  }
  if (farthest_reach(node) > 0x1p61) {
    throw UserError("A stride, an offset or a count is too large to compute with. Make it smaller.",
                    where);
  }
  if (node.attrs.reducer == Reducer::ArgMax && node.operands.size() == 1 &&
      size_of_shape(node.operands[0]->shape()) / size_of_shape(node.shape()) >
          std::numeric_limits<int32_t>::max()) {
    throw UserError(
        "The position of a largest or smallest element is sought among more than "
        "2^31 - 1. Search one dimension at a time.",
        where);
  }
}

}  // namespace tremula
