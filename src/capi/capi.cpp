// The functions of include/tremula.h. They check all that a caller can get wrong.

#include <tremula.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "codegen/cache_entry.h"
#include "export/export.h"
#include "ir/error.h"

struct tremula_model {
  explicit tremula_model(const char* path)
      : loaded(path, {.cache_directory = tremula::cache_directory()}) {}

  tremula::Export loaded;
  std::array<std::vector<tremula_info>, 3> lists;  // by tremula_list
  mutable std::mutex mutex;
};

namespace tremula {
namespace {

thread_local std::string last_error;

template <class Body>
tremula_status catching(Body body) {
  try {
    body();
    return TREMULA_OK;
  } catch (const UserError& error) {
    last_error = error.what();
    return TREMULA_USER_ERROR;
  } catch (const std::invalid_argument& error) {  // the target's word for a wrong setting
    last_error = error.what();
    return TREMULA_USER_ERROR;
  } catch (const std::bad_alloc&) {
    last_error = "Out of memory.";
    return TREMULA_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = cat("This is a bug in Tremula: ", error.what());
    return TREMULA_INTERNAL_ERROR;
  }
}

template <class... Pointers>
void expect_given(Pointers... pointers) {
  if ((!pointers || ...)) throw UserError("An argument is null.");
}

DLDataType dlpack_type(DType dtype) {
  return {dlpack_code(dtype), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

std::vector<tremula_info> infos_of(const std::vector<NamedType>& list) {
  std::vector<tremula_info> infos;
  infos.reserve(list.size());
  for (const auto& [name, type] : list)
    infos.push_back({name.c_str(), dlpack_type(type.dtype), type.rank(), type.shape.data()});
  return infos;
}

bool is_row_major(const DLTensor& tensor, const Dims& shape) {
  if (!tensor.strides || product(shape) == 0) return true;
  const Dims dense = row_major_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && tensor.strides[axis] != dense[axis]) return false;
  }
  return true;
}

void* checked_data(const DLTensor& tensor, const NamedType& wanted) {
  const Type& type = wanted.type;
  auto expect = [&](bool holds, const char* fault) {
    if (!holds) throw UserError(cat("'", wanted.name, "' is ", type, ", but its tensor ", fault));
  };
  const DLDataType dtype = dlpack_type(type.dtype);
  expect(tensor.device.device_type == kDLCPU, "is not on the CPU.");
  expect(
      tensor.dtype.code == dtype.code && tensor.dtype.bits == dtype.bits && tensor.dtype.lanes == 1,
      "has another element type.");
  expect(tensor.ndim == type.rank() && (tensor.shape || !tensor.ndim) &&
             std::equal(type.shape.begin(), type.shape.end(), tensor.shape),
         "has another shape.");
  expect(is_row_major(tensor, type.shape), "is not dense and row-major.");
  expect(tensor.data || type.elements() == 0, "has no data.");
  void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  expect(reinterpret_cast<uintptr_t>(data) % size_of(type.dtype) == 0, "is not aligned.");
  return data;
}

std::vector<void*> checked_data(const DLTensor* tensors, size_t count,
                                const std::vector<NamedType>& wanted, const char* what) {
  if (count != wanted.size())
    throw UserError(cat("The model has ", wanted.size(), ' ', what, "(s), not ", count, '.'));
  if (count) expect_given(tensors);
  std::vector<void*> data(count);
  for (size_t i = 0; i < count; ++i) data[i] = checked_data(tensors[i], wanted[i]);
  return data;
}

void expect_apart(const void* a, const NamedType& first, const void* b, const NamedType& second) {
  const auto start = std::max(reinterpret_cast<uintptr_t>(a), reinterpret_cast<uintptr_t>(b));
  const auto end = std::min(reinterpret_cast<uintptr_t>(a) + first.type.bytes(),
                            reinterpret_cast<uintptr_t>(b) + second.type.bytes());
  if (start >= end) return;
  throw UserError(cat("The tensors of '", first.name, "' and '", second.name,
                      "' overlap. Give each output its own memory."));
}

}  // namespace
}  // namespace tremula

using tremula::catching;
using tremula::checked_data;
using tremula::expect_given;

const char* tremula_last_error(void) { return tremula::last_error.c_str(); }

tremula_status tremula_load(const char* path, tremula_model** model) {
  return catching([&] {
    if (model) *model = nullptr;
    expect_given(path, model);
    auto made = std::make_unique<tremula_model>(path);
    made->lists = {tremula::infos_of(made->loaded.inputs()),
                   tremula::infos_of(made->loaded.outputs()),
                   tremula::infos_of(made->loaded.variables())};
    *model = made.release();
  });
}

void tremula_free(tremula_model* model) { delete model; }

tremula_status tremula_describe(const tremula_model* model, tremula_list list,
                                const tremula_info** infos, size_t* count) {
  return catching([&] {
    expect_given(model, infos, count);
    if (list >= model->lists.size()) throw tremula::UserError("There is no such list.");
    *infos = model->lists[list].data();
    *count = model->lists[list].size();
  });
}

tremula_status tremula_run(tremula_model* model, const DLTensor* inputs, size_t input_count,
                           const DLTensor* outputs, size_t output_count) {
  return catching([&] {
    expect_given(model);
    tremula::Export& loaded = model->loaded;
    const auto in = checked_data(inputs, input_count, loaded.inputs(), "input");
    const auto out = checked_data(outputs, output_count, loaded.outputs(), "output");
    for (size_t o = 0; o < out.size(); ++o) {
      for (size_t i = 0; i < in.size(); ++i)
        tremula::expect_apart(in[i], loaded.inputs()[i], out[o], loaded.outputs()[o]);
      for (size_t i = 0; i < o; ++i)
        tremula::expect_apart(out[i], loaded.outputs()[i], out[o], loaded.outputs()[o]);
    }
    const std::lock_guard lock(model->mutex);
    loaded.run(in, out);
  });
}

tremula_status tremula_read(const tremula_model* model, const char* name, const DLTensor* tensor) {
  return catching([&] {
    expect_given(model, name, tensor);
    const std::lock_guard lock(model->mutex);
    model->loaded.read(name, checked_data(*tensor, model->loaded.variable(name)));
  });
}

tremula_status tremula_write(tremula_model* model, const char* name, const DLTensor* tensor) {
  return catching([&] {
    expect_given(model, name, tensor);
    const std::lock_guard lock(model->mutex);
    model->loaded.write(name, checked_data(*tensor, model->loaded.variable(name)));
  });
}

tremula_status tremula_save(const tremula_model* model, const char* path) {
  return catching([&] {
    expect_given(model, path);
    const std::lock_guard lock(model->mutex);
    model->loaded.save(path);
  });
}
