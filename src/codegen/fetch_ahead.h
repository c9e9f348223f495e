#pragma once

#include "codegen/evaluator.h"

namespace tremula {

/// The tiles of a block that read the same part of a factor with these axes.
int64_t count_sharers(const Schedule& schedule, AxisSet factor_axes);
/// The number of a tile among those.
Reg sharer_of(Emitter& e, const Schedule& schedule, AxisSet factor_axes, const Regs& origin,
              const Regs& corner);

/// Emits the tiles' requests for what the schedule prefetches and fetches ahead. A burst of them
/// would stall the core, so where a tile has steps enough, they wait in a queue for those.
class Fetcher {
 public:
  Fetcher(const KernelContext& context, const Schedule& schedule);

  /// The tile is at `corner` in the block at `origin`, and the block after that is at
  /// `next_origin`. Gives an address for each position along the sum, or null if there is no queue.
  Reg request(const Regs& origin, const Regs& corner, const Regs& next_origin, Reg is_finishing);

 private:
  struct Source {
    int number;  // of an expression, or -1 - that of a store
    bool is_factor;
    Dims lines;    // in bytes from the first element
    int64_t each;  // of the tiles that share them asks for so many
  };

  void add(int number, bool is_factor);
  const Index& index_of(int number) const;
  DType dtype_of(int number) const;
  /// Of the part that the tile's successor will read.
  Regs next_point(int factor, const Regs& origin, const Regs& corner, Regs next_origin);
  void ask(const Source& source, const Regs& point, Reg sharer, int64_t asked);

  const KernelContext& context_;
  Emitter& e_;
  const Schedule& s_;
  std::vector<Source> sources_;
  Reg queue_ = nullptr;
  int64_t slots_ = 0;    // in the queue. A source that finds too few asks at once
  int64_t spacing_ = 0;  // in steps
};

}  // namespace tremula
