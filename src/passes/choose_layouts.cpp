// A layout is the choice of one axis to be contiguous. Contractions care most, so they choose one
// after another, and each choice spreads through the ops around it. Since the first choice tends
// to decide the rest (channels or samples in the lanes), each of its options is tried.

#include <algorithm>
#include <map>
#include <queue>
#include <set>
#include <unordered_set>

#include "ir/ops.h"
#include "ir/remarks.h"
#include "ir/rewriter.h"
#include "passes/contraction_cost.h"
#include "passes/passes.h"
#include "passes/windows.h"

namespace tremula {
namespace {

// A layout spreads to a tensor at most this many times larger: through pooling, not from a bias.
constexpr int64_t kMaxGrowth = 16;
constexpr int kNone = -1;
// A half that goes to all lanes takes shuffles, on the ports that multiply; a float takes only a
// load. So a factor that is used this often is widened beforehand.
constexpr double kUsesWorthWidening = 128;
constexpr double kMostUsesForPacking = 1024;

bool is_chooser(const Node& node) { return node.op == Op::Contract && !is_transform(node); }

int last_real_axis(const Dims& shape) {
  int axis = static_cast<int>(shape.size()) - 1;
  while (axis >= 0 && shape[axis] == 1) --axis;
  return axis;
}

/// The axis of operand `k` that advances by one when the node's `axis` does.
int operand_axis(const Node& node, size_t k, int axis) {
  const Node& operand = *node.operands[k];
  switch (node.op) {
    case Op::Reshape: {
      const Dims strides = row_major_strides(operand.shape());
      const int64_t wanted = row_major_strides(node.shape())[axis];
      for (int a = 0; a < operand.rank(); ++a) {
        if (strides[a] == wanted && operand.shape()[a] > 1) return a;
      }
      return kNone;
    }
    case Op::Slice:
    case Op::Update:
    case Op::Pad: return node.attrs.steps[axis] == 1 ? axis : kNone;
    case Op::Repair: return k == 2 ? axis : kNone;
    case Op::Elementwise:
    case Op::Piece:
    case Op::Concat: return axis;
    default: break;
  }
  const AxisMap map = axis_map(node);
  const int64_t label = map.result[axis];
  return label == AxisMap::kOpaque ? kNone : position_of(map.operands[k], label);
}

/// An axis of a value that has memory of its own.
struct Site {
  int tensor;
  int axis;
};

/// The tensors that get a layout, and the links along which one spreads.
class LayoutGraph {
 public:
  struct Tensor {
    Value node;
    double runs;  // how often it is computed in a call
    bool fixed;
    int last_axis;                            // that is longer than one, or that an update fixes
    std::vector<std::pair<int, Site>> links;  // if this axis is minor here, that one is there
    std::vector<int> contractions;            // that read or make it
    int wanted_axis = kNone;                  // by the update that reads it
  };

  LayoutGraph(const Program& program, const Target& target)
      : target(target),
        program_(program),
        variables_(program.variables.size(), kNone),
        is_fixed_(fixed_variables(program)) {
    numbers.reserve(program.main.nodes.size());
    tensors.reserve(program.main.nodes.size());
    add(program.main, 1, nullptr);
    walk(program.main, [&](Value node) {
      if (node->op == Op::Write && program.variables[node->attrs.id].is_bound) fix_update(*node);
    });
  }

  Site resolve(Value value, int axis) const {
    for (; is_view(value); value = value->operands[0]) {
      if (axis != kNone) axis = operand_axis(*value, 0, axis);
    }
    return {numbers.at(value), axis};
  }

  /// Whether the axis counts a transform's tiles, whose elements lie apart in what it reads.
  bool counts_tiles(Value value, int axis) const {
    const Site site = resolve(value, axis);
    const Node& node = *tensors[site.tensor].node;
    if (site.axis == kNone || !is_transform(node)) return false;
    const Subscripts& read = node.attrs.subscripts[0];
    const int64_t label = node.attrs.subscripts[2][site.axis].label;
    const auto found = std::ranges::find(read, label, &Subscript::label);
    return found != read.end() &&
           (found->stride > 1 ||
            counts_tiles(node.operands[0], static_cast<int>(found - read.begin())));
  }

  /// Whether a tensor within so many links cuts the axis into runs that fill no whole vectors, as
  /// when rows become samples and tokens again.
  bool is_split_badly(Site site, int steps) const {
    const Type& own = tensors[site.tensor].node->type;
    return std::ranges::any_of(tensors[site.tensor].links, [&](const auto& link) {
      const Site other = link.second;
      const Type& type = tensors[other.tensor].node->type;
      if (link.first != site.axis || other.tensor < site.tensor ||
          type.elements() != own.elements())
        return false;
      const int64_t extent = type.shape[other.axis];
      if (extent < own.shape[site.axis]) return extent % target.lanes() != 0;
      return steps > 1 && is_split_badly(other, steps - 1);
    });
  }

  const Target& target;
  std::vector<Tensor> tensors;
  ValueMap<int> numbers;
  std::vector<int> contractions;

 private:
  void link(Site a, Site b) {
    if (a.axis == kNone || b.axis == kNone) return;
    for (auto [from, to] : {std::pair{a, b}, {b, a}}) {
      const Type& source = tensors[from.tensor].node->type;
      const Type& target = tensors[to.tensor].node->type;
      const bool had_choice = source.elements() > source.shape[from.axis];
      if (had_choice && target.shape[to.axis] > 1 &&
          target.elements() <= kMaxGrowth * source.elements()) {
        tensors[from.tensor].links.emplace_back(from.axis, to);
      }
    }
  }

  /// An optimizer's arithmetic reads and writes several bound tensors, and only one gradient. So it
  /// takes their layout, and asks for the gradient in that.
  void fix_update(const Node& write) {
    Value written = write.operands[0];
    const int last = last_real_axis(written->shape());
    if (last < 0 || written->type.elements() == written->shape()[last]) return;
    std::vector<Site> sites = {resolve(written, last)};
    std::set<int> seen;
    bool reads_bound = false;
    for (size_t next = 0; next < sites.size(); ++next) {
      const auto [number, axis] = sites[next];
      Value node = tensors[number].node;
      if (axis == kNone || node->type.elements() < written->type.elements() ||
          !seen.insert(number).second) {
        sites[next].axis = kNone;
      } else if (node->op == Op::Elementwise) {
        for (Value operand : node->operands) sites.push_back(resolve(operand, axis));
      }
      reads_bound |= node->op == Op::Read && node->attrs.id == write.attrs.id;
    }
    for (const auto [number, axis] : sites) {
      Tensor& tensor = tensors[number];
      if (!reads_bound || axis == kNone || tensor.fixed) continue;
      if (tensor.node->op == Op::Elementwise) {
        tensor.fixed = true;
        tensor.last_axis = axis;
      } else if (std::ssize(tensor.contractions) == is_chooser(*tensor.node)) {
        tensor.wanted_axis = axis;
      }
    }
  }

  void link_all_axes(Value value, int tensor) {
    const int shift = tensors[tensor].node->rank() - value->rank();
    for (int a = 0; a < value->rank(); ++a) link(resolve(value, a), {tensor, a + shift});
  }

  void add(const Block& block, double runs, Value loop) {
    for (const auto& owned : block.nodes) {
      Value node = owned.get();
      if (node->body) add(*node->body, runs * static_cast<double>(node->attrs.limit), node);
      if (node->op == Op::Write && variables_[node->attrs.id] != kNone) {
        link_all_axes(node->operands[0], variables_[node->attrs.id]);
      }
      if (!is_view(node) && has_value(node)) add_tensor(node, runs, loop);
    }
  }

  void add_tensor(Value node, double runs, Value loop) {
    int number = static_cast<int>(tensors.size());
    if (node->op == Op::Read) {
      int& shared = variables_[node->attrs.id];
      if (shared == kNone) shared = number;
      numbers[node] = shared;
      if (shared != number) return;
    }
    const bool from_host = node->op == Op::Result && node->operands[0]->op == Op::HostCall;
    const bool is_bound = node->op == Op::Read && program_.variables[node->attrs.id].is_bound;
    const bool is_given = node->op == Op::Input || node->op == Op::Constant || node->op == Op::Iota;
    Value changed = changes_part(node) ? node->operands[0] : nullptr;
    const bool stays_bound = changed && (changed->op == Op::Read || changes_part(changed)) &&
                             tensors[numbers.at(changed)].fixed;
    const bool fixed =
        is_given || from_host || is_bound || stays_bound || definition(node->op).is_routine;
    numbers[node] = number;
    // What follows from fixed weights alone is made once, so a copy of it costs nothing.
    auto is_once = [&](Value x) {
      return x->op == Op::Constant || tensors[resolve(x, kNone).tensor].runs == 0;
    };
    const bool runs_once = node->op == Op::Read
                               ? is_fixed_[node->attrs.id]
                               : is_pure(node) && std::ranges::all_of(node->operands, is_once);
    tensors.push_back({node, runs_once ? 0 : runs, fixed, last_real_axis(node->shape())});

    if (is_chooser(*node)) {
      contractions.push_back(number);
      tensors[number].contractions.push_back(number);
      for (Value operand : node->operands)
        tensors[resolve(operand, kNone).tensor].contractions.push_back(number);
    } else if (node->op == Op::Carry) {
      link_all_axes(loop->operands[node->attrs.id], number);
    } else if (node->op == Op::Result) {
      if (!from_host) link_all_axes(node->operands[0]->body->results[node->attrs.id], number);
    } else {
      for (size_t k = 0; k < node->operands.size(); ++k) {
        for (int a = 0; a < node->rank(); ++a)
          link(resolve(node->operands[k], operand_axis(*node, k, a)), {number, a});
      }
    }
  }

  const Program& program_;
  std::vector<int> variables_;
  std::vector<bool> is_fixed_;
};

/// The axis of a contraction's tensor along which `label` runs.
int axis_of_label(const Node& contraction, int tensor, int64_t label) {
  const Subscripts& subscripts = contraction.attrs.subscripts[tensor];
  auto found =
      std::ranges::find_if(subscripts, [&](auto& s) { return s.label == label || s.tap == label; });
  return label < 0 || found == subscripts.end() ? kNone
                                                : static_cast<int>(found - subscripts.begin());
}

bool slides_along(const Node& contraction, int64_t label) {
  return std::ranges::any_of(contraction.attrs.subscripts, [&](const Subscripts& tensor) {
    return std::ranges::any_of(tensor, [&](auto& s) { return s.is_window() && s.label == label; });
  });
}

/// One greedy round of choices.
class Assignment {
 public:
  using Choices = std::unordered_map<int, std::vector<ContractionCosts::Choice>>;

  Assignment(const LayoutGraph& graph, const Choices& choices, const std::vector<int>& by_weight,
             std::optional<ContractionCosts::Choice> first, bool shuns_pixels = false)
      : graph_(&graph), rank_(graph.tensors.size()) {
    minor.reserve(graph.tensors.size());
    for (const auto& tensor : graph.tensors)
      minor.push_back(tensor.fixed ? tensor.last_axis : kNone);
    for (int place = 0; place < std::ssize(by_weight); ++place) rank_[by_weight[place]] = place;
    for (int start : by_weight) {
      // Neighbours of what is decided go next, so that layouts grow from one place.
      for (frontier_.push(rank_[start]); !frontier_.empty();) {
        const int c = by_weight[frontier_.top()];
        frontier_.pop();
        if (vector_labels.contains(c)) continue;
        auto cost = [&](const auto& choice) {
          const bool is_shunned =
              shuns_pixels && slides_along(*graph.tensors[c].node, choice.vector_label);
          return cost_of(c, choice) * (is_shunned ? 2 : 1);
        };
        decide(c, first && c == by_weight[0] ? *first : std::ranges::min(choices.at(c), {}, cost));
      }
    }
    for (int c : by_weight) settle_broadcast_variables(*graph.tensors[c].node);
    // What no contraction reached follows its inputs.
    for (int t = 0; t < std::ssize(minor); ++t) {
      if (minor[t] == kNone) minor[t] = graph.tensors[t].last_axis;
      spread({t, minor[t]});
    }
  }

  bool needs_copy(Value operand, int axis) const {
    if (axis == kNone) return false;
    const Site site = graph_->resolve(operand, axis);
    const bool repeats =
        view_source(operand)->type.elements() * kMaxGrowth < operand->type.elements();
    if (site.axis == kNone) return !repeats;
    return minor[site.tensor] != kNone && minor[site.tensor] != site.axis;
  }

  std::vector<int> minor;
  std::unordered_map<int, int64_t> vector_labels;
  double cycles = 0;

 private:
  double cost_of(int c, const ContractionCosts::Choice& choice) const {
    const auto& tensor = graph_->tensors[c];
    const Node& node = *tensor.node;
    auto copying = [&](Value value) {
      const Target& target = graph_->target;
      const bool stays_near = value->type.bytes() < target.l2_bytes / 4;
      return (target.costs.copied_element + (stays_near ? 0 : target.costs.element_trip)) *
             value->type.elements();
    };
    double cost = choice.cycles * tensor.runs;
    for (int k = 0; k < 2; ++k) {
      Value operand = node.operands[k];
      const int axis = axis_of_label(node, k, choice.vector_label);
      if (graph_->counts_tiles(operand, axis))  // both transforms would then move single lanes
        cost += 2 * graph_->target.costs.gathered_lane * operand->type.elements() * tensor.runs;
      if (!needs_copy(operand, axis)) continue;
      const bool is_input = view_source(operand)->op == Op::Input;
      cost +=
          copying(operand) *
          (is_input ? tensor.runs : graph_->tensors[graph_->resolve(operand, kNone).tensor].runs);
    }
    const int axis = axis_of_label(node, 2, choice.vector_label);
    cost += copies_of_result(c, axis) * copying(&node) * tensor.runs;
    // Near a tie, the row-major layout wins: the ops around it were written for that.
    return axis == last_real_axis(node.shape()) ? cost : cost * 1.03;
  }

  /// What its users lose by a result with lanes along the axis, in units of one copy.
  double copies_of_result(int c, int axis) const {
    const auto& tensor = graph_->tensors[c];
    const Dims& shape = tensor.node->shape();
    if (tensor.wanted_axis != kNone) {
      if (axis == tensor.wanted_axis) return 0;
      // The update can join the copy only if that has long rows.
      return axis == kNone || row_major_strides(shape)[axis] < graph_->target.lanes() ? 3 : 2;
    }
    if (axis == kNone) return 0;
    const bool is_split = axis != tensor.last_axis && graph_->is_split_badly({c, axis}, 3);
    return is_split || (minor[c] != kNone && minor[c] != axis) ? 2 : 0;
  }

  void decide(int c, const ContractionCosts::Choice& choice) {
    cycles += cost_of(c, choice);
    vector_labels[c] = choice.vector_label;
    const Node& node = *graph_->tensors[c].node;
    for (int k = 0; k < 2; ++k) {
      const Site site =
          graph_->resolve(node.operands[k], axis_of_label(node, k, choice.vector_label));
      if (site.axis != kNone && minor[site.tensor] == kNone) spread(site);
    }
    if (const int axis = axis_of_label(node, 2, choice.vector_label); axis != kNone)
      spread({c, axis});
  }

  /// A weight that no lanes run along is best read in order, along its longest reduced axis.
  void settle_broadcast_variables(const Node& contraction) {
    for (int k = 0; k < 2; ++k) {
      Value operand = contraction.operands[k];
      if (view_source(operand)->op != Op::Read) continue;
      int longest = kNone;
      for (int a = 0; a < operand->rank(); ++a) {
        const bool reduced =
            axis_of_label(contraction, 2, contraction.attrs.subscripts[k][a].label) == kNone;
        if (reduced && (longest == kNone || operand->shape()[a] >= operand->shape()[longest]))
          longest = a;
      }
      const Site site = graph_->resolve(operand, longest);
      if (site.axis != kNone && minor[site.tensor] == kNone) spread(site);
    }
  }

  void spread(Site start) {
    minor[start.tensor] = start.axis;
    reached_ = {start};
    for (size_t next = 0; next < reached_.size(); ++next) {
      const Site site = reached_[next];
      const auto& tensor = graph_->tensors[site.tensor];
      for (int c : tensor.contractions) frontier_.push(rank_[c]);
      for (const auto& [axis, other] : tensor.links) {
        if (axis != site.axis || minor[other.tensor] != kNone) continue;
        minor[other.tensor] = other.axis;
        reached_.push_back(other);
      }
    }
  }

  const LayoutGraph* graph_;
  std::vector<int> rank_;      // of each tensor that is a contraction
  std::vector<Site> reached_;  // by `spread`, which keeps the memory from call to call
  std::priority_queue<int, std::vector<int>, std::greater<>> frontier_;
};

Assignment best_assignment(const LayoutGraph& graph, const Target& target) {
  ContractionCosts costs(target);
  Assignment::Choices choices;
  std::unordered_map<int, double> weight;
  for (int c : graph.contractions) {
    choices[c] = costs.choices(*graph.tensors[c].node);
    weight[c] = std::ranges::min(choices[c], {}, &ContractionCosts::Choice::cycles).cycles *
                graph.tensors[c].runs;
  }
  std::vector<int> by_weight = graph.contractions;
  std::ranges::stable_sort(by_weight, std::greater<>(), [&](int c) { return weight[c]; });
  Assignment best(graph, choices, by_weight, std::nullopt);
  if (by_weight.empty()) return best;
  for (const auto& first : choices[by_weight[0]]) {
    Assignment other(graph, choices, by_weight, first);
    if (other.cycles < best.cycles) best = std::move(other);
  }
  // One narrow layer may prefer pixels in its lanes, and so cost its neighbours two copies.
  Assignment channels(graph, choices, by_weight, std::nullopt, true);
  return channels.cycles < best.cycles ? channels : best;
}

class LayoutWriter : public Rewriter {
 public:
  LayoutWriter(const Program& source, const Target& target)
      : Rewriter(source), graph_(source, target), assignment_(best_assignment(graph_, target)) {
    walk(source.main, [&](Value node) {
      if (!node->body) return;
      for (const auto& inner : node->body->nodes) in_loops_.insert(inner.get());
    });
    for (int c : graph_.contractions) {
      const Node& node = *graph_.tensors[c].node;
      for (int k = 0; k < 2; ++k) {
        const int axis = axis_of_label(node, k, assignment_.vector_labels.at(c));
        if (!assignment_.needs_copy(node.operands[k], axis)) continue;
        if (is_better_packed(node, k, assignment_.vector_labels.at(c), target)) continue;
        copied_.emplace(&node, k);
        remark(&node, "operand ", k, " is copied: lanes run along its axis ", axis,
               ", but its other uses have decided on another layout");
        copies_[node.operands[k]][axis] = nullptr;
      }
    }
  }

 private:
  Value rewrite(Value node) override {
    if (!has_value(node)) return clone(node);
    auto is_in_loop = [&](Value x) { return in_loops_.contains(x); };
    if (!is_in_loop(node) || !is_view(node) || std::ranges::any_of(node->operands, is_in_loop))
      return with_copies(node);
    in_loops_.erase(node);
    return b_.outermost([&] { return with_copies(node); });
  }

  Value with_copies(Value node) {
    Value result = is_view(node) ? clone(node) : with_layout(node);
    // A copy stands beside its source, and so outside any loop that only reads it.
    if (auto wanted = copies_.find(node); wanted != copies_.end())
      add_copies(wanted->second, result);
    return result;
  }

  void add_copies(std::map<int, Value>& copies, Value source) {
    for (auto& [axis, copy] : copies) {
      copy = b_.add(Op::Elementwise, source->type, {source}, {.fn = Fn::Copy, .minor = axis});
    }
  }

  /// The kernel transposes each block of a large operand as it packs it, which saves a trip through
  /// memory. With many uses it would pack each block many times.
  bool is_better_packed(const Node& contraction, int k, int64_t vector_label,
                        const Target& target) const {
    Value operand = contraction.operands[k];
    const Dims extents = label_extents(contraction);
    double uses = 1.0 / operand->type.elements();
    for (int64_t extent : extents) uses *= std::max<int64_t>(extent, 1);
    auto is_plain = [&](const Subscripts& tensor) {
      return std::ranges::none_of(tensor, [&](auto& s) {
        return s.is_lookup() ||
               (s.is_window() && (extents[s.tap] > 1 || s.padding || s.stride > 1));
      });
    };
    const bool is_packed_anyway = suits_dot_instruction(contraction, target);
    const bool pays =
        uses <= kMostUsesForPacking && view_source(operand)->type.bytes() >= target.l2_bytes / 8;
    if (!(is_packed_anyway || pays) ||
        !std::ranges::all_of(contraction.attrs.subscripts, is_plain) ||
        axis_of_label(contraction, 2, vector_label) == kNone ||
        axis_of_label(contraction, 1 - k, vector_label) != kNone ||
        view_source(operand) == view_source(contraction.operands[1 - k]))
      return false;
    for (int axis = 0; axis < operand->rank(); ++axis) {
      const Site site = graph_.resolve(operand, axis);
      if (site.axis != kNone && site.axis == assignment_.minor[site.tensor])
        return axis_of_label(contraction, 2, contraction.attrs.subscripts[k][axis].label) == kNone;
    }
    return false;
  }

  static bool is_worth_widening(const Node& contraction, int k) {
    const Type& type = contraction.operands[k]->type;
    double terms = 1;
    for (int64_t extent : label_extents(contraction)) terms *= std::max<int64_t>(extent, 1);
    return is_half(type.dtype) && terms >= kUsesWorthWidening * type.elements();
  }

  /// In the layout that it has.
  Value widened(Value operand) {
    Attrs attrs{.fn = Fn::Convert};
    for (int axis = 0; axis < operand->rank(); ++axis) {
      const Site site = graph_.resolve(operand, axis);
      if (site.axis != kNone && site.axis == assignment_.minor[site.tensor]) attrs.minor = axis;
    }
    return b_.add(Op::Elementwise, {DType::F32, operand->shape()}, {mapped(operand)}, attrs);
  }

  Value with_layout(Value node) {
    const int tensor = graph_.numbers.at(node);
    std::vector<Value> operands =
        node->op == Op::Result ? clone(node)->operands : mapped(node->operands);
    for (int k = 0; is_chooser(*node) && k < 2; ++k) {
      const int axis = axis_of_label(*node, k, assignment_.vector_labels.at(tensor));
      if (copied_.contains({node, k})) operands[k] = copies_.at(node->operands[k]).at(axis);
      if (axis == kNone && is_worth_widening(*node, k) &&
          !suits_dot_instruction(*node, graph_.target))
        operands[k] = widened(node->operands[k]);
    }
    Attrs attrs = node->attrs;
    attrs.minor = assignment_.minor[tensor];
    Value result = b_.add(node->op, node->type, std::move(operands), std::move(attrs));
    const int wanted = graph_.tensors[tensor].wanted_axis;
    if (wanted == kNone || wanted == assignment_.minor[tensor]) return result;
    return b_.add(Op::Elementwise, node->type, {result}, {.fn = Fn::Copy, .minor = wanted});
  }

  LayoutGraph graph_;
  Assignment assignment_;
  std::set<std::pair<Value, int>> copied_;  // contractions and their operands
  std::unordered_set<Value> in_loops_;      // but for the views that have left them
  std::unordered_map<Value, std::map<int, Value>> copies_;
};

}  // namespace

Program choose_layouts(const Program& program, const Target& target) {
  return LayoutWriter(program, target).run();
}

}  // namespace tremula
