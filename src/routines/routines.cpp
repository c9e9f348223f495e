#include "routines/routines.h"

#include <limits>

#include "ir/ops.h"
#include "routines/parts.h"

namespace tremula {
namespace {

/// Without a branch or a comparison, so that the oldest vector instructions serve.
template <class Element>
bool is_in_range(std::span<const Element> elements, int64_t limit) {
  using Bits = std::make_unsigned_t<Element>;
  if (limit <= 0) return false;
  const auto last =
      static_cast<Bits>(std::min<int64_t>(limit - 1, std::numeric_limits<Element>::max()));
  Bits signs = 0;
  if constexpr (std::is_signed_v<Element>) {
    for (Element x : elements) signs |= static_cast<Bits>(x) | (last - static_cast<Bits>(x));
    return static_cast<Element>(signs) >= 0;
  }
  for (Element x : elements) signs = std::max<Bits>(signs, x);
  return signs <= last;
}

Routine check_routine(const Node& check, int threads) {
  const Type& type = check.operands[0]->type;
  const int64_t count = type.elements();
  const int shares = shares_for(type.bytes() / 16, count, threads);
  return with_element(type.dtype, [&]<class Element>(Element) -> Routine {
    if constexpr (std::is_integral_v<Element>) {
      auto run = [count, shares, limit = check.attrs.limit, message = check.attrs.message,
                  where = location_of(check)](std::span<void* const> buffers, int share) {
        const auto* all = static_cast<const Element*>(buffers[0]);
        const std::span<const Element> own(all + share_start(count, shares, share),
                                           all + share_start(count, shares, share + 1));
        if (is_in_range(own, limit)) return;
        for (Element x : own) {
          if (x < 0 || x >= limit) throw check_failure(message, where, x);
        }
      };
      return {run, shares};
    }
    throw InternalError("only integers have a range to check");
  });
}

Routine routine_of_node(const Node& node, int threads) {
  switch (node.op) {
    case Op::Check: return check_routine(node, threads);
    case Op::Scan: return scan_routine(node, threads);
    case Op::ArgSort: return sort_routine(node, threads);
    case Op::Cholesky:
    case Op::SolveTriangular: return triangular_routine(node, threads);
    default: throw InternalError(cat(name_of(node), " has no routine"));
  }
}

}  // namespace

Routine routine_for(const Node& node, int threads) {
  return routine_for(std::make_shared<const RoutineCall>(
      RoutineCall{node.op, node.operands[0]->type, node.type, node.attrs, node.origin, threads}));
}

Routine routine_for(const std::shared_ptr<const RoutineCall>& call) {
  const Node operand{.type = call->operand};
  const Node node{call->op, call->result, {&operand}, call->attrs, call->origin};
  Routine routine = routine_of_node(node, call->threads);
  routine.call = call;
  return routine;
}

}  // namespace tremula
