#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tremula {

/// Zeroed, cache-line aligned bytes; on huge pages if there are many.
class Memory {
 public:
  Memory() = default;
  /// Throws std::bad_alloc.
  explicit Memory(int64_t bytes);

  std::byte* data() const { return data_; }

 private:
  std::shared_ptr<void> owner_;
  std::byte* data_ = nullptr;
};

}  // namespace tremula
