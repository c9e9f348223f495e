#pragma once

#include "target/target.h"

namespace tremula {

/// What the target's threads reach together, in loops that do nothing else.
struct Peak {
  double flops_per_second = 0;  // float32 multiply-adds count as two
  double bytes_per_second = 0;  // read from main memory
};

/// Takes a few tenths of a second.
Peak measure_peak(const Target& target);

}  // namespace tremula
