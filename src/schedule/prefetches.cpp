// What a product's tiles ask for before they need it.

#include <algorithm>
#include <cmath>
#include <set>

#include "schedule/product.h"

namespace tremula {
namespace {

// The hardware does not foresee rows this far apart, so a tile asks for them some steps ahead.
constexpr int64_t kFarRowBytes = 256;
constexpr int64_t kStepsAhead = 8;
constexpr int64_t kMaxLinesAhead = 4;  // each takes the place of a load

void choose_lookaheads(Product& p) {
  if (p.s.reduced_order.empty() || p.s.block[p.s.reduced_order.back()] < 4 * kStepsAhead) return;
  for (const Product::Access& factor : p.factors) {
    const int64_t stride = factor.index->coefficient(p.s.reduced_order.back());
    if (!p.pack_of(factor) && !p.s.has_dot() && std::abs(stride) * factor.bytes >= kFarRowBytes &&
        p.accesses.footprint(factor, p.s.tile) <= kMaxLinesAhead * kLineBytes) {
      p.s.lookaheads.push_back({factor.load, kStepsAhead * stride});
    }
  }
}

/// The lines that one tile may ask for. In a strip, each iteration of its sum takes one.
double room_for_factors(const Product& p) {
  if (!p.s.strip_axes) return p.costs.lines_fetched_ahead;
  const int64_t iterations = p.s.block[p.s.reduced_order[0]] / p.s.unroll;
  const int64_t tile_lines = ceil_div(product(p.s.tile) * p.sum_bytes, kLineBytes);
  return static_cast<double>(iterations - std::ssize(p.s.prefetched) * tile_lines);
}

void choose_fetches_ahead(Product& p) {
  double room = room_for_factors(p);
  for (const Product::Access& factor : p.factors) {
    Dims part = p.s.block;
    double sharers = 1;
    for (int axis : p.s.kept_order) {
      part[axis] = p.s.tile[axis];
      if (!has(factor.axes, axis)) sharers *= ceil_div(p.s.block[axis], p.s.tile[axis]);
    }
    const Schedule::Pack* pack = p.pack_of(factor);
    const double lines = std::ceil(p.accesses.footprint(factor, part) / kLineBytes / sharers);
    if ((pack && pack->once) || !is_plain(*factor.index) || lines > room ||
        p.accesses.footprint(factor, p.extents()) <= 0.5 * p.target.l2_bytes)
      continue;
    p.s.fetched_ahead.push_back(factor.load);
    if (p.s.strip_axes) room -= lines;
  }
}

void choose_fetches_for_stores(Product& p) {
  const Dims extents = p.extents();
  std::set<std::pair<int, Index>> seen;
  int stores = 0;
  for (const Product::Access& access : p.accesses.all) {
    const int number = access.load < 0 ? -++stores : access.load;
    const int buffer =
        number < 0 ? p.kernel.stores[stores - 1].buffer : p.kernel.exprs[number].buffer;
    if (!access.reducing && access.index->coefficient(p.s.storing.axis) == 1 &&
        is_plain(*access.index) &&
        p.accesses.footprint(access, extents) > 0.5 * p.target.l2_bytes * p.target.threads &&
        seen.emplace(buffer, *access.index).second) {
      p.s.prefetched.push_back(number);
    }
  }
}

}  // namespace

void choose_prefetches(Product& product) {
  choose_fetches_for_stores(product);
  choose_lookaheads(product);
  choose_fetches_ahead(product);
}

}  // namespace tremula
