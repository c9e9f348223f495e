#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "ir/error.h"
#include "ir/graph.h"

namespace tremula {

/// A hash table in one array, for passes that note something about each node. A standard map spends
/// most of such a pass on allocations and cache misses. Adding a key may move the entries.
template <class T>
class ValueMap {
 public:
  explicit ValueMap(size_t expected = 0) { reserve(expected); }

  void reserve(size_t count) {
    const size_t wanted = std::bit_ceil(std::max(2 * count, kFewestSlots));
    if (wanted <= slots_.size()) return;
    for (Slot& old : std::exchange(slots_, std::vector<Slot>(wanted))) {
      if (old.key) slots_[place_of(old.key)] = std::move(old);
    }
  }

  size_t size() const { return size_; }
  bool contains(Value key) const { return slots_[place_of(key)].key != nullptr; }

  const T& at(Value key) const {
    const Slot& slot = slots_[place_of(key)];
    if (!slot.key) throw InternalError("a pass asks about a node that it has not seen");
    return slot.value;
  }

  /// The key must not be null.
  T& operator[](Value key) {
    size_t place = place_of(key);
    if (!slots_[place].key) {
      if (2 * ++size_ > slots_.size()) {
        reserve(size_);
        place = place_of(key);
      }
      slots_[place].key = key;
    }
    return slots_[place].value;
  }

 private:
  struct Slot {
    Value key = nullptr;
    T value{};
  };

  static constexpr size_t kFewestSlots = 16;
  static constexpr size_t kStep = 0x9e3779b1;  // odd, so that a search can reach each slot

  /// Nodes that are neighbours in memory get neighbouring slots, since passes visit them in order.
  size_t place_of(Value key) const {
    const size_t mask = slots_.size() - 1;
    size_t place = (std::bit_cast<uintptr_t>(key) / std::bit_floor(sizeof(Node))) & mask;
    while (slots_[place].key && slots_[place].key != key) place = (place + kStep) & mask;
    return place;
  }

  std::vector<Slot> slots_;
  size_t size_ = 0;
};

class ValueSet {
 public:
  explicit ValueSet(size_t expected = 0) : map_(expected) {}

  /// False if it was there already.
  bool insert(Value value) { return !std::exchange(map_[value], true); }
  bool contains(Value value) const { return map_.contains(value); }

 private:
  ValueMap<bool> map_;
};

}  // namespace tremula
