// A long sum with few results leaves cores idle, or has them all walk down the same rows. So each
// core gets a part of the terms, as with Halide's `rfactor`, and a second sum joins the parts.

#include <algorithm>
#include <cmath>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

constexpr double kLeastBalance = 0.85;
// So that the partial results are small beside the operands.
constexpr int64_t kLeastTermsEach = 128;
constexpr int64_t kLeastReadsEach = 16;   // for each byte of a product's partial results
constexpr int64_t kLeastUpdatesEach = 4;  // for each element of a scatter's
// Threads can also share a scatter by columns, but each reads all the indices.
constexpr int64_t kLeastColumnBytes = 128;

Dims split_at(Dims shape, int axis, int64_t parts) {
  shape[axis] /= parts;
  shape.insert(shape.begin() + axis, parts);
  return shape;
}

class ReductionSplitter : public Rewriter {
 public:
  ReductionSplitter(const Program& source, const Target& target)
      : Rewriter(source), target_(target), threads_(target.threads) {}

 private:
  Value rewrite(Value node) override {
    const int threads = threads_;
    if (node->attrs.workers || node->attrs.in_flight) threads_ = 1;
    Value split = threads > 1 ? try_split(node) : nullptr;
    Value result = split ? split : clone(node);
    threads_ = threads;
    return result;
  }

  Value try_split(Value node) {
    if (node->op == Op::Contract && node->operands.size() == 2) return contract(node);
    if (node->op == Op::Reduce && has_joining_fn(node->attrs.reducer)) return reduce(node);
    if (node->op == Op::Scatter && has_joining_fn(node->attrs.reducer)) return scatter(node);
    return nullptr;
  }

  /// How many threads a pass over the value pays for.
  int64_t threads_for(Value x) const {
    return target_.threads_for(static_cast<double>(x->type.elements()) / target_.lanes());
  }

  /// Into how many parts, of at most `most`, to cut each of so many rows: the fewest that keep the
  /// threads busy. A long axis need not divide by that.
  int64_t parts_for(int64_t extent, int64_t rows, int64_t threads, int64_t most) const {
    // The axis may come to lie in the lanes, so a part has whole vectors if there are enough.
    if (const int lanes = target_.lanes(); extent % lanes == 0 && extent >= lanes * threads)
      return parts_among(extent / lanes, rows, threads, most);
    return parts_among(extent, rows, threads, most);
  }

  static int64_t parts_among(int64_t extent, int64_t rows, int64_t threads, int64_t most) {
    most = std::min({most, extent, 4 * threads});
    int64_t best = 1;
    auto busy = [&](int64_t parts) { return balance(rows * parts, threads); };
    for (bool must_divide : {true, false}) {
      for (int64_t parts = 2; parts <= most && busy(best) < kLeastBalance; ++parts) {
        const bool fits = must_divide ? extent % parts == 0 : extent >= 16 * parts * parts;
        if (fits && busy(parts) > busy(best) * (must_divide ? 1 : 1.5)) best = parts;
      }
    }
    return best;
  }

  /// The whole parts, on an axis of their own.
  Value parts_of(Value x, int axis, int64_t parts) {
    x = b_.slice_axis(x, axis, 0, x->shape()[axis] / parts * parts);
    return b_.reshape(x, split_at(x->shape(), axis, parts));
  }

  Value rest_of(Value x, int axis, int64_t parts) {
    const int64_t rest = x->shape()[axis] % parts;
    return b_.slice_axis(x, axis, x->shape()[axis] - rest, rest);
  }

  Value reduce(Value node) {
    Value x = mapped(node->operands[0]);
    const Reducer reducer = node->attrs.reducer;
    const int64_t threads = threads_for(x);
    Dims axes = node->attrs.axes;
    const auto first = std::ranges::find_if(axes, [&](int64_t a) { return x->shape()[a] > 1; });
    if (first == axes.end()) return nullptr;
    // Axes before the first reduced one give each core whole rows already.
    int64_t rows = product(std::span(x->shape()).first(*first));
    int64_t most = x->type.elements() / node->type.elements() / kLeastTermsEach;
    Dims kept;  // in the first sum, and reduced in the second
    Value rest = nullptr;
    for (auto at = first; at != axes.end() && !rest; ++at) {
      const auto axis = static_cast<int>(*at);
      const int64_t extent = x->shape()[axis];
      const int64_t parts = parts_for(extent, rows, threads, most);
      if (parts == 1) continue;
      if (extent % parts) {
        if (!kept.empty()) break;
        rest = b_.reduce(rest_of(x, axis, parts), axes, reducer);
      }
      x = parts_of(x, axis, parts);
      kept.push_back(axis - (at - axes.begin()));
      for (int64_t& a : axes) a += a >= axis;
      rows *= parts;
      most /= parts;
    }
    if (kept.empty()) return nullptr;
    Value all = b_.reduce(b_.reduce(x, axes, reducer), kept, reducer);
    return rest ? b_.apply(joining_fn(reducer), {all, rest}) : all;
  }

  Value contract(Value node) {
    const int64_t read = node->operands[0]->type.bytes() + node->operands[1]->type.bytes();
    // Where one operand is small, the cores do better to share it.
    if (read < target_.l2_bytes ||
        std::ranges::any_of(
            node->operands, [&](Value x) { return x->type.bytes() < 4 * node->type.bytes(); }))
      return nullptr;
    const AxisMap map = axis_map(*node);
    const Dims extents = label_extents(*node);
    const auto terms = static_cast<int64_t>(terms_of(*node)) / node->type.elements();
    // Threads that share the result as a grid read each operand once for each row or column.
    const auto reread = static_cast<int64_t>(static_cast<double>(read) * std::sqrt(threads_ / 2.0));
    const int64_t most =
        std::min(terms / kLeastTermsEach, reread / (kLeastReadsEach * node->type.bytes()));
    int64_t cut = 0;
    int64_t parts = 1;
    for (int64_t label : map.operands[0]) {
      if (label == AxisMap::kOpaque || contains(map.result, label) ||
          !contains(map.operands[1], label))
        continue;
      const int64_t own = parts_for(extents[label], 1, threads_, most);
      if (balance(own, threads_) > balance(parts, threads_)) {
        cut = label;
        parts = own;
      }
    }
    if (parts == 1) return nullptr;
    std::vector<Subscripts> subscripts = node->attrs.subscripts;
    const Subscript part{std::ssize(extents)};
    std::vector<Value> operands;
    std::vector<Value> rests;
    for (int k = 0; k < 2; ++k) {
      const int axis = position_of(map.operands[k], cut);
      operands.push_back(parts_of(mapped(node->operands[k]), axis, parts));
      if (extents[cut] % parts) rests.push_back(rest_of(mapped(node->operands[k]), axis, parts));
      subscripts[k].insert(subscripts[k].begin() + axis, part);
    }
    subscripts[2].insert(subscripts[2].begin(), part);
    Value all = b_.reduce(
        b_.contract(operands[0], operands[1], subscripts, prepend(parts, node->shape())), {0});
    return rests.empty() ? all : b_.apply(Fn::Add, {all, b_.like(*node, rests, node->shape())});
  }

  /// Each part goes into a table of its own.
  Value scatter(Value node) {
    const int axis = node->axis();
    const Reducer reducer = node->attrs.reducer;
    Value indices = mapped(node->operands[1]);
    Value updates = mapped(node->operands[2]);
    if (arithmetic_type(node->dtype()) != node->dtype())
      return nullptr;  // it would round otherwise
    const int64_t extent = updates->shape()[axis];
    const int64_t columns =
        std::max<int64_t>(updates->type.bytes() / extent / kLeastColumnBytes, 1);
    const int64_t parts =
        parts_for(extent, columns, threads_for(updates),
                  updates->type.elements() / node->type.elements() / kLeastUpdatesEach);
    if (parts == 1) return nullptr;
    Dims shape = node->shape();
    shape.insert(shape.begin() + axis, parts);
    Value tables =
        b_.broadcast(b_.scalar(node->dtype(), identity(reducer, node->dtype())), shape, {});
    tables = b_.scatter(tables, parts_of(indices, axis, parts), parts_of(updates, axis, parts),
                        axis + 1, reducer);
    Value all = b_.apply(joining_fn(reducer),
                         {mapped(node->operands[0]), b_.reduce(tables, {axis}, reducer)});
    if (extent % parts == 0) return all;
    return b_.scatter(all, rest_of(indices, axis, parts), rest_of(updates, axis, parts), axis,
                      reducer);
  }

  const Target& target_;
  int threads_;
};

}  // namespace

std::optional<Program> split_reductions(const Program& program, const Target& target) {
  return rewrite_if_needed<ReductionSplitter>(program, target);
}

}  // namespace tremula
