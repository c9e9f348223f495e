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

  /// A new one is `make(tensor, is_new, shape, strides, answers)`. None for a tensor that has no
  /// plain memory on the CPU, or no elements.
  nb::object find_or_make(nb::handle tensor, bool is_new, nb::handle make) {
    Dims key;
    nb::list answers;
    if (!describe(tensor, key, &answers) || key[0] != kOnTheCpu) return nb::none();
    if (const auto found = views_.find(key); found != views_.end()) return found->second;
    nb::list shape;
    nb::list strides;
    const size_t end_of_axes = key.size() - questions_.size() - 1;
    for (size_t place = kFirstAxis; place < end_of_axes; place += 2) {
      if (key[place] == 0) return nb::none();
      shape.append(key[place]);
      strides.append(key[place + 1]);
    }
    nb::object view = make(tensor, is_new, nb::tuple(shape), nb::tuple(strides), answers);
    views_[std::move(key)] = view;
    return view;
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
  // A key has the reader's layout, then the address, and then the answers.
  static constexpr int64_t kOnTheCpu = 1;  // DLPack's kDLCPU
  static constexpr size_t kFirstAxis = 2;

  struct Hash {
    size_t operator()(const Dims& key) const {
      const auto* bytes = reinterpret_cast<const char*>(key.data());
      return std::hash<std::string_view>()({bytes, key.size() * sizeof(int64_t)});
    }
  };

  /// False if it has no plain memory.
  bool describe(nb::handle tensor, Dims& key, nb::list* answers = nullptr) const {
    if (!has_type_among(tensor, tensor_types_)) return false;
    key.reserve(16);
    const std::byte* data = reader_.read(tensor, key);
    if (!data) return false;
    key.push_back(reinterpret_cast<intptr_t>(data));
    for (const nb::handle question : questions_) {
      const nb::object answer = question(tensor);
      if (answers) answers->append(answer);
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
      .def("find_or_make", &KnownViews::find_or_make,
           nb::sig("def find_or_make(self, tensor: object, is_new: bool, make: object, /) -> "
                   "typing.Any"))
      .def("find", &KnownViews::find, nb::sig("def find(self, tensor: object, /) -> typing.Any"))
      .def("operands", &KnownViews::operands,
           nb::sig("def operands(self, args: tuple, kwargs: dict, /) -> typing.Any"));
}

}  // namespace tremula
