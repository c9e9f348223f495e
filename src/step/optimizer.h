#pragma once

#include <array>

#include "ir/builder.h"

namespace tremula {

/// The settings of a parameter group that are data: variable "hyper/<group>" holds them as f64, in
/// this order, so changing one never recompiles. `beta1` is also the momentum, and `beta2` is
/// RMSprop's alpha.
// clang-format off
enum class Hyper : uint8_t {
  LearningRate, Beta1, Beta2, Epsilon, WeightDecay, Dampening, BiasCorrection, MaxWeightNorm,
  MaxGradNorm, VelocityScaling, MaxGradValue,
};
inline constexpr std::array<std::string_view, 11> kHyperNames = {
  "lr", "beta1", "beta2", "eps", "weight_decay", "dampening", "bias_correction", "max_weight_norm",
  "max_grad_norm", "velocity_scaling", "max_grad_value",
};
// clang-format on

/// The f32 variable by which the front end scales the loss. The update divides it out again.
inline constexpr std::string_view kLossScale = "loss_scale";

inline constexpr double kMaxHalf = 65504;

/// The settings that shape the program. The state is in each weight's step counter and in variables
/// named "optimizer/<first, second or mean>/<weight>". All start at zero.
struct OptimizerSpec {
  enum class Kind : uint8_t { SGD, Adam, AdamW, RMSprop, LAMB };
  struct Group {
    bool momentum = false;
    bool nesterov = false;
    bool centered = false;
    bool decoupled_decay = false;  // for Adam and AdamW, which differ in nothing else
    bool maximize = false;
    bool decays = true;
  };

  Kind kind = Kind::SGD;
  /// If set, it takes the place of `kind`: a program from each weight's gradient to its writes.
  std::shared_ptr<const Program> traced;
  std::vector<Group> groups;
  bool clip_gradients = false;   // by their joint norm
  bool clamp_gradients = false;  // element by element
  bool tensorflow_variant = false;
  bool stochastic_rounding = false;
  bool automatic_loss_scaling = false;
  DType accumulator_type = DType::F32;
  DType first_moment_type = DType::F32;
  DType second_moment_type = DType::F32;
};

struct Weight {
  int64_t variable = 0;
  int64_t group = 0;
  std::string counter = "optimizer/step";  // f64, shared by weights that have had the same steps
};

/// Adds one update: it writes the weights and the optimizer's state. Each gradient is a sum over
/// `micro_batches` that is still to be multiplied by `factor` and divided by the loss scale.
void add_update(Builder& builder, const OptimizerSpec& spec, const std::vector<Weight>& weights,
                const std::vector<Value>& gradients, double micro_batches, double factor,
                Value random_key);

}  // namespace tremula
