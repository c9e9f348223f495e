#include "lower/lower.h"

#include <algorithm>
#include <ranges>

#include "ir/ops.h"
#include "lower/commits.h"
#include "lower/in_place.h"
#include "lower/kernel_memo.h"
#include "lower/segments.h"
#include "lower/stored.h"

namespace tremula {
namespace {

using BufferKind = Buffer::Kind;

// A contraction walks down columns. With rows this far apart, they would share a few cache sets.
constexpr int64_t kCrowdedRowBytes = 512;

Dims strides_for(const Type& type, int64_t minor, bool spread_rows) {
  Dims order = sequence(type.rank());
  if (minor >= 0) std::rotate(order.begin() + minor, order.begin() + minor + 1, order.end());
  Dims strides(order.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= type.shape[*axis];
    if (spread_rows && strides[*axis] == 1 &&
        stride * size_of(type.dtype) % kCrowdedRowBytes == 0) {
      stride += kLineBytes / size_of(type.dtype);
    }
  }
  return strides;
}

/// Without the taps that the kernel skips.
double flops_of(const Node& contraction) {
  const Dims extents = label_extents(contraction);
  double flops = 2 * terms_of(contraction);
  for (int t = 0; t < 3; ++t) {
    const Dims& shape = t < 2 ? contraction.operands[t]->shape() : contraction.shape();
    for (size_t a = 0; a < shape.size(); ++a) {
      const Subscript& s = contraction.attrs.subscripts[t][a];
      if (s.is_window()) flops *= share_inside(s, extents, shape[a]);
    }
  }
  return flops;
}

/// Whether it only puts a border around an operand that is computed here.
bool only_frames(const Node& pad) {
  const Dims& inner = pad.operands[0]->shape();
  for (int a = 0; a < pad.rank(); ++a) {
    const int64_t before = pad.attrs.offsets[a];
    if (pad.attrs.steps[a] != 1 || before < 0 || before + inner[a] > pad.shape()[a]) return false;
  }
  return view_source(pad.operands[0])->op != Op::Read;
}

/// The results of inner loops that take a carry from this loop and give it back, with nothing else
/// looking at either. Copying such in and out would cost as much as a weight update.
std::set<Value> handed_on(const Block& body) {
  std::unordered_map<Value, int> uses;
  for (const auto& node : body.nodes) {
    if (node->op == Op::Exit) return {};  // which needs the old carries
    for (Value operand : node->operands) ++uses[operand];
    if (!node->body) continue;
    walk(*node->body, [&](Value inner) {
      for (Value operand : inner->operands) ++uses[operand];
      if (inner->body) std::ranges::for_each(inner->body->results, [&](Value v) { ++uses[v]; });
    });
    for (Value result : node->body->results) ++uses[result];
  }
  for (Value result : body.results) ++uses[result];
  std::set<Value> found;
  for (const auto& node : body.nodes) {
    if (node->op != Op::Result || !node->operands[0]->body || node->operands[0]->attrs.in_flight)
      continue;
    const std::vector<Value>& initial = node->operands[0]->operands;
    Value carry = node->attrs.id < std::ssize(initial) ? initial[node->attrs.id] : nullptr;
    const bool is_own =
        std::ranges::any_of(body.nodes, [&](auto& own) { return own.get() == carry; });
    if (is_own && carry->op == Op::Carry && uses[carry] == 1 && uses[node.get()] == 1 &&
        body.results[carry->attrs.id] == node.get()) {
      found.insert(node.get());
    }
  }
  return found;
}

/// Adds the kernel's buffers to its command's, and refers to them by their places there. A repair
/// gets places of its own, since a packed copy may later take the place of a factor.
void localize_buffers(Kernel& kernel, std::vector<int32_t>& buffers) {
  const int64_t first = std::ssize(buffers);
  auto localize = [&](int& buffer) {
    const int64_t number =
        std::find(buffers.begin() + first, buffers.end(), buffer) - buffers.begin();
    if (number == std::ssize(buffers)) buffers.push_back(buffer);
    buffer = static_cast<int>(number);
  };
  for (Expr& expr : kernel.exprs) {
    if (expr.kind == Expr::Kind::Load) localize(expr.buffer);
  }
  for (TermMask& mask : kernel.masks) localize(mask.buffer);
  for (Store& store : kernel.stores) localize(store.buffer);
  for (Expr& expr : kernel.exprs) {
    if (!expr.repair) continue;
    auto repair = std::make_shared<Kernel>(*expr.repair);
    localize_buffers(*repair, buffers);
    expr.repair = std::move(repair);
  }
}

class Lowering {
 public:
  Lowering(const Program& program, const Target& target) : target_(target), in_place_(program) {
    plan_.variables = program.variables;
    plan_.threads = target.threads;
    storage_.stored = choose_stored(program, in_place_.early_readers);
    walk(program.main, [&](Value node) {
      if (node->op == Op::Result) results_[{node->operands[0], node->attrs.id}] = node;
      if (node->op != Op::Contract) return;
      for (Value operand : node->operands) contracted_.insert(view_source(operand));
    });
    std::vector<Member> outputs;
    for (Value result : program.main.results) {
      outputs.push_back({result, dense(result->type, BufferKind::Output, std::ssize(outputs))});
      offer_output(outputs.back());
    }
    plan_.commands =
        lower_block(program.main, {.yielded = outputs, .threads = target.threads}).commands;
  }

  Plan take() { return std::move(plan_); }

 private:
  /// What a block's loop, or the caller, asks of it.
  struct Frame {
    std::vector<Member> yielded;
    std::vector<Member> carried;
    std::set<Value> handed_on;  // results of inner loops that work in this loop's carries
    Index counter;
    int depth = 0;
    int threads = 1;
    bool in_parallel_loop = false;
    const Segments* segments = nullptr;
  };

  struct LoweredBlock {
    std::vector<Command> commands;
    std::set<int> reads;
    std::vector<Command::Segment> segments;
  };

  Place allocate(Buffer buffer) {
    plan_.buffers.push_back(std::move(buffer));
    return {static_cast<int>(plan_.buffers.size()) - 1, plan_.buffers.back().strides};
  }

  Place dense(const Type& type, BufferKind kind = BufferKind::Temporary, int64_t number = 0) {
    return allocate({kind, type, row_major_strides(type.shape), number});
  }

  Place laid_out(Value node, BufferKind kind = BufferKind::Temporary) {
    if (const auto output = outputs_.find(node); output != outputs_.end()) return output->second;
    return allocate({kind, node->type,
                     strides_for(node->type, node->attrs.minor, contracted_.contains(node)),
                     node->attrs.id});
  }

  /// A result that is put together from parts can be put together in its output, and needs no copy.
  void offer_output(const Member& output) {
    Value first = output.value;
    while (in_place_.overwrites.contains(first)) first = first->operands[0];
    const bool has_parts = first->op == Op::Concat || changes_part(first) || scatters(first);
    if (has_parts && output.place.strides ==
                         strides_for(first->type, first->attrs.minor, contracted_.contains(first)))
      outputs_.try_emplace(first, output.place);
  }

  Place variable(Value read_or_write) {
    auto [entry, is_new] = variables_.try_emplace(read_or_write->attrs.id);
    if (is_new) {
      const Variable& declared = plan_.variables[entry->first];
      entry->second = read_or_write->op == Op::Read && !declared.is_bound
                          ? laid_out(read_or_write, BufferKind::Variable)
                          : dense(declared.type, BufferKind::Variable, entry->first);
    }
    return entry->second;
  }

  LoweredBlock lower_block(const Block& block, const Frame& frame) {
    Fusion fusion(storage_);
    for (bool is_late : {false, true}) {
      if (is_late && in_place_.late.empty()) break;
      for (const auto& node : block.nodes) {
        fusion.segment = frame.segments ? frame.segments->of(node.get()) : 0;
        if (in_place_.late.contains(node.get()) == is_late) lower_node(node.get(), frame, fusion);
      }
    }
    fusion.segment = 0;
    for (const Member& member : frame.yielded) {
      const auto own = storage_.places.find(member.value);
      if (own == storage_.places.end() || own->second.buffer != member.place.buffer)
        fusion.add(member);
    }
    Commits commits(fusion, storage_);
    auto commit = [&](const Member& member, bool after_effects) {
      const bool is_there = in_place_.overwrites.contains(member.value) &&
                            storage_.places.at(member.value).buffer == member.place.buffer;
      if (!is_there) commits.add(member, [&] { return dense(member.value->type); }, after_effects);
    };
    // After a failure nobody sees a carry, so it need not wait for a later stage's checks.
    for (const Member& member : frame.carried) {
      if (!frame.handed_on.contains(member.value)) commit(member, !frame.segments);
    }
    for (const auto& node : block.nodes) {
      if (node->op == Op::Write) commit({node->operands[0], variable(node.get())}, true);
    }
    commits.place();

    std::vector<Unit> units = in_order(std::move(fusion.graph), plan_.buffers);
    LoweredBlock lowered;
    if (frame.segments) lowered.segments = frame.segments->arrange(units);
    for (const Unit& unit : units) lowered.reads.insert(unit.reads.begin(), unit.reads.end());
    for (Unit& unit : units) {
      if (!unit.group.empty()) unit.command = kernel_command(unit.group, lowered.reads, frame);
      if (unit.command.kind == Command::Kind::Kernel && unit.command.buffers.empty())
        continue;  // fed an unused result
      lowered.commands.push_back(std::move(unit.command));
      for (Command::Segment& segment : lowered.segments | std::views::drop(unit.segment))
        ++segment.end;
    }
    return lowered;
  }

  void lower_node(Value node, const Frame& frame, Fusion& fusion) {
    if (node->op == Op::Counter) storage_.counters[node] = frame.counter;
    if (node->op == Op::Loop) return lower_loop(node, frame, fusion);
    if (node->op == Op::HostCall || node->op == Op::Check || node->op == Op::Exit ||
        definition(node->op).is_routine) {
      return lower_call(node, frame, fusion);
    }
    if (!storage_.stored.contains(node) || node->op == Op::Result) return;
    if (changes_part(node) || scatters(node)) return lower_change(node, fusion);
    Place& place = storage_.places[node];
    switch (node->op) {
      case Op::Input: place = dense(node->type, BufferKind::Input, node->attrs.id); return;
      case Op::Read: place = variable(node); return;
      case Op::Carry: place = frame.carried[node->attrs.id].place; return;
      case Op::Constant:
        place = dense(node->type, BufferKind::Constant);
        plan_.buffers.back().constant = node->attrs.literal;
        return;
      default: place = laid_out(node);
    }
    if (node->op == Op::Concat) {
      Place rest = place;
      for (Value part : node->operands) {
        fusion.add({part, rest});
        rest.base = rest.base + part->shape()[node->axis()] * place.strides[node->axis()];
      }
      return;
    }
    if (node->op == Op::Pad && only_frames(*node)) return lower_frame(node, fusion);
    fusion.add({node, place, true});
  }

  void lower_change(Value node, Fusion& fusion) {
    Value old = changes_part(node) ? node->operands[0] : filled(node->type);
    const bool overwrites = in_place_.overwrites.contains(node);
    Place place = overwrites ? storage_.places.at(old) : laid_out(node);
    storage_.places[node] = place;
    if (!overwrites) fusion.add({old, place});
    const bool after_effects = overwrites && !changes_part(old);
    if (node->op != Op::Update) return fusion.overwrite({node, place, true}, after_effects);
    for (int a = 0; a < node->rank(); ++a) {
      place.base = place.base + node->attrs.offsets[a] * place.strides[a];
      place.strides[a] *= node->attrs.steps[a];
    }
    fusion.overwrite({node->operands[1], place}, after_effects);
  }

  /// The buffer that has the value's elements in row-major order already, if any.
  std::optional<int> dense_buffer_of(Value value) const {
    while (value->op == Op::Reshape) value = value->operands[0];
    if (!storage_.stored.contains(value)) return std::nullopt;
    const Place& place = storage_.places.at(value);
    const Indices index = axes_of(value->shape());
    if (place.address(index) != dot(index, row_major_strides(value->shape()))) return std::nullopt;
    return place.buffer;
  }

  /// The operand is copied into the middle, which can join the kernel that makes it.
  void lower_frame(Value pad, Fusion& fusion) {
    const Dims& inner = pad->operands[0]->shape();
    Place rest = storage_.places.at(pad);
    Dims shape = pad->shape();
    auto fill = [&](const Dims& part, const Place& place) {
      fusion.add({filled({pad->dtype(), part}, pad->attrs.scalar), place});
    };
    for (int a = 0; a < pad->rank(); ++a) {
      const int64_t before = pad->attrs.offsets[a];
      const int64_t after = shape[a] - before - inner[a];
      const int64_t to_the_end = (before + inner[a]) * rest.strides[a];
      shape[a] = before;
      if (before && before == after)
        fill(prepend(2, shape), {rest.buffer, prepend(to_the_end, rest.strides), rest.base});
      if (before && before != after) fill(shape, rest);
      shape[a] = after;
      if (after && before != after)
        fill(shape, {rest.buffer, rest.strides, rest.base + to_the_end});
      shape[a] = inner[a];
      rest.base = rest.base + before * rest.strides[a];
    }
    fusion.add({pad->operands[0], rest});
  }

  /// Code that was not generated here works on dense row-major buffers.
  void lower_call(Value node, const Frame& frame, Fusion& fusion) {
    Command command{.kind = Command::Kind::HostCall,
                    .number = node->attrs.id,
                    .operands = std::ssize(node->operands),
                    .name = std::string(name_of(*node)),
                    .origin = node->origin};
    const bool is_routine = node->op != Op::HostCall && node->op != Op::Exit;
    for (Value operand : node->operands) {
      if (const auto buffer = dense_buffer_of(operand); buffer && is_routine) {
        command.buffers.push_back(*buffer);
        continue;
      }
      const Place place = dense(operand->type);
      fusion.add({operand, place});
      command.buffers.push_back(place.buffer);
    }
    const std::set<int> reads(command.buffers.begin(), command.buffers.end());
    std::vector<int> writes;
    for (const Type& type : node->attrs.results) {
      const Place place = dense(type);
      if (Value result = results_[{node, writes.size()}]) storage_.places[result] = place;
      writes.push_back(place.buffer);
    }
    if (node->op == Op::Exit) {
      command.kind = Command::Kind::Exit;
    } else if (is_routine) {
      command.kind = Command::Kind::Routine;
      command.routine = routine_for(*node, frame.threads);
      if (node->op != Op::Check)
        writes.push_back((storage_.places[node] = dense(node->type)).buffer);
      if (command.routine.scratch_bytes)
        writes.push_back(dense({DType::U8, {command.routine.scratch_bytes}}).buffer);
    }
    command.buffers.insert(command.buffers.end(), writes.begin(), writes.end());
    fusion.add_command(std::move(command), reads, writes, has_effect(node));
  }

  Value filled(const Type& type, Scalar value = {}) {
    auto make = [&](Node node) {
      return made_.nodes.emplace_back(std::make_unique<Node>(std::move(node))).get();
    };
    return make(
        {Op::Broadcast, type, {make({Op::Constant, {type.dtype, {}}, {}, {.scalar = value}})}});
  }

  void lower_loop(Value loop, const Frame& outer, Fusion& fusion) {
    const Attrs& attrs = loop->attrs;
    const int slot = 2 * outer.depth;
    plan_.counters = std::max<int64_t>(plan_.counters, slot + 2);
    Frame frame{.counter = Index::of(Index::Atom::Kind::Counter, slot, attrs.limit),
                .depth = outer.depth + 1,
                .threads = attrs.workers ? 1 : outer.threads,
                .in_parallel_loop = outer.in_parallel_loop || attrs.workers || attrs.in_flight};
    if (!attrs.in_flight) frame.handed_on = handed_on(*loop->body);
    std::optional<Segments> segments;
    if (attrs.in_flight) {
      frame.segments = &segments.emplace(*loop->body, outer.threads);
      frame.threads = segments->threads_per_group();
    }
    // Any thread may come to help with a parallel loop.
    plan_.private_copies = std::max<int64_t>(
        {plan_.private_copies, attrs.workers ? target_.threads : 1, attrs.in_flight});
    require(!outer.in_parallel_loop || !(attrs.workers || attrs.in_flight),
            "parallel loops cannot nest");
    std::vector<int> writes;
    for (size_t i = 0; i < attrs.yields.size(); ++i) {
      Value result = results_[{loop, i}];
      Value yielded = loop->body->results[i];
      const Yield yield = attrs.yields[i];
      if (!result && yield != Yield::Carry) continue;
      const bool in_place = outer.handed_on.contains(result);
      Place place = in_place ? outer.carried[loop->operands[i]->attrs.id].place
                    : result ? laid_out(result)
                             : dense(yielded->type);
      if (result) storage_.places[result] = place;
      writes.push_back(place.buffer);
      plan_.buffers[place.buffer].accumulates = yield == Yield::Sum;
      if (yield == Yield::Carry && !in_place) fusion.add({loop->operands[i], place});
      if (yield == Yield::Sum) fusion.add({filled(result->type), place});
      if (yield == Yield::Stack)
        place.base = frame.counter * (yielded->shape()[0] * place.strides[0]);
      if (yield == Yield::Sum && attrs.workers) {
        place.base =
            Index::of(Index::Atom::Kind::Counter, slot + 1, attrs.workers) * place.strides[0];
        place.strides.erase(place.strides.begin());
      }
      (yield == Yield::Carry ? frame.carried : frame.yielded)
          .push_back({.value = yielded,
                      .place = place,
                      .joining = yield == Yield::Sum ? Reducer::Sum : Reducer::Replace});
    }
    LoweredBlock body = lower_block(*loop->body, frame);
    Command::Sharing sharing;
    if (attrs.workers) {
      const bool sums = std::ranges::count(attrs.yields, Yield::Sum) > 0;
      sharing = {.tasks = sums ? attrs.workers : attrs.limit,
                 .threads = static_cast<int>(std::min<int64_t>(attrs.workers, target_.threads))};
    }
    fusion.add_command({.kind = Command::Kind::Loop,
                        .number = slot,
                        .iterations = attrs.limit,
                        .workers = attrs.workers,
                        .body = std::move(body.commands),
                        .sharing = sharing,
                        .segments = std::move(body.segments),
                        .in_flight = attrs.in_flight,
                        .name = "loop",
                        .origin = loop->origin},
                       body.reads, writes, has_effect(loop));
  }

  Command kernel_command(const Group& group, const std::set<int>& read, const Frame& frame) {
    auto is_read = [&](int buffer) { return read.contains(buffer); };
    auto [kernel, buffers] = kernels_.get(group, is_read, [&] {
      BoundKernel made{build_kernel(group, storage_, is_read)};
      if (made.kernel.stores.empty()) return made;
      normalize(made.kernel, minor_axis(group), target_.lanes());
      localize_buffers(made.kernel, made.buffers);
      return made;
    });
    if (kernel.stores.empty()) return {};
    Value first = group.front().value;
    Command command{.name = cat(group.front().defines ? name_of(*first) : "copy", ' ', first->type),
                    .origin = first->origin};
    if (group.front().defines && first->op == Op::Contract) command.flops = flops_of(*first);
    command.buffers = std::move(buffers);

    command.number = std::ssize(plan_.kernels);
    plan_.kernels.push_back({std::move(kernel), {.threads = frame.threads}});
    return command;
  }

  const Target& target_;
  InPlace in_place_;
  Plan plan_;
  Storage storage_;
  KernelMemo kernels_{storage_};
  Block made_;
  std::unordered_set<Value> contracted_;
  std::map<std::pair<Value, size_t>, Value> results_;  // null if unused
  std::map<int64_t, Place> variables_;
  std::unordered_map<Value, Place> outputs_;  // of the values that are made in them
};

}  // namespace

Plan lower(const Program& program, const Target& target) {
  return Lowering(program, target).take();
}

}  // namespace tremula
