#include "target/target.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "target/platform.h"
#include "target/topology.h"

namespace tremula {
namespace {

using Vectors = Target::Vectors;

constexpr std::array<std::string_view, 4> kVectorNames = {"portable", "neon", "avx2", "avx512"};
constexpr int kMaxThreads = 1024;
constexpr int64_t kMostL2Bytes = 4
                                 << 20;  // virtual machines may claim a shared cache for each core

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

/// 0 if the variable is not set.
int count_in(const char* name) {
  const std::string_view asked = setting(name);
  int count = 0;
  const char* end = std::from_chars(asked.begin(), asked.end(), count).ptr;
  if (asked.empty() || (end == asked.end() && count >= 1 && count <= kMaxThreads)) return count;
  throw std::invalid_argument(std::string(name) + " is '" + std::string(asked) +
                              "'. Set it to a whole number from 1 to 1024, or unset it.");
}

/// The processes that a launcher has started on this host.
struct Sharers {
  int64_t count = 1;
  std::string_view variable;  // that gave the count
  int64_t most_processors = kUnlimited;
};

/// Slurm lists a count for each host, and writes "2,2,2,1" as "2(x3),1".
int64_t slurm_tasks(std::string_view list, std::string_view host) {
  auto number = [](std::string_view text) {
    int64_t value = 0;
    std::from_chars(text.begin(), text.end(), value);
    return value;
  };
  int64_t hosts_before = number(host);
  std::istringstream entries{std::string(list)};
  for (std::string entry; std::getline(entries, entry, ',');) {
    const size_t times = entry.find('x');
    hosts_before -= times == std::string::npos ? 1 : number(entry.substr(times + 1));
    if (hosts_before < 0) return std::max<int64_t>(number(entry), 1);
  }
  return 1;
}

/// The launchers are asked from the inside out: srun may start mpirun, and either torchrun.
Sharers sharers() {
  if (const int count = count_in("LOCAL_WORLD_SIZE")) return {count, "LOCAL_WORLD_SIZE"};
  if (const int count = count_in("OMPI_COMM_WORLD_LOCAL_SIZE"))
    return {count, "OMPI_COMM_WORLD_LOCAL_SIZE"};
  if (const int count = count_in("MPI_LOCALNRANKS")) return {count, "MPI_LOCALNRANKS"};
  const int64_t tasks = slurm_tasks(setting("SLURM_STEP_TASKS_PER_NODE"), setting("SLURM_NODEID"));
  if (tasks == 1) return {};
  // Slurm's daemon may use the whole host, also where the job has only a part of it.
  const int granted = count_in("SLURM_CPUS_ON_NODE");
  return {tasks, "SLURM_STEP_TASKS_PER_NODE", granted ? granted : kUnlimited};
}

int thread_count(int64_t processors) {
  if (const int asked = count_in("TREMULA_THREADS")) return asked;
  const Sharers job = sharers();
  // They divide the launcher's processors, since it may have bound each to a part of those.
  const int64_t shared =
      job.count > 1 ? Topology::host().count_with(launcher_of(job.variable)) : processors;
  const int64_t share = std::min({shared, job.most_processors, group_limits().cores}) / job.count;
  return static_cast<int>(std::clamp<int64_t>(std::min(processors, share), 1, kMaxThreads));
}

Costs chosen_costs(Vectors vectors) {
  Costs costs = Target::costs_for(vectors);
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
  using Processor = Topology::Processor;
  const std::vector<Processor> all = Topology::host().processors();
  const Vectors vectors = chosen_vectors();
  Target target{.vectors = vectors,
                .threads = thread_count(std::ssize(all)),
                .costs = chosen_costs(vectors),
                .dot = chosen_dot(vectors)};
  target.has_uneven_cores =
      std::ranges::count(all, all[0].kind, &Processor::kind) < std::ssize(all);
  // Any core may take any task.
  const Processor& least = *std::ranges::min_element(all, {}, &Processor::l2_bytes);
  if (least.l1_bytes > 0) target.l1_bytes = least.l1_bytes;
  if (least.l2_bytes > 0) target.l2_bytes = std::min(least.l2_bytes, kMostL2Bytes);
  return target;
}

Costs Target::costs_for(Vectors vectors) {
  Costs costs;
  if (vectors != Vectors::Neon) return costs;
  // From Arm's optimisation guide for the Neoverse N1, and not fitted. A vector is a quarter of a
  // line, a multiply-add can take a factor from a lane, and single lanes load one by one.
  costs.vector_load = 0.1;
  costs.broadcast = 0.1;
  costs.unaligned_loads = 1.1;
  costs.finish_across_lanes = 2;
  costs.transposed_vector = 2;
  costs.gathered_lane = 1.5;
  return costs;
}

int Target::threads_for(double cycles) const {
  if (cycles <= min_shared_cycles) return 1;
  return static_cast<int>(
      std::min<double>(1 + std::ceil(cycles / (min_shared_cycles + 1)), threads));
}

double Target::sharing_efficiency(double cycles) const {
  constexpr double kOnTwoCores = 0.8;
  // Each further thread fetches its own copy of operands that others wrote. On 4 to 16 cores, that
  // cost large models this share of their work for each thread.
  constexpr double kLostToEachThread = 0.05;
  const int further = std::max(threads - 2, 0);
  return kOnTwoCores * cycles /
         (cycles * (1 + further * kLostToEachThread) + further * min_shared_cycles / 2);
}

int64_t Target::chunks_for(double cycles) const {
  constexpr double kMostChunks = 8;
  return static_cast<int64_t>(std::clamp(cycles / (16 * min_shared_cycles + 1), 1.0, kMostChunks));
}

int Target::lanes(int bytes) const {
  return std::array{16, 16, 32, 64}[static_cast<int>(vectors)] / bytes;
}

int Target::registers() const { return std::array{16, 32, 16, 32}[static_cast<int>(vectors)]; }

int Target::lanes_for(int64_t extent, int bytes) const {
  int count = lanes(bytes);
  while (count > 1 && count / 2 >= extent) count /= 2;
  return count;
}

std::string Target::vectors_name() const {
  return std::string(kVectorNames[static_cast<int>(vectors)]);
}

}  // namespace tremula
