#include "codegen/fetch_ahead.h"

#include <llvm/IR/Module.h>

#include <algorithm>

#include "schedule/packing.h"

namespace tremula {
namespace {

/// In bytes from its first element: one in each line that a tile reads in one block of the sum.
Dims lines_of(const Index& index, DType dtype, const Schedule& s) {
  Dims sizes = s.block;
  for (int axis : s.kept_order) sizes[axis] = s.tile[axis];
  Dims lines = {0};
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    const int64_t stride = index.coefficient(axis) * size_of(dtype);
    if (stride == 0) continue;
    const int64_t step = std::max<int64_t>(kLineBytes / std::abs(stride), 1);
    Dims longer;
    for (int64_t line : lines) {
      for (int64_t i = 0; i < sizes[axis]; i += step) longer.push_back(line + i * stride);
    }
    std::ranges::sort(longer);
    const auto repeats =
        std::ranges::unique(longer, {}, [](int64_t at) { return at / kLineBytes; });
    lines.assign(longer.begin(), repeats.begin());
  }
  return lines;
}

}  // namespace

int64_t count_sharers(const Schedule& s, AxisSet factor_axes) {
  int64_t count = 1;
  for (int axis : s.kept_order)
    count *= has(factor_axes, axis) ? 1 : ceil_div(s.block[axis], s.tile[axis]);
  return count;
}

Reg sharer_of(Emitter& e, const Schedule& s, AxisSet factor_axes, const Regs& origin,
              const Regs& corner) {
  Reg number = e.index(0);
  for (int axis : s.kept_order) {
    if (has(factor_axes, axis)) continue;
    Reg own = e.CreateUDiv(e.CreateSub(corner[axis], origin[axis]), e.index(s.tile[axis]));
    number = e.CreateAdd(e.CreateMul(number, e.index(ceil_div(s.block[axis], s.tile[axis]))), own);
  }
  return number;
}

Fetcher::Fetcher(const KernelContext& context, const Schedule& schedule)
    : context_(context), e_(context.e), s_(schedule) {
  for (int number : s_.prefetched) add(number, false);
  for (int number : s_.fetched_ahead) add(number, true);
  int64_t requests = 0;
  for (const Source& source : sources_) requests += source.each;
  if (requests == 0 || !s_.strip_axes) return;
  const int64_t steps = s_.block[s_.reduced_order[0]];
  slots_ = steps / s_.unroll;
  spacing_ = std::max<int64_t>(slots_ / requests, 1) * s_.unroll;
  queue_ = e_.local_space(steps * size_of(DType::I64));
  e_.loop(e_.index(0), e_.index(steps), 1, [&](Reg step) {
    e_.CreateStore(queue_, e_.CreateGEP(e_.getPtrTy(), queue_, step));  // which is always near
  });
}

const Index& Fetcher::index_of(int number) const {
  const Kernel& kernel = context_.kernel;
  return number < 0 ? kernel.stores[-1 - number].index : kernel.exprs[number].index;
}

DType Fetcher::dtype_of(int number) const {
  const Kernel& kernel = context_.kernel;
  return kernel.exprs[number < 0 ? kernel.stores[-1 - number].value : number].dtype;
}

void Fetcher::add(int number, bool is_factor) {
  Dims lines = lines_of(index_of(number), dtype_of(number), s_);
  const int64_t sharers = is_factor ? count_sharers(s_, context_.dependencies.of(number)) : 1;
  const int64_t each = ceil_div(std::ssize(lines), sharers);
  lines.resize(each * sharers, lines.back());
  sources_.push_back({number, is_factor, std::move(lines), each});
}

Regs Fetcher::next_point(int factor, const Regs& origin, const Regs& corner, Regs next_origin) {
  for (size_t a = 0; a < corner.size(); ++a)
    next_origin[a] = e_.CreateAdd(next_origin[a], e_.CreateSub(corner[a], origin[a]));
  const int rows = s_.strip_axes ? s_.kept_order[s_.strip_axes - 1] : -1;
  const bool is_packed = std::ranges::count(s_.packs, factor, [&](const Schedule::Pack& pack) {
    return load_behind(context_.kernel, pack.expr);
  });
  if (rows < 0 || is_packed || !has(context_.dependencies.of(factor), rows)) return next_origin;
  Regs below = corner;
  below[rows] = e_.plus(corner[rows], s_.tile[rows]);
  return below;
}

Reg Fetcher::request(const Regs& origin, const Regs& corner, const Regs& next_origin,
                     Reg is_finishing) {
  int64_t asked = 0;
  for (const Source& source : sources_) {
    if (source.is_factor) {
      const AxisSet axes = context_.dependencies.of(source.number);
      ask(source, next_point(source.number, origin, corner, next_origin),
          sharer_of(e_, s_, axes, origin, corner), asked);
    } else {
      e_.when(is_finishing, [&] { ask(source, corner, e_.index(0), asked); });
    }
    asked += source.each;
  }
  if (!queue_) return nullptr;
  return e_.CreateGEP(e_.getPtrTy(), queue_, e_.CreateNeg(corner[s_.reduced_order[0]]));
}

void Fetcher::ask(const Source& source, const Regs& point, Reg sharer, int64_t asked) {
  const Kernel& kernel = context_.kernel;
  const int number = source.number;
  const int buffer = number < 0 ? kernel.stores[-1 - number].buffer : kernel.exprs[number].buffer;
  llvm::Constant* offsets = llvm::ConstantDataArray::get(e_.getContext(), source.lines);
  Reg table = new llvm::GlobalVariable(*e_.GetInsertBlock()->getModule(), offsets->getType(), true,
                                       llvm::GlobalValue::PrivateLinkage, offsets);
  Reg start = Evaluator(context_, point).address(buffer, dtype_of(number), index_of(number), false);
  Reg own = e_.CreateGEP(e_.getInt64Ty(), table, e_.CreateMul(sharer, e_.index(source.each)));
  e_.loop(e_.index(0), e_.index(source.each), 1, [&](Reg i) {
    Reg offset = e_.CreateLoad(e_.getInt64Ty(), e_.CreateGEP(e_.getInt64Ty(), own, i));
    Reg address = e_.CreateGEP(e_.getInt8Ty(), start, offset);
    if (asked + source.each > slots_) return e_.prefetch(address, 2);
    Reg step = e_.CreateMul(e_.plus(i, asked), e_.index(spacing_));
    e_.CreateStore(address, e_.CreateGEP(e_.getPtrTy(), queue_, step));
  });
}

}  // namespace tremula
