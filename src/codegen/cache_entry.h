#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tremula {

/// One file of the disk cache. A missing, damaged or unwritable one is just a miss.
class CacheEntry {
 public:
  using Parts = std::vector<std::string>;

  /// `key` holds all that the contents depend on, beyond this build and this processor. `kind` ends
  /// the file's name. With an empty `directory` there is no cache.
  CacheEntry(const std::string& directory, std::string_view kind,
             const std::vector<std::string_view>& key);

  std::optional<Parts> load() const;
  /// Readers see the whole entry or none. Now and then it evicts the least recently used ones.
  void store(const Parts& parts) const;

 private:
  std::string directory_;
  std::string name_;
};

/// `chosen`, or else the user's folder for caches. Empty under TREMULA_NO_CACHE.
std::string cache_directory(const std::string& chosen = "");

}  // namespace tremula
