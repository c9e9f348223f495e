// tremula.h for C++20: a model frees itself, and failures are exceptions.

#pragma once

#include <tremula.h>

#include <memory>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace tremula {

class Error : public std::runtime_error {
 public:
  explicit Error(tremula_status status) : runtime_error(tremula_last_error()), status(status) {}

  tremula_status status;
};

/// The elements of an array, vector or span, in the shape that `info` has. It copies neither.
/// Throws std::invalid_argument unless their number fits. Fill in a DLTensor for a half type.
template <std::ranges::contiguous_range Elements>
DLTensor as_tensor(Elements& elements, const tremula_info& info) {
  using Element = std::ranges::range_value_t<Elements>;
  static_assert(std::is_arithmetic_v<Element>);
  int64_t count = 1;
  for (int axis = 0; axis < info.ndim; ++axis) count *= info.shape[axis];
  if (count != std::ssize(elements)) {
    throw std::invalid_argument(std::string(info.name) + " has " + std::to_string(count) +
                                " elements, not " + std::to_string(std::size(elements)) + ".");
  }
  uint8_t code = std::is_signed_v<Element> ? kDLInt : kDLUInt;
  if (std::is_floating_point_v<Element>) code = kDLFloat;
  if (std::is_same_v<Element, bool>) code = 6;  // kDLBool, which older DLPack headers lack
  return {.data = const_cast<Element*>(std::data(elements)),
          .device = {kDLCPU, 0},
          .ndim = info.ndim,
          .dtype = {code, 8 * sizeof(Element), 1},
          .shape = const_cast<int64_t*>(info.shape),
          .strides = nullptr,
          .byte_offset = 0};
}

/// For an input with varying axes, in a shape of its own. The tensor points into `shape`.
template <std::ranges::contiguous_range Elements>
DLTensor as_tensor(Elements& elements, tremula_info info, const std::vector<int64_t>& shape) {
  info.ndim = static_cast<int>(shape.size());
  info.shape = shape.data();
  return as_tensor(elements, info);
}
template <class Elements>
DLTensor as_tensor(Elements& elements, tremula_info info, std::vector<int64_t>&& shape) = delete;

class Model {
 public:
  explicit Model(const std::string& path) {
    tremula_model* model = nullptr;
    check(tremula_load(path.c_str(), &model));
    model_.reset(model);
  }

  std::span<const tremula_info> inputs() const { return describe(TREMULA_INPUTS); }
  std::span<const tremula_info> outputs() const { return describe(TREMULA_OUTPUTS); }
  std::span<const tremula_info> variables() const { return describe(TREMULA_VARIABLES); }
  tremula_axis axis(tremula_list list, size_t index, int axis) const {
    tremula_axis described{};
    check(tremula_describe_axis(model_.get(), list, index, axis, &described));
    return described;
  }

  void run(const std::vector<DLTensor>& inputs, const std::vector<DLTensor>& outputs) {
    check(tremula_run(model_.get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
  }
  /// Gives the shape of each result, whose elements are at the start of its output.
  std::vector<std::vector<int64_t>> run_varying(const std::vector<DLTensor>& inputs,
                                                const std::vector<DLTensor>& outputs) {
    std::vector<std::vector<int64_t>> shapes;
    std::vector<int64_t*> places;
    shapes.reserve(this->outputs().size());
    for (const tremula_info& info : this->outputs())
      places.push_back(shapes.emplace_back(info.ndim).data());
    check(tremula_run_varying(model_.get(), inputs.data(), inputs.size(), outputs.data(),
                              outputs.size(), places.data()));
    return shapes;
  }
  void read(const std::string& name, const DLTensor& tensor) const {
    check(tremula_read(model_.get(), name.c_str(), &tensor));
  }
  void write(const std::string& name, const DLTensor& tensor) {
    check(tremula_write(model_.get(), name.c_str(), &tensor));
  }
  void save(const std::string& path) const { check(tremula_save(model_.get(), path.c_str())); }

 private:
  static void check(tremula_status status) {
    if (status != TREMULA_OK) throw Error(status);
  }

  std::span<const tremula_info> describe(tremula_list list) const {
    const tremula_info* infos = nullptr;
    size_t count = 0;
    check(tremula_describe(model_.get(), list, &infos, &count));
    return {infos, count};
  }

  std::unique_ptr<tremula_model, void (*)(tremula_model*)> model_{nullptr, tremula_free};
};

}  // namespace tremula
