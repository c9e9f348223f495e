#include "stablehlo/writer.h"

#include <algorithm>
#include <array>
#include <span>

#include "ir/error.h"

namespace tremula::stablehlo {
namespace {

void append_hex(std::string& text, unsigned char byte) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  text += {kDigits[byte >> 4], kDigits[byte & 15]};
}

template <class Items, class Spell>
std::string with_commas(const Items& items, Spell spell) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + spell(item);
  return text;
}

}  // namespace

std::string spelled(const Type& type) {
  std::string text = "tensor<";
  for (int64_t extent : type.shape) text += cat(extent, 'x');
  if (type.dtype == DType::Bool) return text + "i1>";
  return cat(text, type.dtype == DType::U8 ? "ui8" : name_of(type.dtype), '>');
}

std::string listed(const Dims& dims) {
  return with_commas(dims, [](int64_t n) { return std::to_string(n); });
}

std::string array(const Dims& dims) {
  return dims.empty() ? "array<i64>" : cat("array<i64: ", listed(dims), '>');
}

Dims row_major(const Type& type) {
  Dims order = sequence(type.rank());
  std::ranges::reverse(order);
  return order;
}

std::string layouts(const std::vector<Dims>& orders) {
  auto spell = [](const Dims& order) {
    return cat("dense<", order.empty() ? "" : cat('[', listed(order), ']'), "> : tensor<",
               order.size(), "xindex>");
  };
  return cat('[', with_commas(orders, spell), ']');
}

std::string escaped(std::string_view text) {
  std::string quoted = "\"";
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\') {
      quoted += static_cast<char>(c);
    } else {
      append_hex(quoted += '\\', c);
    }
  }
  return quoted + '"';
}

Ssa Writer::fresh(const Type& type) { return {"%" + std::to_string(count_++), type}; }

Ssas Writer::several(std::string_view name, const Ssas& operands, const std::vector<Type>& results,
                     std::string_view attributes, const std::vector<Region>& regions) {
  auto name_of_value = [](const Ssa& x) { return x.name; };
  auto type_of_value = [](const Ssa& x) { return spelled(x.type); };
  Ssas made;
  for (const Type& type : results) made.push_back(fresh(type));
  text += cat("    ", with_commas(made, name_of_value), made.empty() ? "\"" : " = \"",
              name.find('.') == std::string_view::npos ? "stablehlo." : "", name, "\"(",
              with_commas(operands, name_of_value), ')');
  for (const Region& region : regions) {
    Ssas arguments;
    for (const Type& type : region.arguments) arguments.push_back(fresh(type));
    text +=
        cat(&region == &regions.front() ? " ({" : ", {", "\n  ^entry(",
            with_commas(arguments, [](const Ssa& x) { return x.name + ": " + spelled(x.type); }),
            "):\n");
    several("return", region.fill(arguments), {});
    text += &region == &regions.back() ? "  })" : "  }";
  }
  if (!attributes.empty()) text.append(" {").append(attributes).append("}");
  text += cat(" : (", with_commas(operands, type_of_value), ") -> (",
              with_commas(made, type_of_value), ")\n");
  return made;
}

Ssa Writer::op(std::string_view name, const Ssas& operands, const Type& result,
               std::string_view attributes) {
  return several(name, operands, {result}, attributes)[0];
}

Ssa Writer::full(const Type& type, Scalar value) {
  Tensor one({type.dtype, {}});
  one.set(0, value);
  return broadcast(literal(one), type.shape, {});
}

Ssa Writer::literal(const Tensor& tensor) {
  // How MLIR packs booleans differs between releases.
  const bool is_bool = tensor.type().dtype == DType::Bool;
  const Type stored{is_bool ? DType::U8 : tensor.type().dtype, tensor.type().shape};
  std::string value = "value = dense<\"0x";
  for (const std::byte byte : std::span(tensor.data(), stored.bytes()))
    append_hex(value, std::to_integer<unsigned char>(byte));
  value += "\"> : " + spelled(stored);
  return convert(op("constant", {}, stored, value), tensor.type().dtype);
}

Ssa Writer::iota(const Type& type, int axis) {
  return op("iota", {}, type, cat("iota_dimension = ", axis, " : i64"));
}

Ssa Writer::compare(const Ssa& a, std::string_view direction, const Ssa& b) {
  return op("compare", {a, b}, {DType::Bool, a.type.shape},
            cat("comparison_direction = #stablehlo<comparison_direction ", direction, '>'));
}

Ssa Writer::convert(const Ssa& x, DType to) {
  return x.type.dtype == to ? x : op("convert", {x}, {to, x.type.shape});
}

Ssa Writer::reshape(const Ssa& x, const Dims& shape) {
  return x.type.shape == shape ? x : op("reshape", {x}, {x.type.dtype, shape});
}

Ssa Writer::transpose(const Ssa& x, const Dims& axes) {
  if (std::ranges::is_sorted(axes)) return x;
  Type type{x.type.dtype, {}};
  for (int64_t axis : axes) type.shape.push_back(x.type.shape[axis]);
  return op("transpose", {x}, type, "permutation = " + array(axes));
}

Ssa Writer::broadcast(const Ssa& x, const Dims& shape, const Dims& axes) {
  if (x.type.shape == shape) return x;
  return op("broadcast_in_dim", {x}, {x.type.dtype, shape},
            "broadcast_dimensions = " + array(axes));
}

Ssa Writer::reverse(const Ssa& x, const Dims& axes) {
  return axes.empty() ? x : op("reverse", {x}, x.type, "dimensions = " + array(axes));
}

Writer::Region Writer::joining(Reducer reducer, DType dtype) {
  const char* name =
      std::array{"add", "multiply", "maximum", "minimum"}.at(static_cast<int>(reducer));
  return {{{dtype, {}}, {dtype, {}}},
          [=, this](const Ssas& pair) { return Ssas{apply(name, pair)}; }};
}

Ssa Writer::reduce(const Ssa& x, const Dims& axes, Reducer reducer) {
  Type type{x.type.dtype, {}};
  for (int a = 0; a < x.type.rank(); ++a) {
    if (!contains(axes, a)) type.shape.push_back(x.type.shape[a]);
  }
  return several("reduce", {x, full({type.dtype, {}}, identity(reducer, type.dtype))}, {type},
                 "dimensions = " + array(axes), {joining(reducer, type.dtype)})[0];
}

}  // namespace tremula::stablehlo
