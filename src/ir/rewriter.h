#pragma once

#include <optional>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/value_map.h"

namespace tremula {

/// Builds a new program from an old one, node by node. A pass overrides what it changes.
class Rewriter {
 public:
  template <class Kind>
  static std::unique_ptr<Builder> make_builder(Program& program) {
    return std::make_unique<Kind>(program);
  }

  explicit Rewriter(const Program& source,
                    std::unique_ptr<Builder> (*make)(Program&) = make_builder<Builder>)
      : source_(source), result_{source.inputs, source.variables}, builder_(make(result_)) {}
  virtual ~Rewriter() = default;

  /// The new program, without the nodes that nothing uses.
  Program run();
  /// Whether `rewrite` does more than clone some node. It copies no node to find out, and it uses
  /// the rewriter up.
  bool would_change();

 protected:
  /// Adds what stands for `node`, and returns it.
  virtual Value rewrite(Value node) { return clone(node); }
  /// Rewrites the block's nodes into the builder's current block, and returns its results.
  virtual std::vector<Value> rewrite_block(const Block& block);

  Value clone(Value node);
  Value mapped(Value old) const { return is_probing_ ? old : map_.at(old); }
  std::vector<Value> mapped(const std::vector<Value>& old) const;
  /// Rewrites one node and records the outcome.
  void visit(Value node);

  const Program& source_;
  Program result_;
  std::unique_ptr<Builder> builder_;
  Builder& b_ = *builder_;
  ValueMap<Value> map_;
  /// What stands for the results of each old loop and host call.
  std::unordered_map<Value, std::vector<Value>> results_;

 private:
  void probe(const Block& block);

  bool is_probing_ = false;  // each old node then stands for itself
  bool has_changed_ = false;
};

/// Runs a rewriter that decides node by node. Empty if it would only copy the program.
template <class Kind>
std::optional<Program> rewrite_if_needed(const Program& program, const auto&... arguments) {
  if (!Kind(program, arguments...).would_change()) return std::nullopt;
  return Kind(program, arguments...).run();
}

void remove_dead_nodes(Program& program);

}  // namespace tremula
