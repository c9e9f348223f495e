#pragma once

namespace tremula {

/// The constants of the cost model, in cycles of one core unless they say otherwise. The passes and
/// the schedulers share them. `benchmarks/fit_costs.py` fits those that choose schedules.
struct Costs {
  // One step of a register tile. A current core starts two multiply-adds and two loads a cycle.
  double per_cycle = 2;
  double latency = 4;  // of a sum
  // Loads are not free even when the ports keep up: a vector takes a whole line from the cache.
  double vector_load = 0.25;
  double broadcast = 0.2;
  double new_line = 0.15;  // for a broadcast that finds its line in no earlier step
  double loop_overhead = 0.5;
  double guard = 6;
  double unaligned_loads = 1.3;  // a factor, for lanes along a window
  double sliding_term = 0.8;     // for each vector of a depthwise convolution

  // Around a register tile.
  double tile_setup = 20;
  double finish_vector = 2;
  double finish_across_lanes = 4;

  // Memory.
  double near_byte = 0.02;  // from the second level
  double far_byte = 0.1;    // from beyond the core's own caches
  double run_bytes = 256;   // what starting a contiguous run is worth: prefetchers need a few lines
  double tile_reads = 0.75;   // what a tile reads in one block of the sum, in first-level caches
  double inner_excess = 3;    // over that, from which an inner axis of the sum is cut too
  double block_bytes = 0.45;  // in second-level caches
  double score_bytes = 0.25;  // of a tile of attention, in second-level caches
  double lines_fetched_ahead = 32;  // by one tile, at most
  double streamed_rows = 4;         // of a matrix times a vector, in one tile
  double stream_bytes_ahead = 4096;
  double gathered_lane = 2;
  double transposed_vector = 4;
  double copied_element = 0.3;  // into another layout
  double element_trip = 1;      // to write a tensor and read it back
  double kernel_start = 7000;

  // Strips.
  double fewest_strips = 16;
  double held_bytes = 0.5;      // in second-level caches
  double foreseen_byte = 0.03;  // from far away, but asked for early
  double awaited_byte = 0.25;   // that a copy reads from far away
  double resumed_tile = 80;     // to add to its sums of an earlier block
  double unrolled_sums = 50;    // multiply-adds in one iteration, at most

  // Packing.
  double packed_element = 0.15;
  double tiles_worth_packing = 16;  // that read each element of a factor whose rows lie far apart

  // Dot instructions.
  double dot_slowdown = 1.5;  // a factor: their operands come from the second level
  double dot_gain = 2;        // over multiply-adds, as the passes reckon it
  double dot_handicap = 1;    // a factor, beside multiply-adds
  double dot_reads = 1.4;     // as `tile_reads`
  double dot_rereads = 256;   // rows or lanes of the other factor, for each time that one is packed
};

/// Calls `visit(name, member pointer)` for each constant that chooses among a kernel's schedules.
template <class Visit>
void for_each_scheduling_cost(Visit visit) {
  visit("vector_load", &Costs::vector_load);
  visit("broadcast", &Costs::broadcast);
  visit("new_line", &Costs::new_line);
  visit("guard", &Costs::guard);
  visit("tile_setup", &Costs::tile_setup);
  visit("near_byte", &Costs::near_byte);
  visit("far_byte", &Costs::far_byte);
  visit("run_bytes", &Costs::run_bytes);
  visit("tile_reads", &Costs::tile_reads);
  visit("inner_excess", &Costs::inner_excess);
  visit("block_bytes", &Costs::block_bytes);
  visit("lines_fetched_ahead", &Costs::lines_fetched_ahead);
  visit("streamed_rows", &Costs::streamed_rows);
  visit("stream_bytes_ahead", &Costs::stream_bytes_ahead);
  visit("score_bytes", &Costs::score_bytes);
  visit("dot_slowdown", &Costs::dot_slowdown);
  visit("dot_reads", &Costs::dot_reads);
  visit("fewest_strips", &Costs::fewest_strips);
  visit("held_bytes", &Costs::held_bytes);
  visit("foreseen_byte", &Costs::foreseen_byte);
  visit("awaited_byte", &Costs::awaited_byte);
  visit("resumed_tile", &Costs::resumed_tile);
  visit("unrolled_sums", &Costs::unrolled_sums);
  visit("packed_element", &Costs::packed_element);
  visit("tiles_worth_packing", &Costs::tiles_worth_packing);
}

}  // namespace tremula
