#pragma once

#include "plan/plan.h"

namespace tremula {

struct CacheOptions {
  std::string directory;   // empty for no cache
  std::string build;       // tells builds of the engine apart
  size_t min_kernels = 0;  // a smaller program is not worth a file
};

/// The plan's kernels, compiled and loaded into this process for as long as the object lives.
class MachineCode {
 public:
  /// Called on the constructing thread with the share that is done. It may throw, to cancel.
  using Progress = std::function<void(double)>;

  MachineCode(const Plan& plan, const Target& target, const CacheOptions& cache,
              const Progress& progress);
  ~MachineCode();

  const std::vector<KernelCode>& kernels() const { return kernels_; }

 private:
  struct Jit;  // keeps LLVM's headers out of this one
  std::unique_ptr<Jit> jit_;
  std::vector<KernelCode> kernels_;
};

}  // namespace tremula
