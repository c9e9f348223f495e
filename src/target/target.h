#pragma once

#include <cstdint>
#include <string>

#include "target/costs.h"
#include "target/dots.h"

namespace tremula {

inline constexpr int64_t kLineBytes = 64;

/// The machine that code is generated for.
struct Target {
  enum class Vectors : uint8_t { Portable, Neon, Avx2, Avx512 };

  Vectors vectors = Vectors::Portable;
  int64_t l1_bytes = 32 << 10;
  int64_t l2_bytes = 512 << 10;
  int threads = 1;
  /// A shorter kernel stays on one thread: waking another and waiting for it takes a microsecond.
  double min_shared_cycles = 8000;
  Costs costs;
  int dot = -1;  // among `dot_instructions`
  bool has_uneven_cores = false;

  /// This machine, as far as TREMULA_THREADS, TREMULA_VECTORS and TREMULA_DOTS allow.
  static Target host();
  static Costs costs_for(Vectors vectors);

  /// How many threads are worth waking for so much work.
  int threads_for(double cycles) const;
  /// The share of the time that all threads would be busy with kernels of this length, if each
  /// kernel were shared. A parallel loop has to do better.
  double sharing_efficiency(double cycles) const;
  /// Into how many chunks to cut one thread's work, so that threads that finish early can help.
  int64_t chunks_for(double cycles) const;

  /// Elements of so many bytes in a vector register.
  int lanes(int bytes = 4) const;
  int registers() const;
  /// Fewer lanes for a short axis, since masked lanes cost as much as used ones.
  int lanes_for(int64_t extent, int bytes = 4) const;
  std::string vectors_name() const;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// The share of the time that `workers` are busy with this many equal tasks.
inline double balance(int64_t tasks, int64_t workers) {
  return static_cast<double>(tasks) / static_cast<double>(round_up(tasks, workers));
}

}  // namespace tremula
