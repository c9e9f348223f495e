#include "export/archive.h"

#include <fcntl.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SHA256.h>
#include <unistd.h>
#include <zip.h>

#include <nlohmann/json.hpp>
#include <random>
#include <tuple>

#include "ir/error.h"

namespace tremula {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifest = "manifest.json";
constexpr const char* kFormat = "tremula-export";
constexpr size_t kBytesAtOnce = 1 << 20;
constexpr uint16_t kDosEpoch = 0x21;  // 1980-01-01, so that equal contents give equal files

std::string sha256(std::string_view contents) {
  return llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(contents)), /*LowerCase=*/true);
}

/// libzip asks for all contents when it closes the archive. Only one is in memory at a time.
struct LazySource {
  ArchiveWriter::Maker make;
  size_t bytes = 0;
  std::string contents;
  size_t position = 0;

  zip_int64_t answer(zip_source_cmd_t command, void* data, zip_uint64_t length) {
    switch (command) {
      case ZIP_SOURCE_OPEN:
        contents = make();
        position = 0;
        return 0;
      case ZIP_SOURCE_READ: {
        const size_t count = contents.copy(static_cast<char*>(data), length, position);
        position += count;
        return static_cast<zip_int64_t>(count);
      }
      case ZIP_SOURCE_CLOSE: std::string().swap(contents); return 0;
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        zip_stat_init(status);
        status->size = bytes;
        status->valid = ZIP_STAT_SIZE;
        return sizeof *status;
      }
      case ZIP_SOURCE_ERROR: {
        const zip_error_t error{.zip_err = ZIP_ER_MEMORY};
        return zip_error_to_data(&error, data, length);
      }
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_READABLE;
      default: return -1;
    }
  }

  /// Owns `self`.
  static zip_int64_t callback(void* self, void* data, zip_uint64_t length,
                              zip_source_cmd_t command) {
    auto* source = static_cast<LazySource*>(self);
    if (command == ZIP_SOURCE_FREE) {
      delete source;
      return 0;
    }
    try {
      return source->answer(command, data, length);
    } catch (const std::bad_alloc&) {  // an exception must not pass through C
      return -1;
    }
  }
};

std::string system_error() { return std::generic_category().message(errno); }

}  // namespace

ArchiveReader::ArchiveReader(const fs::path& path) : zip_(nullptr, zip_discard) {
  std::error_code error;
  file_bytes_ = fs::file_size(path, error);
  if (!error && access(path.c_str(), R_OK) != 0) error.assign(errno, std::generic_category());
  if (error) throw UserError(cat("Cannot read ", path.string(), ": ", error.message(), "."));
  zip_.reset(zip_open(path.c_str(), ZIP_RDONLY, nullptr));
  require(zip_ != nullptr, "it is no zip file");

  const auto manifest = nlohmann::json::parse(read_start(kManifest, size(kManifest)));
  require(manifest.at("format") == kFormat, "it has another format");
  const auto version = manifest.at("version").get<int64_t>();
  if (version > kVaryingSizesVersion) {
    throw UserError(cat(path.string(), " has format version ", version,
                        ", but this release reads up to ", kVaryingSizesVersion,
                        ". Upgrade Tremula."));
  }
  if (version < kFixedSizesVersion) {
    throw UserError(cat(path.string(), " has format version ", version, ", but version ",
                        kFixedSizesVersion,
                        " is needed. In Python, call poptorch.load(old).save(new) to convert it."));
  }
  version_ = static_cast<int>(version);
  manifest.at("sha256").get_to(checksums_);
}

std::string ArchiveReader::read(const std::string& member) {
  require(checksums_.contains(member), member, " has no checksum");
  std::string contents = read_start(member, size(member));
  require(sha256(contents) == checksums_[member], "the checksum of ", member, " is wrong");
  return contents;
}

size_t ArchiveReader::size(const std::string& member) {
  zip_stat_t status;
  require(zip_stat(zip_.get(), member.c_str(), 0, &status) == 0, "it lacks ", member);
  // So that a small file cannot ask for much memory.
  require(status.size <= file_bytes_, member, " is compressed, or cut short");
  return status.size;
}

std::string ArchiveReader::read_start(const std::string& member, size_t bytes) {
  require(bytes <= size(member), member, " is cut short");
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen(zip_.get(), member.c_str(), 0), zip_fclose);
  require(file != nullptr, member, " cannot be opened");
  std::string contents(bytes, '\0');
  for (size_t done = 0; done < bytes;) {
    const zip_int64_t count =
        zip_fread(file.get(), &contents[done], std::min(bytes - done, kBytesAtOnce));
    require(count > 0, member, " is cut short");
    done += count;
  }
  char next = 0;  // libzip tests its own checksum when a read meets the end
  require(zip_fread(file.get(), &next, 1) >= 0, "the checksum of ", member, " is wrong");
  return contents;
}

ArchiveWriter::ArchiveWriter(const fs::path& path) : path_(path), zip_(nullptr, zip_discard) {
  // What fails here makes the opening fail too, which reports it.
  std::error_code ignored;
  if (const fs::file_status old = fs::status(path, ignored); fs::exists(old)) {
    if (!fs::is_regular_file(old)) fail("It is not a regular file");
    path_ = fs::canonical(path, ignored);  // a link stays a link
    mode_ = old.permissions();
  }
  fs::create_directories(path_.parent_path(), ignored);
  partial_ = path_.parent_path() / cat(".tremula-partial-", std::random_device()());
  const int mode = mode_ ? 0600 : 0666;  // libzip keeps it, and the older file may be private
  const int file = open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file < 0) fail(system_error());
  close(file);
  zip_.reset(zip_open(partial_.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr));
  if (zip_) return;
  fs::remove(partial_, ignored);
  throw std::bad_alloc();
}

ArchiveWriter::~ArchiveWriter() {
  std::error_code ignored;
  fs::remove(partial_, ignored);
}

void ArchiveWriter::add(const std::string& member, std::string_view contents) {
  add_lazily(member, [copy = std::string(contents)] { return copy; });
}

void ArchiveWriter::add_lazily(const std::string& member, Maker make) {
  const std::string contents = make();
  checksums_[member] = sha256(contents);
  zip_t* zip = zip_.get();
  auto* lazy = new LazySource{std::move(make), contents.size()};
  zip_source_t* source = zip_source_function(zip, LazySource::callback, lazy);
  if (!source) {
    delete lazy;
    throw std::bad_alloc();
  }
  const zip_int64_t index = zip_file_add(zip, member.c_str(), source, ZIP_FL_OVERWRITE);
  if (index < 0) zip_source_free(source);
  if (index < 0 || zip_set_file_compression(zip, index, ZIP_CM_STORE, 0) != 0 ||
      zip_file_set_dostime(zip, index, 0, kDosEpoch, 0) != 0)
    fail(zip_strerror(zip));
}

void ArchiveWriter::finish(int version) {
  const nlohmann::json manifest = {
      {"format", kFormat}, {"version", version}, {"sha256", checksums_}};
  add(kManifest, manifest.dump(1));
  if (zip_close(zip_.get()) != 0) fail(zip_strerror(zip_.get()));
  std::ignore = zip_.release();  // closing has freed it
  const int file = open(partial_.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) fail(system_error());
  const std::string cause = fsync(file) == 0 ? "" : system_error();
  close(file);
  if (!cause.empty()) fail(cause);
  std::error_code ignored;
  if (mode_) fs::permissions(partial_, *mode_, ignored);
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) fail(system_error());
}

void ArchiveWriter::fail(const std::string& cause) const {
  throw UserError(
      cat("Cannot write ", path_.string(), ": ", cause, ". Any earlier file there is unchanged."));
}

}  // namespace tremula
