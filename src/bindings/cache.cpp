#include <algorithm>

#include "bindings/bindings.h"
#include "codegen/cache_entry.h"
#include "plan/encoding.h"

namespace tremula {
namespace {

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

}  // namespace

void bind_cache(nb::module_& module) {
  using namespace nb::literals;
  using Parts = std::vector<nb::bytes>;

  nb::class_<CacheEntry>(module, "CacheEntry", "See src/codegen/cache_entry.h.")
      .def(
          "__init__",
          [](CacheEntry* self, std::string_view kind, const nb::bytes& key,
             const std::string& directory) {
            new (self) CacheEntry(cache_directory(directory), kind, {view_of(key)});
          },
          "kind"_a, "key"_a, "directory"_a = "")
      .def("load",
           [](const CacheEntry& entry) {
             const auto found = entry.load();
             std::optional<Parts> parts;
             if (found)
               std::ranges::transform(*found, std::back_inserter(parts.emplace()), bytes_of);
             return parts;
           })
      .def("store", [](const CacheEntry& entry, const Parts& parts) {
        CacheEntry::Parts texts;
        for (const nb::bytes& part : parts) texts.emplace_back(view_of(part));
        entry.store(texts);
      });

  module.def(
      "encode_program",
      [](const Program& program) {
        const EncodedProgram encoded = encode(program);
        return std::pair(bytes_of(encoded.bytes), encoded.lines);
      },
      "Its bytes, and the source lines that they give by number.");
  module.def("decode_program", [](const nb::bytes& bytes, const std::vector<std::string>& lines) {
    return std::make_shared<Program>(decode_program(view_of(bytes), lines));
  });
}

}  // namespace tremula
