#include "lower/fusion.h"

#include <algorithm>
#include <ranges>

namespace tremula {
namespace {

constexpr size_t kMaxMembers = 16;
constexpr int kMaxCost = 2000;     // LLVM's time grows faster than a kernel's length
constexpr int kMaxQuotients = 32;  // each reshape between two members can double them
// Up to this size, a strided store costs less than a kernel of its own.
constexpr int64_t kSmall = 256;

bool is_hero(const Member& member) {
  const Op op = member.value->op;
  return member.defines && (op == Op::Reduce || op == Op::Contract || op == Op::Scatter);
}

bool is_send(const Fusion::Unit& unit) {
  const Step& step = unit.step;
  return step.kind == Step::Kind::HostCall && step.operands == std::ssize(step.buffers);
}

/// Carries a group's indices forward, from its members to a value that is computed from them.
class Follower {
 public:
  Follower(const Group& group, const Storage& storage) : storage_(storage) {
    for (const Member& member : group) {
      if (member.defines) known_[member.value] = member.index;
    }
  }

  /// Empty if the value needs no member.
  std::optional<Indices> index_of(Value value) {
    if (auto found = known_.find(value); found != known_.end()) return found->second;
    return known_[value] = storage_.stored.contains(value) ? std::nullopt : from_operands(value);
  }

  std::optional<Indices> from_operands(Value node) {
    std::optional<Indices> agreed;
    for (Value operand : node->operands) {
      std::optional<Indices> index = index_of(operand);
      if (!index) continue;
      mixes |= agreed && agreed != index;
      agreed = index;
    }
    if (!agreed || node->op == Op::Elementwise) return agreed;
    if (node->op == Op::Reshape)
      return reshaped(*agreed, node->operands[0]->shape(), node->shape());
    mixes |= node->op != Op::Transpose;
    if (mixes) return std::nullopt;
    Indices moved;
    for (int64_t axis : node->attrs.axes) moved.push_back((*agreed)[axis]);
    return moved;
  }

  bool mixes = false;  // some element needs other elements of a member than its own

 private:
  const Storage& storage_;
  std::unordered_map<Value, std::optional<Indices>> known_;
};

}  // namespace

Fusion::Leaves Fusion::leaves_of(const Member& member) const {
  if (member.source) return {{member.source->buffer}};
  Leaves leaves;
  std::vector<Value> pending = member.defines ? member.value->operands : std::vector{member.value};
  const int64_t full_size = pending.empty() ? 0 : pending.back()->type.elements();
  std::unordered_set<Value> seen;
  while (!pending.empty()) {
    Value value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (!storage_.stored.contains(value)) {
      pending.insert(pending.end(), value->operands.begin(), value->operands.end());
      if (value->op == Op::Elementwise) leaves.cost += definition(value->attrs.fn).cost;
      continue;
    }
    const int buffer = storage_.places.at(value).buffer;
    leaves.buffers.insert(buffer);
    if (2 * value->type.elements() >= full_size) leaves.streams.insert(buffer);
  }
  return leaves;
}

std::set<int> Fusion::writers_of(const std::set<int>& buffers) const {
  std::set<int> units;
  for (int buffer : buffers) {
    if (auto found = writers_.find(buffer); found != writers_.end())
      units.insert(found->second.begin(), found->second.end());
  }
  return units;
}

bool Fusion::reaches(int from, const std::set<int>& targets) const {
  if (targets.size() == targets.count(from)) return false;
  std::vector<bool> seen(units_.size());
  for (std::vector pending = {from}; !pending.empty();) {
    const int unit = pending.back();
    pending.pop_back();
    for (int next : units_[unit].after) {
      if (targets.contains(next)) return true;
      if (!seen[next]) pending.push_back(next);
      seen[next] = true;
    }
  }
  return false;
}

void Fusion::order(int first, int second) {
  if (first == second) return;
  units_[first].after.insert(second);
  units_[second].before.insert(first);
}

void Fusion::join(int unit, Member member, const Leaves& leaves) {
  for (int buffer : leaves.buffers) {
    auto defines = [&](const Member& m) { return m.defines && m.place.buffer == buffer; };
    if (!member.source && std::ranges::any_of(units_[unit].group, defines)) continue;
    units_[unit].reads.insert(buffer);
    readers_[buffer].insert(unit);
  }
  for (int writer : writers_of(leaves.buffers)) order(writer, unit);
  units_[unit].cost += leaves.cost;
  units_[unit].group.push_back(std::move(member));
}

int Fusion::open_unit(Member member, const Leaves& leaves) {
  const int unit = static_cast<int>(units_.size());
  units_.push_back({.number = unit, .leg = leg});
  member.index = axes_of(member.value->shape());
  join(unit, std::move(member), leaves);
  return unit;
}

bool Fusion::can_join(int unit, const Member& member, const Leaves& leaves) const {
  const Group& group = units_[unit].group;
  // The kernel cannot read back what it copies to another buffer.
  auto is_read_back = [&](const Member& m) {
    return !m.defines && leaves.buffers.contains(m.place.buffer);
  };
  if (units_[unit].leg < leg || group.size() >= kMaxMembers ||
      (leaves.cost && units_[unit].cost + leaves.cost > kMaxCost) ||
      std::ranges::any_of(group, is_read_back))
    return false;
  const Index address = member.place.address(member.index);
  int levels = 0;
  address.for_each_level([&](const Index&, int64_t) { ++levels; });
  const bool same_layout = address.coefficient(minor_axis(group)) == 1;
  return (same_layout || member.value->type.elements() <= kSmall) && levels <= kMaxQuotients &&
         !reaches(unit, writers_of(leaves.buffers));
}

std::optional<int> Fusion::producer_to_join(Member& member, const Leaves& leaves) const {
  if (is_hero(member)) return std::nullopt;
  const std::set<int> producers = writers_of(leaves.buffers);
  for (int unit : std::views::reverse(producers)) {
    const Group& group = units_[unit].group;
    if (group.empty() || scatters(group.front().value)) continue;
    Follower follower(group, storage_);
    std::optional<Indices> index =
        member.defines ? follower.from_operands(member.value) : follower.index_of(member.value);
    if (!index || follower.mixes) continue;
    member.index = std::move(*index);
    if (can_join(unit, member, leaves)) return unit;
  }
  return std::nullopt;
}

std::optional<int> Fusion::sibling_to_join(Member& member, const Leaves& leaves) const {
  Value node = member.value;
  if (!member.defines || (node->op != Op::Elementwise && node->op != Op::Reduce))
    return std::nullopt;
  const std::set<int> producers = writers_of(leaves.buffers);
  member.index = axes_of(node->shape());
  for (int buffer : leaves.streams) {
    if (!readers_.contains(buffer)) continue;
    const int unit = *readers_.at(buffer).rbegin();
    if (units_[unit].group.empty() || producers.contains(unit)) continue;
    const Member& first = units_[unit].group.front();
    const bool alike = first.defines && first.value->op == node->op &&
                       first.value->attrs.axes == node->attrs.axes &&
                       first.value->operands[0]->shape() == node->operands[0]->shape();
    if (alike && can_join(unit, member, leaves)) return unit;
  }
  return std::nullopt;
}

void Fusion::add(Member member) {
  const Leaves leaves = leaves_of(member);
  const int buffer = member.place.buffer;
  // A scatter works on the copy of its operand that is already in its buffer.
  const bool updates = member.defines && scatters(member.value);
  std::optional<int> unit = producer_to_join(member, leaves);
  if (!unit) unit = sibling_to_join(member, leaves);
  if (unit) {
    join(*unit, std::move(member), leaves);
  } else {
    unit = open_unit(std::move(member), leaves);
  }
  if (updates) std::ranges::for_each(writers_[buffer], [&](int writer) { order(writer, *unit); });
  writers_[buffer].insert(*unit);
}

void Fusion::add_step(Step step, const std::set<int>& reads, const std::vector<int>& writes,
                      bool has_effect) {
  const int unit = static_cast<int>(units_.size());
  units_.push_back({.step = std::move(step), .reads = reads, .number = unit, .leg = leg});
  for (int writer : writers_of(reads)) order(writer, unit);
  for (int writer : writers_of({writes.begin(), writes.end()})) order(writer, unit);
  for (int buffer : reads) readers_[buffer].insert(unit);
  for (int buffer : writes) writers_[buffer].insert(unit);
  if (!has_effect) return;
  if (last_effect_ >= 0) order(last_effect_, unit);
  last_effect_ = unit;
}

bool Fusion::reads_only_own_element(int unit, const Member& member) const {
  if (!units_[unit].reads.contains(member.place.buffer)) return true;
  const Kernel kernel = build_kernel(units_[unit].group, storage_, [](int) { return true; });
  const Index address = member.place.address(member.index);
  return std::ranges::all_of(kernel.exprs, [&](const Expr& expr) {
    return expr.kind != Expr::Kind::Load || expr.buffer != member.place.buffer ||
           expr.index == address;
  });
}

void Fusion::commit(Member member, const std::function<Place()>& spare, bool after_effects) {
  const Op source = view_source(member.value)->op;
  if (source == Op::Read || source == Op::Carry) {  // which may itself be overwritten
    member.source = spare();
    add({.value = member.value, .place = *member.source});
  }
  late_commits_.emplace_back(std::move(member), after_effects);
}

void Fusion::place_commits() {
  for (auto& [member, after_effects] : late_commits_) {
    const Leaves leaves = leaves_of(member);
    std::set<int> blockers;
    if (readers_.contains(member.place.buffer)) blockers = readers_.at(member.place.buffer);
    if (after_effects && last_effect_ >= 0) blockers.insert(last_effect_);
    std::optional<int> unit = member.source ? std::nullopt : producer_to_join(member, leaves);
    if (unit && !reaches(*unit, blockers) && reads_only_own_element(*unit, member)) {
      join(*unit, member, leaves);
    } else {
      unit = open_unit(member, leaves);
    }
    for (int blocker : blockers) order(blocker, *unit);
  }
}

/// The bytes that running the unit now would free, less those that it would take.
int64_t Fusion::memory_gain(int unit, const std::vector<bool>& done) const {
  int64_t gain = 0;
  for (int buffer : units_[unit].reads) {
    if (buffers_[buffer].kind != Buffer::Kind::Temporary || !writers_.contains(buffer)) continue;
    const bool is_last =
        std::ranges::all_of(readers_.at(buffer), [&](int u) { return u == unit || done[u]; });
    // A small result is worth its room, if it brings the end of a large operand nearer.
    gain += buffers_[buffer].bytes() / (is_last ? 1 : 16);
  }
  for (const Member& member : units_[unit].group) {
    const int buffer = member.place.buffer;
    if (buffers_[buffer].kind == Buffer::Kind::Temporary && readers_.contains(buffer) &&
        writers_.contains(buffer)) {
      gain -= buffers_[buffer].bytes();
    }
  }
  return gain;
}

std::vector<Fusion::Unit> Fusion::in_order() {
  place_commits();
  std::vector<int> order;
  std::vector<bool> done(units_.size());
  auto first_awaited = [&](int unit) {
    const std::set<int>& before = units_[unit].before;
    const auto found = std::ranges::find_if(before, [&](int u) { return !done[u]; });
    return found == before.end() ? -1 : *found;
  };
  // What frees memory goes first: so a weight's gradient follows its layer's backward pass at once.
  // It overtakes no send, since other processes wait for those.
  auto next_send = std::ranges::find_if(units_, is_send);
  auto run = [&](int start) {
    for (std::vector pending = {start}; !pending.empty();) {
      const int unit = pending.back();
      pending.pop_back();
      if (done[unit] || first_awaited(unit) >= 0) continue;
      if (unit != start && (units_[unit].group.empty() || units_.begin() + unit > next_send ||
                            memory_gain(unit, done) <= 0)) {
        continue;
      }
      done[unit] = true;
      if (units_.begin() + unit == next_send)
        next_send = std::find_if(next_send + 1, units_.end(), is_send);
      order.push_back(unit);
      pending.insert(pending.end(), units_[unit].after.rbegin(), units_[unit].after.rend());
      for (int buffer : units_[unit].reads) {
        if (readers_[buffer].size() <= kMaxMembers)
          pending.insert(pending.end(), readers_[buffer].begin(), readers_[buffer].end());
      }
    }
  };
  // Otherwise each unit runs as early as the program had it, and pulls forward what it waits for.
  for (int next = 0; next < std::ssize(units_); ++next) {
    for (std::vector pending = {next}; !pending.empty();) {
      if (const int awaited = first_awaited(pending.back()); awaited >= 0) {
        pending.push_back(awaited);
        continue;
      }
      run(pending.back());
      pending.pop_back();
    }
  }
  std::vector<Unit> ordered;
  for (int unit : order) ordered.push_back(std::move(units_[unit]));
  return ordered;
}

}  // namespace tremula
