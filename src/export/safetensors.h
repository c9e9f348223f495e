#pragma once

#include <string>

#include "export/archive.h"
#include "ir/type.h"

namespace tremula {

/// Where the tensors of a safetensors file are. It holds none of their data.
struct TensorFile {
  struct Entry {
    std::string name;
    Type type;
    size_t offset = 0;  // in the file
  };

  /// Reads only the header. Throws InternalError, or JSON's own exceptions, if that is malformed.
  TensorFile(ArchiveReader& reader, const std::string& member);

  std::string header;  // with its length in front
  size_t bytes = 0;
  std::vector<Entry> entries;
};

}  // namespace tremula
