// A matrix product keeps a block of the factor that fills the lanes in the second level of cache.
// Each strip of rows, one tile high, goes through all of it and is then stored. So few sums are
// spilled, and a packed element serves all the rows of a task.

#include <algorithm>
#include <limits>
#include <ranges>

#include "schedule/product.h"

namespace tremula {
namespace {

// A sum in one register loses accuracy as it grows, and gains nothing more.
constexpr int64_t kLongestSum = 1024;
constexpr int64_t kShortestSum = 128;
constexpr int kMostUnroll = 4;
constexpr double kFewColumns = 192;

const Product::Access& factor_with_lanes(const Product& p, bool has_lanes) {
  return p.factors[has(p.factors[0].axes, p.s.reducing.axis) != has_lanes];
}

class StripSearch {
 public:
  explicit StripSearch(Product& product)
      : p_(product),
        s_(product.s),
        costs_(product.costs),
        held_(factor_with_lanes(product, true)),
        passing_(factor_with_lanes(product, false)),
        depth_(s_.reduced_order[0]) {
    for (int axis : s_.storing_order) {
      const bool is_held = has(held_.axes, axis);
      (!is_held ? rows_ : has(passing_.axes, axis) ? s_.kept_order : columns_).push_back(axis);
    }
    std::ranges::copy(rows_, std::back_inserter(s_.kept_order));
    s_.strip_axes = static_cast<int>(s_.kept_order.size());
    std::ranges::copy(columns_, std::back_inserter(s_.kept_order));
  }

  bool run() {
    const int64_t terms = p_.extent(depth_);
    Dims block = s_.block;
    for (int64_t most = kLongestSum; most >= kShortestSum; most -= most > 512 ? 256 : 128) {
      const int64_t size = round_up(ceil_div(terms, ceil_div(terms, most)), terms > most ? 16 : 1);
      if (size == block[depth_] && most < kLongestSum) continue;
      block[depth_] = size;
      grow(block, columns_, [&](const Dims& wide) {
        return grow(wide, rows_, [&](const Dims& whole) { return consider(whole); });
      });
    }
    if (best_.empty()) {
      s_.kept_order.clear();
      s_.strip_axes = 0;
      return false;
    }
    s_.block = best_;
    const int64_t sums = product(s_.tile) / s_.reducing.count;
    while (2 * s_.unroll * sums <= costs_.unrolled_sums && s_.unroll < kMostUnroll &&
           divides_sum(2 * s_.unroll, s_, p_.kernel))
      s_.unroll *= 2;
    return true;
  }

 private:
  using Access = Accesses::Access;

  /// Visits ever larger blocks, from the innermost of the axes, until one does not fit. False if
  /// not even the first did.
  bool grow(Dims block, const std::vector<int>& axes, const auto& fits) const {
    bool has_fitted = false;
    for (int axis : std::views::reverse(axes)) {
      for (int64_t size : p_.block_sizes(axis)) {
        block[axis] = size;
        if (!fits(block)) return has_fitted;
        has_fitted = true;
      }
    }
    return has_fitted;
  }

  double product_over(const std::vector<int>& axes, const auto& factor) const {
    double all = 1;
    for (int axis : axes) all *= factor(axis);
    return all;
  }

  bool consider(const Dims& block) {
    const double held = p_.footprint(held_, block);
    const double passing = p_.footprint(passing_, block);
    const double cached = held + (p_.is_packed_by_block(passing_) ? passing : 0);
    const auto l2_bytes = static_cast<double>(p_.target.l2_bytes);
    if (cached > costs_.held_bytes * l2_bytes) return false;
    const auto slices = static_cast<double>(p_.pieces(block, depth_));
    const double sums = p_.sum_bytes * product_over(s_.kept_order, [&](int a) { return block[a]; });
    if (slices > 1 && cached + 1.3 * sums > kScratchBytes) return false;

    const double tasks = product_over(s_.kept_order, [&](int a) { return p_.pieces(block, a); });
    const double tiles = product_over(s_.kept_order, [&](int a) { return p_.pieces(s_.tile, a); });
    double cycles = p_.cycles + (slices - 1) * tiles * costs_.resumed_tile;
    if (held + passing + sums > l2_bytes * costs_.held_bytes)
      cycles += (slices - 1) * 2 * p_.accesses.points * p_.sum_bytes * costs_.foreseen_byte;
    for (const Access& access : p_.accesses.all) {
      // What the block covers beyond the extents is not read.
      double visits = tasks * (access.reducing ? slices : 1);
      for (int a = 0; a < p_.kernel.rank(); ++a)
        visits *= has(access.axes, a) ? balance(p_.extent(a), block[a]) : 1;
      cycles += visits * cycles_for(access, block);
    }
    cycles *= p_.busiest_share(block);
    if (cycles < least_ && p_.fits_scratch(block)) {
      least_ = cycles;
      best_ = block;
    }
    return true;
  }

  /// To bring in one block of it. Arithmetic hides much of that, but it stops for packing.
  double cycles_for(const Access& access, const Dims& block) const {
    const Schedule::Pack* pack = p_.pack_of(access);
    if (pack && pack->once) return costs_.foreseen_byte * p_.footprint(access, block);
    const double bytes = p_.accesses.footprint(access, block, costs_.run_bytes);
    if (!pack) return costs_.foreseen_byte * bytes;
    return costs_.awaited_byte * bytes + costs_.packed_element * p_.footprint(access, block) / 4;
  }

  Product& p_;
  Schedule& s_;
  const Costs& costs_;
  const Access& held_;
  const Access& passing_;
  int depth_;
  std::vector<int> rows_;     // the kept axes that the held factor lacks
  std::vector<int> columns_;  // and those that only it has
  Dims best_;
  double least_ = std::numeric_limits<double>::infinity();
};

}  // namespace

bool suits_strips(const Product& p) {
  const Schedule& s = p.s;
  if (!s.stores_by_block || s.has_dot() || p.accesses.guarded || s.reduced_order.size() != 1 ||
      s.tile[s.reduced_order[0]] > 1)
    return false;
  const Product::Access& held = factor_with_lanes(p, true);
  const Product::Access& passing = factor_with_lanes(p, false);
  // Such a strip takes a little from each of many lines, which only many columns make up for.
  const bool is_across_lines =
      !p.is_fixed(passing) &&
      std::abs(passing.index->coefficient(s.reduced_order[0])) * passing.bytes >= kLineBytes;
  if (is_across_lines &&
      p.accesses.points < kFewColumns * p.elements_of(passing) / p.accesses.terms)
    return false;
  return has(held.axes, s.reducing.axis) && !has(passing.axes, s.reducing.axis) &&
         p.readers_of(held) >= std::max(p.costs.fewest_strips, 2.0);
}

bool choose_strips(Product& product) { return StripSearch(product).run(); }

}  // namespace tremula
