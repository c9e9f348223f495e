#include "runtime/peak.h"

#include <chrono>
#include <cstring>

#include "runtime/memory.h"
#include "runtime/pool.h"

#if defined(__x86_64__)
#define TREMULA_WITH(features) gnu::target(features)
#else
#define TREMULA_WITH(features)
#endif

namespace tremula {
namespace {

constexpr int kChains = 12;  // independent ones: enough to hide the latency on every core
constexpr int64_t kRounds = 1 << 17;
constexpr int64_t kStreamBytes = 256 << 20;
// Many and short, so that some meet no neighbour on the core, and a clock that has sped up.
constexpr int kComputingTrials = 400;
constexpr int kReadingTrials = 8;

template <int Lanes>
using Floats [[gnu::vector_size(4 * Lanes)]] = float;

// The build turns on -ffp-contract=fast for this file.
template <int Lanes>
[[gnu::always_inline]] inline float multiply_adds(float seed) {
  Floats<Lanes> chains[kChains] = {};
  for (int c = 0; c < kChains; ++c) chains[c] += static_cast<float>(c);
  const Floats<Lanes> term = chains[0] + seed;
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& chain : chains) chain = chain * term + term;
  }
  for (int c = 1; c < kChains; ++c) chains[0] += chains[c];
  float total = 0;
  for (int lane = 0; lane < Lanes; ++lane) total += chains[0][lane];
  return total;
}

[[TREMULA_WITH("avx512f")]] float on_16_lanes(float seed) { return multiply_adds<16>(seed); }
[[TREMULA_WITH("avx2,fma")]] float on_8_lanes(float seed) { return multiply_adds<8>(seed); }
float on_4_lanes(float seed) { return multiply_adds<4>(seed); }

/// Touches each line, in four streams.
float read_lines(const std::byte* start, int64_t bytes) {
  int total = 0;
  for (int64_t at = 0; at < bytes / 4; at += kLineBytes) {
    for (int stream = 0; stream < 4; ++stream)
      total += static_cast<int>(start[stream * (bytes / 4) + at]);
  }
  return static_cast<float>(total);
}

template <class Job>
double best_seconds(int trials, int threads, const Job& job) {
  double best = 1e9;
  for (int trial = 0; trial < trials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    Pool::instance().run(
        threads, [&](int share) { [[maybe_unused]] const volatile float kept = job(share); });
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace

Peak measure_peak(const Target& target) {
  const int lanes = target.lanes();
  const auto arithmetic = lanes == 16 ? on_16_lanes : lanes == 8 ? on_8_lanes : on_4_lanes;
  const volatile float seed = 0.5;
  const double computing =
      best_seconds(kComputingTrials, target.threads, [&](int) { return arithmetic(seed); });

  const Memory memory(kStreamBytes);
  std::memset(memory.data(), 1, kStreamBytes);
  const int64_t each = kStreamBytes / target.threads;
  const double reading = best_seconds(kReadingTrials, target.threads, [&](int share) {
    return read_lines(memory.data() + share * each, each);
  });
  return {2.0 * kRounds * kChains * lanes * target.threads / computing, kStreamBytes / reading};
}

}  // namespace tremula
