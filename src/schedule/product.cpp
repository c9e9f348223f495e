#include "schedule/product.h"

#include <algorithm>
#include <ranges>

#include "ir/interpreter.h"
#include "schedule/packing.h"

namespace tremula {

bool is_plain(const Index& index) {
  return std::ranges::all_of(index.terms(),
                             [](const Index::Term& term) { return term.atom.is_loop(); });
}

Dims Product::extents() const {
  Dims all;
  for (const Kernel::Axis& axis : kernel.axes) all.push_back(axis.extent);
  return all;
}

double Product::elements_of(const Access& access) const {
  double elements = 1;
  for (int a = 0; a < kernel.rank(); ++a) elements *= has(access.axes, a) ? extent(a) : 1;
  return elements;
}

double Product::readers_of(const Access& factor) const {
  double tiles = 1;
  for (int axis : s.storing_order) tiles *= has(factor.axes, axis) ? 1 : pieces(s.tile, axis);
  return tiles;
}

bool Product::is_packable_factor(const Access& access) const {
  return access.reducing && std::ranges::count(factors, access.load, &Access::load) &&
         can_pack(kernel, access.load);
}

const Schedule::Pack* Product::pack_of(const Access& access) const {
  auto found = std::ranges::find(s.packs, access.load,
                                 [&](auto& pack) { return load_behind(kernel, pack.expr); });
  return found == s.packs.end() ? nullptr : &*found;
}

bool Product::is_packed_by_block(const Access& access) const {
  const Schedule::Pack* pack = pack_of(access);
  return pack ? !pack->once : s.has_dot() && access.reducing;
}

double Product::footprint(const Access& factor, const Dims& sizes) const {
  const Schedule::Pack* pack = pack_of(factor);
  if (!pack && !s.has_dot()) return accesses.footprint(factor, sizes);
  double bytes = pack ? size_of(kernel.exprs[pack->expr].dtype) : factor.bytes;
  for (int a = 0; a < kernel.rank(); ++a) bytes *= has(factor.axes, a) ? sizes[a] : 1;
  return bytes;
}

std::vector<int64_t> Product::block_sizes(int axis) const {
  std::vector<int64_t> sizes = {s.tile[axis]};
  for (int64_t count = 1; count < pieces(s.tile, axis);
       count += std::max<int64_t>(count / 4 * 2, 1))
    sizes.push_back(block_for(extent(axis), s.tile[axis], count));
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  return sizes;
}

double Product::busiest_share(const Dims& block) const {
  auto work_before = [&](int64_t task) {
    double share = 0;
    for (int axis : std::views::reverse(s.kept_order)) {
      const int64_t start = task % pieces(block, axis) * block[axis];
      share = (start + share * std::min(block[axis], extent(axis) - start)) / extent(axis);
      task /= pieces(block, axis);
    }
    return task > 0 ? 1 : share;
  };
  int64_t tasks = 1;
  for (int axis : s.kept_order) tasks *= pieces(block, axis);
  const int64_t shares = std::min<int64_t>(s.threads, tasks);
  double busiest = 0;
  for (int64_t share = 0; share < shares; ++share) {
    busiest = std::max(busiest, work_before(share_start(tasks, shares, share + 1)) -
                                    work_before(share_start(tasks, shares, share)));
  }
  return busiest;
}

bool Product::fits_scratch(const Dims& block) const {
  Schedule changed = s;
  changed.block = block;
  return scratch_bytes(changed, kernel) <= kScratchBytes;
}

}  // namespace tremula
