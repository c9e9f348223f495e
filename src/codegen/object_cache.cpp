// An entry is a checksum of the key and the rest, then each object's size and bytes.

#include "codegen/object_cache.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/CachePruning.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>
#include <utime.h>

namespace tremula {
namespace {

constexpr const char* kPrefix = "llvmcache-";  // pruning touches no other file
constexpr const char* kSuffix = ".kernels";
constexpr auto kLongestUnused = std::chrono::days(30);
constexpr uint64_t kMaxCacheBytes = uint64_t{1} << 30;

std::string digest(llvm::StringRef text) {
  return llvm::toHex(llvm::BLAKE3::hash<16>(llvm::arrayRefFromStringRef(text)), true);
}

}  // namespace

ObjectCache::ObjectCache(const std::string& directory, const std::string& description)
    : directory_(directory + "/"), key_(digest(description)) {}

std::string ObjectCache::path() const { return directory_ + kPrefix + key_ + kSuffix; }

std::optional<std::vector<std::string>> ObjectCache::load() const {
  const auto file = llvm::MemoryBuffer::getFile(path(), false, false, true);
  if (!file) return std::nullopt;
  auto [checksum, rest] = (*file)->getBuffer().split('\n');
  if (checksum != digest(key_ + rest.str())) return std::nullopt;
  std::vector<std::string> objects;
  for (size_t size = 0; !rest.consumeInteger(10, size); rest = rest.substr(size + 1)) {
    objects.push_back(rest.substr(1, size).str());
  }
  utime(path().c_str(), nullptr);  // pruning goes by times of access, which some mounts do not keep
  return objects;
}

void ObjectCache::store(const std::vector<std::string>& objects) const {
  std::string contents;
  for (const std::string& object : objects)
    contents += std::to_string(object.size()) + '\n' + object;
  if (llvm::sys::fs::create_directories(directory_)) return;
  llvm::consumeError(llvm::writeToOutput(path(), [&](llvm::raw_ostream& out) {
    auto& file = static_cast<llvm::raw_fd_ostream&>(out);
    file << digest(key_ + contents) << '\n' << contents;
    file.flush();
    const std::error_code error = file.error();
    file.clear_error();  // or closing the file would abort the process
    return llvm::errorCodeToError(error);
  }));
  llvm::pruneCache(directory_, {.Expiration = kLongestUnused, .MaxSizeBytes = kMaxCacheBytes});
}

}  // namespace tremula
