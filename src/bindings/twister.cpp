// Draws from the saved state of a PyTorch generator.

#include "routines/twister.h"

#include <algorithm>

#include "bindings/bindings.h"
#include "ir/error.h"

namespace tremula {
namespace {

/// The start of what `torch.Generator.get_state` gives. Checkpoints hold it, so it does not change.
struct GeneratorState {
  uint64_t seed;
  int32_t left;  // one more than the words that are unused
  int32_t is_seeded;
  uint64_t next;
  std::array<uint64_t, Twister::kWords> words;
};

template <class Draw>
void draw_from(uintptr_t address, size_t bytes, const Draw& draw) {
  GeneratorState& state = *std::bit_cast<GeneratorState*>(address);
  require(bytes >= sizeof state && 0 < state.left && state.left <= Twister::kWords,
          "this is not the state of a Mersenne Twister");
  Twister twister{.used = Twister::kWords + 1 - state.left};
  std::ranges::copy(state.words, twister.words.begin());
  draw(twister);
  std::ranges::copy(twister.words, state.words.begin());
  state.next = twister.used;
  state.left = Twister::kWords + 1 - twister.used;
}

}  // namespace

// Both keep the GIL, so that no other thread starts a draw before the state is put back.
void bind_twister(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "draw_mask",
      [](uintptr_t state, size_t state_bytes, uintptr_t mask, size_t count, double probability) {
        draw_from(state, state_bytes, [&](Twister& twister) {
          twister.draw_mask(probability, {std::bit_cast<uint8_t*>(mask), count});
        });
      },
      "state"_a, "state_bytes"_a, "mask"_a, "count"_a, "probability"_a,
      "Takes addresses, and advances the state. See src/routines/twister.h.");
  module.def(
      "draw_fractions",
      [](uintptr_t state, size_t state_bytes, uintptr_t fractions, size_t count) {
        draw_from(state, state_bytes, [&](Twister& twister) {
          twister.draw_fractions({std::bit_cast<float*>(fractions), count});
        });
      },
      "state"_a, "state_bytes"_a, "fractions"_a, "count"_a,
      "Takes addresses, and advances the state. See src/routines/twister.h.");
}

}  // namespace tremula
