#include "codegen/fetch_ahead.h"

#include <llvm/IR/Module.h>

#include <algorithm>

namespace tremula {
namespace {

/// In bytes from its first element: one in each line that a tile reads in one block of the sum.
Dims lines_of(const Expr& load, const Schedule& s) {
  Dims sizes = s.block;
  for (int axis : s.kept_order) sizes[axis] = s.tile[axis];
  Dims lines = {0};
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    const int64_t stride = load.index.coefficient(axis) * size_of(load.dtype);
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

Sharer sharer_of(Emitter& e, const Schedule& s, AxisSet factor_axes, const Regs& origin,
                 const Regs& corner) {
  Sharer sharer{e.index(0), 1};
  for (int axis : s.kept_order) {
    if (has(factor_axes, axis)) continue;
    const int64_t tiles = ceil_div(s.block[axis], s.tile[axis]);
    Reg own = e.CreateUDiv(e.CreateSub(corner[axis], origin[axis]), e.index(s.tile[axis]));
    sharer = {e.CreateAdd(e.CreateMul(sharer.number, e.index(tiles)), own), sharer.count * tiles};
  }
  return sharer;
}

void fetch_ahead(const KernelContext& context, const Schedule& s, const Regs& origin,
                 const Regs& corner, const Regs& next_origin) {
  Emitter& e = context.e;
  for (int number : s.fetched_ahead) {
    const Expr& load = context.kernel.exprs[number];
    const Sharer sharer = sharer_of(e, s, context.dependencies.of(number), origin, corner);
    Dims lines = lines_of(load, s);
    const int64_t each = ceil_div(std::ssize(lines), sharer.count);
    lines.resize(each * sharer.count, lines.back());
    llvm::Constant* offsets = llvm::ConstantDataArray::get(e.getContext(), lines);
    Reg table = new llvm::GlobalVariable(*e.GetInsertBlock()->getModule(), offsets->getType(), true,
                                         llvm::GlobalValue::PrivateLinkage, offsets);

    Regs point = next_origin;
    for (size_t a = 0; a < point.size(); ++a)
      point[a] = e.CreateAdd(point[a], e.CreateSub(corner[a], origin[a]));
    Reg start = Evaluator(context, point).address(load.buffer, load.dtype, load.index, false);
    Reg own = e.CreateGEP(e.getInt64Ty(), table, e.CreateMul(sharer.number, e.index(each)));
    e.loop(e.index(0), e.index(each), 1, [&](Reg i) {
      Reg offset = e.CreateLoad(e.getInt64Ty(), e.CreateGEP(e.getInt64Ty(), own, i));
      e.prefetch(e.CreateGEP(e.getInt8Ty(), start, offset), 2);
    });
  }
}

}  // namespace tremula
