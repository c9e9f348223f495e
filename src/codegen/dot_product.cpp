#include "codegen/dot_product.h"

#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <ranges>

namespace tremula {
namespace {

constexpr int kLanes = kSlabWords;  // so that a vector's part of a slab is a square
constexpr int64_t kWordBytes = 4;
constexpr int64_t kSquareWords = kLanes * kSlabWords;

// AMX's eight tile registers.
int64_t sums_register(int64_t group, int64_t vector) { return 2 * group + vector; }
int64_t rows_register(int64_t group) { return 4 + group; }
int64_t lanes_register(int64_t vector) { return 6 + vector; }

}  // namespace

DotProduct::DotProduct(const KernelContext& context, const Schedule& schedule)
    : context_(context),
      e_(context.e),
      s_(schedule),
      dot_(dot_instructions()[schedule.dot.instruction]),
      depth_axis_(schedule.reduced_order.back()),
      rows_(schedule.tile[schedule.dot.row_axis]),
      vectors_(schedule.tile[schedule.reducing.axis] / kLanes) {
  for (const DotLayout& layout : dot_layouts(context.kernel, schedule))
    factors_.push_back({layout, e_.local_space(layout.words * kWordBytes)});
  if (dot_.rows > 1) configure_tile_registers();
}

void DotProduct::finish() {
  if (dot_.rows > 1) e_.CreateIntrinsic(llvm::Intrinsic::x86_tilerelease, {}, {});
}

Reg DotProduct::length_of_block(int axis, const Regs& origin) {
  if (s_.block[axis] >= extent(axis)) return e_.index(extent(axis));
  return e_.smaller(e_.index(s_.block[axis]), e_.CreateSub(e_.index(extent(axis)), origin[axis]));
}

void DotProduct::fill(const Regs& origin) {
  for (const Factor& factor : factors_) {
    std::vector<int> axes = factor.layout.axes;
    // In the original's order, since that is the far side.
    std::ranges::stable_sort(axes, std::greater<>(), [&](int axis) {
      return std::abs(factor.layout.load->index.coefficient(axis));
    });
    copy(factor, axes, origin, origin, factor.memory);
  }
}

void DotProduct::copy(const Factor& factor, std::span<const int> axes, const Regs& origin,
                      Regs point, Reg place) {
  if (!axes.empty()) {
    const int axis = axes.front();
    return e_.loop(e_.index(0), length_of_block(axis, origin), s_.tile[axis], [&](Reg offset) {
      point[axis] = e_.CreateAdd(origin[axis], offset);
      Reg number = e_.CreateUDiv(offset, e_.index(s_.tile[axis]));
      copy(factor, axes.subspan(1), origin, point,
           at(place, e_.CreateMul(number, e_.index(factor.layout.strides[axis]))));
    });
  }
  const int own = factor.layout.own_axis;
  Reg corner = point[own];
  auto square = [&](Reg offset, int64_t count) {
    point[own] = e_.CreateAdd(corner, offset);
    copy_square(factor, point, count, at(place, e_.CreateMul(offset, e_.index(kSlabWords))));
  };
  const int64_t whole = s_.tile[own] / kLanes * kLanes;
  if (whole) e_.loop(e_.index(0), e_.index(whole), kLanes, [&](Reg i) { square(i, kLanes); });
  if (whole < s_.tile[own]) square(e_.index(whole), s_.tile[own] - whole);
}

/// One slab of `count` rows or lanes. Those past the axis's end give sums that nobody reads.
void DotProduct::copy_square(const Factor& factor, const Regs& point, int64_t count, Reg place) {
  const int own = factor.layout.own_axis;
  const Index& index = factor.layout.load->index;
  const bool wants_along_sum = own == s_.dot.row_axis;
  const bool is_along_sum =
      wants_along_sum ? index.coefficient(depth_axis_) == 1 : index.coefficient(own) != 1;
  Regs vectors;
  for (int64_t i = 0; i < (is_along_sum ? count : kSlabWords); ++i) {
    if (!is_along_sum) {
      Reg low = term_across_sum(factor, point, 2 * i);
      vectors.push_back(
          e_.CreateOr(low, e_.CreateShl(term_across_sum(factor, point, 2 * i + 1), 16)));
      continue;
    }
    Regs moved = point;
    moved[own] = e_.plus(point[own], i);
    if (extent(own) % s_.tile[own]) moved[own] = e_.smaller(moved[own], e_.index(extent(own) - 1));
    vectors.push_back(words_along_sum(factor, moved));
  }
  if (is_along_sum != wants_along_sum) vectors = e_.transposed(vectors);
  for (int64_t i = 0; i < count; ++i)
    e_.CreateAlignedStore(vectors[i], at(place, i * kLanes), llvm::Align(kLineBytes));
}

Reg DotProduct::words_along_sum(const Factor& factor, const Regs& point) {
  const Expr& load = *factor.layout.load;
  Reg left = e_.CreateSub(e_.index(extent(depth_axis_)), point[depth_axis_]);
  Evaluator evaluator(context_, point, {depth_axis_, kSlabTerms});
  if (extent(depth_axis_) % kSlabTerms)
    evaluator.move_to(Dims(point.size()),
                      e_.first_lanes(e_.smaller(left, e_.index(kSlabTerms)), kSlabTerms));
  return e_.CreateBitCast(evaluator.raw_load(load.buffer, load.dtype, load.index),
                          e_.memory_type(DType::I32, kLanes));
}

/// The slab's term of this number, in the low half of each lane.
Reg DotProduct::term_across_sum(const Factor& factor, Regs point, int64_t number) {
  llvm::Type* words = e_.memory_type(DType::I32, kLanes);
  Reg exists = nullptr;
  for (int axis : std::views::reverse(s_.reduced_order)) {
    point[axis] = e_.plus(point[axis], number % s_.tile[axis]);
    number /= s_.tile[axis];
    if (extent(axis) % s_.tile[axis] == 0) continue;
    Reg is_inside = e_.CreateICmpSLT(point[axis], e_.index(extent(axis)));
    exists = exists ? e_.CreateAnd(exists, is_inside) : is_inside;
  }
  if (number > 0) return llvm::Constant::getNullValue(words);

  const int own = factor.layout.own_axis;
  Evaluator evaluator(context_, point, {own, kLanes});
  if (extent(own) % s_.tile[own] || s_.tile[own] % kLanes) {
    Reg left = e_.CreateSub(e_.index(extent(own)), point[own]);
    evaluator.move_to(Dims(point.size()),
                      e_.first_lanes(e_.smaller(left, e_.index(kLanes)), kLanes));
  }
  const Expr& load = *factor.layout.load;
  return e_.CreateZExt(evaluator.raw_load(load.buffer, load.dtype, load.index, exists), words);
}

Reg DotProduct::panel_of(const Factor& factor, const Regs& origin, const Regs& corner) {
  Reg panel = factor.memory;
  for (int axis : s_.kept_order) {
    Reg number = e_.CreateUDiv(e_.CreateSub(corner[axis], origin[axis]), e_.index(s_.tile[axis]));
    panel = at(panel, e_.CreateMul(number, e_.index(factor.layout.strides[axis])));
  }
  return panel;
}

void DotProduct::accumulate(const Regs& origin, const Regs& corner, Reg sums, int64_t row_stride,
                            Reg resumes) {
  // Only the outermost reduced axis is ever cut short, so the slabs lie in one run.
  Reg slabs = e_.index(1);
  for (int axis : s_.reduced_order) {
    Reg length = e_.plus(length_of_block(axis, origin), s_.tile[axis] - 1);
    slabs = e_.CreateMul(slabs, e_.CreateUDiv(length, e_.index(s_.tile[axis])));
  }
  const Tile tile{panel_of(factors_[0], origin, corner),
                  panel_of(factors_[1], origin, corner),
                  slabs,
                  sums,
                  row_stride,
                  resumes ? resumes : e_.getFalse()};
  dot_.rows > 1 ? in_tile_registers(tile) : in_vector_registers(tile);
}

void DotProduct::in_vector_registers(const Tile& tile) {
  llvm::Type* floats = e_.memory_type(DType::F32, kLanes);
  llvm::Type* pairs = Emitter::with_lanes(e_.getBFloatTy(), 2 * kLanes);
  Regs addresses;
  Regs sums;
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      addresses.push_back(at(tile.sums, row * tile.row_stride + vector * kLanes));
      Reg earlier = e_.CreateAlignedLoad(floats, addresses.back(), llvm::Align(1));
      sums.push_back(e_.CreateSelect(tile.resumes, earlier, llvm::Constant::getNullValue(floats)));
    }
  }
  auto add_word = [&](Reg rows, Reg lanes, Regs partial) {
    for (int64_t row = 0; row < rows_; ++row) {
      Reg word = e_.CreateLoad(e_.getInt32Ty(), at(rows, row * kSlabWords));
      Reg lhs = e_.CreateBitCast(e_.splat(word, kLanes), pairs);
      for (int64_t vector = 0; vector < vectors_; ++vector) {
        Reg rhs = e_.CreateLoad(pairs, at(lanes, vector * kSquareWords));
        Reg& sum = partial[row * vectors_ + vector];
        sum = e_.CreateIntrinsic(llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512, {}, {sum, rhs, lhs});
      }
    }
    return partial;
  };
  sums = e_.loop(e_.index(0), tile.slabs, 1, sums, [&](Reg slab, Regs outer) {
    Reg rows = at(tile.row_panel, e_.CreateMul(slab, e_.index(factors_[0].layout.slab_words)));
    Reg lanes = at(tile.lane_panel, e_.CreateMul(slab, e_.index(factors_[1].layout.slab_words)));
    return e_.loop(e_.index(0), e_.index(kSlabWords), 1, std::move(outer), [&](Reg i, Regs inner) {
      return add_word(at(rows, i), at(lanes, e_.CreateMul(i, e_.index(kLanes))), std::move(inner));
    });
  });
  for (size_t i = 0; i < sums.size(); ++i)
    e_.CreateAlignedStore(sums[i], addresses[i], llvm::Align(1));
}

/// The operand of `ldtilecfg`: palette 1, and each register's bytes in a row and its rows.
void DotProduct::configure_tile_registers() {
  std::array<uint8_t, 64> configuration = {1};
  auto shape = [&](int64_t number, int64_t rows) {
    configuration[16 + 2 * number] = kLanes * kWordBytes;
    configuration[48 + number] = rows;
  };
  for (int64_t vector = 0; vector < vectors_; ++vector) {
    shape(lanes_register(vector), kSlabWords);
    for (int64_t group = 0; group * dot_.rows < rows_; ++group) {
      const int64_t rows = std::min<int64_t>(dot_.rows, rows_ - group * dot_.rows);
      shape(rows_register(group), rows);
      shape(sums_register(group, vector), rows);
    }
  }
  llvm::Constant* bytes = llvm::ConstantDataArray::get(e_.getContext(), configuration);
  Reg stored = new llvm::GlobalVariable(*e_.GetInsertBlock()->getModule(), bytes->getType(), true,
                                        llvm::GlobalValue::PrivateLinkage, bytes);
  e_.CreateIntrinsic(llvm::Intrinsic::x86_ldtilecfg, {}, {stored});
}

void DotProduct::in_tile_registers(const Tile& tile) {
  auto move = [&](llvm::Intrinsic::ID id, int64_t number, Reg address, int64_t stride) {
    e_.CreateIntrinsic(id, {}, {e_.getInt8(number), address, e_.index(stride * kWordBytes)});
  };
  auto for_each_sum = [&](const std::function<void(int64_t, int64_t)>& visit) {
    for (int64_t group = 0; group * dot_.rows < rows_; ++group) {
      for (int64_t vector = 0; vector < vectors_; ++vector) visit(group, vector);
    }
  };
  auto move_sums = [&](llvm::Intrinsic::ID id) {
    for_each_sum([&](int64_t group, int64_t vector) {
      Reg address = at(tile.sums, group * dot_.rows * tile.row_stride + vector * kLanes);
      move(id, sums_register(group, vector), address, tile.row_stride);
    });
  };
  auto clear_sums = [&] {
    for_each_sum([&](int64_t group, int64_t vector) {
      e_.CreateIntrinsic(llvm::Intrinsic::x86_tilezero, {},
                         {e_.getInt8(sums_register(group, vector))});
    });
  };
  constexpr auto kLoad = llvm::Intrinsic::x86_tileloadd64;
  e_.when(tile.resumes, [&] { move_sums(kLoad); }, clear_sums);
  e_.loop(e_.index(0), tile.slabs, 1, [&](Reg slab) {
    Reg rows = at(tile.row_panel, e_.CreateMul(slab, e_.index(factors_[0].layout.slab_words)));
    Reg lanes = at(tile.lane_panel, e_.CreateMul(slab, e_.index(factors_[1].layout.slab_words)));
    for_each_sum([&](int64_t group, int64_t vector) {
      if (vector == 0)
        move(kLoad, rows_register(group), at(rows, group * kSquareWords), kSlabWords);
      if (group == 0) move(kLoad, lanes_register(vector), at(lanes, vector * kSquareWords), kLanes);
      e_.CreateIntrinsic(llvm::Intrinsic::x86_tdpbf16ps, {},
                         {e_.getInt8(sums_register(group, vector)),
                          e_.getInt8(rows_register(group)), e_.getInt8(lanes_register(vector))});
    });
  });
  move_sums(llvm::Intrinsic::x86_tilestored64);
}

}  // namespace tremula
