#pragma once

#include <llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h>

#include "ir/error.h"
#include "plan/plan.h"

namespace tremula {

/// Object files with all the plan's kernels, for any machine whose LLVM back end is linked in.
std::vector<std::string> compile_objects(const Plan& plan, const Target& target,
                                         const llvm::orc::JITTargetMachineBuilder& description,
                                         const std::function<void(double)>& progress);

std::string kernel_symbol(size_t kernel);

inline void check(llvm::Error error) {
  if (error) throw InternalError("LLVM: " + llvm::toString(std::move(error)));
}

template <class T>
T checked(llvm::Expected<T> result) {
  check(result.takeError());
  return std::move(*result);
}

}  // namespace tremula
