#include "export/safetensors.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <nlohmann/json.hpp>

#include "ir/error.h"
#include "ir/limits.h"

namespace tremula {

TensorFile::TensorFile(ArchiveReader& reader, const std::string& member)
    : bytes(reader.size(member)) {
  uint64_t length = 0;
  std::memcpy(&length, reader.read_start(member, sizeof length).data(), sizeof length);
  require(length <= bytes - sizeof length, "a file of tensors is cut short");
  header = reader.read_start(member, sizeof length + length);

  const auto described = nlohmann::json::parse(header.substr(sizeof length));
  for (const auto& [name, tensor] : described.items()) {
    if (name == "__metadata__") continue;
    auto dtype = tensor.at("dtype").get<std::string>();
    for (char& letter : dtype)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const Type type{dtype_named(dtype), tensor.at("shape").get<Dims>()};
    require(std::ranges::all_of(type.shape, [](int64_t extent) { return extent >= 0; }), name,
            " has a negative extent");
    check_limits(type);
    const auto [begin, end] = tensor.at("data_offsets").get<std::pair<size_t, size_t>>();
    require(begin <= end && end <= bytes - header.size() &&
                end - begin == static_cast<size_t>(type.bytes()),
            name, " does not fit its place");
    entries.push_back({name, type, header.size() + begin});
  }
}

}  // namespace tremula
