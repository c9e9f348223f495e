#include "routines/twister.h"

#include <algorithm>
#include <cmath>

// The engine is built for the oldest processors, so these loops get a copy for each vector width.
#if defined(__x86_64__)
#define FOR_EACH_VECTOR_WIDTH [[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

namespace tremula {
namespace {

constexpr int kWords = Twister::kWords;
constexpr int kMiddle = 397;
constexpr int kWindow = 8 * kWords;  // it stays in the first cache
constexpr uint32_t kHighMask = (1U << 21) - 1;

/// Continues the sequence, whose last `kWords` words are at `old`, by `count` words.
FOR_EACH_VECTOR_WIDTH void extend(uint32_t* old, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t next = old[i + 1];
    const uint32_t joined = (old[i] & 0x80000000) | (next & 0x7FFFFFFF);
    old[i + kWords] = old[i + kMiddle] ^ (joined >> 1) ^ (-(next & 1) & 0x9908B0DF);
  }
}

uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9D2C5680;
  word ^= (word << 15) & 0xEFC60000;
  return word ^ (word >> 18);
}

/// Looks at the first word of each pair only. False if that left an element undecided.
FOR_EACH_VECTOR_WIDTH bool compare_high_words(const uint32_t* __restrict words, int32_t limit,
                                              uint8_t* __restrict mask, int64_t count) {
  uint32_t least_difference = 1;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t difference = (tempered(words[2 * i]) & kHighMask) - limit;
    mask[i] = difference >> 31;
    least_difference = std::min(least_difference, difference);
  }
  return least_difference != 0;
}

void compare_pairs(const uint32_t* words, uint64_t limit, std::span<uint8_t> mask) {
  for (size_t i = 0; i < mask.size(); ++i) {
    const uint64_t high = tempered(words[2 * i]) & kHighMask;
    mask[i] = (high << 32 | tempered(words[2 * i + 1])) < limit;
  }
}

FOR_EACH_VECTOR_WIDTH void to_fractions(const uint32_t* __restrict words,
                                        float* __restrict fractions, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    fractions[i] =
        static_cast<float>(static_cast<int32_t>(tempered(words[i]) & 0xFFFFFF)) * 0x1p-24F;
}

/// Calls `fill(words, part)` for each part of `elements` in turn, with `each` words an element.
template <class Element, class Fill>
void draw(Twister& twister, std::span<Element> elements, int64_t each, const Fill& fill) {
  alignas(64) std::array<uint32_t, kWindow> window;
  std::ranges::copy(twister.words, window.begin());
  while (!elements.empty()) {
    const int64_t count = std::min(std::ssize(elements), (kWindow - twister.used) / each);
    const int64_t end = twister.used + count * each;
    // The state is the whole block that the last word comes from.
    const int64_t last_block = (end - 1) / kWords * kWords;
    extend(window.data(), last_block);
    fill(&window[twister.used], elements.first(count));
    if (last_block) std::copy_n(&window[last_block], kWords, window.begin());
    twister.used = static_cast<int>(end - last_block);
    elements = elements.subspan(count);
  }
  std::copy_n(window.begin(), kWords, twister.words.begin());
}

}  // namespace

void Twister::draw_mask(double probability, std::span<uint8_t> mask) {
  const auto limit = static_cast<uint64_t>(std::ceil(probability * 0x1p53));
  draw(*this, mask, 2, [&](const uint32_t* pairs, std::span<uint8_t> part) {
    if (!compare_high_words(pairs, static_cast<int32_t>(limit >> 32), part.data(),
                            std::ssize(part)))
      compare_pairs(pairs, limit, part);
  });
}

void Twister::draw_fractions(std::span<float> fractions) {
  draw(*this, fractions, 1, [](const uint32_t* drawn, std::span<float> part) {
    to_fractions(drawn, part.data(), std::ssize(part));
  });
}

}  // namespace tremula
