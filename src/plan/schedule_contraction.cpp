// Schedules for matmuls and convolutions: a register tile, then blocks for the cache.

#include <algorithm>
#include <limits>

#include "plan/accesses.h"
#include "target/register_tile.h"

namespace tremula {
namespace {

using Access = Accesses::Access;

// With a reduction this short, the time goes into writing the result.
constexpr double kShortReduction = 32;
constexpr double kMinBalance = 0.94;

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
    const double cycles = choose_tile();
    s_.shared = target_.threads > 1 && cycles > kMinSharedCycles;
    s_.flops = 2 * accesses_.points * accesses_.terms;
    s_.reduced_order = accesses_.by_stride(true);
    std::ranges::stable_partition(s_.reduced_order, [&](int a) { return a != s_.reducing.axis; });
    s_.block = s_.tile;
    for (int axis : s_.reduced_order) s_.block[axis] = extent(axis);
    block_reduction();
    order_kept_axes();
    grow_blocks();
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
                      kernel_.axes[a].role == Kernel::Role::Reduced, has(accesses_.guarded, a)});
    }
    const auto epilogue = static_cast<double>(kernel_.exprs.size() - 4) * accesses_.points / 2;
    double least = std::numeric_limits<double>::infinity();
    for (int a = -1; a < kernel_.rank(); ++a) {
      if (a >= 0 && axes[a].guarded) continue;
      const int lanes = a < 0 ? 1 : target_.lanes_for(extent(a));
      const bool reduced = a >= 0 && axes[a].reduced;
      const double extra = gathering(a, lanes, reduced) + epilogue / (reduced ? 2 : lanes);
      if (extra >= least) continue;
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
    const double excess = operand_bytes(s_.block) / (static_cast<double>(target_.l2_bytes) / 8);
    if (excess <= 2) return;
    s_.block[outer] = block_for(extent(outer), s_.tile[outer], static_cast<int64_t>(excess));
    spills_ = s_.block[outer] < extent(outer);
  }

  /// The innermost loop is the one whose step brings in the fewest new bytes.
  void order_kept_axes() {
    s_.kept_order = accesses_.by_stride(false);
    if (accesses_.terms <= kShortReduction) return;
    std::ranges::stable_sort(s_.kept_order, std::greater<>(), [&](int axis) {
      double bytes = 0;
      for (const Access& factor : factors_) {
        if (has(factor.axes, axis)) bytes += accesses_.footprint(factor, s_.block);
      }
      return bytes;
    });
  }

  struct Blocking {
    double traffic;
    double balance;
    bool fits;
  };

  Blocking judge(const Dims& block) const {
    int64_t tasks = 1;
    int64_t tiles = 1;
    int64_t results = 1;
    double evenness = 1;
    for (int axis : s_.kept_order) {
      tasks *= ceil_div(extent(axis), block[axis]);
      tiles *= block[axis] / s_.tile[axis];
      results *= s_.tile[axis];
      evenness *= balance(ceil_div(extent(axis), s_.tile[axis]), block[axis] / s_.tile[axis]);
    }
    const double bytes = operand_bytes(block);
    const int64_t spilled = tiles * round_up(results, target_.lanes()) * size_of(DType::F32);
    return {bytes * static_cast<double>(tasks),
            s_.shared ? balance(tasks, target_.threads) * evenness : 1,
            bytes <= static_cast<double>(target_.l2_bytes) / 2 &&
                (!spills_ || spilled <= kMaxSpillBytes)};
  }

  /// Doubles the block along whichever axis saves most traffic, while it fits and threads stay
  /// busy.
  void grow_blocks() {
    for (bool grew = true; grew;) {
      grew = false;
      const Dims current = s_.block;
      Blocking best = judge(current);
      const double least_balance = std::min(best.balance, kMinBalance);
      for (int axis : s_.kept_order) {
        const int64_t pieces = ceil_div(extent(axis), current[axis]);
        if (pieces == 1) continue;
        Dims block = current;
        block[axis] = block_for(extent(axis), s_.tile[axis], ceil_div(pieces, 2));
        const Blocking blocking = judge(block);
        if (!blocking.fits || blocking.balance < least_balance || blocking.traffic >= best.traffic)
          continue;
        best = blocking;
        s_.block = block;
        grew = true;
      }
    }
  }

  const Accesses& accesses_;
  const Kernel& kernel_;
  std::vector<Access> factors_;
  const Target& target_;
  Schedule s_;
  bool spills_ = false;
};

}  // namespace

std::optional<Schedule> schedule_contraction(const Accesses& accesses, const Target& target) {
  std::vector<Access> found = factors(accesses);
  if (found.empty()) return std::nullopt;
  return ContractionScheduler(accesses, std::move(found), target).run();
}

}  // namespace tremula
