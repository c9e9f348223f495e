#include "target/dots.h"

#include <array>

#include "target/platform.h"

namespace tremula {
namespace {

#if defined(__x86_64__)

bool has_avx512_bf16() { return __builtin_cpu_supports("avx512bf16"); }

/// Intel's cores run it at half of float32's speed, or at best as fast.
bool is_amd() { return __builtin_cpu_is("amd"); }

bool has_amx_bf16() {
  static const bool granted = __builtin_cpu_supports("amx-bf16") && request_tile_registers();
  return granted;
}

#else

bool has_avx512_bf16() { return false; }
bool is_amd() { return false; }
bool has_amx_bf16() { return false; }

#endif

constexpr std::array kInstructions = {
    DotInstruction{.name = "amx-bf16",
                   .rows = 16,
                   .lanes = 16,
                   .depth = 32,
                   .cycles = 16,
                   .accumulators = 4,
                   .most_vectors = 2,
                   .most_rows = 32,
                   .is_present = has_amx_bf16,
                   .is_fast = [] { return true; }},
    DotInstruction{.name = "avx512-bf16",
                   .rows = 1,
                   .lanes = 16,
                   .depth = 2,
                   .cycles = 0.5,
                   .accumulators = 24,
                   .most_vectors = 4,
                   .most_rows = 12,
                   .is_present = has_avx512_bf16,
                   .is_fast = is_amd},
};

}  // namespace

std::span<const DotInstruction> dot_instructions() { return kInstructions; }

}  // namespace tremula
