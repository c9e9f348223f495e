#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/value_map.h"
#include "plan/plan.h"

namespace tremula {

/// Where a tensor's elements lie: at `base + index . strides` in a buffer.
struct Place {
  int buffer = 0;
  Dims strides;
  Index base;

  Index address(const Indices& index) const { return base + dot(index, strides); }
};

/// What lowering knows of the values so far.
struct Storage {
  ValueSet stored;
  std::unordered_map<Value, Place> places;
  std::unordered_map<Value, Index> counters;
};

/// One tensor that a kernel stores.
struct Member {
  Value value = nullptr;
  Place place;
  /// True for a stored value in its own buffer; false for a copy of it to somewhere else.
  bool defines = false;
  Reducer joining = Reducer::Replace;
  std::optional<Place> source;  // a copy reads this instead of the value
  Indices index;                // in terms of the first member's axes
};

/// The tensors of one kernel. The first sets the axes; each of the others has one element for
/// each of its elements.
using Group = std::vector<Member>;

/// Each axis of the shape as a kernel axis, numbered from `first`.
Indices axes_of(const Dims& shape, int first = 0);
/// The same element after a reshape.
Indices reshaped(const Indices& index, const Dims& from, const Dims& to);
/// The axis of the first member that is contiguous in memory, or -1.
int minor_axis(const Group& group);

/// The group's kernel, whose buffers are still the plan's. A member's own buffer is left out
/// unless `is_read` says that some other kernel needs it.
Kernel build_kernel(const Group& group, const Storage& storage,
                    const std::function<bool(int)>& is_read);

}  // namespace tremula
