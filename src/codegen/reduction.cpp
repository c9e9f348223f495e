#include "codegen/reduction.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "codegen/arithmetic.h"
#include "codegen/skipping.h"
#include "schedule/packing.h"

namespace tremula {
namespace {

// Rows this many elements apart would share a few cache sets.
constexpr int64_t kCrowdedRow = 256;

}  // namespace

TileReduction::TileReduction(const KernelContext& context, const Schedule& schedule,
                             bool whole_block)
    : context_(context),
      e_(context.e),
      schedule_(schedule),
      lanes_are_reduced_(
          has(context.kernel.with_role(Kernel::AxisKind::Reduced), schedule.reducing.axis)),
      spill_strides_(context.kernel.rank()),
      slot_strides_(context.kernel.rank()) {
  std::vector<int> order = schedule.storing_order;
  std::ranges::stable_partition(order, [&](int axis) { return axis != schedule.storing.axis; });
  // The stack holds either the block or a strip as one array, or one tile after another.
  int64_t size = 1;
  const Dims waiting = schedule.stores_by_block && whole_block ? schedule.block : schedule.stored();
  for (int axis : std::views::reverse(order)) {
    spill_strides_[axis] = size;
    if (waiting[axis] > schedule.tile[axis]) slot_strides_[axis] = size * schedule.tile[axis];
    size *= waiting[axis];
    if (schedule.stores_by_block && size % kCrowdedRow == 0) size += kCrowdedRow / 16;
  }
  size = round_up(size, schedule.reducing.count);
  for (int axis : std::views::reverse(order)) {
    if (schedule.stores_by_block || !whole_block) break;
    slot_strides_[axis] = size;
    size *= ceil_div(schedule.block[axis], schedule.tile[axis]);
  }

  auto add = [&](int expr, DType dtype) {
    const int64_t elements = size + schedule.storing.count;  // the last load may overrun
    sums_.push_back({expr, dtype, e_.local_space(elements * size_of(arithmetic_type(dtype)))});
  };
  const std::vector<Expr>& exprs = context.kernel.exprs;
  for (int e = 0; e < std::ssize(exprs); ++e) {
    if (exprs[e].kind != Expr::Kind::Reduce) continue;
    add(e, exprs[exprs[e].arguments[0]].dtype);
    if (exprs[e].reducer == Reducer::ArgMax) add(e, DType::I32);
  }
}

/// In a product, the factor with fewer distinct values stays in registers, so its axes run fastest.
std::vector<Dims> TileReduction::tile_offsets() const {
  const Kernel& kernel = context_.kernel;
  Dims counts(kernel.rank(), 1);
  auto step = [&](int axis) {
    return axis == schedule_.reducing.axis ? schedule_.reducing.count : 1;
  };
  for (int axis : schedule_.kept_order) counts[axis] = ceil_div(sizes_[axis], step(axis));
  std::vector<Dims> offsets;
  for_each_index(counts, [&](Dims offset) {
    for (int axis : schedule_.kept_order) offset[axis] *= step(axis);
    offsets.push_back(offset);
  });
  const Expr& term = kernel.exprs[expr(sums_[0]).arguments[0]];
  if (term.arguments.empty()) return offsets;
  auto restricted = [&](int factor, Dims dims, int64_t elsewhere) {
    for (int a = 0; a < kernel.rank(); ++a) {
      if (!has(context_.dependencies.of(factor), a)) dims[a] = elsewhere;
    }
    return dims;
  };
  const int streamed = std::ranges::max(term.arguments, {},
                                        [&](int f) { return product(restricted(f, counts, 1)); });
  std::ranges::stable_sort(offsets, {},
                           [&](const Dims& offset) { return restricted(streamed, offset, 0); });
  return offsets;
}

Regs TileReduction::join(const Regs& a, const Regs& b) {
  Regs joined;
  for (size_t s = 0; s < sums_.size(); ++s) {
    const Reducer reducer = expr(sums_[s]).reducer;
    const DType dtype = sums_[s].dtype;
    auto apply = [&](Fn fn, Reg x, Reg y, DType to) { return emit_fn(e_, fn, {x, y}, dtype, to); };
    if (reducer != Reducer::ArgMax) {
      joined.push_back(apply(joining_fn(reducer), a[s], b[s], dtype));
      continue;
    }
    auto beats = [&](Reg x, Reg y) {
      Reg larger = apply(Fn::Lt, y, x, DType::Bool);
      return is_float(dtype)
                 ? e_.CreateOr(larger, e_.CreateAnd(e_.CreateFCmpUNO(x, x), e_.CreateFCmpORD(y, y)))
                 : larger;
    };
    Reg earlier =
        e_.CreateAnd(e_.CreateICmpSLT(b[s + 1], a[s + 1]), e_.CreateNot(beats(a[s], b[s])));
    Reg takes = e_.CreateOr(beats(b[s], a[s]), earlier);
    joined.push_back(e_.CreateSelect(takes, b[s], a[s]));
    ++s;
    joined.push_back(e_.CreateSelect(takes, b[s], a[s]));
  }
  return joined;
}

void TileReduction::look_ahead(const Regs& point, int steps) {
  Evaluator evaluator(context_, point);
  if (requests_) {
    Reg entry = e_.CreateGEP(e_.getPtrTy(), requests_, point[schedule_.reduced_order[0]]);
    e_.prefetch(e_.CreateLoad(e_.getPtrTy(), entry), 2);
  }
  for (const auto& [buffer, index, bytes] : context_.streams) {
    for (int64_t at = 0; at < bytes * steps; at += kLineBytes)
      evaluator.prefetch(buffer, DType::U8, index + at, 2);
  }
  for (const auto& [load, elements] : schedule_.lookaheads) {
    const Expr& factor = context_.kernel.exprs[load];
    const int64_t per_line = kLineBytes / size_of(factor.dtype);
    std::set<int64_t> lines;
    for (const Dims& offset : offsets_) {
      int64_t at = 0;
      for (int axis : schedule_.kept_order) at += offset[axis] * factor.index.coefficient(axis);
      lines.insert(at / per_line);
    }
    for (int64_t line : lines) {
      evaluator.prefetch(factor.buffer, factor.dtype, factor.index + (elements + line * per_line),
                         1);
    }
  }
}

/// Each accumulator's number and offset, once for each of the steps that are made at once. Those
/// come in the order of the sliding factor's addresses, so that each of its loads is soon done
/// with.
std::vector<std::pair<int64_t, Dims>> TileReduction::terms_in_order() const {
  const int axis =
      schedule_.reduced_order.empty() || lanes_are_reduced_ ? -1 : schedule_.reduced_order.back();
  const int64_t steps = axis < 0 ? 1 : schedule_.tile[axis];
  std::vector<std::pair<int64_t, Dims>> terms;
  for (int64_t number = 0; number < std::ssize(offsets_); ++number) {
    for (int64_t step = 0; step < steps; ++step) {
      terms.emplace_back(number, offsets_[number]);
      if (step) terms.back().second[axis] = step;
    }
  }
  if (steps == 1) return terms;
  const Kernel& kernel = context_.kernel;
  auto index_of = [&](int factor) -> const Index& {
    return kernel.exprs[load_behind(kernel, factor)].index;
  };
  const Index& sliding =
      index_of(std::ranges::max(kernel.exprs[expr(sums_[0]).arguments[0]].arguments, {},
                                [&](int factor) { return index_of(factor).terms().size(); }));
  std::ranges::stable_sort(terms, {}, [&](const auto& term) {
    int64_t distance = 0;
    for (int a = 0; a < kernel.rank(); ++a) distance += sliding.coefficient(a) * term.second[a];
    return distance;
  });
  return terms;
}

Regs TileReduction::add_terms(const Regs& point, Regs partial, int64_t lanes_in_use) {
  const auto [axis, lanes] = schedule_.reducing;
  Evaluator evaluator(context_, point, schedule_.reducing);
  for (const auto& [number, offset] : terms_in_order()) {
    auto own = partial.begin() + number * std::ssize(sums_);
    const int64_t in_use =
        lanes_are_reduced_ || axis < 0 ? lanes_in_use : sizes_[axis] - offset[axis];
    Reg mask = e_.first_lanes(e_.index(in_use), lanes);
    evaluator.move_to(offset, mask);
    const Regs old(own, own + std::ssize(sums_));
    const Expr& first = expr(sums_[0]);
    const Expr& term = context_.kernel.exprs[first.arguments[0]];
    Regs next;
    if (sums_.size() == 1 && first.reducer == Reducer::Sum && is_float(first.dtype) &&
        term.kind == Expr::Kind::Apply && term.fn == Fn::Mul) {
      Reg lhs = evaluator.vector(term.arguments[0]);
      next = {multiply_add(e_, lhs, evaluator.vector(term.arguments[1]), old[0])};
    } else {
      for (size_t s = 0; s < sums_.size(); ++s) {
        const bool is_position = s > 0 && sums_[s].expr == sums_[s - 1].expr;
        next.push_back(evaluator.vector(expr(sums_[s]).arguments[is_position]));
      }
      next = join(old, next);
    }
    for (size_t s = 0; s < next.size(); ++s)
      *own++ = mask && lanes_are_reduced_ ? e_.CreateSelect(mask, next[s], old[s]) : next[s];
  }
  return partial;
}

Regs TileReduction::loop_over(size_t depth, const Regs& point, Regs partial) {
  if (depth == schedule_.reduced_order.size()) {
    look_ahead(point, unroll_);
    for (int step = 0; step < unroll_; ++step) {
      Regs at = point;
      if (step) at[schedule_.reduced_order[0]] = e_.plus(at[schedule_.reduced_order[0]], step);
      partial = add_terms(at, std::move(partial), schedule_.reducing.count);
    }
    return partial;
  }
  const int axis = schedule_.reduced_order[depth];
  const int64_t extent = context_.kernel.axes[axis].extent;
  auto at = [&](Reg position) {
    Regs moved = point;
    moved[axis] = position;
    return moved;
  };
  if (has(schedule_.unrolled, axis)) {
    for (int64_t i = 0; i < extent; ++i) partial = level(depth + 1, at(e_.index(i)), partial);
    return partial;
  }
  const int64_t step = schedule_.tile[axis] * unroll_;
  const int64_t whole = extent / step * step;
  Reg begin = point[axis];
  Reg block_end = e_.plus(begin, schedule_.block[axis]);
  Reg end = extent % schedule_.block[axis] ? e_.smaller(block_end, e_.index(whole)) : block_end;
  if (schedule_.block[axis] == extent) end = e_.index(whole);
  auto unchanged = [&] { return partial; };
  auto full_steps = [&] {
    return loop_past_padding(
        context_, schedule_, point, axis, end, step, partial,
        [&](Reg i, Regs carried) { return level(depth + 1, at(i), std::move(carried)); });
  };
  if (whole == extent) return full_steps();
  // Only the lanes' axis can have a remainder. It is the innermost, and no guard depends on it.
  partial = e_.branch(e_.CreateICmpSLT(begin, end), full_steps, unchanged);
  return e_.branch(
      e_.CreateICmpSGE(block_end, e_.index(extent)),
      [&] { return add_terms(at(e_.index(whole)), partial, extent - whole); }, unchanged);
}

/// Tests the guards whose last axis was entered just now, then goes deeper.
Regs TileReduction::level(size_t depth, Regs point, Regs partial) {
  const std::vector<int>& order = schedule_.reduced_order;
  Evaluator evaluator(context_, point);
  Reg counts = e_.getTrue();
  for (int guard : context_.kernel.guards) {
    size_t decided = order.size();
    while (decided > 0 && !has(context_.dependencies.of(guard), order[decided - 1])) --decided;
    if (decided == depth) counts = e_.CreateAnd(evaluator.value(guard), counts);
  }
  return e_.branch(
      counts, [&] { return loop_over(depth, point, partial); }, [&] { return partial; });
}

/// Lane i of the result is the reduction of vector i. Each round joins neighbouring lanes and packs
/// two vectors into one.
Regs TileReduction::across_lanes(std::vector<Regs> vectors) {
  const int lanes = schedule_.reducing.count;
  std::vector<int> even(lanes);
  std::vector<int> odd(lanes);
  for (int i = 0; i < lanes; ++i) odd[i] = (even[i] = 2 * i) + 1;
  for (int width = lanes; width > 1; width /= 2) {
    std::vector<Regs> packed;
    for (size_t v = 0; v < vectors.size(); v += 2) {
      Regs evens;
      Regs odds;
      for (size_t s = 0; s < sums_.size(); ++s) {
        Reg second = vectors[std::min(v + 1, vectors.size() - 1)][s];
        evens.push_back(e_.CreateShuffleVector(vectors[v][s], second, even));
        odds.push_back(e_.CreateShuffleVector(vectors[v][s], second, odd));
      }
      packed.push_back(join(evens, odds));
    }
    vectors = std::move(packed);
  }
  return vectors[0];
}

Reg TileReduction::spill_address(const Sum& sum, Reg slot, Reg offset) {
  llvm::Type* element = e_.memory_type(arithmetic_type(sum.dtype));
  return e_.CreateGEP(element, e_.CreateGEP(element, sum.spill, slot), offset);
}

void TileReduction::spill(const Regs& values, const Dims& offsets, Reg slot, Reg resumes) {
  Regs addresses;
  for (int64_t offset : offsets) {
    for (const Sum& sum : sums_) addresses.push_back(spill_address(sum, slot, e_.index(offset)));
  }
  auto dtype_of = [&](size_t v) { return arithmetic_type(sums_[v % sums_.size()].dtype); };
  auto with_earlier = [&] {
    Regs joined;
    for (size_t first = 0; first < values.size(); first += sums_.size()) {
      Regs earlier;
      Regs own;
      for (size_t v = first; v < first + sums_.size(); ++v) {
        llvm::Type* type = e_.memory_type(dtype_of(v), schedule_.reducing.count);
        Reg stored = e_.CreateAlignedLoad(type, addresses[v], llvm::Align(1));
        earlier.push_back(e_.from_memory(stored, dtype_of(v)));
        own.push_back(values[v]);
      }
      std::ranges::copy(join(earlier, own), std::back_inserter(joined));
    }
    return joined;
  };
  // One branch serves the whole tile, where a select would become one for each vector.
  const Regs totals = resumes ? e_.branch(resumes, with_earlier, [&] { return values; }) : values;
  for (size_t v = 0; v < totals.size(); ++v)
    e_.CreateAlignedStore(e_.to_memory(totals[v], dtype_of(v)), addresses[v], llvm::Align(1));
}

void TileReduction::accumulate(const Regs& point, const Dims& sizes, Reg slot, Reg resumes) {
  const int lanes = schedule_.reducing.count;
  sizes_ = sizes;
  unroll_ = sizes == schedule_.tile ? schedule_.unroll : 1;  // edges are not worth the code
  offsets_ = tile_offsets();
  Regs identities;
  for (size_t s = 0; s < sums_.size(); ++s) {
    const bool is_position = s > 0 && sums_[s].expr == sums_[s - 1].expr;
    const Reducer reducer = is_position ? Reducer::Min : expr(sums_[s]).reducer;
    identities.push_back(e_.constant(identity(reducer, sums_[s].dtype), sums_[s].dtype, lanes));
  }
  Regs partial;
  for (size_t i = 0; i < offsets_.size(); ++i)
    partial.insert(partial.end(), identities.begin(), identities.end());
  partial = e_.branch(
      is_all_padding(context_, point, sizes), [&] { return partial; },
      [&] { return level(0, point, partial); });

  std::map<int64_t, std::vector<Regs>> to_pack;  // by the offset of the packed vector
  Regs spilled;
  Dims places;
  auto keep = [&](const Regs& values, int64_t at) {
    spilled.insert(spilled.end(), values.begin(), values.end());
    places.push_back(at);
  };
  auto own = partial.begin();
  for (const Dims& offset : offsets_) {
    const Regs values(own, own + std::ssize(sums_));
    own += std::ssize(sums_);
    const int64_t at =
        std::inner_product(offset.begin(), offset.end(), spill_strides_.begin(), int64_t{0});
    if (!lanes_are_reduced_) {
      keep(values, at);
      continue;
    }
    std::vector<Regs>& vectors = to_pack[at / lanes * lanes];
    vectors.resize(std::max<size_t>(vectors.size(), at % lanes + 1), identities);
    vectors[at % lanes] = values;
  }
  for (auto& [at, vectors] : to_pack) keep(across_lanes(std::move(vectors)), at);
  spill(spilled, places, slot, resumes);
}

void TileReduction::bind_results(Evaluator& evaluator, Reg slot, const Regs& within) {
  Reg offset = e_.index(0);
  for (int axis : schedule_.kept_order)
    offset = e_.CreateNSWAdd(e_.CreateNSWMul(within[axis], e_.index(spill_strides_[axis])), offset);
  // For ArgMax the position comes second, and so is what stays bound.
  for (const Sum& sum : sums_) {
    const DType dtype = arithmetic_type(sum.dtype);
    Reg stored = e_.CreateAlignedLoad(e_.memory_type(dtype, schedule_.storing.count),
                                      spill_address(sum, slot, offset), llvm::Align(1));
    evaluator.bind(sum.expr, e_.from_memory(stored, dtype));
  }
}

}  // namespace tremula
