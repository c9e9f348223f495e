// Schedules for matmuls and convolutions: a register tile, then blocks for the cache.

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <set>

#include "ir/interpreter.h"
#include "plan/accesses.h"
#include "target/register_tile.h"

namespace tremula {
namespace {

using Access = Accesses::Access;

constexpr double kNever = std::numeric_limits<double>::infinity();

// Fetching from beyond the core's own caches: cycles for each byte, and the bytes that starting a
// new contiguous run is worth, since prefetchers need a few lines to catch on.
constexpr double kFarCycles = 0.1;
constexpr double kRunBytes = 256;
constexpr double kNearCycles = 0.01;  // for a byte from the second level
constexpr double kTileReads = 2;      // in first-level caches; only one factor has to stay there
constexpr double kBlockBytes = 0.75;  // in second-level caches

// The hardware does not foresee rows this far apart, so a tile asks for them some steps ahead.
constexpr int64_t kFarRowBytes = 256;
constexpr int64_t kStepsAhead = 8;
constexpr int64_t kMaxLinesAhead = 4;  // each takes the place of a load

/// The load behind a factor of the product, looking through a widening conversion.
int load_behind(const Kernel& kernel, int e) {
  const Expr& expr = kernel.exprs[e];
  if (expr.kind == Expr::Kind::Apply && expr.fn == Fn::Convert)
    return load_behind(kernel, expr.arguments[0]);
  return expr.kind == Expr::Kind::Load ? e : -1;
}

std::vector<Access> factors(const Accesses& accesses) {
  const auto& exprs = accesses.kernel.exprs;
  if (std::ranges::count(exprs, Expr::Kind::Reduce, &Expr::kind) != 1) return {};
  const Expr& sum = *std::ranges::find(exprs, Expr::Kind::Reduce, &Expr::kind);
  const Expr& term = exprs[sum.arguments[0]];
  if (sum.reducer != Reducer::Sum || sum.dtype != DType::F32 || term.kind != Expr::Kind::Apply ||
      term.fn != Fn::Mul) {
    return {};
  }
  std::vector<Access> found;
  for (int argument : term.arguments) {
    const int load = load_behind(accesses.kernel, argument);
    if (load < 0) return {};
    found.push_back(*std::ranges::find(accesses.all, load, &Access::load));
  }
  // With no axis along which a factor is reused, this is a plain reduction.
  return found[0].axes == found[1].axes && accesses.guarded == 0 ? std::vector<Access>{} : found;
}

class ContractionScheduler {
 public:
  ContractionScheduler(const Accesses& accesses, std::vector<Access> factors, const Target& target)
      : accesses_(accesses),
        kernel_(accesses.kernel),
        factors_(std::move(factors)),
        target_(target) {}

  Schedule run() {
    cycles_ = choose_tile();
    if (cycles_ > target_.min_shared_cycles) s_.threads = target_.threads;

    s_.storing_order = accesses_.by_stride(false);
    const AxisSet ordered = kernel_.with_role(Kernel::Role::Ordered);
    s_.stores_by_block = !ordered && s_.reducing.axis >= 0 && s_.reducing.axis == s_.storing.axis;
    s_.reduced_order = accesses_.by_stride(true);
    std::ranges::stable_partition(s_.reduced_order, [&](int a) { return a != s_.reducing.axis; });
    s_.block = s_.tile;
    for (int axis : s_.reduced_order) s_.block[axis] = extent(axis);
    if (ordered) {
      block_for_scattering(ordered);
      return s_;
    }
    block_reduction();
    order_kept_axes();
    grow_blocks();
    if (s_.stores_by_block) {
      choose_prefetches();
      choose_lookaheads();
    }
    return s_;
  }

 private:
  int64_t extent(int axis) const { return kernel_.axes[axis].extent; }

  /// What lanes along the axis cost beyond contiguous loads and stores.
  double gathering(int axis, int lanes, bool reduced) const {
    double cycles = 0;
    for (const Access& access : accesses_.all) {
      if (!access.reducing && reduced) continue;
      const double extra = std::max(accesses_.cycles(access, axis, lanes) - 1, 0.0) / lanes;
      cycles += extra * accesses_.points * (access.reducing ? accesses_.terms / 4 : 1);
    }
    return cycles;
  }

  double choose_tile() {
    std::vector<ContractionAxis> axes;
    axes.reserve(kernel_.rank());
    for (int a = 0; a < kernel_.rank(); ++a) {
      axes.push_back({extent(a), has(factors_[0].axes, a), has(factors_[1].axes, a),
                      kernel_.axes[a].role == Kernel::Role::Reduced,
                      has(accesses_.guarded | kernel_.with_role(Kernel::Role::Ordered), a)});
    }
    const auto epilogue = static_cast<double>(kernel_.exprs.size() - 4) * accesses_.points / 2;
    double least = std::numeric_limits<double>::infinity();
    for (int a = -1; a < kernel_.rank(); ++a) {
      if (a >= 0 && axes[a].guarded) continue;
      const int lanes = a < 0 ? 1 : target_.lanes_for(extent(a));
      const bool reduced = a >= 0 && axes[a].reduced;
      const double extra = gathering(a, lanes, reduced) + epilogue / (reduced ? 2 : lanes);
      if (extra >= least) continue;
      for (int b = 0; b < kernel_.rank(); ++b) {
        axes[b].far_apart =
            a >= 0 && std::ranges::any_of(factors_, [&](const Access& factor) {
              return !has(factor.axes, a) &&
                     std::abs(factor.index->coefficient(b)) * size_of(DType::F32) >= kLineBytes;
            });
      }
      const RegisterTile tile = best_register_tile(axes, a, target_);
      if (tile.cycles + extra >= least) continue;
      least = tile.cycles + extra;
      s_.tile = tile.sizes;
      s_.reducing = s_.storing = {a, lanes};
    }
    if (s_.reducing.axis >= 0 && axes[s_.reducing.axis].reduced) {
      AxisSet tiled = 0;
      for (int a = 0; a < kernel_.rank(); ++a) tiled |= AxisSet{s_.tile[a] > 1} << a;
      const int axis = accesses_.storing_axis(tiled, target_);
      s_.storing = {axis, axis < 0 ? 1 : target_.lanes_for(s_.tile[axis])};
    }
    return least;
  }

  double operand_bytes(const Dims& sizes) const {
    return accesses_.footprint(factors_[0], sizes) + accesses_.footprint(factors_[1], sizes);
  }

  /// Cuts the reduction so that what one tile reads is still near when the next tile wants it.
  void block_reduction() {
    if (s_.reduced_order.empty()) return;
    const int outer = s_.reduced_order[0];
    const double excess =
        operand_bytes(s_.block) / (static_cast<double>(target_.l1_bytes) * kTileReads);
    if (excess <= 1) return;
    s_.block[outer] = block_for(extent(outer), s_.tile[outer], std::ceil(excess));
  }

  /// A task walks all the entries of a sparse matrix, so that no two tasks add to one place. Only
  /// the longest other axis is cut, until a task's rows fit in the cache.
  void block_for_scattering(AxisSet ordered) {
    s_.kept_order = s_.storing_order;
    std::ranges::stable_partition(s_.kept_order, [&](int axis) { return has(ordered, axis); });
    for (int axis : s_.kept_order) s_.block[axis] = extent(axis);
    const int longest = std::ranges::max(
        s_.kept_order, {}, [&](int axis) { return has(ordered, axis) ? 0 : extent(axis); });
    if (has(ordered, longest)) return;
    const auto rounds = static_cast<int64_t>(accesses_.least_traffic() /
                                             (kBlockBytes * target_.l2_bytes * s_.threads));
    const int64_t step = longest == s_.reducing.axis ? s_.reducing.count : 1;
    s_.tile[longest] = std::min(s_.tile[longest], block_for(extent(longest), step, s_.threads));
    s_.block[longest] =
        block_for(extent(longest), s_.tile[longest], s_.threads * std::max<int64_t>(rounds, 1));
  }

  /// The innermost loop is the one whose step brings in the fewest new bytes.
  void order_kept_axes() {
    s_.kept_order = s_.storing_order;
    std::ranges::stable_sort(s_.kept_order, std::greater<>(), [&](int axis) {
      double bytes = 0;
      for (const Access& factor : factors_) {
        if (has(factor.axes, axis)) bytes += accesses_.footprint(factor, s_.block);
      }
      return bytes;
    });
  }

  int64_t pieces(const Dims& block, int axis) const { return ceil_div(extent(axis), block[axis]); }

  /// The share of all points that lies in the tasks before this one.
  double work_before(const Dims& block, int64_t task) const {
    double share = 0;
    for (int axis : std::views::reverse(s_.kept_order)) {
      const int64_t start = task % pieces(block, axis) * block[axis];
      share = (start + share * std::min(block[axis], extent(axis) - start)) / extent(axis);
      task /= pieces(block, axis);
    }
    return task > 0 ? 1 : share;
  }

  /// Cycles of the busiest thread, or infinity if the block does not fit.
  double judge(const Dims& block) const {
    int64_t tasks = 1;
    int64_t results = 1;
    int innermost = -1;
    for (int axis : s_.kept_order) {
      tasks *= pieces(block, axis);
      results *= block[axis];
      if (pieces(block, axis) > 1) innermost = axis;
    }
    const int64_t slices = s_.reduced_order.empty() ? 1 : pieces(block, s_.reduced_order[0]);
    // Tiles whose lanes are added up are padded to whole vectors.
    const int64_t padding = s_.stores_by_block ? 1 : target_.lanes();
    const int64_t spilled =
        s_.stores_by_block || slices > 1 ? results * padding * size_of(DType::F32) : 0;
    const double bytes = operand_bytes(block);
    if (spilled > kMaxSpillBytes || bytes + spilled > kBlockBytes * target_.l2_bytes) return kNever;

    double traffic = 0;
    for (const Access& access : accesses_.all) {
      double fetches = tasks * (access.reducing ? slices : 1);
      // What the next task reads too stays in the cache.
      if (innermost >= 0 && !has(access.axes, innermost) && bytes * slices < target_.l2_bytes)
        fetches /= pieces(block, innermost);
      traffic += fetches * accesses_.footprint(access, block, kRunBytes);
    }
    double cycles = cycles_ + kFarCycles * traffic;
    if (spilled > target_.l1_bytes / 2) cycles += 2 * kNearCycles * spilled * tasks * slices;
    const int64_t shares = std::min<int64_t>(s_.threads, tasks);
    double busiest = 0;
    for (int64_t share = 0; share < shares; ++share) {
      busiest = std::max(busiest, work_before(block, share_start(tasks, shares, share + 1)) -
                                      work_before(block, share_start(tasks, shares, share)));
    }
    return cycles * busiest;
  }

  /// Grows the block, each time along the axis that gains most, and keeps the best on the way.
  void grow_blocks() {
    Dims current = s_.block;
    for (double best = judge(current);;) {
      Dims next;
      double least = kNever;
      for (int axis : s_.kept_order) {
        const int64_t now = pieces(current, axis);
        for (int64_t fewer : {now / 2, ceil_div(now, 2), now * 2 / 3}) {
          if (fewer == 0) continue;
          Dims block = current;
          block[axis] = block_for(extent(axis), s_.tile[axis], fewer);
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

  void choose_lookaheads() {
    if (s_.reduced_order.empty() || s_.block[s_.reduced_order.back()] < 4 * kStepsAhead) return;
    for (const Access& factor : factors_) {
      const int64_t stride = factor.index->coefficient(s_.reduced_order.back());
      if (std::abs(stride) * factor.bytes >= kFarRowBytes &&
          accesses_.footprint(factor, s_.tile) <= kMaxLinesAhead * kLineBytes) {
        s_.lookaheads.push_back({factor.load, kStepsAhead * stride});
      }
    }
  }

  void choose_prefetches() {
    Dims extents;
    for (const Kernel::Axis& axis : kernel_.axes) extents.push_back(axis.extent);
    std::set<std::pair<int, Index>> seen;
    int stores = 0;
    for (const Access& access : accesses_.all) {
      const int number = access.load < 0 ? -++stores : access.load;
      const int buffer =
          number < 0 ? kernel_.stores[stores - 1].buffer : kernel_.exprs[number].buffer;
      auto is_plain = [](const Index::Term& term) {
        return term.atom.kind <= Index::Atom::Kind::Counter;
      };
      if (!access.reducing && access.index->coefficient(s_.storing.axis) == 1 &&
          std::ranges::all_of(access.index->terms(), is_plain) &&
          accesses_.footprint(access, extents) > 0.5 * target_.l2_bytes * target_.threads &&
          seen.emplace(buffer, *access.index).second) {
        s_.prefetched.push_back(number);
      }
    }
  }

  const Accesses& accesses_;
  const Kernel& kernel_;
  std::vector<Access> factors_;
  const Target& target_;
  Schedule s_;
  double cycles_ = 0;  // of the arithmetic, on one core
};

}  // namespace

std::optional<Schedule> schedule_contraction(const Accesses& accesses, const Target& target) {
  std::vector<Access> found = factors(accesses);
  if (found.empty()) return std::nullopt;
  return ContractionScheduler(accesses, std::move(found), target).run();
}

}  // namespace tremula
