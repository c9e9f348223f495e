// Runs an executable on the memory of tensors that a guard has checked.

#include <algorithm>
#include <cstring>

#include "bindings/tensors.h"
#include "compiler/executable.h"
#include "ir/error.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace tremula {
namespace {

/// The memory of one input, bound variable or output.
struct Region {
  /// The tensors that lie in it: each one's place in the list, and its distance from the start.
  std::vector<std::pair<size_t, int64_t>> tensors;
  int64_t bytes = 0;
  bool is_written = false;
  /// Its size varies up to `bytes`, so the program gets a copy with room for that many.
  bool is_padded = false;
};

struct PaddedCopy {
  size_t region;
  int64_t capacity;
  Memory memory;
};

class Launcher {
 public:
  /// The regions are the inputs, the bound variables and then the outputs.
  Launcher(std::shared_ptr<Executable> executable, const TensorReader& reader,
           std::vector<Region> regions, std::pair<uintptr_t, uintptr_t> open_mp)
      : executable_(std::move(executable)),
        reader_(reader),
        regions_(std::move(regions)),
        addresses_(regions_.size()),
        by_address_(sequence(std::ssize(regions_))) {
    const Program& program = executable_->program();
    require(regions_.size() == program.inputs.size() + program.main.results.size() +
                                   std::ranges::count_if(program.variables, &Variable::is_bound),
            "the regions are not the program's");
    for (size_t r = 0; r < regions_.size(); ++r) {
      if (regions_[r].is_padded)
        copies_.push_back({r, regions_[r].bytes, Memory(regions_[r].bytes)});
    }
    team_.parallel = std::bit_cast<decltype(team_.parallel)>(open_mp.first);
    team_.thread_number = std::bit_cast<decltype(team_.thread_number)>(open_mp.second);
  }

  /// The bytes of each padded region, in the runs that follow.
  void set_sizes(const Dims& bytes) {
    require(bytes.size() == copies_.size(), "each padded region needs a size");
    for (size_t k = 0; k < copies_.size(); ++k) {
      require(bytes[k] >= 0 && bytes[k] <= copies_[k].capacity, "a region exceeds its bound");
      regions_[copies_[k].region].bytes = bytes[k];
    }
  }

  /// False, with nothing done, if the tensors overlap in another way than the regions say.
  bool run(const nb::list& tensors, const HostFunction& host, int open_mp_threads,
           const FoundTensors* found) {
    if (!locate(tensors, found) || writes_overlap()) return false;
    const size_t inputs = addresses_.size() - executable_->program().main.results.size();
    team_.threads = open_mp_threads;
    const Callbacks callbacks{with_addresses(host), check_signals, team_};
    const nb::gil_scoped_release released;
    given_ = addresses_;
    for (const PaddedCopy& copy : copies_) {
      given_[copy.region] = copy.memory.data();
      std::memcpy(copy.memory.data(), addresses_[copy.region], regions_[copy.region].bytes);
    }
    const std::span<void* const> all = given_;
    executable_->run(all.first(inputs), all.subspan(inputs), callbacks);
    for (const PaddedCopy& copy : copies_) {
      const Region& region = regions_[copy.region];
      if (region.is_written) std::memcpy(addresses_[copy.region], copy.memory.data(), region.bytes);
    }
    ++finished_runs;
    return true;
  }

  int64_t finished_runs = 0;

 private:
  std::byte* data_of(const nb::list& tensors, size_t place, const FoundTensors* found) {
    const nb::handle tensor = tensors[place];
    const bool is_found =
        found && place < found->entries.size() && found->entries[place].tensor == tensor.ptr();
    return is_found ? found->entries[place].data : reader_.read(tensor, layout_);
  }

  bool locate(const nb::list& tensors, const FoundTensors* found) {
    for (size_t r = 0; r < regions_.size(); ++r) {
      addresses_[r] = nullptr;
      for (const auto& [place, distance] : regions_[r].tensors) {
        std::byte* address = data_of(tensors, place, found);
        if (!address || (addresses_[r] && addresses_[r] != address - distance)) return false;
        addresses_[r] = address - distance;
      }
    }
    return true;
  }

  bool writes_overlap() {
    auto start = [&](int64_t r) { return reinterpret_cast<uintptr_t>(addresses_[r]); };
    if (!std::ranges::is_sorted(by_address_, {}, start)) std::ranges::sort(by_address_, {}, start);
    uintptr_t end_of_any = 0;
    uintptr_t end_of_written = 0;
    for (int64_t r : by_address_) {
      const Region& region = regions_[r];
      if (start(r) < (region.is_written ? end_of_any : end_of_written)) return true;
      end_of_any = std::max(end_of_any, start(r) + region.bytes);
      if (region.is_written) end_of_written = start(r) + region.bytes;
    }
    return false;
  }

  std::shared_ptr<Executable> executable_;
  TensorReader reader_;
  std::vector<Region> regions_;
  std::vector<PaddedCopy> copies_;
  std::vector<void*> addresses_;
  std::vector<void*> given_;  // to the program: those addresses, or the copies'
  Dims by_address_;
  Dims layout_;
  OpenMpTeam team_;
};

}  // namespace

void bind_launcher(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Region>(module, "Region", "See src/bindings/launcher.cpp.")
      .def(nb::init<std::vector<std::pair<size_t, int64_t>>, int64_t, bool, bool>(), "tensors"_a,
           "bytes"_a, "is_written"_a, "is_padded"_a = false);
  nb::class_<Launcher>(module, "Launcher", "Callers take turns.")
      .def(nb::init<std::shared_ptr<Executable>, const TensorReader&, std::vector<Region>,
                    std::pair<uintptr_t, uintptr_t>>(),
           "executable"_a, "reader"_a, "regions"_a, "open_mp"_a)
      .def("set_sizes", &Launcher::set_sizes)
      .def("run", &Launcher::run, "tensors"_a, "host"_a.none(), "open_mp_threads"_a,
           "found"_a.none() = nb::none())
      .def_ro("finished_runs", &Launcher::finished_runs);
}

}  // namespace tremula
