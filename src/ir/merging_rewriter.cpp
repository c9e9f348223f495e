#include "ir/merging_rewriter.h"

#include <algorithm>
#include <memory_resource>

namespace tremula {
namespace {

class UniqueBuilder : public Builder {
 public:
  using Builder::Builder;

  void reserve(size_t nodes) { known_.reserve(nodes); }

  void forget(const Block& closed) {
    for (const auto& node : closed.nodes) {
      auto [first, last] = known_.equal_range(hash(*node));
      auto entry = std::find_if(first, last, [&](auto& e) { return e.second == node.get(); });
      if (entry != last) known_.erase(entry);
    }
  }

 private:
  static size_t hash(const Node& node) {
    size_t seed = static_cast<size_t>(node.op) * 64 + static_cast<size_t>(node.attrs.fn);
    auto mix = [&](auto part) { seed = seed * 1000003 + std::hash<decltype(part)>()(part); };
    std::ranges::for_each(node.operands, mix);
    std::ranges::for_each(node.shape(), mix);
    std::ranges::for_each(node.attrs.offsets, mix);
    mix(node.attrs.id + node.attrs.scalar.integer);
    mix(node.attrs.scalar.real);
    return seed;
  }

  Value append(Node node) override {
    const bool belongs_to_loop = node.op == Op::Counter || node.op == Op::Carry;
    const bool can_merge = has_value(&node) || node.op == Op::Check;  // a repeat cannot fail
    if (belongs_to_loop || !can_merge) return Builder::append(std::move(node));
    const size_t key = hash(node);
    for (auto [at, last] = known_.equal_range(key); at != last; ++at) {
      const Node& old = *at->second;
      if (old.op == node.op && old.operands == node.operands && old.type == node.type &&
          old.attrs == node.attrs) {
        return &old;
      }
    }
    return known_.emplace(key, Builder::append(std::move(node)))->second;
  }

  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_multimap<size_t, Value> known_{&memory_};
};

}  // namespace

MergingRewriter::MergingRewriter(const Program& source)
    : Rewriter(source, make_builder<UniqueBuilder>) {
  static_cast<UniqueBuilder&>(b_).reserve(source.main.nodes.size());
}

std::vector<Value> MergingRewriter::rewrite_block(const Block& block) {
  std::vector<Value> results = Rewriter::rewrite_block(block);
  if (&block != &source_.main) static_cast<UniqueBuilder&>(b_).forget(b_.block());
  return results;
}

}  // namespace tremula
