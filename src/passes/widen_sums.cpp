// A kernel sums in blocks, but only along one axis, so a long float32 sum would lose digits.

#include <algorithm>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

constexpr int64_t kMostNarrowTerms = 1 << 20;
constexpr int64_t kMostNarrowTermsInARow = 1 << 16;

bool is_long_sum(const Node& node) {
  if (node.op != Op::Reduce || node.attrs.reducer != Reducer::Sum || node.dtype() != DType::F32)
    return false;
  const int64_t terms = node.operands[0]->type.elements() / node.type.elements();
  int64_t shortest = terms;
  for (int64_t axis : node.attrs.axes) {
    const int64_t extent = node.operands[0]->shape()[axis];
    if (extent > 1) shortest = std::min(shortest, extent);
  }
  return terms > kMostNarrowTerms || terms > kMostNarrowTermsInARow * shortest;
}

class SumWidener : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  Value rewrite(Value node) override {
    if (!is_long_sum(*node)) return clone(node);
    Value terms = b_.convert(mapped(node->operands[0]), DType::F64);
    return b_.convert(b_.reduce(terms, node->attrs.axes), DType::F32);
  }
};

}  // namespace

std::optional<Program> widen_sums(const Program& program) {
  return rewrite_if_needed<SumWidener>(program);
}

}  // namespace tremula
