#include "step/step.h"

#include "bindings/bindings.h"
#include "compiler/executable.h"
#include "step/replicate.h"

namespace tremula {

void bind_step(nb::module_& module) {
  module.attr("HYPER_NAMES") = std::vector(kHyperNames.begin(), kHyperNames.end());
  module.attr("LOSS_SCALE") = kLossScale;
  module.attr("RANDOM_KEY") = kRandomKey;
  module.attr("REPLICA") = kReplica;

  nb::enum_<OptimizerSpec::Kind>(module, "OptimizerKind")
      .value("SGD", OptimizerSpec::Kind::SGD)
      .value("Adam", OptimizerSpec::Kind::Adam)
      .value("AdamW", OptimizerSpec::Kind::AdamW)
      .value("RMSprop", OptimizerSpec::Kind::RMSprop)
      .value("LAMB", OptimizerSpec::Kind::LAMB);

  nb::class_<OptimizerSpec>(module, "OptimizerSpec", "See src/step/optimizer.h.")
      .def(nb::init<>())
      .def("add_group",
           [](OptimizerSpec& spec, bool momentum, bool nesterov, bool centered,
              bool decoupled_decay, bool maximize, bool decays) {
             spec.groups.push_back(
                 {momentum, nesterov, centered, decoupled_decay, maximize, decays});
           })
      .def_rw("kind", &OptimizerSpec::kind)
      .def_prop_rw(
          "traced", [](const OptimizerSpec& spec) { return spec.traced; },
          [](OptimizerSpec& spec, const std::shared_ptr<Program>& update) { spec.traced = update; })
      .def_rw("clip_gradients", &OptimizerSpec::clip_gradients)
      .def_rw("clamp_gradients", &OptimizerSpec::clamp_gradients)
      .def_rw("tensorflow_variant", &OptimizerSpec::tensorflow_variant)
      .def_rw("stochastic_rounding", &OptimizerSpec::stochastic_rounding)
      .def_rw("automatic_loss_scaling", &OptimizerSpec::automatic_loss_scaling)
      .def_rw("accumulator_type", &OptimizerSpec::accumulator_type)
      .def_rw("first_moment_type", &OptimizerSpec::first_moment_type)
      .def_rw("second_moment_type", &OptimizerSpec::second_moment_type);

  nb::enum_<StepSpec::Outputs>(module, "Outputs")
      .value("All", StepSpec::Outputs::All)
      .value("Final", StepSpec::Outputs::Final)
      .value("Sum", StepSpec::Outputs::Sum)
      .value("EveryN", StepSpec::Outputs::EveryN);

  nb::class_<JobSpec>(module, "JobSpec", "See src/step/step.h.")
      .def(nb::init<int64_t, int64_t, int64_t, std::vector<Dims>>());

  nb::class_<StepSpec>(module, "StepSpec", "See src/step/step.h.")
      .def(nb::init<>())
      .def("add_weight",
           [](StepSpec& spec, int64_t variable, int64_t group, std::string counter) {
             spec.weights.push_back({variable, group, std::move(counter)});
           })
      .def_rw("iterations", &StepSpec::iterations)
      .def_rw("accumulation", &StepSpec::accumulation)
      .def_rw("replicas", &StepSpec::replicas)
      .def_rw("outputs", &StepSpec::outputs)
      .def_rw("exceptions", &StepSpec::exceptions)
      .def_rw("model", &StepSpec::model)
      .def_rw("watched", &StepSpec::watched)
      .def_rw("in_flight", &StepSpec::in_flight)
      .def_rw("job", &StepSpec::job)
      .def_rw("period", &StepSpec::period)
      .def_rw("mean_gradients", &StepSpec::mean_gradients)
      .def_rw("optimizer", &StepSpec::optimizer);

  module.def("replicate", [](const Program& program, int64_t replicas, const Dims& own_inputs) {
    Replicated all = replicate(tidy(program), replicas, own_inputs);
    return std::pair{std::make_shared<Program>(std::move(all.program)), all.own_outputs};
  });
  module.def("build_step", [](const Program& micro_batch, const StepSpec& spec) {
    return std::make_shared<Program>(build_step(micro_batch, spec));
  });
}

}  // namespace tremula
