#include "lower/fusion.h"

#include <algorithm>
#include <ranges>

#include "ir/ops.h"
#include "ir/remarks.h"
#include "lower/factor_masks.h"

namespace tremula {
namespace {

constexpr size_t kMaxMembers = 16;
constexpr int kMaxCost = 2000;     // LLVM's time grows faster than a kernel's length
constexpr int kMaxQuotients = 32;  // each reshape between two members can double them
// Up to this size, a strided store costs less than a kernel of its own.
constexpr int64_t kSmall = 256;
constexpr int64_t kShortRow = 16;

bool is_anchor(const Member& member) {
  const Op op = member.value->op;
  return member.defines && (op == Op::Reduce || op == Op::Contract || op == Op::Scatter);
}

/// Whether it transposes into rows that fill only a part of a vector, as a filter's taps do.
bool copies_to_short_rows(const Member& member, const Storage& storage) {
  Value copy = member.value;
  if (!member.defines || !copy->is(Fn::Copy) || copy->type.elements() <= kSmall) return false;
  const auto source = storage.places.find(copy->operands[0]);
  for (int a = 0; a < copy->rank() && source != storage.places.end(); ++a) {
    if (source->second.strides[a] == 1 && copy->shape()[a] > 1)
      return member.place.strides[a] > 1 && member.place.strides[a] < kShortRow;
  }
  return false;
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
    if (node->op == Op::Repair) return index_of(node->operands[2]);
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
  // A scatter finds its first operand in its own buffer.
  if (member.defines && member.value->op == Op::Scatter) pending.erase(pending.begin());
  const int64_t full_size = pending.empty() ? 0 : pending.back()->type.elements();
  ValueSet seen;
  while (!pending.empty()) {
    Value value = pending.back();
    pending.pop_back();
    if (!seen.insert(value)) continue;
    if (!storage_.stored.contains(value)) {
      pending.insert(pending.end(), value->operands.begin(), value->operands.end());
      if (value->op == Op::Elementwise) leaves.cost += definition(value->attrs.fn).cost;
      continue;
    }
    const int buffer = storage_.places.at(value).buffer;
    leaves.buffers.insert(buffer);
    if (2 * value->type.elements() >= full_size) leaves.streams.insert(buffer);
  }
  if (!member.defines) return leaves;
  for (const FactorMask& mask : factor_masks(*member.value, storage_.stored))
    leaves.buffers.insert(storage_.places.at(mask.runs).buffer);
  return leaves;
}

void Fusion::join(int unit, Member member, const Leaves& leaves) {
  for (int buffer : leaves.buffers) {
    auto defines = [&](const Member& m) { return m.defines && m.place.buffer == buffer; };
    if (!member.source && std::ranges::any_of(graph.units[unit].group, defines)) continue;
    graph.units[unit].reads.insert(buffer);
    graph.readers[buffer].insert(unit);
  }
  for (int writer : graph.writers_of(leaves.buffers)) graph.order(writer, unit);
  graph.units[unit].cost += leaves.cost;
  graph.units[unit].group.push_back(std::move(member));
}

int Fusion::open_unit(Member member, const Leaves& leaves) {
  const int unit = graph.add({.segment = segment});
  member.index = axes_of(member.value->shape());
  join(unit, std::move(member), leaves);
  return unit;
}

std::string_view Fusion::obstacle(int unit, const Member& member, const Leaves& leaves) const {
  const Group& group = graph.units[unit].group;
  // The kernel cannot read back what it copies to another buffer.
  auto is_read_back = [&](const Member& m) {
    return !m.defines && leaves.buffers.contains(m.place.buffer);
  };
  if (graph.units[unit].segment < segment) return "that is in an earlier stage";
  if (group.size() >= kMaxMembers ||
      (leaves.cost && graph.units[unit].cost + leaves.cost > kMaxCost))
    return "that kernel is long enough";
  if (std::ranges::any_of(group, is_read_back)) return "it reads a copy that the kernel makes";
  if (leaves.cost && copies_to_short_rows(group.front(), storage_)) return "its rows are short";
  const Index address = member.place.address(member.index);
  int levels = 0;
  address.for_each_level([&](const Index&, int64_t) { ++levels; });
  const bool same_layout = address.coefficient(minor_axis(group)) == 1;
  if (!same_layout && member.value->type.elements() > kSmall) return "their layouts differ";
  if (levels > kMaxQuotients) return "too many reshapes lie between them";
  if (graph.reaches(unit, graph.writers_of(leaves.buffers))) return "it also needs a later kernel";
  return "";
}

bool Fusion::can_join(int unit, const Member& member, const Leaves& leaves) const {
  const std::string_view reason = obstacle(unit, member, leaves);
  if (reason.empty()) return true;
  remark(member.value, "not fused into ", name_of(*graph.units[unit].group.front().value), ": ",
         reason);
  return false;
}

std::optional<int> Fusion::producer_to_join(Member& member, const Leaves& leaves) const {
  if (is_anchor(member)) return std::nullopt;
  const std::set<int> producers = graph.writers_of(leaves.buffers);
  for (int unit : std::views::reverse(producers)) {
    const Group& group = graph.units[unit].group;
    if (group.empty() || scatters(group.front().value)) continue;
    Follower follower(group, storage_);
    std::optional<Indices> index =
        member.defines ? follower.from_operands(member.value) : follower.index_of(member.value);
    if (follower.mixes)
      remark(member.value, "not fused into ", name_of(*group.front().value),
             ": it needs other elements than the matching one");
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
  const std::set<int> producers = graph.writers_of(leaves.buffers);
  member.index = axes_of(node->shape());
  for (int buffer : leaves.streams) {
    if (!graph.readers.contains(buffer)) continue;
    const int unit = *graph.readers.at(buffer).rbegin();
    if (graph.units[unit].group.empty() || producers.contains(unit)) continue;
    const Member& first = graph.units[unit].group.front();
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
  std::optional<int> unit = producer_to_join(member, leaves);
  if (!unit) unit = sibling_to_join(member, leaves);
  if (unit) {
    join(*unit, std::move(member), leaves);
  } else {
    unit = open_unit(std::move(member), leaves);
  }
  graph.writers[buffer].insert(*unit);
}

void Fusion::overwrite(Member member, bool after_effects) {
  const Leaves leaves = leaves_of(member);
  const int buffer = member.place.buffer;
  std::set<int> earlier = graph.writers[buffer];
  earlier.insert(graph.readers[buffer].begin(), graph.readers[buffer].end());
  if (after_effects && graph.last_effect >= 0) earlier.insert(graph.last_effect);
  std::optional<int> unit = producer_to_join(member, leaves);
  if (unit && !earlier.contains(*unit) && !graph.reaches(*unit, earlier)) {
    join(*unit, std::move(member), leaves);
  } else {
    unit = open_unit(std::move(member), leaves);
  }
  for (int other : earlier) graph.order(other, *unit);
  // It stands for all of those now, so a long run of writes needs no more edges than it has
  // commands.
  graph.writers[buffer] = graph.readers[buffer] = {*unit};
}

void Fusion::add_command(Command command, const std::set<int>& reads,
                         const std::vector<int>& writes, bool has_effect) {
  const int unit = graph.add({.command = std::move(command), .reads = reads, .segment = segment});
  for (int writer : graph.writers_of(reads)) graph.order(writer, unit);
  for (int writer : graph.writers_of({writes.begin(), writes.end()})) graph.order(writer, unit);
  for (int buffer : reads) graph.readers[buffer].insert(unit);
  for (int buffer : writes) graph.writers[buffer].insert(unit);
  if (!has_effect) return;
  if (graph.last_effect >= 0) graph.order(graph.last_effect, unit);
  graph.last_effect = unit;
}

}  // namespace tremula
