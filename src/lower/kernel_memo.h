#pragma once

#include "lower/group.h"

namespace tremula {

/// A kernel that refers to buffers by their places in a list, and that list.
struct BoundKernel {
  Kernel kernel;
  std::vector<int32_t> buffers;
};

/// Makes one kernel for all groups that differ only in their buffers, as those of equal layers do.
class KernelMemo {
 public:
  explicit KernelMemo(const Storage& storage) : storage_(storage) {}

  /// What `make` gives for the group. That may depend on no more than `build_kernel` reads.
  BoundKernel get(const Group& group, const std::function<bool(int)>& is_read,
                  const std::function<BoundKernel()>& make);

 private:
  struct Known {
    std::vector<Value> computed;  // whose attributes must be equal too
    BoundKernel made;             // its buffers are places among those that the group names
  };

  const Storage& storage_;
  std::unordered_map<std::string, std::vector<Known>> known_;
};

}  // namespace tremula
