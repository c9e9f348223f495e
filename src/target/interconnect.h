#pragma once

namespace tremula {

/// What it costs cores to work together. `benchmarks/scaling.py --fit` compares these values with
/// others on the speed-ups of 16 Xeon cores, which bound the bandwidth only from below.
struct Interconnect {
  static constexpr double kCyclesPerSecond = 3e9;  // for the planner, which counts cycles

  double handover_seconds = 100e-9;  // until a waiting core sees what another wrote
  double line_seconds = 10e-9;       // for each line of data that a core takes from another
  double bytes_per_second = 200e9;   // that all cores together get from beyond their own caches

  /// From the end of a kernel's last share until another thread knows of it. That share's line goes
  /// there and back, and the thread reads the line of each share.
  double signal_seconds(int shares) const { return handover_seconds * (2 + shares / 8.0); }
};

}  // namespace tremula
