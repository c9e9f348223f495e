#pragma once

#include <llvm/IR/Module.h>

#include "schedule/schedule.h"

namespace tremula {

/// Adds a function of type `KernelCode` that runs the kernel under the schedule.
llvm::Function* emit_kernel(llvm::Module& module, const std::string& name, const Kernel& kernel,
                            const Schedule& schedule, llvm::StringRef features);

}  // namespace tremula
