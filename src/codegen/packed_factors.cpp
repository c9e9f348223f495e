#include "codegen/packed_factors.h"

#include <algorithm>

#include "codegen/fetch_ahead.h"

namespace tremula {
namespace {

constexpr int64_t kMostBytesAhead = 2 * kLineBytes;  // each request takes the place of a load
constexpr int64_t kRowsAtOnce = 8;  // that a copy reads; each may take a way of the same set

Reg moved(Emitter& e, Reg from, Reg steps, int64_t stride) {
  return e.CreateAdd(from, e.CreateMul(steps, e.index(stride)));
}

}  // namespace

PackedFactors::PackedFactors(const KernelContext& original, const Schedule& schedule)
    : original_(original),
      e_(original.e),
      s_(schedule),
      kernel_(original.kernel),
      context_{e_,
               kernel_,
               original.dependencies,
               original.buffers,
               original.counters,
               original.written} {
  for (const Schedule::Pack& pack : s_.packs) {
    const PackLayout layout(pack, s_, original.kernel);
    const auto buffer = static_cast<int>(context_.buffers.size());
    Reg memory = pack.once ? original.buffers[layout.load->buffer]
                           : e_.local_space(layout.elements * size_of(layout.dtype));
    context_.buffers.resize(buffer + 2);
    context_.written.resize(buffer + 2, !pack.once);
    kernel_.exprs[pack.expr] = {.kind = Expr::Kind::Load,
                                .dtype = layout.dtype,
                                .index = layout.within_panel(),
                                .buffer = buffer};
    packs_.push_back({pack, layout, memory, buffer});
    if (pack.once && !layout.reduced.empty() && !layout.kept.empty()) add_stream(packs_.back());
  }
}

/// Weights come from far away, and only the first of the tiles that share a panel would wait for
/// them. So all of those tiles fetch the next panel, each an equal part.
void PackedFactors::add_stream(Packed& packed) {
  const PackLayout& layout = packed.layout;
  const int64_t sharers = count_sharers(s_, original_.dependencies.of(packed.pack.expr));
  const int64_t row = layout.strides[layout.reduced.back()];
  if (sharers * kMostBytesAhead < row * size_of(layout.dtype)) return;
  packed.bytes_ahead = ceil_div(row * size_of(layout.dtype), sharers);
  Index step;
  for (int axis : layout.reduced)
    step = step + Index::axis(axis, extent(axis)) * (layout.strides[axis] / row);
  context_.streams.push_back({packed.buffer + 1, step * packed.bytes_ahead, packed.bytes_ahead});
}

void PackedFactors::aim_stream(const Packed& packed, Reg chunk, const Regs& origin,
                               const Regs& corner) {
  const PackLayout& layout = packed.layout;
  const int outer = layout.reduced.front();
  const int64_t row = layout.strides[layout.reduced.back()];
  const int64_t steps_each = layout.strides[outer] / row;
  Reg sharer = sharer_of(e_, s_, original_.dependencies.of(packed.pack.expr), origin, corner);
  int64_t panels = 1;
  for (int axis : layout.kept) panels *= ceil_div(s_.block[axis], s_.tile[axis]);
  // The same panel's next block of the sum or, after the last, the start of the next task's.
  Reg done = e_.CreateMul(corner[outer], e_.index(layout.strides[outer]));
  Reg ahead = e_.CreateSelect(
      e_.CreateICmpSLT(corner[outer], e_.index(extent(outer) - s_.block[outer])),
      e_.index(s_.block[outer] * layout.strides[outer]),
      e_.CreateSub(e_.index(panels * layout.panel_strides[layout.kept.back()]), done));
  Reg first_step = e_.CreateSub(e_.CreateMul(sharer, e_.index(s_.block[outer])), corner[outer]);
  context_.buffers[packed.buffer + 1] =
      e_.CreateGEP(e_.getInt8Ty(), e_.CreateGEP(e_.memory_type(layout.dtype), chunk, ahead),
                   e_.CreateMul(first_step, e_.index(steps_each * packed.bytes_ahead)));
}

void PackedFactors::select_panels(const Regs& origin, const Regs& corner) {
  for (const Packed& packed : packs_) {
    const PackLayout& layout = packed.layout;
    Reg start = e_.index(0);
    Reg at_corner = e_.index(0);  // what the load's index has, though it should count from there
    for (int axis = 0; axis < kernel_.rank(); ++axis) {
      Reg offset = packed.pack.once ? corner[axis] : e_.CreateSub(corner[axis], origin[axis]);
      const int64_t stride =
          layout.panel_strides[axis] ? layout.panel_strides[axis] : layout.strides[axis];
      start = e_.CreateAdd(
          start, e_.CreateMul(e_.CreateUDiv(offset, e_.index(s_.tile[axis])), e_.index(stride)));
      at_corner =
          e_.CreateAdd(at_corner, e_.CreateMul(corner[axis], e_.index(layout.strides[axis])));
    }
    llvm::Type* element = e_.memory_type(layout.dtype);
    Reg chunk = e_.CreateGEP(element, packed.memory, start);
    context_.buffers[packed.buffer] = e_.CreateGEP(element, chunk, e_.CreateNeg(at_corner));
    if (packed.bytes_ahead) aim_stream(packed, chunk, origin, corner);
  }
}

void PackedFactors::fill(const Regs& origin) {
  for (const Packed& packed : packs_) {
    if (packed.pack.once) continue;
    std::vector<int> axes = packed.layout.kept;
    axes.insert(axes.end(), packed.layout.reduced.begin(), packed.layout.reduced.end());
    // In the original's order, since that is the far side.
    std::ranges::stable_sort(axes, std::greater<>(), [&](int axis) {
      return std::abs(packed.layout.load->index.coefficient(axis));
    });
    copy(packed, axes, origin, origin, e_.index(0));
  }
}

Reg PackedFactors::clipped(int axis, Reg start, int64_t size) {
  if (extent(axis) % size == 0) return e_.index(size);
  return e_.smaller(e_.index(size), e_.CreateSub(e_.index(extent(axis)), start));
}

/// Calls `body` with the start of each of the block's panels along the axis, and with its place.
void PackedFactors::panels(const PackLayout& layout, int axis, Reg origin, Reg place,
                           const std::function<void(Reg, Reg)>& body) {
  const int64_t size = layout.sizes[axis];
  if (size == s_.block[axis]) return body(origin, place);
  e_.loop(e_.index(0), clipped(axis, origin, s_.block[axis]), size, [&](Reg offset) {
    Reg number = e_.CreateUDiv(offset, e_.index(size));
    body(e_.CreateAdd(origin, offset), moved(e_, place, number, layout.panel_strides[axis]));
  });
}

void PackedFactors::copy(const Packed& packed, std::span<const int> axes, const Regs& origin,
                         Regs point, Reg place) {
  if (axes.empty()) return copy_vectors(packed, point, place);
  const PackLayout& layout = packed.layout;
  const int axis = axes.front();
  if (axes.size() == 2 && axes[1] == packed.pack.minor_axis && layout.panel_strides[axes[1]] &&
      !layout.panel_strides[axis] && layout.transposed_axis < 0)
    return copy_rows(packed, axis, origin, point, place);
  const bool has_vectors = axis == packed.pack.minor_axis || axis == layout.transposed_axis;
  panels(layout, axis, origin[axis], place, [&](Reg start, Reg first) {
    e_.loop(e_.index(0), clipped(axis, start, layout.sizes[axis]),
            has_vectors ? packed.pack.lanes : 1, [&](Reg within) {
              point[axis] = e_.CreateAdd(start, within);
              copy(packed, axes.subspan(1), origin, point,
                   moved(e_, first, within, layout.strides[axis]));
            });
  });
}

/// Each row of the original goes to all panels. Stores that miss the cache wait for each other, so
/// a panel gets several rows at a time, which the hardware sees as a stream.
void PackedFactors::copy_rows(const Packed& packed, int axis, const Regs& origin, Regs point,
                              Reg place) {
  const PackLayout& layout = packed.layout;
  const int minor = packed.pack.minor_axis;
  Reg rows = clipped(axis, origin[axis], s_.block[axis]);
  e_.loop(e_.index(0), rows, kRowsAtOnce, [&](Reg first_row) {
    Reg end = e_.smaller(e_.plus(first_row, kRowsAtOnce), rows);
    panels(layout, minor, origin[minor], place, [&](Reg start, Reg first) {
      Reg length = clipped(minor, start, layout.sizes[minor]);
      e_.loop(first_row, end, 1, [&](Reg row) {
        point[axis] = e_.CreateAdd(origin[axis], row);
        e_.loop(e_.index(0), length, packed.pack.lanes, [&](Reg within) {
          point[minor] = e_.CreateAdd(start, within);
          copy_vectors(packed, point,
                       moved(e_, e_.CreateAdd(first, within), row, layout.strides[axis]));
        });
      });
    });
  });
}

/// One vector or, if it transposes, a square of them.
void PackedFactors::copy_vectors(const Packed& packed, const Regs& point, Reg place) {
  const PackLayout& layout = packed.layout;
  const auto [expr, minor, lanes, once] = packed.pack;
  const bool transposes = layout.transposed_axis >= 0;
  const int along = transposes ? layout.transposed_axis : minor;
  auto is_ragged = [&](int axis) {
    return extent(axis) % packed.pack.lanes || layout.sizes[axis] % packed.pack.lanes;
  };
  Reg mask = is_ragged(along)
                 ? e_.first_lanes(e_.smaller(e_.CreateSub(e_.index(extent(along)), point[along]),
                                             e_.index(lanes)),
                                  lanes)
                 : nullptr;
  Regs rows;
  for (int row = 0; row < (transposes ? lanes : 1); ++row) {
    Regs at = point;
    at[minor] = e_.plus(at[minor], row);
    if (row && is_ragged(minor)) at[minor] = e_.smaller(at[minor], e_.index(extent(minor) - 1));
    Evaluator evaluator(original_, at, {along, lanes});
    evaluator.move_to(Dims(at.size()), mask);
    rows.push_back(e_.to_memory(evaluator.vector(expr), layout.dtype));
  }
  if (transposes) rows = e_.transposed(rows);
  for (int row = 0; row < std::ssize(rows); ++row) {
    Reg address = e_.CreateGEP(e_.memory_type(layout.dtype), packed.memory,
                               e_.plus(place, row * layout.strides[along]));
    e_.CreateAlignedStore(rows[row], address, llvm::Align(1));
  }
}

}  // namespace tremula
