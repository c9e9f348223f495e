#include "codegen/loop_nest.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "codegen/dot_product.h"
#include "codegen/fetch_ahead.h"
#include "codegen/packed_factors.h"
#include "codegen/reduction.h"

namespace tremula {
namespace {

class LoopNest {
 public:
  LoopNest(const KernelContext& context, const Schedule& schedule)
      : context_(context),
        e_(context.e),
        kernel_(context.kernel),
        s_(schedule),
        cut_axes_(s_.cut_axes(kernel_)),
        packs_(context, schedule),
        reduction_(packs_.context(), schedule, !cut_axes_.empty()),
        fetcher_(context, schedule),
        stored_(s_.stored()),
        origin_(kernel_.rank(), e_.index(0)),
        corner_(origin_),
        within_(origin_) {}

  void emit(Reg first_task, Reg end_task) {
    if (s_.has_dot()) dot_.emplace(context_, s_);
    if (s_.tasks == 1) {
      task(e_.index(0));
    } else {
      e_.loop(first_task, end_task, 1, [&](Reg number) { task(number); });
    }
    if (dot_) dot_->finish();
  }

 private:
  void block() {
    dot_ ? dot_->fill(origin_) : packs_.fill(origin_);
    tiles(0, e_.index(0));
  }

  /// `after` is the origin of the block that follows all of these.
  void blocks_of_sum(std::span<const int> axes, const Regs& after) {
    next_origin_ = after;
    if (axes.empty()) return block();
    const int axis = axes.front();
    e_.loop(e_.index(0), e_.index(extent(axis)), s_.block[axis], [&](Reg start) {
      corner_[axis] = origin_[axis] = start;
      Regs next = origin_;
      next[axis] = e_.plus(start, s_.block[axis]);
      Reg goes_on = e_.CreateICmpSLT(next[axis], e_.index(extent(axis)));
      for (int a = 0; a < kernel_.rank(); ++a)
        next[a] = e_.CreateSelect(goes_on, next[a], after[a]);
      blocks_of_sum(axes.subspan(1), next);
    });
  }

  void task(Reg number) {
    origin_ = origin_of(number);
    blocks_of_sum(cut_axes_, origin_of(e_.plus(number, 1)));
    if (!s_.stores_by_block || s_.strip_axes) return;
    for (int axis : cut_axes_) origin_[axis] = e_.index(0);
    corner_ = origin_;
    points(0, stored_, [&] { vectors(e_.index(0)); });
  }

  int64_t extent(int axis) const { return kernel_.axes[axis].extent; }
  int64_t tiles_in_block(int axis) const { return ceil_div(s_.block[axis], s_.tile[axis]); }

  Regs origin_of(Reg task) {
    Regs origin(kernel_.rank(), e_.index(0));
    for (int axis : std::views::reverse(s_.kept_order)) {
      const int64_t blocks = ceil_div(extent(axis), s_.block[axis]);
      if (blocks == 1) continue;
      origin[axis] =
          e_.CreateNSWMul(e_.CreateURem(task, e_.index(blocks)), e_.index(s_.block[axis]));
      task = e_.CreateUDiv(task, e_.index(blocks));
    }
    return origin;
  }

  /// How much of a run of `size` from `start` lies inside the axis.
  Reg clipped(int axis, Reg start, int64_t size) {
    if (size >= extent(axis)) return e_.index(extent(axis));
    return extent(axis) % size
               ? e_.smaller(e_.index(size), e_.CreateNSWSub(e_.index(extent(axis)), start))
               : e_.index(size);
  }

  /// Whether the block is the last of the sum.
  Reg is_finishing() {
    Reg is_last = e_.getTrue();
    for (int axis : cut_axes_) {
      is_last = e_.CreateAnd(
          e_.CreateICmpSGE(corner_[axis], e_.index(extent(axis) - s_.block[axis])), is_last);
    }
    return is_last;
  }

  /// Whether other blocks of the sum came before, or null if there is only one.
  Reg is_resuming() {
    Reg begun = e_.index(0);
    for (int axis : cut_axes_) begun = e_.CreateOr(corner_[axis], begun);
    return cut_axes_.empty() ? nullptr : e_.CreateIsNotNull(begun);
  }

  void tiles(size_t depth, Reg slot) {
    tiles_along(depth, slot);
    if (depth == 0 || std::cmp_not_equal(depth, s_.strip_axes)) return;
    for (int axis : std::span(s_.kept_order).subspan(depth)) corner_[axis] = origin_[axis];
    e_.when(is_finishing(), [&] { points(0, stored_, [&] { vectors(slot); }); });
  }

  void tiles_along(size_t depth, Reg slot) {
    if (depth == s_.kept_order.size()) return tile(slot);
    const int axis = s_.kept_order[depth];
    Reg length =
        tiles_in_block(axis) == 1 ? e_.index(1) : clipped(axis, origin_[axis], s_.block[axis]);
    e_.loop(e_.index(0), length, s_.tile[axis], [&](Reg offset) {
      corner_[axis] = e_.CreateNSWAdd(origin_[axis], offset);
      Reg number = e_.CreateUDiv(offset, e_.index(s_.tile[axis]));
      tiles(depth + 1,
            e_.CreateAdd(slot, e_.CreateMul(number, e_.index(reduction_.slot_stride(axis)))));
    });
  }

  void tile(Reg slot) {
    Reg finished = is_finishing();
    Reg resumes = is_resuming();
    reduction_.set_requests(fetcher_.request(origin_, corner_, next_origin_, finished));
    packs_.select_panels(origin_, corner_);
    if (dot_) {
      dot_->accumulate(origin_, corner_, reduction_.sums_in(slot),
                       reduction_.sum_stride(s_.dot.row_axis), resumes);
    } else if (!reduction_.empty()) {
      reduce(0, s_.tile, slot, resumes);
    }
    if (s_.stores_by_block) return;
    e_.when(finished, [&] {
      staged_.clear();
      for (int load : s_.transposed_loads) staged_.push_back(stage_transposed(kernel_.exprs[load]));
      points(0, stored_, [&] { vectors(slot); });
    });
  }

  /// Registers need constant sizes, so each kind of edge tile gets its own code.
  void reduce(size_t depth, Dims sizes, Reg slot, Reg resumes) {
    if (depth == s_.kept_order.size()) return reduction_.accumulate(corner_, sizes, slot, resumes);
    const int axis = s_.kept_order[depth];
    const int64_t edge = extent(axis) % s_.tile[axis];
    auto deeper = [&](int64_t size) {
      sizes[axis] = size;
      reduce(depth + 1, sizes, slot, resumes);
    };
    if (edge == 0 || edge == extent(axis)) return deeper(edge ? edge : s_.tile[axis]);
    e_.when(
        e_.CreateICmpSLT(corner_[axis], e_.index(extent(axis) - edge)),
        [&] { deeper(s_.tile[axis]); }, [&] { deeper(edge); });
  }

  /// Loads the tile along the axis that is contiguous for this load, and leaves it on the stack
  /// with the lanes' axis contiguous.
  Reg stage_transposed(const Expr& load) {
    const auto [axis, lanes] = s_.storing;
    Reg mask =
        e_.first_lanes(clipped(s_.transposed_axis, corner_[s_.transposed_axis], lanes), lanes);
    Regs rows;
    for (int row = 0; row < lanes; ++row) {
      Regs point = corner_;
      point[axis] = e_.plus(point[axis], row);
      if (extent(axis) % lanes) point[axis] = e_.smaller(point[axis], e_.index(extent(axis) - 1));
      Evaluator evaluator(context_, point, {s_.transposed_axis, lanes});
      evaluator.move_to(Dims(point.size()), mask);
      rows.push_back(evaluator.raw_load(load.buffer, load.dtype, load.index));
    }
    rows = e_.transposed(rows);
    Reg space = e_.local_space(int64_t{lanes} * lanes * size_of(load.dtype));
    for (int row = 0; row < lanes; ++row) {
      e_.CreateAlignedStore(rows[row], e_.CreateGEP(rows[row]->getType(), space, e_.index(row)),
                            llvm::Align(1));
    }
    return space;
  }

  /// Loops over all kept axes but the lanes'. So the stores' code appears once, or twice with a
  /// masked edge, however large the tile is.
  void points(size_t depth, const Dims& sizes, const std::function<void()>& row) {
    if (depth == s_.storing_order.size()) return row();
    const int axis = s_.storing_order[depth];
    if (axis == s_.storing.axis) return points(depth + 1, sizes, row);
    e_.loop(e_.index(0), clipped(axis, corner_[axis], sizes[axis]), 1, [&](Reg offset) {
      within_[axis] = offset;
      points(depth + 1, sizes, row);
    });
  }

  void vectors(Reg slot) {
    const int axis = s_.storing.axis;
    const int lanes = s_.storing.count;
    if (axis < 0) return point(slot, nullptr);
    Reg size = clipped(axis, corner_[axis], stored_[axis]);
    auto at = [&](Reg offset, Reg mask) {
      within_[axis] = offset;
      point(slot, mask);
    };
    auto unmasked = [&](Reg end) {
      e_.loop(e_.index(0), end, lanes, [&](Reg offset) { at(offset, nullptr); });
    };
    const bool whole_tiles = stored_[axis] % lanes == 0 || stored_[axis] >= extent(axis);
    if (whole_tiles && extent(axis) % lanes == 0) return unmasked(size);
    Reg whole = e_.CreateAnd(size, e_.index(-lanes));
    if (stored_[axis] >= lanes) e_.when(e_.CreateIsNotNull(whole), [&] { unmasked(whole); });
    Reg rest = whole_tiles ? e_.index(extent(axis) % lanes) : e_.CreateSub(size, whole);
    e_.when(e_.CreateICmpNE(whole, size), [&] { at(whole, e_.first_lanes(rest, lanes)); });
  }

  Regs current_point() {
    Regs at = corner_;
    for (int axis : s_.kept_order) at[axis] = e_.CreateNSWAdd(corner_[axis], within_[axis]);
    return at;
  }

  void point(Reg slot, Reg mask) {
    const Regs at = current_point();
    Evaluator evaluator(context_, at, s_.storing);
    evaluator.move_to(Dims(at.size()), mask);
    reduction_.bind_results(evaluator, slot, within_);
    for (size_t i = 0; i < staged_.size(); ++i) {
      const DType dtype = kernel_.exprs[s_.transposed_loads[i]].dtype;
      llvm::Type* row = e_.memory_type(dtype, s_.storing.count);
      Reg stored = e_.CreateAlignedLoad(
          row, e_.CreateGEP(row, staged_[i], within_[s_.transposed_axis]), llvm::Align(1));
      evaluator.bind(s_.transposed_loads[i], e_.from_memory(stored, dtype));
    }
    // All values come first, since a store may overwrite what another one reads.
    Regs values;
    for (const Store& store : kernel_.stores) values.push_back(evaluator.vector(store.value));
    for (size_t i = 0; i < values.size(); ++i) evaluator.store(kernel_.stores[i], values[i]);
  }

  const KernelContext& context_;
  Emitter& e_;
  const Kernel& kernel_;
  const Schedule& s_;
  std::vector<int> cut_axes_;
  PackedFactors packs_;
  TileReduction reduction_;
  Fetcher fetcher_;
  std::optional<DotProduct> dot_;
  Dims stored_;  // the sizes of what is stored in one go
  Regs origin_;  // of the block
  Regs corner_;  // of the tile
  Regs within_;  // the tile
  Regs next_origin_;
  Regs staged_;
};

}  // namespace

llvm::Function* emit_kernel(llvm::Module& module, const std::string& name, const Kernel& kernel,
                            const Schedule& schedule, llvm::StringRef features) {
  Emitter e(module.getContext());
  e.has_avx512 = features.contains("+avx512f");
  e.has_masks = features.contains("+avx");
  llvm::Type* pointer = e.getPtrTy();
  auto* type = llvm::FunctionType::get(
      e.getVoidTy(), {pointer, pointer, pointer, pointer, e.getInt64Ty(), e.getInt64Ty()}, false);
  auto* function = llvm::Function::Create(type, llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  e.SetInsertPoint(llvm::BasicBlock::Create(module.getContext(), "", function));
  function->addParamAttr(3, llvm::Attribute::NoAlias);
  e.set_scratch(function->getArg(3));
  const KernelContext context = load_arguments(e, *function, kernel);
  LoopNest(context, schedule).emit(function->getArg(4), function->getArg(5));
  e.CreateRetVoid();
  return function;
}

}  // namespace tremula
