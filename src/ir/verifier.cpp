#include "ir/verifier.h"

#include <unordered_set>

#include "ir/ops.h"
#include "ir/value_map.h"

namespace tremula {
namespace {

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program), writer_(program.variables.size()) {
    std::unordered_set<std::string_view> names;
    for (const Variable& variable : program.variables)
      require(names.insert(variable.name).second, "variable ", variable.name, " is declared twice");
    visible_.reserve(program.main.nodes.size());
    note_writers(program.main);
    check(program.main, nullptr);
  }

 private:
  const Variable& variable(const Node& node) const {
    require(node.attrs.id >= 0 && node.attrs.id < std::ssize(program_.variables), "no variable ",
            node.attrs.id);
    return program_.variables[node.attrs.id];
  }

  void note_writers(const Block& block) {
    for (const auto& node : block.nodes) {
      if (node->body) note_writers(*node->body);
      if (node->op != Op::Write) continue;
      const std::string& name = variable(*node).name;
      require(!writer_[node->attrs.id], "variable ", name, " is written twice");
      writer_[node->attrs.id] = &block;
    }
  }

  void check_use(Value value, bool of_result) const {
    require(visible_.contains(value) && visible_.at(value),
            "a value is used before its definition or outside its block");
    const bool gives_several = value->op == Op::Loop || value->op == Op::HostCall;
    require(of_result ? gives_several : has_value(value), name_of(*value),
            " is misused as an operand");
  }

  void check_surroundings(const Node& node, Value loop) const {
    const int64_t id = node.attrs.id;
    switch (node.op) {
      case Op::Input:
        require(id >= 0 && id < std::ssize(program_.inputs) && program_.inputs[id] == node.type,
                "no input ", id, " of type ", node.type);
        break;
      case Op::Read: {
        const Variable& read = variable(node);
        require(read.type == node.type, "variable ", read.name, " is not ", node.type);
        require(!writer_[id] || open_.contains(writer_[id]), "variable ", read.name,
                " is read outside the block that writes it");
        break;
      }
      case Op::Write:
        require(variable(node).type == node.operands[0]->type, "variable ", variable(node).name,
                " is not ", node.operands[0]->type);
        break;
      case Op::Counter:
        require(loop && loop->attrs.limit == node.attrs.limit, "a counter does not match its loop");
        break;
      case Op::Exit:
        require(
            loop && !loop->attrs.in_flight && loop->attrs.yields.size() == loop->operands.size(),
            "only a plain loop that yields nothing but carries can be left early");
        break;
      case Op::Carry:
        require(loop && id >= 0 && id < std::ssize(loop->operands) &&
                    loop->operands[id]->type == node.type,
                "no carry ", id, " of type ", node.type);
        break;
      default: break;
    }
  }

  void check(const Block& block, Value loop) {
    open_.insert(&block);
    for (const auto& node : block.nodes) {
      for (Value operand : node->operands) check_use(operand, node->op == Op::Result);
      require(!node->body || node->op == Op::Loop, name_of(*node), " cannot have a body");
      if (node->body) check(*node->body, node.get());
      verify(*node);
      check_surroundings(*node, loop);
      visible_[node.get()] = true;
    }
    for (Value result : block.results) check_use(result, false);
    if (!loop) return;
    for (const auto& node : block.nodes) visible_[node.get()] = false;
    open_.erase(&block);
  }

  const Program& program_;
  std::vector<const Block*> writer_;
  ValueMap<bool> visible_;
  std::unordered_set<const Block*> open_;
};

}  // namespace

void verify(const Program& program) { const Verifier verifier(program); }

}  // namespace tremula
