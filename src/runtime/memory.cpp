#include "runtime/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <iomanip>

#include "ir/error.h"
#include "target/platform.h"

namespace tremula {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = 2 << 20;

std::byte* aligned(void* start, size_t alignment) {
  return static_cast<std::byte*>(start) + (-reinterpret_cast<uintptr_t>(start) & (alignment - 1));
}

/// On whole pages. A shared mapping loses no data by it, so the edges may overlap other buffers.
void advise(void* start, int64_t bytes, int advice) {
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t skew = reinterpret_cast<uintptr_t>(start) % page;
  madvise(static_cast<std::byte*>(start) - skew, bytes + skew, advice);
}

}  // namespace

Memory Memory::streamed(int64_t bytes, const std::string& directory) {
  std::string path = directory + "/streaming-XXXXXX";
  const int file = mkostemp(path.data(), O_CLOEXEC);
  int error = file < 0 || unlink(path.c_str()) != 0 ? errno : 0;
  // Without its blocks reserved now, a full disk would kill the process at some later write.
  if (!error) error = posix_fallocate(file, 0, bytes);
  void* start = error ? nullptr : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) error = errno;
  if (file >= 0) close(file);
  if (error) {
    throw UserError(cat("Cannot keep ", bytes, " bytes of off-chip tensors in ", directory, ": ",
                        std::strerror(error),
                        ". Set TREMULA_STREAMING_DIR to a folder with room."));
  }
  Memory memory;
  memory.owner_ = {start, [bytes](void* mapped) { munmap(mapped, bytes); }};
  memory.data_ = static_cast<std::byte*>(start);
  return memory;
}

void Memory::fetch(void* start, int64_t bytes) { advise(start, bytes, MADV_WILLNEED); }
void Memory::release(void* start, int64_t bytes) { advise(start, bytes, MADV_DONTNEED); }

Memory::Memory(int64_t bytes) {
  const auto size = static_cast<size_t>(bytes);
  if (size < kHugePage / 2) {
    owner_ = {std::calloc(size + kLine, 1), std::free};
    if (!owner_) throw std::bad_alloc();
    data_ = aligned(owner_.get(), kLine);
    return;
  }
  // A weight and its moments are streamed together, so each starts in different cache sets.
  static std::atomic<size_t> count = 0;
  const size_t stagger = count++ * 17 % 64 * kLine;
  const size_t length = size + stagger + 2 * kHugePage;
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  owner_ = {start, [length](void* mapped) { munmap(mapped, length); }};
  std::byte* first_page = aligned(start, kHugePage);
  // To the nearest huge page: a mostly empty one at the end would waste memory.
  prefer_huge_pages(first_page, (size + kHugePage / 2) / kHugePage * kHugePage);
  data_ = first_page + stagger;
}

std::string bytes_text(int64_t bytes) {
  static constexpr std::array kUnits = {" KiB", " MiB", " GiB", " TiB"};
  double count = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; count >= 1024 && unit + 1 < kUnits.size(); ++unit) count /= 1024;
  return cat(std::fixed, std::setprecision(1), count, kUnits[unit]);
}

}  // namespace tremula
