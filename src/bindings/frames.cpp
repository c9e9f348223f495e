// Looks at Python's frames for a recorded call. Python itself would take longer than the call.

#include <unordered_map>

#include "bindings/hooks.h"

namespace tremula {
namespace {

/// The stable ABI gives a frame's parts only as attributes.
struct FrameAttributes {
  nb::str back = interned("f_back");
  nb::str code = interned("f_code");
  nb::str globals = interned("f_globals");
  nb::str name = interned("__name__");
  nb::str module = interned("__module__");
  nb::str self = interned("__self__");
};

/// Names that have another value in a frame's globals, while that frame runs.
class ShownNames {
 public:
  void show(const nb::dict& globals, const nb::dict& shadows) {
    globals_ = globals;
    for (const auto [name, shadow] : shadows) {
      const nb::handle original = PyDict_GetItem(globals.ptr(), name.ptr());
      shown_.push_back({nb::borrow(name), nb::borrow(original), nb::borrow(shadow)});
      PyDict_SetItem(globals.ptr(), name.ptr(), shadow.ptr());
    }
  }

  /// A name that the frame has assigned keeps its new value.
  void hide() {
    for (; !shown_.empty(); shown_.pop_back()) {
      const auto& [name, original, shadow] = shown_.back();
      if (PyDict_GetItem(globals_.ptr(), name.ptr()) != shadow.ptr()) continue;
      if (original.is_valid()) {
        PyDict_SetItem(globals_.ptr(), name.ptr(), original.ptr());
      } else {
        PyDict_DelItem(globals_.ptr(), name.ptr());
      }
    }
  }

 private:
  struct Shown {
    nb::object name;
    nb::object original;  // invalid if the globals had no such name
    nb::object shadow;
  };

  nb::object globals_;
  std::vector<Shown> shown_;
};

/// A profile function, which calls Python only for the events that can tell it something new.
/// The tables and the handlers are those of `Frames`, in reads/frames.py.
class Events {
 public:
  Events(Pause& pause, nb::handle frames)
      : pause_(nb::find(pause)),
        frames_(nb::borrow(frames)),
        codes_(frames.attr("codes")),
        on_return_(frames.attr("on_return")),
        opaque_(frames.attr("opaque")) {}

  void on_event(nb::handle frame, std::string_view event, nb::handle argument) {
    if (!is_on_) return;
    if (event == "c_call") {
      built_ins_.emplace_back(frame.ptr(), nb::borrow(argument));
    } else if (event.starts_with("c_") && !built_ins_.empty() &&
               built_ins_.back().first == frame.ptr()) {
      built_ins_.pop_back();
    }
    if (event == "c_return") return;
    const nb::object alive = nb::find(this);  // since a handler may stop the recording
    if (!is_paused() && ++count_ % kMany == 0 && !on_many.is_none()) {
      const nb::object handler = on_many;  // since it may stop the recording
      handler(kMany);
    }
    if (!is_on_) return;
    if (event == "c_call") {
      if (!is_paused()) on_built_in(frame, argument);
    } else {
      shown_.hide();
      if (event == "return") leave(frame, argument);
      const nb::object running = event == "return" ? frame.attr(names_.back) : nb::borrow(frame);
      if (!is_paused() && !running.is_none()) run(running, event == "call");
    }
  }

  /// The built-in function that is running, if this frame has called it itself. Else None.
  nb::object built_in_called_by(nb::handle frame) const {
    const bool is_running = !built_ins_.empty() && built_ins_.back().first == frame.ptr();
    return is_running ? built_ins_.back().second : nb::none();
  }

  void stop() {
    is_on_ = false;
    built_ins_.clear();
    shown_.hide();
    on_many = nb::none();
  }

  static constexpr int64_t kMany = 16384;
  nb::object on_many = nb::none();  // told each time that `kMany` more events have come

 private:
  /// The fields of Python's `_Code`.
  enum Field : uint8_t { kCode, kTrust, kShadows, kIsOrdinary, kHarmlessCalls };

  bool is_paused() const { return nb::inst_ptr<Pause>(pause_)->depth != 0; }

  /// None if that code has not run yet with these globals.
  nb::object find_code(nb::handle frame) const {
    const nb::object code = frame.attr(names_.code);
    const nb::object globals = frame.attr(names_.globals);
    const nb::tuple key = nb::make_tuple(id_of(code), id_of(globals));
    PyObject* found = PyDict_GetItem(codes_.ptr(), key.ptr());
    return found ? nb::borrow(found) : nb::none();
  }

  static nb::handle field(nb::handle known, Field place) {
    return PyTuple_GetItem(known.ptr(), place);
  }

  void leave(nb::handle frame, nb::handle result) {
    if (!on_return_.empty() && on_return_.contains(frame)) on_return_.attr("pop")(frame)(result);
  }

  /// The frame starts, or goes on after a call.
  void run(nb::handle frame, bool starts) {
    nb::object known = find_code(frame);
    if (starts && (known.is_none() || !field(known, kIsOrdinary).is(Py_True))) {
      frames_.attr("on_call")(frame, known);
      known = find_code(frame);
    }
    if (!opaque_.empty() && !is_paused()) {
      const nb::object code = frame.attr(names_.code);
      if (opaque_.contains(id_of(code))) frames_.attr("on_opaque_code")();
    }
    if (!is_on_) {
      frames_.attr("on_stopped")(frame);
    } else if (!known.is_none() && PyDict_Size(field(known, kShadows).ptr()) != 0) {
      shown_.show(nb::borrow<nb::dict>(frame.attr(names_.globals)),
                  nb::borrow<nb::dict>(field(known, kShadows)));
    }
  }

  void on_built_in(nb::handle frame, nb::handle function) {
    const nb::object known = find_code(frame);
    if (known.is_none() || field(known, kHarmlessCalls).is_none()) return;
    auto harmless = nb::borrow<nb::set>(field(known, kHarmlessCalls));
    const nb::object owner = function.attr(names_.self);
    const nb::tuple key =
        nb::make_tuple(function.attr(names_.name), function.attr(names_.module), owner.type());
    if (harmless.contains(key)) return;
    if (frames_.attr("on_built_in")(frame, function, field(known, kTrust)).is(Py_True)) {
      harmless.add(key);
    }
    if (!is_on_) frames_.attr("on_stopped")(frame);
  }

  FrameAttributes names_;
  nb::object pause_;
  nb::object frames_;
  nb::dict codes_;
  nb::dict on_return_;
  nb::set opaque_;
  ShownNames shown_;
  // Those that are running, after their callers' frames. The first is only compared.
  std::vector<std::pair<PyObject*, nb::object>> built_ins_;
  bool is_on_ = true;
  int64_t count_ = 0;
};

/// Finds the innermost running frame that passes a test. It tests each piece of code once.
class FrameSearch {
 public:
  explicit FrameSearch(nb::callable test) : test_(std::move(test)) {}

  nb::object find() {
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    if (!frame.is_valid()) return nb::none();
    while (!frame.is_none() && !passes(frame)) frame = frame.attr(names_.back);
    return frame;
  }

 private:
  bool passes(nb::handle frame) {
    const nb::object code = frame.attr(names_.code);
    if (const auto found = answers_.find(code.ptr()); found != answers_.end()) {
      return found->second.passes;
    }
    const bool answer = nb::cast<bool>(test_(frame));
    answers_[code.ptr()] = {code, answer};
    return answer;
  }

  struct Answer {
    nb::object code;  // keeps its address taken
    bool passes = false;
  };

  FrameAttributes names_;
  nb::callable test_;
  std::unordered_map<PyObject*, Answer> answers_;
};

}  // namespace

void bind_frames(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Events>(module, "Events", "See src/bindings/frames.cpp.")
      .def(nb::init<Pause&, nb::handle>(), "pause"_a, "frames"_a)
      .def("__call__", &Events::on_event, "frame"_a, "event"_a, "argument"_a.none())
      .def("built_in_called_by", &Events::built_in_called_by)
      .def("stop", &Events::stop)
      .def_rw("on_many", &Events::on_many);
  nb::class_<FrameSearch>(module, "FrameSearch", "See src/bindings/frames.cpp.")
      .def(nb::init<nb::callable>(), "test"_a)
      .def("find", &FrameSearch::find, nb::sig("def find(self) -> types.FrameType | None"));
}

}  // namespace tremula
