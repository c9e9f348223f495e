#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <optional>
#include <span>
#include <sstream>
#include <utility>

#include "target/platform.h"
#include "target/target.h"

namespace tremula {
namespace {

namespace fs = std::filesystem;

/// Stops `dl_iterate_phdr` at the object that holds this function, and reads that one's notes.
int find_build_id(dl_phdr_info* object, size_t /*size*/, void* found) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const uintptr_t own = reinterpret_cast<uintptr_t>(&find_build_id) - object->dlpi_addr;
  auto holds_this = [&](const auto& segment) {
    return segment.p_type == PT_LOAD && own - segment.p_vaddr < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_this)) return 0;
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    const auto* start = std::bit_cast<const char*>(object->dlpi_addr + segment.p_vaddr);
    const int64_t alignment = segment.p_align == 8 ? 8 : 4;
    for (int64_t at = 0; std::cmp_less(at, segment.p_memsz);) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(start + at);
      const int64_t contents = round_up(at + int64_t{sizeof note} + note.n_namesz, alignment);
      if (note.n_type == NT_GNU_BUILD_ID)
        *static_cast<std::string_view*>(found) = {start + contents, note.n_descsz};
      at = round_up(contents + note.n_descsz, alignment);
    }
  }
  return 1;
}

/// From a line such as "PPid:  1".
std::optional<int64_t> number_in(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == name && file >> number) return number;
  }
  return std::nullopt;
}

/// From a line such as "MemAvailable:  1024 kB".
int64_t bytes_in(const fs::path& path, std::string_view name, int64_t otherwise = 0) {
  const std::optional<int64_t> kibibytes = number_in(path, name);
  return kibibytes ? *kibibytes << 10 : otherwise;
}

bool was_started_with(const fs::path& process, std::string_view variable) {
  std::ifstream entries(process / "environ");
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry.starts_with(std::string(variable) + "=")) return true;
  }
  return false;
}

/// By the limits in one group's folder, of cgroup v2 or v1.
void tighten(GroupLimits& limits, const fs::path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) limits.cores = std::min(limits.cores, ceil_div(quota, period));
  auto lower = [&](int64_t& limit, const char* name) {
    if (int64_t bytes = 0; std::ifstream(folder / name) >> bytes) limit = std::min(limit, bytes);
  };
  lower(limits.bytes, "memory.max");
  lower(limits.swap_bytes, "memory.swap.max");
  lower(limits.bytes, "memory.limit_in_bytes");
  lower(limits.total_bytes, "memory.memsw.limit_in_bytes");
  // A group of version 1 with no swappiness is killed at its limit, and does not swap.
  if (int swappiness = 0; std::ifstream(folder / "memory.swappiness") >> swappiness && !swappiness)
    lower(limits.total_bytes, "memory.limit_in_bytes");
}

/// The kernel's record also covers a fork that came before the engine was loaded.
bool was_forked_without_exec() {
  constexpr unsigned kForkNoExec = 0x40;  // PF_FORKNOEXEC
  constexpr int kFieldsBeforeFlags = 6;   // after the name, which may hold spaces and brackets
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkNoExec) != 0;
}

bool has_forked = []() noexcept {
  pthread_atfork(nullptr, nullptr, [] { has_forked = true; });
  return false;
}();

}  // namespace

bool is_forked() {
  static const bool was_forked = was_forked_without_exec();
  return has_forked || was_forked;
}

GroupLimits group_limits(const fs::path& root) {
  GroupLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 has no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    // A container may see its own group at the top, and none of the path.
    fs::path folder = root / "sys/fs/cgroup" / controllers;
    tighten(limits, folder);
    for (const fs::path& name : fs::path(path).relative_path()) tighten(limits, folder /= name);
  }
  return limits;
}

int64_t free_memory_bytes(const fs::path& root) {
  const fs::path system = root / "proc/meminfo";
  const fs::path own = root / "proc/self/status";
  const GroupLimits group = group_limits(root);
  // A group's count of what is in use includes file pages that it would give up.
  const int64_t resident = bytes_in(own, "RssAnon:");
  const int64_t swapped = bytes_in(own, "VmSwap:");
  const int64_t in_memory =
      std::min(bytes_in(system, "MemAvailable:", kUnlimited), group.bytes - resident);
  const int64_t in_swap =
      std::clamp<int64_t>(group.swap_bytes - swapped, 0, bytes_in(system, "SwapFree:"));
  rlimit space{.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &space);
  const auto addresses = static_cast<int64_t>(std::min<rlim_t>(space.rlim_cur, kUnlimited));
  const int64_t bytes = std::min({in_memory + in_swap, group.total_bytes - resident - swapped,
                                  addresses - bytes_in(own, "VmSize:")});
  return std::max<int64_t>(bytes, 0);
}

int launcher_of(std::string_view variable, const fs::path& root) {
  int process = getpid();
  while (true) {
    const fs::path folder = root / "proc" / std::to_string(process);
    // The first process of a container has the parent 0.
    const auto parent = static_cast<int>(number_in(folder / "status", "PPid:").value_or(0));
    if (parent == 0 || !was_started_with(folder, variable)) return process;
    process = parent;
  }
}

std::string_view build_id() {
  static const std::string_view id = [] {
    std::string_view found;
    dl_iterate_phdr(find_build_id, &found);
    return found;
  }();
  return id;
}

void prefer_huge_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

bool request_tile_registers() {
#if defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace tremula
