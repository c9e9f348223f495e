// Gives Python a recording, the plan that it is of, and the machine's limits, as plain values.

#include "bindings/bindings.h"
#include "compiler/scaling.h"
#include "ir/error.h"
#include "runtime/peak.h"
#include "target/topology.h"

namespace tremula {
namespace {

using namespace nb::literals;

nb::dict describe(const Step& step, const Plan& plan, const Recording& recording) {
  const Origin origin = step.origin ? *step.origin : Origin{};
  const Schedule* schedule =
      step.kind == Step::Kind::Kernel ? &plan.kernels[step.number].schedule : nullptr;
  nb::dict row;
  row["name"] = step.name;
  row["line"] = origin.line;
  row["layer"] = origin.module;
  row["stage"] = std::max(origin.stage, 0);
  row["backward"] = origin.backward != 0;
  row["host_function"] = step.kind == Step::Kind::HostCall ? step.number : -1;
  row["seconds"] = recording.total(step).seconds.load();
  row["runs"] = recording.total(step).runs.load();
  row["flops"] = step.flops;
  row["bytes"] = schedule ? schedule->bytes : 0;
  row["schedule"] = schedule ? cat("kernel ", step.number, ": ", schedule->text()) : "";
  return row;
}

/// By their ids; loops are left out.
nb::dict steps(const Recording& recording, const Executable& executable) {
  nb::dict rows;
  for_each_step(executable.plan().steps, [&](const Step& step) {
    if (step.kind != Step::Kind::Loop && step.kind != Step::Kind::Exit)
      rows[nb::int_(step.id)] = describe(step, executable.plan(), recording);
  });
  return rows;
}

/// (type, bytes, first instant, last instant, id of the step that first writes it)
auto temporaries(const Executable& executable) {
  const Plan& plan = executable.plan();
  std::map<int, std::tuple<std::string, int64_t, int64_t, int64_t, int64_t>> rows;
  for_each_step(plan.steps, [&](const Step& step) {
    for (int number : plan.written_by(step)) {
      const Buffer& buffer = plan.buffers[number];
      if (buffer.kind != Buffer::Kind::Temporary && buffer.kind != Buffer::Kind::Private) continue;
      const int64_t copies = buffer.kind == Buffer::Kind::Private ? plan.private_copies : 1;
      rows.try_emplace(number, cat(buffer.type), buffer.bytes() * copies, buffer.born, buffer.dies,
                       step.id);
    }
  });
  return rows;
}

/// For each count of threads, its steps: (name, line, layer, threads, work, elapsed seconds)
auto predicted_steps(const Executable& executable, const std::vector<int>& threads, int rounds) {
  std::vector<std::vector<std::tuple<std::string, std::string, std::string, int, double, double>>>
      tables;
  for (const Prediction& prediction : predict_scaling(executable, threads, rounds, check_signals)) {
    auto& rows = tables.emplace_back();
    for_each_step(prediction.plan.steps, [&](const Step& step) {
      const auto [work, elapsed] = prediction.replay.steps[step.id];
      const Origin origin = step.origin ? *step.origin : Origin{};
      if (work > 0 || elapsed > 0)
        rows.emplace_back(step.name, origin.line, origin.module,
                          threads_of({&step, 1}) - step.sharing.first_thread, work, elapsed);
    });
  }
  return tables;
}

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<Recording>(module, "Recording", "See src/runtime/recording.h.")
      .def("__init__", [](Recording* self, const Executable& e) { new (self) Recording(e.plan()); })
      .def("steps", steps)
      .def("spans", [](const Recording& recording) {
        std::vector<std::tuple<int64_t, int, double, double>> rows;
        for (const auto& [step, core, start, end] : recording.spans())
          rows.emplace_back(step, core, start, end);
        return rows;
      });
  module.def(
      "record",
      [](Executable& executable, std::shared_ptr<Recording> recording) {
        if (!executable.runner())
          throw UserError("The interpreter has no kernels to time. Unset TREMULA_INTERPRET.");
        return executable.runner()->record(std::move(recording));
      },
      "executable"_a, "recording"_a.none());
  module.def("temporaries", temporaries);
  module.def("predicted_steps", predicted_steps, nb::call_guard<nb::gil_scoped_release>());
  module.def("scheduling_costs", [] {
    std::map<std::string, double> costs;
    for_each_scheduling_cost(
        [&](const char* name, double Costs::* cost) { costs[name] = Costs{}.*cost; });
    return costs;
  });
  module.def("dot_instruction", [] {
    const int dot = Target::host().dot;
    return std::string(dot < 0 ? "" : dot_instructions()[dot].name);
  });
  module.def("cpu_model", [] { return Topology::host().model(); });
  module.def("target", [] {
    const Target target = Target::host();
    return std::tuple(target.vectors_name(), target.threads, target.l1_bytes, target.l2_bytes);
  });
  module.def(
      "measure_peak",
      [] {
        const Peak peak = measure_peak(Target::host());
        return std::pair(peak.flops_per_second, peak.bytes_per_second);
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace tremula
