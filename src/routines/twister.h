#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace tremula {

/// Matsumoto and Nishimura's MT19937, which PyTorch's generators use. It makes many words at a
/// time, so that vector instructions serve.
struct Twister {
  static constexpr int kWords = 624;

  std::array<uint32_t, kWords> words;  // before tempering
  int used = kWords;                   // of those

  /// Each element is 1 if a fraction of 53 bits is below `probability`, and else 0. The fraction
  /// takes the low bits of two words, of which the first is the more significant.
  void draw_mask(double probability, std::span<uint8_t> mask);
  /// In [0, 1), from the low 24 bits of one word each.
  void draw_fractions(std::span<float> fractions);
};

}  // namespace tremula
