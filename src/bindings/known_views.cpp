// Finds the tape's view of each operand of a recorded operator, if the recording has met it before.

#include <unordered_map>

#include "bindings/hooks.h"
#include "bindings/tensors.h"

namespace tremula {
namespace {

bool has_type_among(nb::handle value, const nb::tuple& types) {
  const nb::handle own = value.type();
  for (const nb::handle type : types) {
    if (type.is(own)) return true;
  }
  return false;
}

class KnownViews {
 public:
  /// Two tensors have one view if they lie alike in memory, and give the same answers to the
  /// `questions`. An answer is an integer, or an object that lives for ever.
  KnownViews(TensorReader reader, nb::tuple tensor_types, nb::tuple plain_types,
             nb::tuple questions)
      : reader_(std::move(reader)),
        tensor_types_(std::move(tensor_types)),
        plain_types_(std::move(plain_types)),
        questions_(std::move(questions)) {}

  void add(nb::handle tensor, nb::object view) {
    if (Dims key; describe(tensor, key)) views_[std::move(key)] = std::move(view);
  }

  nb::object find(nb::handle tensor) const {
    Dims key;
    const auto found = describe(tensor, key) ? views_.find(key) : views_.end();
    return found == views_.end() ? nb::none() : found->second;
  }

  /// The arguments and the keywords as a tape has them, and all their views. None if there is
  /// anything but known tensors, plain values and lists of these.
  nb::object operands(const nb::tuple& args, const nb::dict& kwargs) const {
    nb::list views;
    const nb::object positional = as_data(args, views);
    const nb::object named = as_data(nb::steal(PyDict_Items(kwargs.ptr())), views);
    if (!positional.is_valid() || !named.is_valid()) return nb::none();
    return nb::make_tuple(positional, named, views);
  }

 private:
  struct Hash {
    size_t operator()(const Dims& key) const {
      const auto* bytes = reinterpret_cast<const char*>(key.data());
      return std::hash<std::string_view>()({bytes, key.size() * sizeof(int64_t)});
    }
  };

  /// False if it has no plain memory.
  bool describe(nb::handle tensor, Dims& key) const {
    if (!has_type_among(tensor, tensor_types_)) return false;
    key.reserve(16);
    const std::byte* data = reader_.read(tensor, key);
    if (!data) return false;
    key.push_back(reinterpret_cast<intptr_t>(data));
    for (const nb::handle question : questions_) {
      const nb::object answer = question(tensor);
      key.push_back(PyLong_CheckExact(answer.ptr()) ? nb::cast<int64_t>(answer)
                                                    : reinterpret_cast<intptr_t>(answer.ptr()));
    }
    return true;
  }

  /// Invalid where `operands` gives None.
  nb::object as_data(nb::handle value, nb::list& views) const {
    if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
      nb::list items;
      for (const nb::handle item : value) {
        const nb::object data = as_data(item, views);
        if (!data.is_valid()) return {};
        items.append(data);
      }
      return nb::tuple(items);
    }
    if (has_type_among(value, plain_types_)) return nb::borrow(value);
    nb::object view = find(value);
    if (view.is_none()) return {};
    views.append(view);
    return view;
  }

  TensorReader reader_;
  nb::tuple tensor_types_;
  nb::tuple plain_types_;
  nb::tuple questions_;
  std::unordered_map<Dims, nb::object, Hash> views_;
};

}  // namespace

void bind_known_views(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<KnownViews>(module, "KnownViews", "See src/bindings/known_views.cpp.")
      .def(nb::init<TensorReader, nb::tuple, nb::tuple, nb::tuple>(), "reader"_a, "tensor_types"_a,
           "plain_types"_a, "questions"_a)
      .def("add", &KnownViews::add)
      .def("find", &KnownViews::find, nb::sig("def find(self, tensor: object, /) -> typing.Any"))
      .def("operands", &KnownViews::operands,
           nb::sig("def operands(self, args: tuple, kwargs: dict, /) -> typing.Any"));
}

}  // namespace tremula
