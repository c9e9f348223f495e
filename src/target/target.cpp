#include "target/target.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace tremula {
namespace {

using Vectors = Target::Vectors;

constexpr std::array<std::string_view, 4> kVectorNames = {"portable", "neon", "avx2", "avx512"};
constexpr int kMaxThreads = 1024;

Vectors widest_vectors() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return Vectors::Avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Vectors::Avx2;
#elif defined(__aarch64__)
  return Vectors::Neon;
#endif
  return Vectors::Portable;
}

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

Vectors chosen_vectors() {
  const Vectors widest = widest_vectors();
  const std::string_view asked = setting("TREMULA_VECTORS");
  if (asked.empty()) return widest;
  const auto chosen =
      static_cast<Vectors>(std::ranges::find(kVectorNames, asked) - kVectorNames.begin());
  if (chosen == widest || chosen == Vectors::Portable ||
      (chosen == Vectors::Avx2 && widest == Vectors::Avx512))
    return chosen;
  throw std::invalid_argument("TREMULA_VECTORS is '" + std::string(asked) +
                              "', which this CPU cannot run. Unset it, or set it to '" +
                              std::string(kVectorNames[static_cast<int>(widest)]) + "'.");
}

int chosen_dot(Vectors vectors) {
  const std::string_view asked = setting("TREMULA_DOTS");
  for (int dot = 0; vectors == Vectors::Avx512 && dot < std::ssize(dot_instructions()); ++dot) {
    const DotInstruction& instruction = dot_instructions()[dot];
    const bool is_wanted = asked.empty() ? instruction.is_fast() : asked == instruction.name;
    if (is_wanted && instruction.is_present()) return dot;
  }
  if (asked.empty() || asked == "none") return -1;
  throw std::invalid_argument("TREMULA_DOTS is '" + std::string(asked) +
                              "', which this CPU cannot run. Unset it, or set it to 'none'.");
}

/// The cores that a container's quota pays for, in cgroup v2 or v1.
int64_t quota_cores() {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kMaxThreads;
}

/// 0 if the variable is not set.
int count_in(const char* name) {
  const std::string_view asked = setting(name);
  int count = 0;
  const char* end = std::from_chars(asked.begin(), asked.end(), count).ptr;
  if (asked.empty() || (end == asked.end() && count >= 1 && count <= kMaxThreads)) return count;
  throw std::invalid_argument(std::string(name) + " is '" + std::string(asked) +
                              "'. Set it to a whole number from 1 to 1024, or unset it.");
}

int thread_count() {
  if (const int asked = count_in("TREMULA_THREADS")) return asked;
  const int sharers = std::max(count_in("LOCAL_WORLD_SIZE"), 1);  // torchrun's on this host
  cpu_set_t allowed;
  const int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                            ? CPU_COUNT(&allowed)
                            : sysconf(_SC_NPROCESSORS_ONLN);
  return std::max(static_cast<int>(std::min(cores, quota_cores())) / sharers, 1);
}

Costs chosen_costs() {
  Costs costs;
  std::istringstream words{std::string(setting("TREMULA_COSTS"))};
  for (std::string name; std::getline(words >> std::ws, name, '=');) {
    bool is_valid = false;
    for_each_scheduling_cost([&](std::string_view own, double Costs::* cost) {
      is_valid |= own == name && words >> costs.*cost && costs.*cost > 0;
    });
    if (!is_valid)
      throw std::invalid_argument("TREMULA_COSTS cannot set '" + name +
                                  "'. Give positive values to constants of src/target/costs.h, as "
                                  "in 'far_byte=0.2 guard=4'.");
  }
  return costs;
}

}  // namespace

Target Target::host() {
  Target target{.vectors = chosen_vectors(), .threads = thread_count(), .costs = chosen_costs()};
  target.dot = chosen_dot(target.vectors);
  // Some C libraries answer 0 for "unknown".
  if (const int64_t l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE); l1 > 0) target.l1_bytes = l1;
  if (const int64_t l2 = sysconf(_SC_LEVEL2_CACHE_SIZE); l2 > 0) target.l2_bytes = l2;
  return target;
}

int Target::lanes() const { return std::array{4, 4, 8, 16}[static_cast<int>(vectors)]; }

int Target::registers() const { return std::array{16, 32, 16, 32}[static_cast<int>(vectors)]; }

int Target::lanes_for(int64_t extent) const {
  int count = lanes();
  while (count > 1 && count / 2 >= extent) count /= 2;
  return count;
}

std::string Target::vectors_name() const {
  return std::string(kVectorNames[static_cast<int>(vectors)]);
}

}  // namespace tremula
