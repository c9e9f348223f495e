// Moves work to where it runs less often. Sparse training, for one, asks in every step for a dense
// gradient that it looks at once in thousands.

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;

/// The exit of a loop that runs its body once or not at all; else null.
Value conditional_exit(Value node) {
  if (node->op != Op::Loop || node->attrs.limit != 1) return nullptr;
  Value first = node->body->nodes.empty() ? nullptr : node->body->nodes.front().get();
  return first && first->op == Op::Exit ? first : nullptr;
}

/// For each node of a block, the one user that it serves in the end, or null.
class SoleUsers {
 public:
  void note(const Values& used, Value user) {
    for (Value value : used) {
      if (users_.try_emplace(value, user).first->second != user) users_[value] = nullptr;
    }
  }
  Value of(Value node) { return is_pure(node) ? users_[node] : nullptr; }

 private:
  std::unordered_map<Value, Value> users_;
};

class Deferrer : public Rewriter {
 public:
  explicit Deferrer(const Program& source) : Rewriter(source) {
    find_conditional_work(source.main);
    walk(source.main, [&](Value node) {
      if (node->body) find_conditional_work(*node->body);
    });
    if (has_work()) return;
    walk(source.main, [&](Value node) {
      if (node->body && !node->attrs.in_flight) find_last_work(*node);
    });
  }

  bool has_work() const { return !moved_.empty(); }

 private:
  void find_conditional_work(const Block& block) {
    if (std::ranges::none_of(block.nodes, [](auto& node) { return conditional_exit(node.get()); }))
      return;
    SoleUsers users;
    users.note(block.results, nullptr);
    for (const auto& owned : std::views::reverse(block.nodes)) {
      Value node = owned.get();
      if (Value exit = conditional_exit(node)) {
        users.note(node->operands, nullptr);
        users.note(exit->operands, nullptr);
        users.note(inputs_of(node), exit);
        continue;
      }
      Value exit = users.of(node);
      users.note(inputs_of(node), exit);
      if (!exit) continue;
      moved_.insert(node);
      behind_[exit].insert(behind_[exit].begin(), node);
    }
  }

  /// A product that is larger than its factors, and all that follows from it.
  void find_last_work(const Node& loop) {
    if (!std::ranges::count(loop.attrs.yields, Yield::Last)) return;
    SoleUsers users;
    for (size_t i = 0; i < loop.attrs.yields.size(); ++i)
      users.note({loop.body->results[i]}, loop.attrs.yields[i] == Yield::Last ? &loop : nullptr);
    for (const auto& node : std::views::reverse(loop.body->nodes))
      users.note(inputs_of(node.get()), users.of(node.get()));
    for (const auto& owned : loop.body->nodes) {
      Value node = owned.get();
      const Values& in = node->operands;
      const bool grows = node->op == Op::Contract &&
                         node->type.bytes() > in[0]->type.bytes() + in[1]->type.bytes();
      const bool follows = std::ranges::any_of(in, [&](Value v) { return moved_.contains(v); });
      if (!users.of(node) || !(grows || follows)) continue;
      moved_.insert(node);
      behind_[&loop].push_back(node);
    }
  }

  Value rewrite(Value node) override {
    if (moved_.contains(node)) return nullptr;
    if (!behind_.contains(node)) return clone(node);
    if (node->op == Op::Loop) return finish_after(*node);
    Value exit = clone(node);
    catch_up(behind_.at(node));
    return exit;
  }

  void catch_up(const Values& nodes) {
    for (Value node : nodes) map_[node] = clone(node);
  }

  /// The loop keeps the last of what the moved nodes read, instead of what they make.
  Value finish_after(const Node& loop) {
    const Values& late = behind_.at(&loop);
    Attrs attrs = loop.attrs;
    Values yielded = loop.body->results;
    std::unordered_set<Value> inside;
    for (const auto& node : loop.body->nodes) inside.insert(node.get());
    Values views;  // are made again, since a broadcast would be large
    const std::function<void(Value)> fetch = [&](Value value) {
      if (moved_.contains(value) || !inside.erase(value)) return;
      if (value->op != Op::Broadcast) return yielded.push_back(value);
      fetch(value->operands[0]);
      views.push_back(value);
    };
    for (Value node : late) std::ranges::for_each(node->operands, fetch);
    attrs.yields.resize(yielded.size(), Yield::Last);
    auto body = b_.nested([&] {
      Values results = rewrite_block(*loop.body);
      std::ranges::replace(results, Value{}, b_.scalar(DType::Bool, {}));  // keeps the numbering
      for (size_t i = results.size(); i < yielded.size(); ++i)
        results.push_back(mapped(yielded[i]));
      return results;
    });
    b_.origin = loop.origin;
    Values results = b_.add_with_results(Op::Loop, mapped(loop.operands), attrs, std::move(body));
    const size_t count = loop.attrs.yields.size();
    for (size_t i = count; i < yielded.size(); ++i) map_[yielded[i]] = results[i];
    catch_up(views);
    catch_up(late);
    for (size_t i = 0; i < count; ++i) {
      if (moved_.contains(yielded[i])) results[i] = mapped(yielded[i]);
    }
    results_[&loop] = results;
    return nullptr;
  }

  std::unordered_set<Value> moved_;
  std::unordered_map<Value, Values> behind_;  // by the exit or loop that they go after
};

}  // namespace

std::optional<Program> defer_work(const Program& program) {
  Deferrer deferrer(program);
  if (!deferrer.has_work()) return std::nullopt;
  return deferrer.run();
}

}  // namespace tremula
