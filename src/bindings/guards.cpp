// Tells whether Python's objects are still as a recorded call found them.
//
// A guard is a list of nodes. Each loads one object from an earlier node's, and checks it. Objects
// match by structure, not by identity: a replaced tensor or layer of the same form passes.
// It also has pins, for the many entries of modules and classes that must be the very same objects.

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "bindings/tensors.h"
#include "ir/error.h"

namespace tremula {
namespace {

enum class Load : uint8_t {
  Arguments,  // what `match` is given
  Constant,   // `key`
  Item,       // source[key] of a dict, or `missing`
  Attribute,  // source.key, past any hook of its class, or `missing`
  Call,       // key(source), or `missing` if that raises
  Apply,      // key[0](the objects of the earlier nodes key[1:]), or `missing` if that raises
  Element,    // put in place by its container's Length check
};

enum class Check : uint8_t {
  Any,
  Is,      // `expected`
  Equal,   // to `expected`, and of its type
  Type,    // its type is `expected`
  Same,    // it is the object of node `count`
  Length,  // as Type, with `count` elements: the nodes added next. A dict has keys and values
  Size,    // a dict or a list with `count` items
  Tensor,  // as Type, with the layout that the example had
};

constexpr size_t kNodesAhead = 24;
constexpr size_t kPinsAhead = 8;

class Guard {
 public:
  Guard(const TensorReader& reader, nb::object missing)
      : reader_(reader), missing_(std::move(missing)) {}

  size_t add(Load load, size_t source, nb::object key) {
    require(load == Load::Arguments || load == Load::Constant || source < nodes_.size(),
            "a node's source must come first");
    nodes_.push_back({load, source, std::move(key)});
    return nodes_.size() - 1;
  }

  void expect(size_t node, Check check, nb::object expected, size_t count) {
    nodes_.at(node).check = check;
    nodes_[node].expected = std::move(expected);
    nodes_[node].count = count;
    nodes_[node].first_element = nodes_.size();
    if (check == Check::Same) aliases_.push_back(node);
  }

  void expect_tensor(size_t node, nb::handle example) {
    expect(node, Check::Tensor, nb::borrow(example.type()), 0);
    reader_.read(example, nodes_[node].layout);
    found_tensors.entries.resize(nodes_.size());
  }

  /// From now on, just these nodes' tensors may have other sizes and strides than their examples.
  void allow_other_sizes(const std::set<size_t>& nodes) {
    for (size_t n = 0; n < nodes_.size(); ++n) nodes_[n].allows_other_sizes = nodes.contains(n);
  }

  /// Each check that expects an object whose id is a key expects that key's value from now on.
  void replace(const nb::dict& by_id) {
    for (Node& node : nodes_) {
      if (node.check != Check::Is) continue;
      const nb::int_ id(std::bit_cast<uintptr_t>(node.expected.ptr()));
      if (by_id.contains(id)) node.expected = by_id[id];
    }
  }

  /// Its object must be no other such node's.
  void expect_distinct(size_t node) {
    distinct_.push_back(node);
    last_distinct_.push_back(nullptr);
  }

  /// `items[key]` must be `value`.
  void pin(nb::dict items, nb::object key, nb::object value) {
    pins_.push_back({std::move(items), std::move(key), std::move(value)});
  }

  /// Each node's object, or None.
  nb::object match(nb::handle arguments) {
    failed_pin.reset();
    auto objects = nb::steal<nb::list>(PyList_New(std::ssize(nodes_)));
    for (size_t n = 0; n < nodes_.size(); ++n) {
      // A large model's run has pushed all these objects out of the caches.
      if (n + kNodesAhead < nodes_.size())
        __builtin_prefetch(nodes_[n + kNodesAhead].last_object, 1);
      if (nodes_[n].load != Load::Element) put(objects, n, load(nodes_[n], objects, arguments));
      nodes_[n].last_object = at(objects, n).ptr();
      if (!passes(n, objects)) return fail(n);
    }
    for (size_t n : aliases_) {
      if (!at(objects, n).is(at(objects, nodes_[n].count))) return fail(n);
    }
    if (!are_distinct(objects)) return nb::none();
    for (size_t n = 0; n < pins_.size(); ++n) {
      if (n + kPinsAhead < pins_.size()) __builtin_prefetch(pins_[n + kPinsAhead].items.ptr());
      if (holds(pins_[n])) continue;
      failed_pin = n;
      return nb::none();
    }
    return objects;
  }

  size_t failed_node = 0;
  std::optional<size_t> failed_pin;
  FoundTensors found_tensors;

 private:
  struct Pin {
    nb::dict items;
    nb::object key;
    nb::object value;
    Py_ssize_t position = 0;  // where the entry was last found
  };

  /// Looking where the entry was saves the hashing, and touches neither its key nor its value.
  static bool holds(Pin& pin) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t next = pin.position;
    if (PyDict_Next(pin.items.ptr(), &next, &key, &value) && key == pin.key.ptr())
      return value == pin.value.ptr();
    if (PyDict_GetItem(pin.items.ptr(), pin.key.ptr()) != pin.value.ptr()) return false;
    for (pin.position = next = 0; PyDict_Next(pin.items.ptr(), &next, &key, &value);) {
      if (value == pin.value.ptr() && nb::handle(key).equal(pin.key)) {
        pin.key = nb::borrow(key);
        break;
      }
      pin.position = next;
    }
    return true;
  }

  struct Node {
    Load load;
    size_t source;
    nb::object key;
    Check check = Check::Any;
    nb::object expected;
    size_t count = 0;
    size_t first_element = 0;
    Dims layout;
    bool allows_other_sizes = false;
    const void* last_object = nullptr;  // may be dead
  };

  static nb::handle at(nb::handle objects, size_t n) { return NB_LIST_GET_ITEM(objects.ptr(), n); }
  static void put(nb::handle objects, size_t n, nb::object object) {
    NB_LIST_SET_ITEM(objects.ptr(), n, object.release().ptr());
  }

  nb::object fail(size_t node) {
    failed_node = node;
    return nb::none();
  }

  nb::object load(const Node& node, nb::handle objects, nb::handle arguments) const {
    if (node.load == Load::Arguments) return nb::borrow(arguments);
    if (node.load == Load::Constant) return node.key;
    PyObject* source = at(objects, node.source).ptr();
    PyObject* key = node.key.ptr();
    nb::object found;
    if (node.load == Load::Item) {
      found = nb::borrow(PyDict_GetItemWithError(source, key));
    } else if (node.load == Load::Attribute) {
      found = nb::steal(PyObject_GenericGetAttr(source, key));
    } else if (node.load == Load::Call) {
      found = nb::steal(PyObject_CallFunctionObjArgs(key, source, nullptr));
    } else {
      nb::list operands;
      for (size_t k = 1; k < nb::len(node.key); ++k)
        operands.append(at(objects, nb::cast<size_t>(node.key[k])));
      found = nb::steal(PyObject_CallObject(PyTuple_GetItem(key, 0), nb::tuple(operands).ptr()));
    }
    if (found.is_valid()) return found;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
    return missing_;
  }

  bool passes(size_t n, nb::handle objects) {
    const Node& node = nodes_[n];
    const nb::handle object = at(objects, n);
    switch (node.check) {
      case Check::Any:
      case Check::Same: return true;  // so far, since the other node may come later
      case Check::Is: return object.is(node.expected);
      case Check::Equal: return object.is(node.expected) || are_equal(object, node.expected);
      case Check::Type: return object.type().is(node.expected);
      case Check::Length: return object.type().is(node.expected) && unpack(n, objects);
      case Check::Size: return std::cmp_equal(nb::len(object), node.count);
      case Check::Tensor: break;
    }
    if (!object.type().is(node.expected)) return false;
    found_tensors.entries[n] = {object.ptr(), reader_.read(object, layout_)};
    if (!node.allows_other_sizes) return layout_ == node.layout;
    // A layout starts with the device and the type.
    return layout_.size() == node.layout.size() && layout_.size() >= 2 &&
           layout_[0] == node.layout[0] && layout_[1] == node.layout[1];
  }

  static bool are_equal(nb::handle a, nb::handle b) {
    if (!a.type().is(b.type())) return false;
    if (!PyFloat_Check(a.ptr())) return a.equal(b);
    // NaN equals itself here, and the two zeros differ.
    return std::bit_cast<int64_t>(PyFloat_AsDouble(a.ptr())) ==
           std::bit_cast<int64_t>(PyFloat_AsDouble(b.ptr()));
  }

  bool unpack(size_t n, nb::handle objects) const {
    PyObject* container = at(objects, n).ptr();
    const auto count = static_cast<Py_ssize_t>(nodes_[n].count);
    size_t next = nodes_[n].first_element;
    if (PyDict_Check(container)) {
      if (PyDict_Size(container) != count) return false;
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);) {
        put(objects, next++, nb::borrow(key));
        put(objects, next++, nb::borrow(value));
      }
      return true;
    }
    const bool is_list = PyList_Check(container);  // or else a tuple
    if ((is_list ? NB_LIST_GET_SIZE(container) : NB_TUPLE_GET_SIZE(container)) != count)
      return false;
    for (Py_ssize_t k = 0; k < count; ++k) {
      PyObject* item = is_list ? NB_LIST_GET_ITEM(container, k) : NB_TUPLE_GET_ITEM(container, k);
      put(objects, next++, nb::borrow(item));
    }
    return true;
  }

  /// Most objects are those of the last match, which were distinct.
  bool are_distinct(nb::handle objects) {
    constexpr size_t kMostToSearchFor = 32;
    changed_.clear();
    for (size_t k = 0; k < distinct_.size(); ++k) {
      PyObject* object = at(objects, distinct_[k]).ptr();
      if (std::exchange(last_distinct_[k], object) != object) changed_.push_back(object);
    }
    auto repeated = changed_.end();
    if (changed_.size() <= kMostToSearchFor) {
      repeated = std::ranges::find_if(
          changed_, [&](PyObject* x) { return std::ranges::count(last_distinct_, x) > 1; });
    } else {
      changed_ = last_distinct_;
      std::ranges::sort(changed_);
      repeated = std::ranges::adjacent_find(changed_);
    }
    if (repeated == changed_.end()) return true;
    failed_node = distinct_[std::ranges::find(last_distinct_, *repeated) - last_distinct_.begin()];
    std::ranges::fill(last_distinct_, nullptr);
    return false;
  }

  TensorReader reader_;
  nb::object missing_;
  std::vector<Node> nodes_;
  std::vector<Pin> pins_;
  std::vector<size_t> aliases_;
  std::vector<size_t> distinct_;
  std::vector<PyObject*> last_distinct_;  // only compared, so they may be dead
  std::vector<PyObject*> changed_;
  Dims layout_;

 public:
  /// A guard holds classes and globals, which may hold the function that holds it.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const Node& node : nb::inst_ptr<Guard>(self)->nodes_) {
      Py_VISIT(node.key.ptr());
      Py_VISIT(node.expected.ptr());
    }
    for (const Pin& pin : nb::inst_ptr<Guard>(self)->pins_) {
      Py_VISIT(pin.items.ptr());
      Py_VISIT(pin.key.ptr());
      Py_VISIT(pin.value.ptr());
    }
    return 0;
  }
};

}  // namespace

void bind_guards(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<TensorReader>(module, "TensorReader", "See src/bindings/tensors.h.")
      .def(nb::init<nb::handle, nb::callable>(), "exchange_api"_a.none(), "describe"_a);

  module.def(
      "digest",
      [](uintptr_t address, size_t bytes) {
        return std::hash<std::string_view>()({std::bit_cast<const char*>(address), bytes});
      },
      "address"_a, "bytes"_a, "A hash of all of this memory.");

  const nb::class_<FoundTensors> found(module, "FoundTensors", "See src/bindings/tensors.h.");

  nb::enum_<Load>(module, "Load")
      .value("Arguments", Load::Arguments)
      .value("Constant", Load::Constant)
      .value("Item", Load::Item)
      .value("Attribute", Load::Attribute)
      .value("Call", Load::Call)
      .value("Apply", Load::Apply)
      .value("Element", Load::Element);
  nb::enum_<Check>(module, "Check")
      .value("Is", Check::Is)
      .value("Equal", Check::Equal)
      .value("Type", Check::Type)
      .value("Same", Check::Same)
      .value("Length", Check::Length)
      .value("Size", Check::Size);

  static const std::array<PyType_Slot, 2> kSlots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(Guard::traverse)}, {0, nullptr}}};
  nb::class_<Guard>(module, "Guard", "See src/bindings/guards.cpp.", nb::type_slots(kSlots.data()))
      .def(nb::init<const TensorReader&, nb::object>(), "reader"_a, "missing"_a)
      .def("add", &Guard::add, "load"_a, "source"_a = 0, "key"_a.none() = nb::none())
      .def("expect", &Guard::expect, "node"_a, "check"_a, "expected"_a.none() = nb::none(),
           "count"_a = 0)
      .def("expect_tensor", &Guard::expect_tensor)
      .def("allow_other_sizes", &Guard::allow_other_sizes)
      .def("replace", &Guard::replace)
      .def("expect_distinct", &Guard::expect_distinct)
      .def("pin", &Guard::pin, "items"_a, "key"_a.none(), "value"_a.none())
      .def("match", &Guard::match, nb::sig("def match(self, arguments: object, /) -> list | None"))
      .def_ro("failed_node", &Guard::failed_node)
      .def_ro("found_tensors", &Guard::found_tensors)
      .def_ro("failed_pin", &Guard::failed_pin);
}

}  // namespace tremula
