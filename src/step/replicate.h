#pragma once

#include "ir/graph.h"

namespace tremula {

struct Replicated {
  Program program;
  /// The outputs that may differ between replicas. Each has a new axis 0, for the replica.
  Dims own_outputs;
};

/// Runs copies of a program that has its own loops and collectives. What all replicas would compute
/// alike, such as an update from summed gradients, is computed and stored once.
///
/// `own_inputs` differ between replicas, and get a new axis 0; so do the variables that come to
/// differ. A host call is made once for all: its operands and results get a new axis 1.
Replicated replicate(const Program& program, int64_t replicas, const Dims& own_inputs);

}  // namespace tremula
