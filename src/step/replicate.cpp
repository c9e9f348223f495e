// Replicas take turns, in plain loops that folding can merge. They meet between those loops, for
// collectives, host calls and the loops that contain such.

#include "step/replicate.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "ir/error.h"
#include "ir/rewriter.h"
#include "step/step.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;

/// The values and variables that may differ between replicas.
class Divergence {
 public:
  Divergence(const Program& program, const Dims& own_inputs)
      : program_(program), own_inputs_(own_inputs) {
    for (size_t known = SIZE_MAX; known != values_.size() + variables.size();) {
      known = values_.size() + variables.size();
      spread(program.main, nullptr);
    }
  }

  bool has(Value node) const { return values_.contains(node); }
  bool is_replica_number(Value node) const {
    return node->op == Op::Read && program_.variables[node->attrs.id].name == kReplica;
  }

  /// Whether all replicas must reach the node together.
  bool is_meeting(Value node) const {
    if (node->body) {
      return std::ranges::any_of(node->body->nodes, [&](auto& inner) {
        return inner->op != Op::Exit && is_meeting(inner.get());
      });
    }
    return node->op == Op::AllGather || node->op == Op::HostCall || node->op == Op::Write ||
           node->op == Op::Exit || (node->op == Op::Read && !is_replica_number(node));
  }

  bool result_differs(const Node& loop, size_t i) const {
    if (has(loop.body->results[i]) || (i < loop.operands.size() && has(loop.operands[i])))
      return true;
    auto parts_ways = [&](auto& node) { return node->op == Op::Exit && has(node.get()); };
    return std::ranges::any_of(loop.body->nodes, parts_ways) && !is_meeting(&loop);
  }

  std::set<int64_t> variables;

 private:
  bool differs(Value node, Value loop) const {
    const int64_t id = node->attrs.id;
    switch (node->op) {
      case Op::Input: return contains(own_inputs_, id);
      case Op::Read: return is_replica_number(node) || variables.contains(id);
      case Op::Carry: return result_differs(*loop, id);
      case Op::Result: return !node->operands[0]->body || result_differs(*node->operands[0], id);
      case Op::AllGather: return false;
      default: break;
    }
    auto is_own = [&](auto& value) { return has(&*value); };
    return std::ranges::any_of(inputs_of(node), is_own) ||
           (node->body && std::ranges::any_of(node->body->nodes, is_own));
  }

  void spread(const Block& block, Value loop) {
    for (const auto& node : block.nodes) {
      if (node->body) spread(*node->body, node.get());
      if (has(node.get()) || !differs(node.get(), loop)) continue;
      values_.insert(node.get());
      if (node->op == Op::Write) variables.insert(node->attrs.id);
    }
  }

  const Program& program_;
  const Dims& own_inputs_;
  std::unordered_set<Value> values_;
};

/// The operand of a sum over the replicas, or null.
Value summed_over_replicas(Value node) {
  const bool sums = node->op == Op::Reduce && node->attrs.reducer == Reducer::Sum &&
                    node->attrs.axes == Dims{0} && node->operands[0]->op == Op::AllGather;
  return sums ? node->operands[0]->operands[0] : nullptr;
}

/// A block's nodes in as few phases as can be. In each, the shared nodes come first, and then the
/// replicas take turns at the others.
class Phases {
 public:
  struct Phase {
    Values shared;
    Values per_replica;
    Values leaving;  // of those, what is needed elsewhere
    Values sums;     // over the replicas, of what each makes
  };

  Phases(const Block& block, const Divergence& divergence) : divergence_(divergence) {
    for (const auto& node : block.nodes) {
      for (Value input : needs(node.get())) used_.insert(input);
    }
    used_.insert(block.results.begin(), block.results.end());
    for (const auto& node : block.nodes) {
      if (node->op != Op::AllGather || used_.contains(node.get())) place(node.get());
    }
    for (Value result : block.results) leave(result, -1);
  }

  std::map<int, Phase> all;

 private:
  static Values needs(Value node) {
    Value term = summed_over_replicas(node);
    return term ? Values{term} : inputs_of(node);
  }

  bool is_per_replica(Value node) const { return times_.contains(node) && times_.at(node) % 2; }

  bool runs_per_replica(Value node) const {
    if (divergence_.is_replica_number(node)) return true;
    if (node->op == Op::Result || node->op == Op::Reshape) return is_per_replica(node->operands[0]);
    const bool only_picks = node->op == Op::Piece || node->op == Op::Input || node->op == Op::Carry;
    return divergence_.has(node) && !only_picks && !divergence_.is_meeting(node);
  }

  void leave(Value value, int time) {
    if (!is_per_replica(value) || times_.at(value) == time) return;
    Values& leaving = all[times_.at(value) / 2].leaving;
    if (std::ranges::count(leaving, value) == 0) leaving.push_back(value);
  }

  void place(Value node) {
    const Values inputs = needs(node);
    int time = has_effect(node) ? last_effect_ : 0;
    for (Value input : inputs) time = std::max(time, times_.contains(input) ? times_[input] : 0);
    const bool per_replica = runs_per_replica(node);
    time += time % 2 != per_replica;
    times_[node] = time;
    if (has_effect(node)) last_effect_ = time;
    if (summed_over_replicas(node) && is_per_replica(inputs[0]))
      return all[times_[inputs[0]] / 2].sums.push_back(node);
    (per_replica ? all[time / 2].per_replica : all[time / 2].shared).push_back(node);
    for (Value input : inputs) leave(input, time);
  }

  const Divergence& divergence_;
  std::unordered_set<Value> used_;
  std::unordered_map<Value, int> times_;  // twice the phase, plus one if per replica
  int last_effect_ = 0;
};

class Replicator : public Rewriter {
 public:
  Replicator(const Program& source, int64_t replicas, const Dims& own_inputs)
      : Rewriter(source), count_(replicas), divergence_(source, own_inputs) {
    for (int64_t input : own_inputs) result_.inputs.at(input) = for_all(source.inputs.at(input));
    for (int64_t v : divergence_.variables)
      result_.variables[v].type = for_all(source.variables[v].type);
  }

  Dims own_outputs;

 private:
  Type for_all(const Type& type) const { return {type.dtype, prepend(count_, type.shape)}; }

  Value stacked(Value old) {
    if (divergence_.has(old)) return stacks_.at(old);
    Dims axes = sequence(old->rank() + 1);
    axes.erase(axes.begin());
    return b_.broadcast(mapped(old), prepend(count_, old->shape()), axes);
  }

  Values rewrite_block(const Block& block) override {
    if (replica_) return Rewriter::rewrite_block(block);
    add_phases(block);
    Values results;
    for (Value old : block.results) {
      if (divergence_.has(old)) own_outputs.push_back(std::ssize(results));
      results.push_back(divergence_.has(old) ? stacked(old) : mapped(old));
    }
    return results;
  }

  Value rewrite(Value node) override {
    return divergence_.is_replica_number(node) ? replica_ : clone(node);
  }

  void add_phases(const Block& block) {
    for (const Phases phases(block, divergence_); const auto& [number, phase] : phases.all) {
      for (Value node : phase.shared) {
        b_.origin = node->origin;
        Value made = add_shared(node);
        (divergence_.has(node) ? stacks_ : map_)[node] = made;
      }
      if (!phase.per_replica.empty()) add_replica_loop(phase);
    }
  }

  /// Replicas that share their axis with the samples fold into one batch.
  static Dims merged_front(Dims shape) {
    if (shape.size() < 2) return shape;
    shape[1] *= shape[0];
    return {shape.begin() + 1, shape.end()};
  }

  void add_replica_loop(const Phases::Phase& phase) {
    std::vector<Yield> yields;
    for (Value old : phase.leaving)
      yields.push_back(divergence_.has(old) ? Yield::Stack : Yield::Last);
    yields.insert(yields.end(), phase.sums.size(), Yield::Sum);
    const Values results = b_.loop(count_, {}, yields, [&](Value counter, const Values&) {
      replica_ = counter;
      std::unordered_set<Value> here(phase.per_replica.begin(), phase.per_replica.end());
      for (Value node : phase.per_replica) {
        for (Value input : inputs_of(node)) {
          if (!divergence_.has(input) || !here.insert(input).second) continue;
          Value all = b_.reshape(stacked(input), merged_front(stacked(input)->shape()));
          map_[input] = b_.reshape(b_.piece(all, counter), input->shape());
        }
        visit(node);
      }
      replica_ = nullptr;
      Values own = mapped(phase.leaving);
      for (Value& value : own) value = value->rank() ? value : b_.reshape(value, {1});
      for (Value sum : phase.sums) own.push_back(mapped(summed_over_replicas(sum)));
      return own;
    });
    auto result = results.begin();
    for (Value old : phase.leaving) {
      if (divergence_.has(old)) {
        stacks_[old] = b_.reshape(*result++, for_all(old->type).shape);
      } else {
        map_[old] = b_.reshape(*result++, old->shape());
      }
    }
    for (Value sum : phase.sums) map_[sum] = *result++;
  }

  Value add_shared(Value node) {
    if (Value term = summed_over_replicas(node)) return b_.reduce(stacked(term), {0});
    if (node->op == Op::AllGather) {
      require(node->shape()[0] == count_, "an all_gather is for another number of replicas");
      return stacked(node->operands[0]);
    }
    if (node->op == Op::HostCall) return call_host(*node);
    if (node->op == Op::Loop) return add_lockstep_loop(*node);
    if (node->op == Op::Write && divergence_.variables.contains(node->attrs.id))
      return b_.like(*node, {stacked(node->operands[0])}, {});
    if (!divergence_.has(node) || node->op == Op::Result) return clone(node);
    switch (node->op) {
      case Op::Reshape: return b_.reshape(stacked(node->operands[0]), for_all(node->type).shape);
      case Op::Piece: return piece_for_all(*node);
      case Op::Exit: return b_.like(*node, {agreed(stacked(node->operands[0]))}, {});
      default: return b_.like(*node, {}, for_all(node->type).shape);
    }
  }

  Value piece_for_all(const Node& piece) {
    const Dims shape = for_all(piece.type).shape;
    Dims cut = shape;
    cut.insert(cut.begin() + 1, piece.operands[1]->attrs.limit);
    Value by_iteration = b_.move_axis(b_.reshape(stacked(piece.operands[0]), cut), 1, 0);
    by_iteration = b_.reshape(by_iteration, merged_front(merged_front(by_iteration->shape())));
    return b_.reshape(b_.piece(by_iteration, mapped(piece.operands[1])), shape);
  }

  Value agreed(Value conditions) {
    Value any = b_.reduce(conditions, {0}, Reducer::Max);
    b_.add(Op::Check, {}, {b_.apply(Fn::Ne, {any, b_.reduce(conditions, {0}, Reducer::Min)})},
           {.limit = 1,
            .message = "Replicas disagree on a condition around a feed or a collective. Compute "
                       "it from values that they share, such as a sum over the replicas."});
    return any;
  }

  Value call_host(const Node& call) {
    Values operands;
    for (Value operand : call.operands) operands.push_back(b_.move_axis(stacked(operand), 0, 1));
    Attrs attrs = call.attrs;
    for (Type& type : attrs.results) type.shape.insert(type.shape.begin() + 1, count_);
    Values results = b_.add_with_results(Op::HostCall, operands, attrs);
    for (Value& result : results) result = b_.move_axis(result, 1, 0);
    results_[&call] = results;
    return nullptr;
  }

  Value add_lockstep_loop(const Node& loop) {
    auto value_for = [&](size_t i, Value old) {
      return divergence_.result_differs(loop, i) ? stacked(old) : mapped(old);
    };
    auto interleaves = [&](size_t i) {
      return loop.attrs.yields[i] == Yield::Stack && divergence_.result_differs(loop, i);
    };
    Values initial;
    for (Value operand : loop.operands) initial.push_back(value_for(initial.size(), operand));
    auto body = b_.nested([&] {
      add_phases(*loop.body);
      Values results;
      for (Value old : loop.body->results) {
        const size_t i = results.size();
        Value value = value_for(i, old);
        results.push_back(interleaves(i) ? b_.reshape(value, prepend(1, value->shape())) : value);
      }
      return results;
    });
    b_.origin = loop.origin;
    Values results = b_.add_with_results(Op::Loop, initial, loop.attrs, std::move(body));
    const std::vector<Type> types = result_types(loop);
    for (size_t i = 0; i < results.size(); ++i) {
      if (interleaves(i))
        results[i] = b_.reshape(b_.move_axis(results[i], 1, 0), for_all(types[i]).shape);
    }
    results_[&loop] = results;
    return nullptr;
  }

  int64_t count_;
  Divergence divergence_;
  ValueMap<Value> stacks_;   // of all replicas' values, on a new axis 0
  Value replica_ = nullptr;  // while they take turns
};

}  // namespace

Replicated replicate(const Program& program, int64_t replicas, const Dims& own_inputs) {
  require(replicas > 1, "there is nothing to replicate");
  Replicator replicator(program, replicas, own_inputs);
  Program all = replicator.run();
  return {std::move(all), replicator.own_outputs};
}

}  // namespace tremula
