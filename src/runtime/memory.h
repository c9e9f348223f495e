#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace tremula {

/// Zeroed, cache-line aligned bytes; on huge pages if there are many.
class Memory {
 public:
  Memory() = default;
  /// Throws std::bad_alloc.
  explicit Memory(int64_t bytes);

  /// In a nameless file in `directory`. Throws UserError if there is no room.
  static Memory streamed(int64_t bytes, const std::string& directory);
  /// For a range of streamed memory: starts reading it in; or leaves its pages to the file.
  static void fetch(void* start, int64_t bytes);
  static void release(void* start, int64_t bytes);

  std::byte* data() const { return data_; }

 private:
  std::shared_ptr<void> owner_;
  std::byte* data_ = nullptr;
};

/// Such as "1.5 GiB".
std::string bytes_text(int64_t bytes);

}  // namespace tremula
