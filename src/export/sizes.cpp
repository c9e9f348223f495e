#include "export/sizes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ir/error.h"
#include "ir/limits.h"

namespace tremula {
namespace {

constexpr int64_t kMaxNumber = int64_t{1}
                               << 31;  // so that `factor * size + offset` cannot overflow

int64_t number_in(const nlohmann::json& described, int64_t least) {
  require(described.is_number_integer(), "one of its sizes is no integer");
  const auto number = described.get<int64_t>();
  require(least <= number && number <= kMaxNumber, "one of its sizes is out of range");
  return number;
}

}  // namespace

Extent NamedType::axis(size_t a) const {
  return axes.empty() ? Extent{"", type.shape[a], type.shape[a]} : axes[a];
}

bool NamedType::varies() const { return std::ranges::any_of(axes, &Extent::varies); }

std::vector<Extent> extents_in(const nlohmann::json& described) {
  const auto least = described.at("min").get<Dims>();
  const auto most = described.at("max").get<Dims>();
  require(least.size() == most.size(), "one of its ranges lacks an end");
  std::vector<Extent> extents;
  for (size_t a = 0; a < least.size(); ++a) {
    require(0 <= least[a] && least[a] <= most[a], "one of its ranges is empty");
    extents.push_back({"", least[a], most[a]});
  }
  return extents;
}

NamedType with_axes(std::string name, DType dtype, std::vector<Extent> axes) {
  Type type{dtype, {}};
  for (const Extent& axis : axes) type.shape.push_back(axis.max);
  check_limits(type);
  return {std::move(name), std::move(type), std::move(axes)};
}

InputSizes::InputSizes(const nlohmann::json& described) {
  for (const auto& size : described.at("sizes")) {
    const int64_t least = number_in(size.at("min"), 1);
    sizes_.push_back({size.at("name").get<std::string>(), least, number_in(size.at("max"), least)});
  }
  for (const auto& input : described.at("inputs")) {
    std::vector<Axis>& axes = inputs_.emplace_back();
    for (const auto& axis : input) axes.push_back(axis_in(axis));
  }
}

InputSizes::Axis InputSizes::axis_in(const nlohmann::json& described) const {
  if (!described.is_object()) return {.offset = number_in(described, 1)};
  const Axis axis{static_cast<size_t>(number_in(described.at("size"), 0)),
                  number_in(described.at("factor"), 1),
                  number_in(described.at("offset"), -kMaxNumber)};
  require(axis.size < sizes_.size() && extent_of(axis).min > 0, "one of its axes has no size");
  return axis;
}

Extent InputSizes::extent_of(const Axis& axis) const {
  if (axis.factor == 0) return {"", axis.offset, axis.offset};
  const auto& [name, least, most] = sizes_[axis.size];
  std::string formula = axis.factor == 1 ? name : cat(axis.factor, " * ", name);
  if (axis.offset != 0) formula += cat(axis.offset < 0 ? " - " : " + ", std::abs(axis.offset));
  return {formula, axis.factor * least + axis.offset, axis.factor * most + axis.offset};
}

std::vector<Extent> InputSizes::axes_of(size_t input) const {
  std::vector<Extent> extents;
  for (const Axis& axis : inputs_[input]) extents.push_back(extent_of(axis));
  return extents;
}

Dims InputSizes::read(std::span<const Dims> shapes, const std::vector<NamedType>& inputs) const {
  Dims values(sizes_.size());
  std::vector<const NamedType*> sources(sizes_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const NamedType& input = inputs[i];
    auto refusal = [&](const auto&... fault) {
      return UserError(cat("'", input.name, "' has shape ", shapes[i], ", but ", fault..., '.'));
    };
    if (shapes[i].size() != inputs_[i].size())
      throw refusal("the export takes ", inputs_[i].size(), " axes");
    for (size_t a = 0; a < shapes[i].size(); ++a) {
      const auto [size, factor, offset] = inputs_[i][a];
      const Extent& extent = input.axes[a];
      const int64_t given = shapes[i][a];
      if (factor == 0) {
        if (given != offset) throw refusal("its axis ", a, " is fixed at ", offset);
        continue;
      }
      if (!extent.holds(given) || (given - offset) % factor != 0) {
        throw refusal("its axis ", a, " must be ", extent.name, ", from ", extent.min, " to ",
                      extent.max);
      }
      const int64_t value = (given - offset) / factor;
      if (sources[size] && value != values[size]) {
        throw refusal("its axis ", a, " must be ", extent.name, ", and '", sources[size]->name,
                      "' has ", sizes_[size].name, " = ", values[size]);
      }
      values[size] = value;
      sources[size] = &input;
    }
  }
  return values;
}

}  // namespace tremula
