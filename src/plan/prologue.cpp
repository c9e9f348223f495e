// Weights that a program only reads are transposed, transformed and packed once, not in each run.

#include <algorithm>
#include <set>

#include "ir/error.h"
#include "plan/plan.h"

namespace tremula {
namespace {

// A result is worth keeping if it is small, or not much larger than what it is made of.
constexpr int64_t kSmallBytes = 1 << 20;
constexpr int64_t kMostGrowth = 4;
constexpr size_t kLongestRecipe = 16 << 10;

bool uses_counters(const Kernel& kernel) {
  bool uses = false;
  auto look = [&](const Index& level, int64_t) {
    for (const Index::Term& term : level.terms())
      uses |= term.atom.kind == Index::Atom::Kind::Counter;
  };
  for (const Expr& expr : kernel.exprs) expr.index.for_each_level(look);
  for (const TermMask& mask : kernel.masks) mask.index.for_each_level(look);
  for (const Store& store : kernel.stores) store.index.for_each_level(look);
  return uses;
}

class Hoister {
 public:
  explicit Hoister(Plan& plan)
      : plan_(plan), writers_(plan.buffers.size()), is_fixed_(plan.buffers.size()) {
    for_each_command(plan.commands, [&](const Command& command) {
      for (int buffer : plan.written_by(command)) writers_[buffer].insert(&command);
    });
    for (size_t b = 0; b < plan.buffers.size(); ++b) {
      const Buffer& buffer = plan.buffers[b];
      const Variable* variable =
          buffer.kind == Buffer::Kind::Variable ? &plan.variables[buffer.number] : nullptr;
      is_fixed_[b] = buffer.kind == Buffer::Kind::Constant ||
                     (variable && variable->role == VariableRole::Model && !variable->is_bound &&
                      writers_[b].empty());
    }
    hoist_from(plan.commands, true);
    plan.prologue_commands = std::ssize(prologue_);
    plan.commands.insert(plan.commands.begin(), prologue_.begin(), prologue_.end());
  }

 private:
  /// A buffer with several writers, such as a carry, depends on their order.
  bool can_hoist(const Command& command) const {
    const Kernel& kernel = plan_.kernels[command.number].kernel;
    int64_t room = kSmallBytes;
    for (const Expr& expr : kernel.exprs) {
      if (expr.kind != Expr::Kind::Load) continue;
      if (!is_fixed_[command.buffers[expr.buffer]]) return false;
      room += kMostGrowth * plan_.buffers[command.buffers[expr.buffer]].bytes();
    }
    for (const TermMask& mask : kernel.masks) {
      if (!is_fixed_[command.buffers[mask.buffer]]) return false;
    }
    for (const Store& store : kernel.stores) {
      const int buffer = command.buffers[store.buffer];
      if (plan_.buffers[buffer].kind != Buffer::Kind::Temporary || writers_[buffer].size() > 1 ||
          store.joining != Reducer::Replace)
        return false;
      room -= plan_.buffers[buffer].bytes();
    }
    return room >= 0 && !uses_counters(kernel);
  }

  void hoist_from(std::vector<Command>& commands, bool may_remove) {
    std::vector<Command> staying;
    for (Command& command : commands) {
      hoist_from(command.body, command.segments.empty());  // segments count their commands
      if (command.kind == Command::Kind::Kernel && may_remove && can_hoist(command)) {
        for (int buffer : plan_.written_by(command)) is_fixed_[buffer] = true;
        prologue_.push_back(std::move(command));
        continue;
      }
      if (command.kind == Command::Kind::Kernel) {
        for (Expr& expr : plan_.kernels[command.number].kernel.exprs)
          expr.is_fixed = expr.kind == Expr::Kind::Load && is_fixed_[command.buffers[expr.buffer]];
      }
      staying.push_back(std::move(command));
    }
    commands = std::move(staying);
  }

  Plan& plan_;
  std::vector<std::set<const Command*>> writers_;  // for each buffer
  std::vector<bool> is_fixed_;
  std::vector<Command> prologue_;
};

/// Empty if a part is, or if it would be too long.
std::string recipe_of(const Plan& plan, const Command& command) {
  const std::vector<int32_t> written = plan.written_by(command);
  std::string recipe =
      plan.kernels[command.number].schedule.text() + plan.kernels[command.number].kernel.text();
  for (int number : command.buffers) {
    const Buffer& buffer = plan.buffers[number];
    if (std::ranges::count(written, number)) continue;
    if (buffer.kind == Buffer::Kind::Variable) {
      const std::string& name = plan.variables[buffer.number].name;
      recipe += cat('(', buffer.strides, name.size(), ' ', name, ')');
    } else if (buffer.kind == Buffer::Kind::Constant) {
      recipe += cat('(', buffer.constant.get(), ')');
    } else if (buffer.recipe.empty() || recipe.size() > kLongestRecipe) {
      return "";
    } else {
      recipe += cat('(', buffer.recipe, ')');
    }
  }
  return recipe;
}

}  // namespace

void hoist_prologue(Plan& plan) { const Hoister hoister(plan); }

void keep_derived_buffers(Plan& plan) {
  const std::span<const Command> commands = plan.commands;
  std::set<int> used_later;
  for_each_command(commands.subspan(plan.prologue_commands), [&](const Command& command) {
    used_later.insert(command.buffers.begin(), command.buffers.end());
  });
  for (const Command& command : commands.first(plan.prologue_commands)) {
    const std::string recipe = recipe_of(plan, command);
    int number = 0;
    for (int written : plan.written_by(command)) {
      Buffer& buffer = plan.buffers[written];
      if (!recipe.empty()) buffer.recipe = cat(number++, ' ', buffer.bytes(), ' ', recipe);
      if (used_later.contains(written)) buffer.kind = Buffer::Kind::Derived;
    }
  }
}

}  // namespace tremula
