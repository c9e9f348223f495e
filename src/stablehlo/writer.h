#pragma once

#include <functional>
#include <string>

#include "ir/graph.h"
#include "stablehlo/rounding.h"

namespace tremula::stablehlo {

/// A value of the module.
struct Ssa {
  std::string name;
  Type type;
};
using Ssas = std::vector<Ssa>;

std::string spelled(const Type& type);
/// "1, 2, 3"
std::string listed(const Dims& dims);
/// An attribute of whole numbers.
std::string array(const Dims& dims);
/// The axes from the contiguous one outwards.
Dims row_major(const Type& type);
/// An attribute of a custom call, with such an order for each tensor.
std::string layouts(const std::vector<Dims>& orders);
/// A string attribute, in which any text stays text.
std::string escaped(std::string_view text);

/// Writes operations in MLIR's generic form, which does not change between releases.
class Writer {
 public:
  struct Region {
    std::vector<Type> arguments;
    std::function<Ssas(const Ssas&)> fill;
  };

  /// A name without a dialect is StableHLO's.
  Ssas several(std::string_view name, const Ssas& operands, const std::vector<Type>& results,
               std::string_view attributes = "", const std::vector<Region>& regions = {});
  Ssa op(std::string_view name, const Ssas& operands, const Type& result,
         std::string_view attributes = "");
  /// With the type of the last operand.
  Ssa apply(std::string_view name, const Ssas& operands) {
    return op(name, operands, operands.back().type);
  }

  Ssa fresh(const Type& type);
  Ssa full(const Type& type, Scalar value);
  Ssa integer(int64_t value) { return full({DType::I64, {}}, {.integer = value}); }
  Ssa literal(const Tensor& tensor);
  Ssa iota(const Type& type, int axis);
  Ssa compare(const Ssa& a, std::string_view direction, const Ssa& b);
  Ssa convert(const Ssa& x, DType to);
  Ssa reshape(const Ssa& x, const Dims& shape);
  Ssa transpose(const Ssa& x, const Dims& axes);
  Ssa broadcast(const Ssa& x, const Dims& shape, const Dims& axes);
  Ssa reverse(const Ssa& x, const Dims& axes);
  Ssa reduce(const Ssa& x, const Dims& axes, Reducer reducer);
  /// The body of a reduction or scatter.
  Region joining(Reducer reducer, DType dtype);

  std::string text;

 private:
  int64_t count_ = 0;
};

/// Rewrites what StableHLO lacks, or defines otherwise, with ops that it has.
Program legalize(const Program& program);
Ssa write_contraction(Writer& w, const Node& node, const Ssas& operands,
                      const Roundings& roundings);
Ssas write_fused_attention(Writer& w, const Node& node, const Ssas& operands);
/// Any other op that needs nothing but its operands. The program must be legal.
Ssa write_tensor_op(Writer& w, const Node& node, const Ssas& operands);
/// The operand that is the image, if the contraction has windows and is one convolution; else -1.
int image_operand(const Node& contraction);

}  // namespace tremula::stablehlo
