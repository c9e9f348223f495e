#pragma once

#include "ir/graph.h"

namespace tremula {

/// Whose float32 factors a GPU may round to ten bits.
struct Tf32 {
  bool products = false;
  bool convolutions = false;
};

struct StableHloOptions {
  /// The custom call that stands for a host call. Its attribute `index` counts the calls in the
  /// order of `StableHlo::host_calls`; it takes the status code first, and gives it back first.
  std::string host_call_target = "tremula_host_call";
  /// They share the samples of each piece of an input. XLA adds the collectives that this needs.
  int64_t devices = 1;
  /// Whether axis 0 of every input holds samples, as a step's do.
  bool inputs_are_batches = false;
  Tf32 tf32;
};

/// A module whose `main` takes the inputs and then the variables. It gives the outputs, the written
/// variables, and a status: an i64 code and an i64 culprit. XLA cannot fail, so after a failure the
/// program runs on, but writes no variable.
///
/// Code 0 is success, k + 1 is a failure of `checks[k]`, and what else a host call gave is
/// negative.
struct StableHlo {
  struct Check {
    std::string message;
    std::string where;
  };
  struct HostCall {
    int64_t function;
    std::vector<Type> results;
  };

  std::string text;
  Dims written;  // the variables, whose arguments may be donated
  std::vector<Check> checks;
  std::vector<HostCall> host_calls;
};

StableHlo to_stablehlo(const Program& program, const StableHloOptions& options = {});

}  // namespace tremula
