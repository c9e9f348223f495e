#pragma once

#include <optional>

#include "ir/graph.h"
#include "target/target.h"

// Each pass gives a new program with the same results, up to the order of floating-point sums.
// An empty result says that it found nothing to do, which saves copying the program.

namespace tremula {

/// Replaces `bound`, `unbound` and `regroup` by masks and gathers, so that no padding shows. It
/// comes first: the other passes and the interpreter know only static shapes.
std::optional<Program> mask_padding(const Program& program);

/// Makes long float32 sums in float64.
std::optional<Program> widen_sums(const Program& program);

/// Merges equal nodes, folds scalar constants, drops no-ops and computes before broadcasting.
Program simplify(const Program& program);

/// Frees loops of the carries that need not be: those that never change, only add up, or are never
/// read. Drops unused results too. Empty if there are none; another run may find more.
std::optional<Program> untangle_loops(const Program& program);

/// Moves work to where it runs less often: into the one conditional that needs it, and large
/// products past a loop that keeps only the last. Empty if nothing moves.
std::optional<Program> defer_work(const Program& program);

/// Runs several iterations of a loop at once, as far as their activations fit in `budget_bytes`.
/// A loop inside stops that unless it is a recurrence, so nests need one run for each level.
Program fold_batches(const Program& program, int64_t budget_bytes);

/// Leaves out the parts of products that nothing reads, or that are zero.
std::optional<Program> crop(const Program& program);

/// Computes a table's update for just the rows that have a gradient, if it leaves the others as
/// they are. So a learning rate that is not finite spoils only those rows.
std::optional<Program> update_rows(const Program& program);

/// Where samples are independent and the weights fit in a core's cache, wraps the work in a
/// parallel loop over tiles of samples.
std::optional<Program> tile_samples(const Program& program, const Target& target);

/// Trades products of wide float32 convolutions for transforms, where that is faster. It rounds
/// differently.
std::optional<Program> apply_winograd(const Program& program, const Target& target);

/// Makes a strided transposed convolution a plain one for each phase, where that is faster.
std::optional<Program> split_strides(const Program& program, const Target& target);

/// Gives each core a part of a long sum or scatter that has few results.
std::optional<Program> split_reductions(const Program& program, const Target& target);

/// Pads a convolution's input in memory where that is faster than skipping taps.
std::optional<Program> pad_convolutions(const Program& program, const Target& target);

/// Makes the backward pass compute forward values again instead of keeping them: between the user's
/// checkpoints if there are any, else if `automatic` between its own. `simplify` would undo it.
std::optional<Program> recompute(const Program& program, bool automatic);

/// Computes attention a tile of queries at a time, in linear memory. Keys that a constant mask
/// hides are skipped, and with them any NaN that they hold. `simplify` would undo the
/// recomputation.
std::optional<Program> tile_attention(const Program& program, const Target& target);

/// Moves each host call that returns nothing up to the contractions and effects that it needs. So
/// gradients leave for other processes while the backward pass goes on.
std::optional<Program> send_early(const Program& program);

/// Sets each value's minor axis to suit the contractions, and adds copies where they disagree.
/// It comes last: the other passes do not keep layouts.
Program choose_layouts(const Program& program, const Target& target);

}  // namespace tremula
