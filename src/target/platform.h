#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>

// What only the operating system can answer, beyond POSIX and hwloc.

namespace tremula {

inline constexpr int64_t kUnlimited = int64_t{1} << 60;

/// The tightest limits of this process's control group and of those around it.
struct GroupLimits {
  int64_t cores = kUnlimited;  // that the quota of time pays for
  int64_t bytes = kUnlimited;
};
GroupLimits group_limits(const std::filesystem::path& root = "/");

/// How many more bytes this process can fill before the system, its control group or its limit on
/// address space stops it. Swap counts.
int64_t free_memory_bytes();

/// Whether this process was made by `fork` and has not run `exec` since.
bool is_forked();

void prefer_huge_pages(void* start, size_t bytes);

/// Asks for the use of AMX's tile registers.
bool request_tile_registers();

}  // namespace tremula
