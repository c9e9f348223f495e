#include "lower/kernel_memo.h"

#include <algorithm>

#include "lower/factor_masks.h"

namespace tremula {
namespace {

constexpr size_t kUsualNodes = 32;
constexpr size_t kMostCandidates = 8;

/// All that a group's kernel follows from. Values and buffers are numbered as they are met.
class GroupSignature {
 public:
  GroupSignature(const Group& group, const Storage& storage,
                 const std::function<bool(int)>& is_read)
      : storage_(storage) {
    for (const Member& member : group) {
      const auto& [value, place, defines, joining, source, index] = member;
      add(defines);
      add(is_read(place.buffer));
      add(static_cast<int64_t>(joining));
      add_place(place);
      add(source.has_value());
      if (source) add_place(*source);
      add(std::ssize(index));
      for (const Index& each : index) add_index(each);
      pending_.push_back(value);
      if (defines) {
        add_computation(value);
        add_masks(value);
      }
      while (!pending_.empty()) add_next_value();
    }
  }

  std::string key() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

  int32_t number_of(int32_t buffer) {
    const int64_t number = std::ranges::find(buffers, buffer) - buffers.begin();
    if (number == std::ssize(buffers)) buffers.push_back(buffer);
    return static_cast<int32_t>(number);
  }

  std::vector<Value> computed;
  std::vector<int32_t> buffers;

 private:
  void add(int64_t word) { words_.push_back(word); }

  void add_dims(const Dims& dims) {
    add(std::ssize(dims));
    words_.insert(words_.end(), dims.begin(), dims.end());
  }

  void add_index(const Index& index) {
    add(index.constant());
    add(std::ssize(index.terms()));
    for (const auto& [atom, coefficient] : index.terms()) {
      const auto& [kind, id, extent, dividend] = atom;
      words_.insert(words_.end(), {static_cast<int64_t>(kind), id, extent, coefficient});
      if (dividend) add_index(*dividend);
    }
  }

  void add_place(const Place& place) {
    const auto& [buffer, strides, base] = place;
    add(number_of(buffer));
    add_dims(strides);
    add_index(base);
  }

  void add_next_value() {
    Value value = pending_.back();
    pending_.pop_back();
    int64_t& number = numbers_[value];
    add(number);  // 0 for a new one
    if (number) return;
    number = std::ssize(numbers_);
    add(static_cast<int64_t>(value->dtype()));
    add_dims(value->shape());
    const bool is_stored = storage_.stored.contains(value);
    add(is_stored);
    if (is_stored) return add_place(storage_.places.at(value));
    add_computation(value);
  }

  void add_computation(Value node) {
    computed.push_back(node);
    add(static_cast<int64_t>(node->op));
    add(static_cast<int64_t>(node->attrs.fn));
    add_dims(node->attrs.offsets);
    // Attributes compare 0.0 equal to -0.0.
    add(std::bit_cast<int64_t>(node->attrs.scalar.real));
    add(node->attrs.scalar.integer);
    if (node->op == Op::Counter) add_index(storage_.counters.at(node));
    add(std::ssize(node->operands));
    pending_.insert(pending_.end(), node->operands.begin(), node->operands.end());
  }

  void add_masks(Value node) {
    const std::vector<FactorMask> masks = factor_masks(*node, storage_.stored);
    add(std::ssize(masks));
    for (const auto& [factor, views, runs] : masks) {
      add(factor);
      add(std::ssize(views));
      for (Value view : views) {
        computed.push_back(view);
        add(static_cast<int64_t>(view->op));
        add_dims(view->operands[0]->shape());
        if (view->op == Op::Piece) pending_.push_back(view->operands[1]);
      }
      pending_.push_back(runs);
    }
  }

  const Storage& storage_;
  std::vector<int64_t> words_;
  std::vector<Value> pending_;
  ValueMap<int64_t> numbers_{kUsualNodes};
};

}  // namespace

BoundKernel KernelMemo::get(const Group& group, const std::function<bool(int)>& is_read,
                            const std::function<BoundKernel()>& make) {
  GroupSignature signature(group, storage_, is_read);
  std::vector<Known>& candidates = known_[signature.key()];
  for (const Known& known : candidates) {
    if (!std::ranges::equal(known.computed, signature.computed, {}, &Node::attrs, &Node::attrs))
      continue;
    BoundKernel copy = known.made;
    for (int32_t& buffer : copy.buffers) buffer = signature.buffers.at(buffer);
    return copy;
  }
  BoundKernel made = make();
  Known known{std::move(signature.computed), made};
  for (int32_t& buffer : known.made.buffers) buffer = signature.number_of(buffer);
  // The bound keeps a long run of near misses from taking quadratic time.
  if (candidates.size() < kMostCandidates) candidates.push_back(std::move(known));
  return made;
}

}  // namespace tremula
