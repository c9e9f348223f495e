#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tremula {

/// One program's object files on disk. A missing, damaged or unwritable entry is just a miss.
class ObjectCache {
 public:
  /// `description` holds all that the code depends on.
  ObjectCache(const std::string& directory, const std::string& description);

  std::optional<std::vector<std::string>> load() const;
  /// Readers see the whole entry or none. Now and then it evicts the least recently used ones.
  void store(const std::vector<std::string>& objects) const;

 private:
  std::string path() const;

  std::string directory_;
  std::string key_;
};

}  // namespace tremula
