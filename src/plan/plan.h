#pragma once

#include <span>

#include "ir/graph.h"
#include "plan/schedule.h"

namespace tremula {

struct Buffer {
  enum class Kind : uint8_t {
    Temporary,  // in the arena
    Private,    // in the arena, once for each worker of a parallel loop
    Input,
    Output,
    Variable,
    Constant,
  };
  Kind kind = Kind::Temporary;
  Type type;
  Dims strides;        // in elements
  int64_t number = 0;  // of the input, output or variable
  int64_t offset = 0;  // in bytes, in the arena or in a worker's part of it
  std::shared_ptr<const Tensor> constant;

  int64_t bytes() const;
};

/// The generated code of a kernel: runs tasks `begin` to `end`. Its buffer i is
/// `table[buffers[i]]`.
using KernelCode = void (*)(void* const* table, const int32_t* buffers, const int64_t* counters,
                            int64_t begin, int64_t end);

struct Step {
  enum class Kind : uint8_t {
    Kernel,    // `number` in the plan's kernels
    Loop,      // `turns` of `body`
    HostCall,  // function `number`; the first `operands` buffers are read, the others written
    Routine,   // a C++ function, for checks and for ops that get no generated code
  };
  Kind kind = Kind::Kernel;
  std::vector<int32_t> buffers;
  int64_t number = 0;
  int64_t operands = 0;
  std::function<void(std::span<void* const>)> routine;

  /// A loop keeps its turn in counter `number` and, if it is parallel, its worker in the next.
  int64_t turns = 0;
  int64_t workers = 0;
  std::vector<Step> body;

  std::string name;
  std::shared_ptr<const Origin> origin;
};

/// A program with everything decided: its kernels, their order, and where each buffer lies.
struct Plan {
  struct ScheduledKernel {
    Kernel kernel;
    Schedule schedule;
  };

  std::vector<Buffer> buffers;
  std::vector<ScheduledKernel> kernels;  // all different
  std::vector<Step> steps;
  std::vector<Variable> variables;
  int64_t counters = 0;
  int threads = 1;

  int64_t shared_bytes = 0;
  int64_t worker_bytes = 0;

  int64_t arena_bytes() const { return shared_bytes + worker_bytes * threads; }
  std::string text() const;
};

/// Gives each temporary buffer an offset. Those whose lifetimes do not meet share memory.
void place_buffers(Plan& plan);

}  // namespace tremula
