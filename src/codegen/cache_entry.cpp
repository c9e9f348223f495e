// An entry is a checksum of its name and its parts, then each part's size and bytes.

#include "codegen/cache_entry.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/CachePruning.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/raw_ostream.h>
#include <llvm/TargetParser/Host.h>
#include <sys/resource.h>
#include <unistd.h>
#include <utime.h>

#include <atomic>
#include <random>
#include <set>

#include "target/platform.h"

namespace tremula {
namespace {

constexpr const char* kPrefix = "llvmcache-";  // pruning touches no other file
constexpr auto kLongestUnused = std::chrono::days(30);
constexpr uint64_t kMaxCacheBytes = uint64_t{1} << 30;
constexpr uint64_t kMaxCacheFiles = 20'000;  // pruning looks at each
constexpr uint64_t kMaxEntryBytes = kMaxCacheBytes / 8;
constexpr uint64_t kBytesBetweenPrunings = kMaxCacheBytes / 32;

std::string digest(const std::vector<std::string_view>& texts) {
  llvm::BLAKE3 hash;
  for (const std::string_view text : texts) {
    hash.update(std::to_string(text.size()) + '\n');
    hash.update(llvm::StringRef(text));
  }
  return llvm::toHex(hash.final<16>(), true);
}

std::string describe_processor() {
  std::set<std::string> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures()) {
    if (feature.second) features.insert(feature.first().str());
  }
  return llvm::sys::getHostCPUName().str() + ' ' + llvm::join(features, " ");
}

/// A write past the process's limit would raise SIGXFSZ.
bool may_write(uint64_t bytes) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  return bytes <= kMaxEntryBytes && bytes <= limit.rlim_cur;
}

/// LLVM's own `writeToOutput` would install handlers for the user's signals.
bool write_whole(const std::string& path, const std::string& contents) {
  int descriptor = 0;
  const std::string temporary = path + '.' + std::to_string(std::random_device()());
  if (llvm::sys::fs::openFileForWrite(temporary, descriptor, llvm::sys::fs::CD_CreateNew))
    return false;
  llvm::raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << contents;
  file.close();
  const bool is_written = !file.has_error() && !llvm::sys::fs::rename(temporary, path);
  file.clear_error();  // or its destructor would abort the process
  if (!is_written) unlink(temporary.c_str());
  return is_written;
}

void prune(const std::string& directory, uint64_t added_bytes) {
  static std::atomic<uint64_t> unpruned_bytes = 0;
  llvm::CachePruningPolicy policy{
      .Expiration = kLongestUnused, .MaxSizeBytes = kMaxCacheBytes, .MaxSizeFiles = kMaxCacheFiles};
  if ((unpruned_bytes += added_bytes) > kBytesBetweenPrunings) {
    unpruned_bytes = 0;
    policy.Interval = std::chrono::seconds(0);  // which is otherwise 20 minutes
  }
  llvm::pruneCache(directory, policy);
}

}  // namespace

CacheEntry::CacheEntry(const std::string& directory, std::string_view kind,
                       const std::vector<std::string_view>& key) {
  if (directory.empty() || build_id().empty()) return;
  static const std::string processor = describe_processor();
  directory_ = directory + '/';
  name_ = kPrefix + digest({build_id(), processor, digest(key)}) + '.' + std::string(kind);
}

std::optional<CacheEntry::Parts> CacheEntry::load() const {
  if (directory_.empty()) return std::nullopt;
  const std::string path = directory_ + name_;
  const auto file = llvm::MemoryBuffer::getFile(path, false, false, /*IsVolatile=*/true);
  if (!file) return std::nullopt;
  auto [checksum, rest] = (*file)->getBuffer().split('\n');
  if (checksum != digest({name_, rest})) return std::nullopt;
  Parts parts;
  for (size_t size = 0; !rest.consumeInteger(10, size); rest = rest.substr(size + 1))
    parts.push_back(rest.substr(1, size).str());
  utime(path.c_str(), nullptr);  // pruning goes by times of access, which some mounts do not keep
  return parts;
}

void CacheEntry::store(const Parts& parts) const {
  if (directory_.empty()) return;
  std::string contents;
  for (const std::string& part : parts)
    contents.append(std::to_string(part.size()) + '\n').append(part);
  contents.insert(0, digest({name_, contents}) + '\n');
  if (!may_write(contents.size()) || llvm::sys::fs::create_directories(directory_)) return;
  if (write_whole(directory_ + name_, contents)) prune(directory_, contents.size());
}

std::string cache_directory(const std::string& chosen) {
  auto variable = [](const char* name) -> std::string {
    const char* value = std::getenv(name);
    return value ? value : "";
  };
  if (const std::string off = variable("TREMULA_NO_CACHE"); !off.empty() && off != "0") return "";
  if (!chosen.empty()) return chosen;
  if (const std::string root = variable("XDG_CACHE_HOME"); !root.empty()) return root + "/tremula";
  llvm::SmallString<128> home;
  return llvm::sys::path::home_directory(home) ? home.str().str() + "/.cache/tremula" : "";
}

}  // namespace tremula
