#include "target/free_memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iomanip>
#include <optional>
#include <sstream>

namespace tremula {
namespace {

constexpr int64_t kUnlimited = int64_t{1} << 60;

/// From a line such as "MemAvailable:  1024 kB".
std::optional<int64_t> bytes_in(const char* path, std::string_view name) {
  std::ifstream file(path);
  int64_t kibibytes = 0;
  for (std::string word; file >> word;) {
    if (word == name && file >> kibibytes) return kibibytes << 10;
  }
  return std::nullopt;
}

/// In cgroup v2 or v1. Its count of what is in use includes file pages that it would give up.
int64_t container_limit() {
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) return std::min(limit, kUnlimited);
  }
  return kUnlimited;
}

}  // namespace

int64_t free_memory_bytes() {
  auto own = [](std::string_view name) { return bytes_in("/proc/self/status", name).value_or(0); };
  const int64_t in_memory =
      std::min(bytes_in("/proc/meminfo", "MemAvailable:").value_or(kUnlimited),
               container_limit() - own("RssAnon:"));
  rlimit space{.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &space);
  const auto addresses = static_cast<int64_t>(std::min<rlim_t>(space.rlim_cur, kUnlimited));
  return std::max<int64_t>(std::min(in_memory + bytes_in("/proc/meminfo", "SwapFree:").value_or(0),
                                    addresses - own("VmSize:")),
                           0);
}

std::string bytes_text(int64_t bytes) {
  static constexpr std::array kUnits = {" KiB", " MiB", " GiB", " TiB"};
  double count = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; count >= 1024 && unit + 1 < kUnits.size(); ++unit) count /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << count << kUnits[unit];
  return text.str();
}

}  // namespace tremula
