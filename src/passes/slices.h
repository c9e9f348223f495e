#pragma once

#include "ir/builder.h"

// What keeps a long run of reads and writes of slices from costing the whole tensor each time.

namespace tremula {

/// The same slice, taken from the part that last wrote it or from what was there before all
/// updates; or null.
Value slice_before_updates(Builder& b, Value x, const Dims& offsets, const Dims& steps,
                           const Dims& shape);

/// The same slice, taken from the one part of a concatenation that has it; or null.
Value slice_of_part(Builder& b, Value x, Dims offsets, const Dims& steps, const Dims& shape);

/// Whether `addend` is zero but for a small part, and `sum` is made of such parts.
bool is_small_addend(Value addend, Value sum);

}  // namespace tremula
