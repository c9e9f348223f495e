#pragma once

#include <cstdint>
#include <string>

namespace tremula {

/// How many more bytes this process can fill before the system, its container or its limit on
/// address space stops it. Swap counts.
int64_t free_memory_bytes();

/// Such as "1.5 GiB".
std::string bytes_text(int64_t bytes);

}  // namespace tremula
