#pragma once

#include "bindings/bindings.h"

namespace tremula {

/// Looks at a framework's tensors without making a capsule, which would take longer than a small
/// program runs.
class TensorReader {
 public:
  /// `exchange_api` is a tensor class's `__dlpack_c_exchange_api__`, or None where the framework is
  /// too old for one. Then `describe` gives a tensor's address, followed by its layout.
  TensorReader(nb::handle exchange_api, nb::callable describe);

  /// The address. `layout` gets numbers that are equal for tensors with the same device, type,
  /// shape and strides, or none if it has no plain memory.
  std::byte* read(nb::handle tensor, Dims& layout) const;

 private:
  /// DLPack's DLTensor.
  struct View {
    void* data;
    int32_t device_type;
    int32_t device_id;
    int32_t rank;
    int32_t dtype;
    int64_t* shape;
    int64_t* strides;
    uint64_t byte_offset;
  };

  /// The start of DLPack's DLPackExchangeAPI.
  struct ExchangeApi {
    uint32_t major_version;
    uint32_t minor_version;
    void* older_api;
    std::array<void*, 3> owning_functions;
    int (*view_of)(void* object, View* view);
  };

  int (*view_of_)(void*, View*) = nullptr;
  nb::callable describe_;
};

/// Where a guard's last match found its tensors' data, by node. It saves asking each again.
struct FoundTensors {
  struct Entry {
    const PyObject* tensor = nullptr;  // only compared, so it may be dead
    std::byte* data = nullptr;
  };
  std::vector<Entry> entries;
};

}  // namespace tremula
