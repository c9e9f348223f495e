// Gives Python a recording, the plan that it is of, and the machine's limits, as plain values.

#include "bindings/bindings.h"
#include "compiler/scaling.h"
#include "ir/error.h"
#include "runtime/peak.h"
#include "target/topology.h"

namespace tremula {
namespace {

using namespace nb::literals;

nb::dict describe(const Command& command, const Plan& plan, const Recording& recording) {
  const Origin origin = command.origin ? *command.origin : Origin{};
  const Schedule* schedule =
      command.kind == Command::Kind::Kernel ? &plan.kernels[command.number].schedule : nullptr;
  nb::dict row;
  row["name"] = command.name;
  row["line"] = origin.line;
  row["layer"] = origin.module;
  row["stage"] = std::max(origin.stage, 0);
  row["backward"] = origin.backward != 0;
  row["host_function"] = command.kind == Command::Kind::HostCall ? command.number : -1;
  row["seconds"] = recording.total(command).seconds.load();
  row["runs"] = recording.total(command).runs.load();
  row["flops"] = command.flops;
  row["bytes"] = schedule ? schedule->bytes : 0;
  row["schedule"] = schedule ? cat("kernel ", command.number, ": ", schedule->text()) : "";
  return row;
}

/// By their ids; loops are left out.
nb::dict commands(const Recording& recording, const Executable& executable) {
  nb::dict rows;
  for_each_command(executable.plan().commands, [&](const Command& command) {
    if (command.kind != Command::Kind::Loop && command.kind != Command::Kind::Exit)
      rows[nb::int_(command.id)] = describe(command, executable.plan(), recording);
  });
  return rows;
}

/// (type, bytes, first instant, last instant, id of the command that first writes it)
auto temporaries(const Executable& executable) {
  const Plan& plan = executable.plan();
  std::map<int, std::tuple<std::string, int64_t, int64_t, int64_t, int64_t>> rows;
  for_each_command(plan.commands, [&](const Command& command) {
    for (int number : plan.written_by(command)) {
      const Buffer& buffer = plan.buffers[number];
      if (buffer.kind != Buffer::Kind::Temporary && buffer.kind != Buffer::Kind::Private) continue;
      const int64_t copies = buffer.kind == Buffer::Kind::Private ? plan.private_copies : 1;
      rows.try_emplace(number, cat(buffer.type), buffer.bytes() * copies, buffer.born, buffer.dies,
                       command.id);
    }
  });
  return rows;
}

/// (name, line, layer, threads, work, elapsed seconds, moved bytes)
auto replayed_commands(const TimedPlan& timed, const Interconnect& interconnect) {
  const Replay replayed = replay(timed.plan, timed.seconds, timed.traffic, interconnect);
  std::vector<std::tuple<std::string, std::string, std::string, int, double, double, double>> rows;
  for_each_command(timed.plan.commands, [&](const Command& command) {
    const auto [work, elapsed, moved_bytes] = replayed.commands[command.id];
    const Origin origin = command.origin ? *command.origin : Origin{};
    if (work > 0 || elapsed > 0)
      rows.emplace_back(command.name, origin.line, origin.module,
                        threads_of({&command, 1}) - command.sharing.first_thread, work, elapsed,
                        moved_bytes);
  });
  return rows;
}

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<Recording>(module, "Recording", "See src/runtime/recording.h.")
      .def("__init__", [](Recording* self, const Executable& e) { new (self) Recording(e.plan()); })
      .def("commands", commands)
      .def("spans", [](const Recording& recording) {
        std::vector<std::tuple<int64_t, int, double, double>> rows;
        for (const auto& [command, core, start, end] : recording.spans())
          rows.emplace_back(command, core, start, end);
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
  nb::class_<Interconnect>(module, "Interconnect", "See src/target/interconnect.h.")
      .def(nb::init<>())
      .def_rw("handover_seconds", &Interconnect::handover_seconds)
      .def_rw("line_seconds", &Interconnect::line_seconds)
      .def_rw("bytes_per_second", &Interconnect::bytes_per_second);
  nb::class_<TimedPlan>(module, "TimedPlan", "See src/compiler/scaling.h.")
      .def("replay", replayed_commands);
  module.def(
      "time_plans",
      [](const Executable& executable, const std::vector<int>& threads, int rounds) {
        return time_plans(executable, threads, rounds, check_signals);
      },
      nb::call_guard<nb::gil_scoped_release>());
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
