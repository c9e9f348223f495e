#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>

// What only the operating system can answer, beyond POSIX and hwloc.

namespace tremula {

inline constexpr int64_t kUnlimited = int64_t{1} << 60;

/// The tightest limits of this process's control group and of those around it.
struct GroupLimits {
  int64_t cores = kUnlimited;  // that the quota of time pays for
  int64_t bytes = kUnlimited;
  int64_t swap_bytes = kUnlimited;   // version 2 limits swap alone
  int64_t total_bytes = kUnlimited;  // version 1 limits memory and swap together
};
GroupLimits group_limits(const std::filesystem::path& root = "/");

/// How many more bytes this process can fill before the system, its control group or its limit on
/// address space stops it. Swap counts as far as the group may use it.
int64_t free_memory_bytes(const std::filesystem::path& root = "/");

/// The id of the process that brought `variable` into this one's environment: the nearest, from
/// this one up, that was started without it or is another user's.
int launcher_of(std::string_view variable, const std::filesystem::path& root = "/");

/// Whether this process was made by `fork` and has not run `exec` since.
bool is_forked();

/// The linker's hash of the engine as it was loaded, whatever is on the disk now. It may be empty.
std::string_view build_id();

void prefer_huge_pages(void* start, size_t bytes);

/// Asks for the use of AMX's tile registers.
bool request_tile_registers();

}  // namespace tremula
