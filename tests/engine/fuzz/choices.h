#pragma once

#include <algorithm>
#include <functional>
#include <random>

namespace tremula {

/// The random decisions behind one test case. They are the same with any standard library.
class Choices {
 public:
  explicit Choices(unsigned seed) : random_(seed) {}

  int64_t between(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }
  bool one_in(int64_t n) { return between(1, n) == n; }
  template <class Item>
  Item among(std::initializer_list<Item> items) {
    return items.begin()[between(0, std::ssize(items) - 1)];
  }
  template <class Item>
  std::vector<Item> shuffled(std::vector<Item> items) {
    for (int64_t i = 0; i + 1 < std::ssize(items); ++i)
      std::swap(items[i], items[between(i, std::ssize(items) - 1)]);
    return items;
  }
  /// For bulk data.
  std::mt19937 generator() { return std::mt19937(between(0, 1 << 20)); }

  /// Calls `step` about `usual` times.
  void repeat(int64_t usual, const std::function<void()>& step) {
    for (int64_t done = 0; done < 2 * usual && between(0, done < usual ? 8 * usual : 2); ++done)
      step();
  }

 private:
  std::mt19937 random_;
};

}  // namespace tremula
