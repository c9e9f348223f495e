// A product's blocks for the cache, where strips do not suit it.

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "schedule/product.h"

namespace tremula {
namespace {

class BlockSearch {
 public:
  explicit BlockSearch(Product& product) : p_(product), s_(product.s), costs_(product.costs) {}

  bool run() {
    block_reduction();
    order_kept_axes();
    if (!fits_scratch(s_.block, 0)) {  // an inner reduced axis may be whole
      if (s_.has_dot()) return false;
      s_.packs.clear();
    }
    // A single tile may read more than the cache should hold. More tiles then still share that.
    room_ = std::max(costs_.block_bytes * p_.target.l2_bytes, 1.5 * operand_bytes(s_.block));
    grow_blocks();
    reshape_blocks();
    return true;
  }

 private:
  using Access = Accesses::Access;

  static constexpr double kNever = std::numeric_limits<double>::infinity();

  double operand_bytes(const Dims& sizes) const {
    return p_.footprint(p_.factors[0], sizes) + p_.footprint(p_.factors[1], sizes);
  }

  /// Cuts the reduction so that what one tile reads is still near when the next tile wants it.
  void block_reduction() {
    // Lanes that are added up at the end of each block need long ones.
    const double room = p_.target.l1_bytes * (s_.has_dot() ? costs_.dot_reads : costs_.tile_reads) *
                        (s_.stores_by_block ? 1 : 3);
    for (int axis : s_.reduced_order) {
      const double excess = operand_bytes(s_.block) / room;
      const bool is_outermost = axis == s_.reduced_order[0];
      if (is_outermost ? excess <= 1 : excess <= costs_.inner_excess || !can_cut_within(axis))
        return;
      s_.block[axis] = block_for(p_.extent(axis), s_.tile[axis], std::ceil(excess));
    }
  }

  /// Dot instructions, sliding tiles and the streams of prepared weights take inner axes whole.
  bool can_cut_within(int axis) const {
    return s_.stores_by_block && !s_.has_dot() && s_.tile[s_.reduced_order.back()] == 1 &&
           !has(s_.unrolled, axis) && std::ranges::none_of(s_.packs, &Schedule::Pack::once);
  }

  /// The innermost loop is the one whose step brings in the fewest new bytes.
  void order_kept_axes() {
    s_.kept_order = s_.storing_order;
    std::ranges::stable_sort(s_.kept_order, std::greater<>(), [&](int axis) {
      double bytes = 0;
      for (const Access& factor : p_.factors) {
        if (has(factor.axes, axis)) bytes += p_.footprint(factor, s_.block);
      }
      return bytes;
    });
  }

  /// What the tiles of one block bring into the first level. A part stays there while consecutive
  /// tiles read it, or if the whole block's is small.
  double near_bytes(const Access& factor, const Dims& block) const {
    const double whole = p_.footprint(factor, block);
    if (whole < p_.target.l1_bytes / 4.0) return whole;
    double passes = 1;
    bool has_moved = false;
    for (int axis : std::views::reverse(s_.kept_order)) {
      const int64_t tiles = block[axis] / s_.tile[axis];
      if (has(factor.axes, axis)) has_moved |= tiles > 1;
      if (!has(factor.axes, axis) && has_moved) passes *= tiles;
    }
    return whole * passes;
  }

  bool fits_scratch(const Dims& block, int64_t spilled) const {
    if (!s_.stores_by_block) return spilled <= kScratchBytes / 2;
    if (!s_.has_dot() && std::ranges::all_of(s_.packs, &Schedule::Pack::once))
      return spilled <= kScratchBytes / 2;
    return p_.fits_scratch(block);
  }

  /// Cycles of the busiest thread, or infinity if the block does not fit.
  double judge(const Dims& block) const {
    int64_t tasks = 1;
    int64_t results = 1;
    int innermost = -1;
    for (int axis : s_.kept_order) {
      tasks *= p_.pieces(block, axis);
      results *= block[axis];
      if (p_.pieces(block, axis) > 1) innermost = axis;
    }
    int64_t slices = 1;
    for (int axis : s_.reduced_order) slices *= p_.pieces(block, axis);
    // Tiles whose lanes are added up are padded to whole vectors.
    const int64_t padding = s_.stores_by_block ? 1 : p_.target.lanes(p_.sum_bytes);
    const int64_t spilled = s_.stores_by_block || slices > 1 ? results * padding * p_.sum_bytes : 0;
    const double bytes = operand_bytes(block);
    if (bytes + spilled > room_ || !fits_scratch(block, spilled)) return kNever;

    double traffic = 0;
    double near = spilled > p_.target.l1_bytes / 2 ? 2.0 * spilled * tasks * slices : 0;
    for (const Access& factor : p_.factors) near += tasks * slices * near_bytes(factor, block);
    double packing = 0;
    for (const Access& access : p_.accesses.all) {
      double fetches = tasks * (access.reducing ? slices : 1);
      const Schedule::Pack* pack = p_.pack_of(access);
      if (p_.is_packed_by_block(access))
        packing += fetches * p_.footprint(access, block) / p_.sum_bytes;
      // What the next task reads too stays in the cache.
      if (innermost >= 0 && !has(access.axes, innermost) &&
          bytes * slices < costs_.block_bytes * p_.target.l2_bytes)
        fetches /= p_.pieces(block, innermost);
      traffic +=
          fetches * (pack && pack->once ? p_.footprint(access, block)
                                        : p_.accesses.footprint(access, block, costs_.run_bytes));
    }
    const double cycles = p_.cycles + costs_.far_byte * traffic + costs_.near_byte * near +
                          costs_.packed_element * packing;
    return cycles * p_.busiest_share(block);
  }

  /// Grows the block, each time along the axis that gains most, and keeps the best on the way.
  void grow_blocks() {
    Dims current = s_.block;
    for (double best = judge(current);;) {
      Dims next;
      double least = kNever;
      for (int axis : s_.kept_order) {
        const int64_t now = p_.pieces(current, axis);
        for (int64_t fewer : {now / 2, ceil_div(now, 2), now * 2 / 3}) {
          if (fewer == 0) continue;
          Dims block = current;
          block[axis] = block_for(p_.extent(axis), s_.tile[axis], fewer);
          if (const double cycles = judge(block); block != current && cycles < least) {
            least = cycles;
            next = block;
          }
        }
      }
      if (least == kNever) return;
      current = next;
      if (least >= best) continue;
      best = least;
      s_.block = current;
    }
  }

  /// Growing can end in a long thin block, if the threads share the squarer ones on the way badly.
  /// So this tries the two axes with the most tiles together.
  void reshape_blocks() {
    if (s_.kept_order.size() < 2 || p_.cycles < 100 * p_.target.min_shared_cycles) return;
    std::vector<int> axes = s_.kept_order;
    std::ranges::stable_sort(axes, std::greater<>(),
                             [&](int axis) { return p_.pieces(s_.tile, axis); });
    double best = judge(s_.block);
    Dims block = s_.block;
    for (int64_t first : p_.block_sizes(axes[0])) {
      for (int64_t second : p_.block_sizes(axes[1])) {
        block[axes[0]] = first;
        block[axes[1]] = second;
        const double cycles = judge(block);
        if (cycles == kNever) break;
        if (cycles >= best) continue;
        best = cycles;
        s_.block = block;
      }
    }
  }

  Product& p_;
  Schedule& s_;
  const Costs& costs_;
  double room_ = 0;  // for a block's operands and sums
};

}  // namespace

bool choose_blocks(Product& product) { return BlockSearch(product).run(); }

/// A task walks all the entries of a sparse matrix, so that no two tasks add to one place. Only
/// the longest other axis is cut, until a task's rows fit in the cache.
void choose_scattering_blocks(Product& p) {
  const AxisSet ordered = p.kernel.with_role(Kernel::AxisKind::Ordered);
  p.s.kept_order = p.s.storing_order;
  std::ranges::stable_partition(p.s.kept_order, [&](int axis) { return has(ordered, axis); });
  for (int axis : p.s.kept_order) p.s.block[axis] = p.extent(axis);
  const int longest = std::ranges::max(
      p.s.kept_order, {}, [&](int axis) { return has(ordered, axis) ? 0 : p.extent(axis); });
  if (has(ordered, longest)) return;
  const auto rounds = static_cast<int64_t>(p.accesses.least_traffic() /
                                           (p.costs.block_bytes * p.target.l2_bytes * p.s.threads));
  const int64_t step = longest == p.s.reducing.axis ? p.s.reducing.count : 1;
  p.s.tile[longest] = std::min(p.s.tile[longest], block_for(p.extent(longest), step, p.s.threads));
  p.s.block[longest] =
      block_for(p.extent(longest), p.s.tile[longest], p.s.threads * std::max<int64_t>(rounds, 1));
}

}  // namespace tremula
