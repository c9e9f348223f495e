// Elements become unsigned keys in the wanted order. A radix sort orders those or, for the first
// few, a buffer of candidates is thinned whenever it is full.

#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "routines/parts.h"

namespace tremula {
namespace {

constexpr int64_t kShortLine = 48;  // for which counting costs more than comparing
constexpr int64_t kFewOf = 16;      // at most one in so many are wanted
constexpr int64_t kSpareCandidates = 32;

template <class Key>
class Keys {
 public:
  Keys(DType dtype, bool descending) : flip_(descending ? ~Key{} : 0) {
    if (is_signed(dtype) || is_float(dtype)) sign_ = Key{1} << (8 * sizeof(Key) - 1);
    if (is_float(dtype))
      store_scalar(&infinity_, dtype, Scalar::of(std::numeric_limits<double>::infinity(), dtype));
  }

  /// Both zeros are equal, and so are all NaNs.
  Key of(Key bits) const {
    if (!infinity_) return bits ^ sign_ ^ flip_;
    const Key size = bits & ~sign_;
    const Key negative = bits & sign_ ? ~Key{} : 0;
    const Key key = sign_ + static_cast<Key>((size ^ negative) - negative);
    return (size > infinity_ ? static_cast<Key>(~Key{}) : key) ^ flip_;
  }

 private:
  Key flip_;
  Key sign_ = 0;
  Key infinity_ = 0;
};

template <class Key, class Position>
struct Entry {
  Key key;
  Position position;

  bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

/// Stable. Gives the one of the two buffers that has the result.
template <class Item>
Item* radix_sort(Item* items, Item* spare, int64_t count) {
  constexpr int kDigits = sizeof items->key;
  auto digit = [](const Item& item, int d) { return static_cast<uint8_t>(item.key >> (8 * d)); };
  std::array<std::array<decltype(items->position), 256>, kDigits> counts{};
  for (int64_t i = 0; i < count; ++i) {
    for (int d = 0; d < kDigits; ++d) ++counts[d][digit(items[i], d)];
  }
  for (int d = 0; d < kDigits; ++d) {
    auto& starts = counts[d];
    if (static_cast<int64_t>(starts[digit(items[0], d)]) == count) continue;
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
    for (int64_t i = 0; i < count; ++i) spare[starts[digit(items[i], d)]++] = items[i];
    std::swap(items, spare);
  }
  return items;
}

template <class Key, class Position>
class Sorter {
 public:
  using Item = Entry<Key, Position>;

  explicit Sorter(const Node& node)
      : lines_(node.operands[0]->shape(), node.axis()),
        wanted_(node.shape()[node.axis()]),
        keys_(node.operands[0]->dtype(), node.attrs.descending),
        selects_(wanted_ * kFewOf <= lines_.length),
        room_(selects_ ? 2 * wanted_ + kSpareCandidates : 2 * lines_.length) {}

  Routine routine(int threads) const {
    const int64_t count = lines_.outer * lines_.inner;
    const int shares = shares_for(count * lines_.length * (selects_ ? 2 : 20), count, threads);
    auto run = [*this, count, shares](std::span<void* const> buffers, int share) {
      Item* items = static_cast<Item*>(buffers[2]) + share * (room_ + kApart);
      const int64_t end = share_start(count, shares, share + 1);
      for (int64_t n = share_start(count, shares, share); n < end; ++n) {
        auto start = [&](int64_t length) {
          return n / lines_.inner * length * lines_.inner + n % lines_.inner;
        };
        const std::byte* in =
            static_cast<const std::byte*>(buffers[0]) + start(lines_.length) * sizeof(Key);
        const Item* sorted = selects_ ? select(in, items) : sort(in, items);
        int64_t* out = static_cast<int64_t*>(buffers[1]) + start(wanted_);
        for (int64_t i = 0; i < wanted_; ++i) out[i * lines_.inner] = sorted[i].position;
      }
    };
    return {run, shares, shares * (room_ + kApart) * static_cast<int64_t>(sizeof(Item))};
  }

 private:
  static constexpr int64_t kApart = 16;  // so that no two threads share a cache line

  Item item(const std::byte* line, int64_t i) const {
    Key bits;
    std::memcpy(&bits, line + i * lines_.inner * sizeof(Key), sizeof(Key));
    return {keys_.of(bits), static_cast<Position>(i)};
  }

  const Item* sort(const std::byte* line, Item* items) const {
    for (int64_t i = 0; i < lines_.length; ++i) items[i] = item(line, i);
    if (lines_.length > kShortLine) return radix_sort(items, items + lines_.length, lines_.length);
    std::sort(items, items + lines_.length);
    return items;
  }

  const Item* select(const std::byte* line, Item* items) const {
    const Sorter own = *this;  // which the stores cannot alias
    int64_t held = std::min(room_, lines_.length);
    for (int64_t i = 0; i < held; ++i) items[i] = item(line, i);
    for (int64_t i = held; i < own.lines_.length;) {
      std::nth_element(items, items + wanted_ - 1, items + held);
      const Key bar = items[wanted_ - 1].key;
      for (held = wanted_; i < own.lines_.length && held < own.room_; ++i) {
        if (const Item next = own.item(line, i); next.key < bar) items[held++] = next;
      }
    }
    std::nth_element(items, items + wanted_ - 1, items + held);
    std::sort(items, items + wanted_);
    return items;
  }

  Lines lines_;
  int64_t wanted_;
  Keys<Key> keys_;
  bool selects_;
  int64_t room_;  // in items, for each thread
};

template <class Key>
Routine sort_by(const Node& node, int threads) {
  if (node.operands[0]->shape()[node.axis()] > std::numeric_limits<int32_t>::max())
    return Sorter<Key, int64_t>(node).routine(threads);
  return Sorter<Key, int32_t>(node).routine(threads);
}

}  // namespace

Routine sort_routine(const Node& argsort, int threads) {
  switch (size_of(argsort.operands[0]->dtype())) {
    case 1: return sort_by<uint8_t>(argsort, threads);
    case 2: return sort_by<uint16_t>(argsort, threads);
    case 4: return sort_by<uint32_t>(argsort, threads);
    default: return sort_by<uint64_t>(argsort, threads);
  }
}

}  // namespace tremula
