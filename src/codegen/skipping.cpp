#include "codegen/skipping.h"

#include <algorithm>
#include <bit>

namespace tremula {
namespace {

Reg load_run(const KernelContext& context, const TermMask& mask, const Regs& point) {
  Reg run = Evaluator(context, point).raw_load(mask.buffer, DType::I32, mask.index);
  return context.e.CreateSExt(run, context.e.getInt64Ty());
}

Reg larger(Emitter& e, Reg a, Reg b) {
  return e.CreateBinaryIntrinsic(llvm::Intrinsic::smax, a, b);
}

/// The largest run in a box along these axes.
Reg largest_run(const KernelContext& context, const TermMask& mask, Regs point, const Dims& sizes,
                AxisSet axes) {
  if (!axes) return load_run(context, mask, point);
  Emitter& e = context.e;
  const int axis = std::countr_zero(axes);
  Reg first = point[axis];
  return e.loop(e.index(0), e.index(sizes[axis]), 1, {e.index(-1)}, [&](Reg offset, Regs most) {
    point[axis] = e.CreateNSWAdd(first, offset);
    return Regs{larger(e, most[0], largest_run(context, mask, point, sizes, axes & (axes - 1)))};
  })[0];
}

/// Whether a loop along the axis can follow the mask: all else that it depends on stands still, and
/// between the steps of its quotients it stays or moves to the next element.
bool can_follow(const KernelContext& context, const Schedule& s, const TermMask& mask, int axis) {
  const Dependencies& dependencies = context.dependencies;
  const AxisSet axes = dependencies.of(mask.index);
  const auto inner = std::ranges::find(s.reduced_order, axis) + 1;
  if (!has(axes, axis) ||
      std::any_of(inner, s.reduced_order.end(), [&](int a) { return has(axes, a); }))
    return false;
  for (int a = 0; a < context.kernel.rank(); ++a) {
    if (a != axis && has(axes, a) && s.tile[a] > 1) return false;
  }
  const int64_t stride = mask.index.coefficient(axis);
  return (stride == 0 || stride == 1) &&
         std::ranges::all_of(mask.index.terms(), [&](const Index::Term& term) {
           const auto& dividend = term.atom.dividend;
           return !dividend || !has(dependencies.of(*dividend), axis) ||
                  (dependencies.stride(*dividend, axis) == 1 && dividend->lowest() >= 0);
         });
}

/// For how many positions from the point on, up to `most`, the run holds.
Reg reach_of(const KernelContext& context, const TermMask& mask, const Regs& point, int axis,
             Reg run, Reg most) {
  Emitter& e = context.e;
  if (mask.index.coefficient(axis)) most = e.smaller(most, larger(e, run, e.CreateNeg(run)));
  for (const auto& [atom, coefficient] : mask.index.terms()) {
    if (!atom.dividend || !has(context.dependencies.of(atom), axis)) continue;
    Reg done = e.CreateURem(Evaluator(context, point).position(*atom.dividend, false),
                            e.index(atom.extent));
    most = e.smaller(most, e.CreateSub(e.index(atom.extent), done));
  }
  return most;
}

}  // namespace

Reg is_all_padding(const KernelContext& context, const Regs& corner, const Dims& sizes) {
  Emitter& e = context.e;
  Reg result = e.getFalse();
  for (const TermMask& mask : context.kernel.masks) {
    const AxisSet axes = context.dependencies.of(mask.index);
    if (axes & context.kernel.with_role(Kernel::AxisKind::Reduced)) continue;
    // Most tiles start with a valid position, and need no further look.
    result = e.branch(
        e.CreateIsNeg(load_run(context, mask, corner)),
        [&] {
          Reg own = e.CreateIsNeg(largest_run(context, mask, corner, sizes, axes));
          return Regs{e.CreateOr(own, result)};
        },
        [&] { return Regs{result}; })[0];
  }
  return result;
}

Regs loop_past_padding(const KernelContext& context, const Schedule& schedule, const Regs& point,
                       int axis, Reg end, int64_t step, Regs partial,
                       const Emitter::LoopBody& body) {
  Emitter& e = context.e;
  std::vector<TermMask> masks = context.kernel.masks;
  std::erase_if(masks, [&](auto& mask) { return !can_follow(context, schedule, mask, axis); });
  if (masks.empty()) return e.loop(point[axis], end, step, std::move(partial), body);

  auto in_whole_steps = [&](Reg count) {
    return e.CreateMul(e.CreateUDiv(count, e.index(step)), e.index(step));
  };
  partial.push_back(point[axis]);
  partial = e.loop_until(end, std::move(partial), [&](Regs sums) {
    Regs here = point;
    Reg begin = here[axis] = sums.back();
    sums.pop_back();
    Reg left = e.CreateSub(end, begin);
    Reg padding = e.index(0);
    Reg unchanged = left;  // in all masks
    for (const TermMask& mask : masks) {
      Reg run = load_run(context, mask, here);
      Reg reach = reach_of(context, mask, here, axis, run, left);
      padding = larger(e, padding, e.CreateSelect(e.CreateIsNeg(run), reach, e.index(0)));
      unchanged = e.smaller(unchanged, reach);
    }
    padding = in_whole_steps(padding);
    Reg skips = e.CreateIsNotNull(padding);
    Reg work = in_whole_steps(e.plus(larger(e, unchanged, e.index(1)), step - 1));
    Reg next = e.CreateAdd(begin, e.CreateSelect(skips, padding, work));
    sums = e.branch(
        skips, [&] { return sums; }, [&] { return e.loop(begin, next, step, sums, body); });
    sums.push_back(next);
    return sums;
  });
  partial.pop_back();
  return partial;
}

}  // namespace tremula
