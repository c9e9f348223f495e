#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "ir/type.h"

// The sizes that an export declares as varying. Only the checks of a call's shapes are here: the
// programs compute all that follows from the sizes.

namespace tremula {

/// The values that a size or an axis may take. Only the sizes, and the axes that are one, have
/// names.
struct Extent {
  std::string name;
  int64_t min = 0;
  int64_t max = 0;

  bool varies() const { return min < max; }
  bool holds(int64_t value) const { return min <= value && value <= max; }
};

struct NamedType {
  std::string name;
  Type type;                 // the largest
  std::vector<Extent> axes;  // empty in an export with fixed shapes

  Extent axis(size_t a) const;
  bool varies() const;
};

/// Reads an object with a list `min` and a list `max`. Throws InternalError.
std::vector<Extent> extents_in(const nlohmann::json& described);
/// Throws UserError if it is past the engine's limits.
NamedType with_axes(std::string name, DType dtype, std::vector<Extent> axes);

/// How the inputs' shapes follow from the sizes.
class InputSizes {
 public:
  InputSizes() = default;
  /// Throws InternalError.
  explicit InputSizes(const nlohmann::json& described);

  size_t size_count() const { return sizes_.size(); }
  size_t input_count() const { return inputs_.size(); }
  std::vector<Extent> axes_of(size_t input) const;
  /// Each size's value. Throws UserError if no values give these shapes.
  Dims read(std::span<const Dims> shapes, const std::vector<NamedType>& inputs) const;

 private:
  /// It is `factor * size + offset`, or just `offset` if the factor is zero.
  struct Axis {
    size_t size = 0;
    int64_t factor = 0;
    int64_t offset = 0;
  };

  Axis axis_in(const nlohmann::json& described) const;
  Extent extent_of(const Axis& axis) const;

  std::vector<Extent> sizes_;
  std::vector<std::vector<Axis>> inputs_;
};

}  // namespace tremula
