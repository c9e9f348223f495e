#pragma once

#include <unordered_map>

#include "plan/plan.h"

namespace tremula {

/// One kernel in this process. It keeps those that were compiled with it loaded too.
using LoadedKernel = std::shared_ptr<const KernelCode>;
/// The kernels that some program still uses, by their description. Callers take turns.
struct KernelLibrary {
  std::unordered_map<std::string, LoadedKernel::weak_type> kernels;
};

/// The plan's kernels, compiled and loaded into this process for as long as the object lives.
class MachineCode {
 public:
  /// Called on the constructing thread with the share that is done. It may throw, to cancel.
  using Progress = std::function<void(double)>;

  /// It compiles only what `library` lacks, and adds that to it. `library` may be null.
  MachineCode(const Plan& plan, const Target& target, const std::string& cache_directory,
              KernelLibrary* library, const Progress& progress);

  std::vector<KernelCode> kernels() const;

 private:
  std::vector<LoadedKernel> kernels_;
};

}  // namespace tremula
