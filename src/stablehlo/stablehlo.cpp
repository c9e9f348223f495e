// StableHLO has no state, so the variables and the status pass through every loop as values.

#include "stablehlo/stablehlo.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "ir/error.h"
#include "ir/fused_attention.h"
#include "stablehlo/writer.h"

namespace tremula::stablehlo {
namespace {

std::set<int64_t> written_in(const Block& block) {
  std::set<int64_t> variables;
  walk(block, [&](Value node) {
    if (node->op == Op::Write) variables.insert(node->attrs.id);
  });
  return variables;
}

std::vector<Type> types_of(const Ssas& values) {
  std::vector<Type> types;
  for (const Ssa& value : values) types.push_back(value.type);
  return types;
}

Ssas followed_by(Ssas first, const Ssas& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class ModuleWriter {
 public:
  ModuleWriter(const Program& program, const StableHloOptions& options)
      : program_(program), options_(options), roundings_(program, options.tf32) {
    walk(program.main, [&](Value node) {
      can_fail_ |=
          node->op == Op::Check || (node->op == Op::HostCall && !is_fused_attention(*node));
      if (node->op == Op::Piece) cut_.insert(view_source(node));
    });
  }

  StableHlo run() {
    const std::set<int64_t> written = written_in(program_.main);
    module_.written.assign(written.begin(), written.end());
    for (const Type& type : program_.inputs) inputs_.push_back(w_.fresh(type));
    for (const Variable& variable : program_.variables)
      variables_.push_back(w_.fresh(variable.type));
    const std::string arguments = signature();
    code_ = culprit_ = w_.integer(0);
    const Ssas outputs = write_from(program_.main, 0, {});
    const Ssas results = followed_by(outputs, state(written));
    w_.several("func.return", results, {});
    std::string types;
    for (const Ssa& x : results)
      types += cat(types.empty() ? "" : ", ", spelled(x.type), attributes(x, ""));
    std::string head =
        cat("module @tremula attributes {mhlo.num_partitions = ", options_.devices, " : i32} {\n");
    if (options_.devices > 1) {
      head += cat("  sdy.mesh @all = <[\"replicas\"=", options_.devices, "]>\n",
                  "  sdy.mesh @first = <[], device_ids=[0]>\n");
    }
    module_.text =
        cat(head, "  func.func @main(", arguments, ") -> (", types, ") {\n") + w_.text + "  }\n}\n";
    return std::move(module_);
  }

 private:
  struct Iteration {
    Ssa counter;
    Ssas carries;
    std::set<int64_t> written;
  };

  static std::string sharding(const Type& type, bool by_samples) {
    std::string axes;
    if (type.rank()) axes += by_samples ? "{\"replicas\"}" : "{}";
    for (int a = 1; a < type.rank(); ++a) axes += ", {}";
    return cat("#sdy.sharding<@all, [", axes, "]>");
  }

  std::string attributes(const Ssa& x, std::string others) const {
    if (options_.devices > 1)
      others += cat(others.empty() ? "" : ", ", "sdy.sharding = ", sharding(x.type, false));
    return others.empty() ? others : cat(" {", others, '}');
  }

  std::string signature() const {
    std::string text;
    auto add = [&](const Ssa& x, const std::string& others) {
      text += cat(text.empty() ? "" : ",", "\n      ", x.name, ": ", spelled(x.type),
                  attributes(x, others));
    };
    for (const Ssa& input : inputs_) add(input, "");
    for (int64_t v = 0; v < std::ssize(variables_); ++v) {
      std::string others = "tremula.variable = " + escaped(program_.variables[v].name);
      if (const int place = position_of(module_.written, v); place >= 0)
        others += cat(", tf.aliasing_output = ", program_.main.results.size() + place, " : i32");
      add(variables_[v], others);
    }
    return text;
  }

  Ssas state(const std::set<int64_t>& written) const {
    Ssas values;
    for (int64_t v : written) values.push_back(variables_[v]);
    return followed_by(values, {code_, culprit_});
  }

  /// Takes the state off the end of `values`.
  void restore(const std::set<int64_t>& written, Ssas& values) {
    auto next = values.end() - std::ssize(written) - 2;
    for (int64_t v : written) variables_[v] = *next++;
    code_ = next[0];
    culprit_ = next[1];
    values.resize(values.size() - written.size() - 2);
  }

  Ssa is_sound() { return w_.compare(code_, "EQ", w_.integer(0)); }

  Ssas values_of(const std::vector<Value>& nodes) const {
    Ssas values;
    for (Value node : nodes) values.push_back(values_.at(node));
    return values;
  }

  Ssa shared_out(const Ssa& x) {
    if (options_.devices == 1 || x.type.rank() == 0 || x.type.shape[0] % options_.devices) return x;
    return w_.op("sdy.sharding_constraint", {x}, x.type, "sharding = " + sharding(x.type, true));
  }

  /// The block's results and, in a loop that has an exit, whether it was taken.
  Ssas write_from(const Block& block, size_t start, const Iteration& iteration) {
    for (size_t i = start; i < block.nodes.size(); ++i) {
      const Node& node = *block.nodes[i];
      if (node.op == Op::Exit) return write_exit(block, i, iteration);
      write_node(node, iteration);
    }
    for (const auto& node : block.nodes) {
      if (node->op != Op::Write) continue;
      Ssa& variable = variables_[node->attrs.id];
      const Ssa& value = values_.at(node->operands[0]);
      variable = can_fail_ ? w_.apply("select", {is_sound(), value, variable}) : value;
    }
    Ssas results = values_of(block.results);
    if (start > 0) results.push_back(w_.full({DType::Bool, {}}, {}));
    return results;
  }

  Ssas write_exit(const Block& block, size_t at, const Iteration& iteration) {
    const Ssa leaves = values_.at(block.nodes[at]->operands[0]);
    const Ssas left =
        followed_by(followed_by(iteration.carries, {leaves}), state(iteration.written));
    auto goes_on = [&](const Ssas&) {
      const Ssas results = write_from(block, at + 1, iteration);
      return followed_by(results, state(iteration.written));
    };
    Ssas results = w_.several("if", {leaves}, types_of(left), "",
                              {{{}, [&](const Ssas&) { return Ssas(left); }}, {{}, goes_on}});
    restore(iteration.written, results);
    return results;
  }

  void write_node(const Node& node, const Iteration& iteration) {
    const int64_t id = node.attrs.id;
    switch (node.op) {
      case Op::Input: {
        const bool is_batch = options_.inputs_are_batches && !cut_.contains(&node);
        values_[&node] = is_batch ? shared_out(inputs_[id]) : inputs_[id];
        break;
      }
      case Op::Read: values_[&node] = variables_[id]; break;
      case Op::Counter: values_[&node] = iteration.counter; break;
      case Op::Carry: values_[&node] = iteration.carries[id]; break;
      case Op::Result: values_[&node] = results_.at(node.operands[0])[id]; break;
      case Op::Loop: results_[&node] = write_loop(node); break;
      case Op::HostCall:
        results_[&node] = is_fused_attention(node)
                              ? write_fused_attention(w_, node, values_of(node.operands))
                              : write_host_call(node);
        break;
      case Op::Contract:
        values_[&node] = write_contraction(w_, node, values_of(node.operands), roundings_);
        break;
      case Op::Check: write_check(node); break;
      case Op::Write: break;
      default: {
        const Ssa made = write_tensor_op(w_, node, values_of(node.operands));
        values_[&node] = node.op == Op::Piece ? shared_out(made) : made;
      }
    }
  }

  void write_check(const Node& node) {
    const Ssa given = values_.at(node.operands[0]);
    const Ssa x = w_.convert(w_.reshape(given, {given.type.elements()}), DType::I64);
    const Ssa least = w_.reduce(x, {0}, Reducer::Min);
    const Ssa most = w_.reduce(x, {0}, Reducer::Max);
    const Ssa is_negative = w_.compare(least, "LT", w_.integer(0));
    const Ssa is_wrong =
        w_.apply("or", {is_negative, w_.compare(most, "GE", w_.integer(node.attrs.limit))});
    const Ssa is_first = w_.apply("and", {is_wrong, is_sound()});
    module_.checks.push_back({node.attrs.message, location_of(node)});
    code_ = w_.apply("select", {is_first, w_.integer(std::ssize(module_.checks)), code_});
    culprit_ =
        w_.apply("select", {is_first, w_.apply("select", {is_negative, least, most}), culprit_});
  }

  /// Passing the code through each keeps the calls in order.
  Ssas write_host_call(const Node& node) {
    const Ssas operands = followed_by({code_}, values_of(node.operands));
    std::vector<Type> types = node.attrs.results;
    types.insert(types.begin(), code_.type);
    auto dense = [](const std::vector<Type>& all) {
      std::vector<Dims> orders(all.size());
      std::ranges::transform(all, orders.begin(), row_major);
      return layouts(orders);
    };
    std::string attributes =
        cat("call_target_name = ", escaped(options_.host_call_target),
            ", has_side_effect = true, api_version = 4 : i32, backend_config = {index = ",
            module_.host_calls.size(), " : ui64}, operand_layouts = ", dense(types_of(operands)),
            ", result_layouts = ", dense(types));
    if (options_.devices > 1) {
      std::string each;
      for (size_t i = 0; i < types.size(); ++i) each += i ? ", <@first, []>" : "<@first, []>";
      attributes += cat(", sdy.sharding = #sdy.sharding_per_value<[", each, "]>");
    }
    module_.host_calls.push_back({node.attrs.id, node.attrs.results});
    const Ssas results = w_.several("custom_call", operands, types, attributes);
    code_ = results[0];
    return {results.begin() + 1, results.end()};
  }

  Ssa gathered(Yield yield, const Ssa& so_far, const Ssa& value, const Ssa& counter) {
    if (yield == Yield::Sum) return w_.apply("add", {so_far, value});
    if (yield != Yield::Stack) return value;
    Ssas operands = {so_far, value,
                     w_.apply("multiply", {counter, w_.integer(value.type.shape[0])})};
    operands.resize(value.type.rank() + 2, w_.integer(0));
    return w_.op("dynamic_update_slice", operands, so_far.type);
  }

  /// Without an exit the trip count stays plain to see, so a GPU need not report back in each
  /// iteration.
  Ssas write_loop(const Node& loop) {
    require(!loop.attrs.workers, "a parallel loop has no form in StableHLO");
    const std::set<int64_t> written = written_in(*loop.body);
    const bool exits =
        std::ranges::any_of(loop.body->nodes, [](auto& n) { return n->op == Op::Exit; });
    const std::vector<Type> types = result_types(loop);
    Ssas initial = values_of(loop.operands);
    while (initial.size() < types.size()) initial.push_back(w_.full(types[initial.size()], {}));
    initial = followed_by(followed_by(initial, {w_.integer(0)}), state(written));

    auto condition = [&](Ssas values) {
      restore(written, values);
      const Ssa has_iterations = w_.compare(values.back(), "LT", w_.integer(loop.attrs.limit));
      return Ssas{exits ? w_.apply("and", {has_iterations, is_sound()}) : has_iterations};
    };
    auto body = [&](Ssas values) {
      restore(written, values);
      const Iteration iteration{
          values.back(), {values.begin(), values.begin() + std::ssize(loop.operands)}, written};
      const Ssas yielded = write_from(*loop.body, 0, iteration);
      for (size_t i = 0; i < types.size(); ++i)
        values[i] = gathered(loop.attrs.yields[i], values[i], yielded[i], iteration.counter);
      values.back() = w_.apply("add", {iteration.counter, w_.integer(1)});
      if (exits)
        values.back() =
            w_.apply("select", {yielded.back(), w_.integer(loop.attrs.limit), values.back()});
      return followed_by(values, state(written));
    };
    const std::vector<Type> carried = types_of(initial);
    Ssas results =
        w_.several("while", initial, carried, "", {{carried, condition}, {carried, body}});
    restore(written, results);
    return results;
  }

  const Program& program_;
  const StableHloOptions& options_;
  Roundings roundings_;
  Writer w_;
  StableHlo module_;
  bool can_fail_ = false;
  std::set<Value> cut_;  // into pieces
  Ssas inputs_;
  Ssas variables_;
  Ssa code_;
  Ssa culprit_;
  std::unordered_map<Value, Ssa> values_;
  std::unordered_map<Value, Ssas> results_;
};

}  // namespace
}  // namespace tremula::stablehlo

namespace tremula {

StableHlo to_stablehlo(const Program& program, const StableHloOptions& options) {
  const Program legal = stablehlo::legalize(program);
  return stablehlo::ModuleWriter(legal, options).run();
}

}  // namespace tremula
