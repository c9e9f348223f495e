// Schedules for matmuls and convolutions: a register tile, then packs, then blocks for the cache.

#include <algorithm>
#include <limits>

#include "schedule/dot_tile.h"
#include "schedule/packing.h"
#include "schedule/product.h"
#include "schedule/register_tile.h"

namespace tremula {
namespace {

using Access = Accesses::Access;

constexpr int64_t kScatteredRowBytes = 512;
constexpr int64_t kCrowdedRowBytes = 4096;
constexpr int64_t kRowsInASet = 6;  // of the first level, which has eight ways or more

std::vector<Access> factors(const Accesses& accesses) {
  const auto& exprs = accesses.kernel.exprs;
  if (std::ranges::count(exprs, Expr::Kind::Reduce, &Expr::kind) != 1) return {};
  const Expr& sum = *std::ranges::find(exprs, Expr::Kind::Reduce, &Expr::kind);
  const Expr& term = exprs[sum.arguments[0]];
  if (sum.reducer != Reducer::Sum || (sum.dtype != DType::F32 && sum.dtype != DType::F64) ||
      term.kind != Expr::Kind::Apply || term.fn != Fn::Mul) {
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
  explicit ContractionScheduler(Product product) : p_(std::move(product)) {}

  /// Empty if the panels of a dot instruction turn out not to fit.
  std::optional<Schedule> run(bool tries_dot) {
    const Accesses& accesses = p_.accesses;
    p_.cycles = choose_tile();
    s_.reduced_order = accesses.by_stride(true);
    std::ranges::stable_partition(s_.reduced_order, [&](int a) { return a != s_.reducing.axis; });
    if (tries_dot)
      p_.cycles =
          choose_dot_tile(accesses, p_.factors, p_.target, p_.cycles, s_).value_or(p_.cycles);
    s_.cycles = p_.cycles + costs_.far_byte * accesses.least_traffic();
    s_.threads = p_.target.threads_for(s_.cycles);

    s_.storing_order = accesses.by_stride(false);
    const AxisSet ordered = p_.kernel.with_role(Kernel::AxisKind::Ordered);
    s_.stores_by_block = !ordered && s_.reducing.axis >= 0 && s_.reducing.axis == s_.storing.axis;
    if (s_.stores_by_block) narrow_tile_for_threads();
    if (!s_.stores_by_block && !ordered) stream_rows();
    if (s_.stores_by_block && !s_.has_dot()) slide_window(accesses, p_.factors, p_.target, s_);
    s_.block = s_.tile;
    for (int axis : s_.reduced_order)
      s_.block[axis] = round_up(p_.extent(axis), s_.has_dot() ? s_.tile[axis] : 1);
    if (ordered) {
      choose_scattering_blocks(p_);
    } else if (!choose_packs_and_blocks()) {
      return std::nullopt;
    }
    if (s_.stores_by_block) choose_prefetches(p_);
    return s_;
  }

 private:
  int lanes_for(int64_t extent) const { return p_.target.lanes_for(extent, p_.sum_bytes); }

  bool choose_packs_and_blocks() {
    if (suits_strips(p_)) {
      choose_packs(true);
      if (choose_strips(p_)) return true;
    }
    if (s_.stores_by_block && !s_.has_dot()) choose_packs(false);
    return choose_blocks(p_);
  }

  /// What lanes along the axis cost beyond contiguous loads and stores.
  double gathering(int axis, int lanes, bool reduced) const {
    double cycles = 0;
    for (const Access& access : p_.accesses.all) {
      if (!access.reducing && reduced) continue;
      const double extra = std::max(p_.accesses.cycles(access, axis, lanes) - 1, 0.0) / lanes;
      if (extra > 0 && !reduced && p_.is_packable_factor(access)) {
        if (!p_.is_fixed(access))
          cycles += p_.elements_of(access) * extra * costs_.transposed_vector / lanes;
        continue;
      }
      cycles += extra * p_.accesses.points * (access.reducing ? p_.accesses.terms / 4 : 1);
    }
    return cycles;
  }

  double choose_tile() {
    std::vector<ContractionAxis> axes;
    axes.reserve(p_.kernel.rank());
    for (int a = 0; a < p_.kernel.rank(); ++a) {
      axes.push_back(
          {p_.extent(a), has(p_.factors[0].axes, a), has(p_.factors[1].axes, a),
           p_.kernel.axes[a].kind == Kernel::AxisKind::Reduced,
           has(p_.accesses.guarded | p_.kernel.with_role(Kernel::AxisKind::Ordered), a)});
    }
    const auto epilogue = static_cast<double>(p_.kernel.exprs.size() - 4) * p_.accesses.points / 2;
    double least = std::numeric_limits<double>::infinity();
    for (int a = -1; a < p_.kernel.rank(); ++a) {
      if (a >= 0 && axes[a].guarded) continue;
      const int lanes = a < 0 ? 1 : lanes_for(p_.extent(a));
      const bool reduced = a >= 0 && axes[a].reduced;
      const double extra = gathering(a, lanes, reduced) + epilogue / (reduced ? 2 : lanes);
      if (extra >= least) continue;
      for (int b = 0; b < p_.kernel.rank(); ++b) {
        axes[b].far_apart =
            a >= 0 && std::ranges::any_of(p_.factors, [&](const Access& factor) {
              return !has(factor.axes, a) &&
                     !(p_.is_fixed(factor) && p_.is_packable_factor(factor)) &&
                     std::abs(factor.index->coefficient(b)) * p_.sum_bytes >= kLineBytes;
            });
      }
      const RegisterTile tile = best_register_tile(axes, a, lanes, p_.target);
      if (tile.cycles + extra >= least) continue;
      least = tile.cycles + extra;
      s_.tile = tile.sizes;
      s_.reducing = s_.storing = {a, lanes};
    }
    if (s_.reducing.axis >= 0 && axes[s_.reducing.axis].reduced) {
      AxisSet tiled = 0;
      for (int a = 0; a < p_.kernel.rank(); ++a) tiled |= AxisSet{s_.tile[a] > 1} << a;
      const int axis = p_.accesses.storing_axis(tiled, p_.target);
      s_.storing = {axis, axis < 0 ? 1 : lanes_for(s_.tile[axis])};
    }
    return least;
  }

  /// A matrix times a vector has few tiles, but waits for memory, which more cores read faster.
  void narrow_tile_for_threads() {
    int64_t tiles = 1;
    for (int axis : s_.storing_order) tiles *= ceil_div(p_.extent(axis), s_.tile[axis]);
    if (balance(tiles, s_.threads) >= 0.9) return;
    const auto [axis, lanes] = s_.reducing;
    if (tiles == ceil_div(p_.extent(axis), s_.tile[axis]))
      s_.tile[axis] = block_for(p_.extent(axis), lanes, round_up(tiles, s_.threads));
  }

  /// A matrix times a few vectors is read once, from far away. Many rows at a time would look like
  /// noise to the hardware, so a tile takes few, and asks for those of a later tile.
  void stream_rows() {
    if (s_.reduced_order.size() != 1 || s_.reducing.axis != s_.reduced_order[0]) return;
    for (const Access& factor : p_.factors) {
      const auto rows = std::ranges::find_if(
          s_.storing_order, [&](int axis) { return s_.tile[axis] > 1 && has(factor.axes, axis); });
      if (rows == s_.storing_order.end() || p_.readers_of(factor) > 1 || !is_plain(*factor.index) ||
          p_.elements_of(factor) * factor.bytes < 2 * p_.target.l1_bytes)
        continue;
      int64_t& tile = s_.tile[*rows];
      tile = std::min(tile, static_cast<int64_t>(costs_.streamed_rows));
      if (s_.storing.axis == *rows) s_.storing.count = lanes_for(tile);
      const int64_t step = tile * std::max<int64_t>(factor.index->coefficient(*rows), 1);
      const auto ahead = static_cast<int64_t>(costs_.stream_bytes_ahead) / factor.bytes;
      s_.lookaheads.push_back({factor.load, round_up(ahead, step)});
    }
  }

  /// Whether its steps lie far apart, or its rows fall into just a few of the caches' sets.
  bool lies_badly(const Access& factor, int64_t harmless_rows) const {
    auto bytes_along = [&](int axis) {
      return std::abs(factor.index->coefficient(axis)) * factor.bytes;
    };
    auto is_crowded = [&](int axis) {
      return s_.tile[axis] > harmless_rows && bytes_along(axis) &&
             bytes_along(axis) % kCrowdedRowBytes == 0;
    };
    return bytes_along(s_.reduced_order.back()) >= kScatteredRowBytes ||
           std::ranges::any_of(s_.storing_order, is_crowded);
  }

  void choose_packs(bool is_for_strips) {
    s_.packs.clear();
    if (s_.reduced_order.empty() || s_.tile[s_.reduced_order.back()] > 1) return;
    const auto sum = std::ranges::find(p_.kernel.exprs, Expr::Kind::Reduce, &Expr::kind);
    for (int k = 0; k < 2; ++k) {
      const Access& factor = p_.factors[k];
      if (!p_.is_packable_factor(factor)) continue;
      auto stride = [&](int axis) { return std::abs(factor.index->coefficient(axis)); };
      const bool has_lanes = has(factor.axes, s_.reducing.axis);
      int minor = has_lanes ? s_.reducing.axis : -1;
      for (int a = 0; a < p_.kernel.rank() && !has_lanes; ++a) {
        if (p_.is_fixed(factor) ? stride(a) && s_.tile[a] > 1 : stride(a) == 1) minor = a;
      }
      if (minor < 0) continue;
      const double readers = p_.readers_of(factor);
      const bool is_large = p_.elements_of(factor) * factor.bytes > p_.target.l1_bytes;
      // A tile that broadcasts a factor uses each element for several vectors.
      const bool is_reread = readers * (has_lanes ? 1 : 4) >= costs_.tiles_worth_packing;
      const bool widens = factor.bytes < p_.sum_bytes && (has_lanes ? is_reread : readers > 1);
      const bool transposes = has_lanes && stride(minor) != 1;
      const bool gains =
          is_large && (p_.is_fixed(factor) ||
                       (is_reread && lies_badly(factor, is_for_strips ? kRowsInASet : 1)));
      if (!transposes && !widens && !gains) continue;
      const bool is_kept = p_.kernel.axes[minor].kind != Kernel::AxisKind::Reduced;
      const int lanes = has_lanes ? s_.reducing.count
                        : p_.is_fixed(factor)
                            ? 1
                            : lanes_for(is_kept ? s_.tile[minor] : p_.extent(minor));
      const int widened = p_.kernel.exprs[sum->arguments[0]].arguments[k];
      s_.packs.push_back({widens || !p_.is_fixed(factor) ? widened : factor.load, minor, lanes,
                          p_.is_fixed(factor)});
    }
  }

  Product p_;
  Schedule& s_ = p_.s;
  const Costs& costs_ = p_.costs;
};

}  // namespace

std::optional<Schedule> schedule_contraction(const Accesses& accesses, const Target& target) {
  const Kernel& kernel = accesses.kernel;
  std::vector<Access> found = factors(accesses);
  if (found.empty()) return std::nullopt;
  const DType dtype = std::ranges::find(kernel.exprs, Expr::Kind::Reduce, &Expr::kind)->dtype;
  const Product product{accesses, kernel, target, target.costs, std::move(found), size_of(dtype)};
  if (auto schedule = ContractionScheduler(product).run(dtype == DType::F32)) return schedule;
  return ContractionScheduler(product).run(false);
}

}  // namespace tremula
