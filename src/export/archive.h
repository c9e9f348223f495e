#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

// The container of an export: a zip file with a manifest of checksums. docs/exports.md describes
// it, and python/tremula/core/archive.py is its twin.

struct zip;

namespace tremula {

/// A file has the later version only if its sizes vary, so that earlier releases open the others.
inline constexpr int kFixedSizesVersion = 2;
inline constexpr int kVaryingSizesVersion = 3;

/// Throws UserError if the file cannot be opened or has another version, and else InternalError.
class ArchiveReader {
 public:
  explicit ArchiveReader(const std::filesystem::path& path);

  int version() const { return version_; }
  /// By member.
  const std::map<std::string, std::string>& checksums() const { return checksums_; }
  /// Tests the member's checksum.
  std::string read(const std::string& member);
  size_t size(const std::string& member);
  /// Does not test the manifest's checksum.
  std::string read_start(const std::string& member, size_t bytes);

 private:
  std::unique_ptr<zip, void (*)(zip*)> zip_;
  uintmax_t file_bytes_ = 0;
  int version_ = 0;
  std::map<std::string, std::string> checksums_;
};

/// The file appears whole at `finish`, and until then an older one stays as it is.
class ArchiveWriter {
 public:
  using Maker = std::function<std::string()>;

  explicit ArchiveWriter(const std::filesystem::path& path);
  ~ArchiveWriter();

  void add(const std::string& member, std::string_view contents);
  /// Calls `make` now and again in `finish`, and keeps nothing between. Both must give the same.
  void add_lazily(const std::string& member, Maker make);
  void finish(int version = kFixedSizesVersion);

 private:
  [[noreturn]] void fail(const std::string& cause) const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::optional<std::filesystem::perms> mode_;  // of the older file
  std::unique_ptr<zip, void (*)(zip*)> zip_;
  std::map<std::string, std::string> checksums_;
};

}  // namespace tremula
