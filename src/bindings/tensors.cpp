#include "bindings/tensors.h"

namespace tremula {

TensorReader::TensorReader(nb::handle exchange_api, nb::callable describe)
    : describe_(std::move(describe)) {
  if (!nb::isinstance<nb::capsule>(exchange_api)) return;
  const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(exchange_api).data());
  if (api->major_version == 1) view_of_ = api->view_of;
}

std::byte* TensorReader::read(nb::handle tensor, Dims& layout) const {
  layout.clear();
  if (!view_of_) {
    const auto numbers = nb::cast<Dims>(describe_(tensor));
    layout.assign(numbers.begin() + 1, numbers.end());
    return std::bit_cast<std::byte*>(numbers.front());
  }
  View view{};
  if (view_of_(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  layout.push_back(view.device_type);
  layout.push_back(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    layout.push_back(view.shape[axis]);
    layout.push_back(view.strides[axis]);
  }
  return static_cast<std::byte*>(view.data) + view.byte_offset;
}

}  // namespace tremula
