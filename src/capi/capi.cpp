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
  for (const auto& [name, type, axes] : list)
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

void* checked_data(const DLTensor& tensor, const std::string& name, const Type& type) {
  auto expect = [&](bool holds, const char* fault) {
    if (!holds) throw UserError(cat("'", name, "' is ", type, ", but its tensor ", fault));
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

void* checked_data(const DLTensor& tensor, const NamedType& wanted) {
  return checked_data(tensor, wanted.name, wanted.type);
}

void expect_one_each(std::span<const DLTensor> tensors, const std::vector<NamedType>& wanted,
                     const char* what) {
  if (tensors.size() != wanted.size()) {
    throw UserError(
        cat("The model has ", wanted.size(), ' ', what, "(s), not ", tensors.size(), '.'));
  }
}

std::span<const DLTensor> tensors_at(const DLTensor* tensors, size_t count) {
  if (count) expect_given(tensors);
  return {tensors, count};
}

/// The shapes that the tensors must have: their own, if sizes vary and those are allowed.
std::vector<Dims> input_shapes(const Export& loaded, std::span<const DLTensor> tensors) {
  std::vector<Dims> shapes;
  for (size_t i = 0; i < tensors.size(); ++i) {
    Dims& shape = shapes.emplace_back(loaded.inputs()[i].type.shape);
    if (loaded.has_varying_sizes() && tensors[i].shape && tensors[i].ndim == std::ssize(shape))
      std::copy_n(tensors[i].shape, shape.size(), shape.begin());
  }
  loaded.check_shapes(shapes);
  return shapes;
}

/// The memory of a call's tensors, of which no output may overlap another.
class Footprints {
 public:
  void* add_input(const DLTensor& tensor, const std::string& name, const Type& type) {
    void* data = checked_data(tensor, name, type);
    const auto start = reinterpret_cast<uintptr_t>(data);
    all_.push_back({&name, start, start + type.bytes()});
    return data;
  }

  void* add_output(const DLTensor& tensor, const NamedType& wanted) {
    void* data = add_input(tensor, wanted.name, wanted.type);
    const Footprint& own = all_.back();
    for (const Footprint& other : std::span(all_).first(all_.size() - 1)) {
      if (std::max(own.start, other.start) >= std::min(own.end, other.end)) continue;
      throw UserError(cat("The tensors of '", *other.name, "' and '", wanted.name,
                          "' overlap. Give each output its own memory."));
    }
    return data;
  }

 private:
  struct Footprint {
    const std::string* name;
    uintptr_t start;
    uintptr_t end;
  };

  std::vector<Footprint> all_;
};

std::vector<Dims> run_model(tremula_model& model, std::span<const DLTensor> inputs,
                            std::span<const DLTensor> outputs) {
  Export& loaded = model.loaded;
  expect_one_each(inputs, loaded.inputs(), "input");
  expect_one_each(outputs, loaded.outputs(), "output");
  const std::vector<Dims> shapes = input_shapes(loaded, inputs);
  Footprints footprints;
  std::vector<void*> in(inputs.size());
  std::vector<void*> out(outputs.size());
  for (size_t i = 0; i < in.size(); ++i) {
    const NamedType& wanted = loaded.inputs()[i];
    in[i] = footprints.add_input(inputs[i], wanted.name, {wanted.type.dtype, shapes[i]});
  }
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = footprints.add_output(outputs[i], loaded.outputs()[i]);
  const std::lock_guard lock(model.mutex);
  return loaded.run(in, shapes, out);
}

const std::vector<NamedType>& list_of(const Export& loaded, tremula_list list) {
  switch (list) {
    case TREMULA_INPUTS: return loaded.inputs();
    case TREMULA_OUTPUTS: return loaded.outputs();
    case TREMULA_VARIABLES: return loaded.variables();
  }
  throw UserError("There is no such list.");
}

}  // namespace
}  // namespace tremula

using tremula::catching;
using tremula::checked_data;
using tremula::expect_given;
using tremula::tensors_at;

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

tremula_status tremula_describe_axis(const tremula_model* model, tremula_list list, size_t index,
                                     int axis, tremula_axis* described) {
  return catching([&] {
    expect_given(model, described);
    const auto& tensors = tremula::list_of(model->loaded, list);
    if (index >= tensors.size() || axis < 0 || axis >= tensors[index].type.rank())
      throw tremula::UserError("There is no such axis.");
    const tremula::NamedType& tensor = tensors[index];
    const tremula::Extent extent = tensor.axis(axis);
    *described = {tensor.axes.empty() ? "" : tensor.axes[axis].name.c_str(), extent.min,
                  extent.max};
  });
}

tremula_status tremula_run(tremula_model* model, const DLTensor* inputs, size_t input_count,
                           const DLTensor* outputs, size_t output_count) {
  return catching([&] {
    expect_given(model);
    for (const tremula::NamedType& output : model->loaded.outputs()) {
      if (!output.varies()) continue;
      throw tremula::UserError(
          tremula::cat("The shape of '", output.name, "' varies. Use tremula_run_varying."));
    }
    tremula::run_model(*model, tensors_at(inputs, input_count), tensors_at(outputs, output_count));
  });
}

tremula_status tremula_run_varying(tremula_model* model, const DLTensor* inputs, size_t input_count,
                                   const DLTensor* outputs, size_t output_count,
                                   int64_t* const* output_shapes) {
  return catching([&] {
    expect_given(model);
    const auto given = tensors_at(outputs, output_count);
    tremula::expect_one_each(given, model->loaded.outputs(), "output");
    if (output_count) expect_given(output_shapes);
    for (size_t i = 0; i < output_count; ++i) {
      if (model->loaded.outputs()[i].type.rank()) expect_given(output_shapes[i]);
    }
    const auto shapes = tremula::run_model(*model, tensors_at(inputs, input_count), given);
    for (size_t i = 0; i < output_count; ++i) std::ranges::copy(shapes[i], output_shapes[i]);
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
