#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

struct hwloc_topology;

namespace tremula {

/// The processors, caches and memory of a machine, as hwloc finds them.
class Topology {
 public:
  /// A place for one thread.
  struct Processor {
    unsigned number = 0;   // the operating system's
    int64_t l1_bytes = 0;  // 0 if unknown
    int64_t l2_bytes = 0;  // its core's part, if several cores share it
    int kind = 0;          // differs between fast and efficient cores
    int domain = 0;        // equal for those that share the last cache and their nearest memory
  };

  /// A description such as "pack:2 l3:2 core:4 pu:2" makes up a machine.
  explicit Topology(const std::string& description = "");
  static const Topology& host();

  /// Of those that the calling thread may use, one for each core. Where cores are few, a core's
  /// further hardware threads count too.
  std::vector<Processor> processors() const;
  /// How many of those there are if all that another process may use count too.
  int64_t count_with(int process) const;
  /// Empty if unknown.
  std::string model() const;

  /// Lets the caller's workers use what it may, even if OpenMP has bound it to one core. If they
  /// fill the machine with it, each stays in one domain, near its data.
  void bind(std::span<const std::thread::native_handle_type> workers) const;

 private:
  std::shared_ptr<hwloc_topology> tree_;
};

}  // namespace tremula
