#include "runtime/memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

namespace tremula {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = 2 << 20;

std::byte* aligned(void* start, size_t alignment) {
  return static_cast<std::byte*>(start) + (-reinterpret_cast<uintptr_t>(start) & (alignment - 1));
}

}  // namespace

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
  madvise(first_page, (size + kHugePage / 2) / kHugePage * kHugePage, MADV_HUGEPAGE);
  data_ = first_page + stagger;
}

}  // namespace tremula
