#include "target/topology.h"

#include <dlfcn.h>
#include <hwloc.h>

#include <algorithm>
#include <map>
#include <stdexcept>

namespace tremula {
namespace {

// With more, a core's second thread adds more waiting than work.
constexpr int kFewCores = 3;

using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

CpuSet empty_set() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

template <class Function>
Function* loaded_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// Under OMP_PROC_BIND, an OpenMP runtime binds the main thread to the first of its places.
std::vector<CpuSet> open_mp_places() {
  const auto place_count = loaded_function<int()>("omp_get_num_places");
  const auto size_of_place = loaded_function<int(int)>("omp_get_place_num_procs");
  const auto read_place = loaded_function<void(int, int*)>("omp_get_place_proc_ids");
  std::vector<CpuSet> places;
  for (int place = 0; place_count && place < place_count(); ++place) {
    std::vector<int> numbers(size_of_place(place));
    read_place(place, numbers.data());
    places.push_back(empty_set());
    for (int number : numbers) hwloc_bitmap_set(places.back().get(), number);
  }
  return places;
}

CpuSet allowed_set(hwloc_topology_t tree) {
  CpuSet allowed = empty_set();
  if (hwloc_get_cpubind(tree, allowed.get(), HWLOC_CPUBIND_THREAD) != 0)
    hwloc_bitmap_copy(allowed.get(), hwloc_topology_get_allowed_cpuset(tree));
  const std::vector<CpuSet> places = open_mp_places();
  auto is_own = [&](const CpuSet& place) {
    return hwloc_bitmap_isequal(place.get(), allowed.get());
  };
  if (std::ranges::any_of(places, is_own)) {
    for (const CpuSet& place : places) hwloc_bitmap_or(allowed.get(), allowed.get(), place.get());
  }
  return allowed;
}

int cores_in(hwloc_topology_t tree, hwloc_const_cpuset_t set) {
  int count = 0;
  for (hwloc_obj_t core = nullptr;
       (core = hwloc_get_next_obj_covering_cpuset_by_type(tree, set, HWLOC_OBJ_CORE, core));)
    ++count;
  return count;
}

void keep_those_for_threads(hwloc_topology_t tree, hwloc_cpuset_t set) {
  if (cores_in(tree, set) > kFewCores) hwloc_bitmap_singlify_per_core(tree, set, 0);
}

int64_t cache_bytes(hwloc_topology_t tree, hwloc_obj_t unit, hwloc_obj_type_t level) {
  hwloc_obj_t cache = hwloc_get_ancestor_obj_by_type(tree, level, unit);
  if (!cache) return 0;
  return static_cast<int64_t>(cache->attr->cache.size) / std::max(cores_in(tree, cache->cpuset), 1);
}

hwloc_obj_t domain_of(hwloc_obj_t unit) {
  while (unit->parent && unit->type != HWLOC_OBJ_L3CACHE && !unit->memory_arity)
    unit = unit->parent;
  return unit;
}

}  // namespace

Topology::Topology(const std::string& description) {
  hwloc_topology_t tree = nullptr;
  if (hwloc_topology_init(&tree) != 0) throw std::bad_alloc();
  tree_ = {tree, hwloc_topology_destroy};
  // What is allowed may change while the process runs.
  hwloc_topology_set_flags(tree, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  if ((!description.empty() && hwloc_topology_set_synthetic(tree, description.c_str()) != 0) ||
      hwloc_topology_load(tree) != 0)
    throw std::runtime_error("hwloc cannot describe this machine. Unset any HWLOC_ variables.");
}

const Topology& Topology::host() {
  static const Topology& topology = *new Topology;  // threads outlive main
  return topology;
}

std::vector<Topology::Processor> Topology::processors() const {
  hwloc_topology_t tree = tree_.get();
  const CpuSet set = allowed_set(tree);
  keep_those_for_threads(tree, set.get());
  std::vector<Processor> found;
  std::map<hwloc_obj_t, int> domains;
  for (hwloc_obj_t unit = nullptr;
       (unit = hwloc_get_next_obj_inside_cpuset_by_type(tree, set.get(), HWLOC_OBJ_PU, unit));) {
    found.push_back({.number = unit->os_index,
                     .l1_bytes = cache_bytes(tree, unit, HWLOC_OBJ_L1CACHE),
                     .l2_bytes = cache_bytes(tree, unit, HWLOC_OBJ_L2CACHE),
                     .kind = hwloc_cpukinds_get_by_cpuset(tree, unit->cpuset, 0),
                     .domain = domains.try_emplace(domain_of(unit), domains.size()).first->second});
  }
  if (found.empty()) found.emplace_back();
  return found;
}

int64_t Topology::count_with(int process) const {
  hwloc_topology_t tree = tree_.get();
  const CpuSet set = allowed_set(tree);
  if (const CpuSet other = empty_set(); hwloc_get_proc_cpubind(tree, process, other.get(), 0) == 0)
    hwloc_bitmap_or(set.get(), set.get(), other.get());
  keep_those_for_threads(tree, set.get());
  return hwloc_get_nbobjs_inside_cpuset_by_type(tree, set.get(), HWLOC_OBJ_PU);
}

std::string Topology::model() const {
  hwloc_obj_t package = hwloc_get_obj_by_type(tree_.get(), HWLOC_OBJ_PACKAGE, 0);
  const char* name = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : nullptr;
  return name ? name : "";
}

void Topology::bind(std::span<const std::thread::native_handle_type> workers) const {
  const std::vector<Processor> all = processors();
  // With fewer, other processes may be about, and all would crowd the first domain.
  const bool fills = workers.size() + 1 == all.size() && all.back().domain > 0;
  const CpuSet allowed = allowed_set(tree_.get());
  const CpuSet set = empty_set();
  for (size_t worker = 0; worker < workers.size(); ++worker) {
    hwloc_bitmap_copy(set.get(), allowed.get());
    if (fills) {
      hwloc_obj_t unit = hwloc_get_pu_obj_by_os_index(tree_.get(), all[worker + 1].number);
      hwloc_bitmap_and(set.get(), set.get(), domain_of(unit)->cpuset);
    }
    hwloc_set_thread_cpubind(tree_.get(), workers[worker], set.get(), 0);
  }
}

}  // namespace tremula
