#pragma once

#include <map>
#include <set>

#include "step/optimizer.h"

namespace tremula {

/// An i64 variable that a micro-batch reads to draw random numbers. In the step it stands for a
/// key made from "random/seed", "random/calls" and the micro-batch's position in the call.
inline constexpr std::string_view kRandomKey = "random/key";
/// An i64 variable that stands for the number of the replica that runs the micro-batch.
inline constexpr std::string_view kReplica = "replica";

/// How the processes of a job add up their gradients. The front end carries them: for bucket k,
/// host function `first_function + 2k` takes this process's and starts the sum, and the next
/// function waits for it.
struct JobSpec {
  int64_t process = 0;
  int64_t processes = 1;
  int64_t first_function = 0;
  std::vector<Dims> buckets;  // positions in `weights`
};

struct StepSpec {
  /// Which micro-batches' outputs a call returns. They are concatenated on axis 0.
  enum class Outputs : uint8_t {
    All,
    Final,   // each replica's last
    Sum,     // each replica's sum
    EveryN,  // all of the last iteration in each `period`
  };

  int64_t iterations = 1;
  int64_t accumulation = 1;
  int64_t replicas = 1;
  Outputs outputs = Outputs::All;
  std::map<int64_t, Outputs> exceptions;  // by the output's number
  int64_t period = 1;
  bool mean_gradients = true;
  std::set<std::string> model;  // the variables that are parameters and buffers
  /// The micro-batch program's last results are the gradients of these. Empty for inference.
  std::vector<Weight> weights;
  OptimizerSpec optimizer;
  /// Variables whose values after each update are further outputs.
  Dims watched;
  /// Unless 0, the stages run on their own cores, on this many micro-batches at once.
  int64_t in_flight = 0;
  JobSpec job;
};

/// Wraps the program of one micro-batch in the loops of a whole call:
///
///     for each iteration:                  one commit point each
///       for each accumulation step:        carries the buffers
///         for each replica: micro-batch    gradients are summed
///       sum the gradients over the job's processes
///       update the weights, write the buffers
///
/// Inputs grow along axis 0. Each replica has its own copy of a variable that the micro-batch
/// writes, on a new axis 0 if there are several.
Program build_step(const Program& micro_batch, const StepSpec& spec);

}  // namespace tremula
