#include "runtime/state.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "ir/error.h"
#include "plan/plan.h"
#include "target/platform.h"

namespace tremula {
namespace {

constexpr int64_t kBytesWorthAsking = 4 << 20;  // asking the system takes as long as filling 1 MiB

/// Halves the longest axis until a block is small, so both sides stay in cache whatever the
/// layouts.
template <class Element>
void copy_block(Dims& shape, const Element* from, const Dims& from_strides, Element* to,
                const Dims& to_strides) {
  const auto longest = std::ranges::max_element(shape) - shape.begin();
  const int64_t extent = shape[longest];
  if (product(shape) > 4096) {
    const int64_t half = shape[longest] = extent / 2;
    copy_block(shape, from, from_strides, to, to_strides);
    shape[longest] = extent - half;
    copy_block(shape, from + half * from_strides[longest], from_strides,
               to + half * to_strides[longest], to_strides);
  } else {
    shape[longest] = 1;
    for_each_index(shape, [&](const Dims& index) {
      const Element* source = from;
      Element* target = to;
      for (size_t a = 0; a < index.size(); ++a) {
        source += index[a] * from_strides[a];
        target += index[a] * to_strides[a];
      }
      for (int64_t i = 0; i < extent; ++i)
        target[i * to_strides[longest]] = source[i * from_strides[longest]];
    });
  }
  shape[longest] = extent;
}

void copy(const Type& type, const void* from, const Dims& from_strides, void* to,
          const Dims& to_strides) {
  if (from_strides == to_strides) {
    std::memcpy(to, from, type.bytes());
    return;
  }
  Dims shape = type.shape;
  auto as = [&]<class Element>(Element) {
    copy_block(shape, static_cast<const Element*>(from), from_strides, static_cast<Element*>(to),
               to_strides);
  };
  switch (size_of(type.dtype)) {
    case 1: return as(uint8_t{});
    case 2: return as(uint16_t{});
    case 4: return as(uint32_t{});
    default: return as(uint64_t{});
  }
}

}  // namespace

State::State(Streaming streaming) : streaming_(std::move(streaming)), owner_(getpid()) {}

void State::check_owner() const {
  if (streaming_.is_off() || owner_ == getpid()) return;
  throw UserError(
      "A forked process cannot use its parent's off-chip tensors. Compile the model after the "
      "fork.");
}

State::Entry State::allocate(const Variable& variable, const Dims& strides) const {
  const int64_t bytes = Buffer{.type = variable.type, .strides = strides}.bytes();
  if (streaming_.covers(variable))
    return {variable, strides, Memory::streamed(bytes, streaming_.directory)};
  // Weights arrive before there is a plan to refuse.
  if (bytes >= kBytesWorthAsking && bytes > free_memory_bytes()) {
    throw UserError(cat("There is no memory left for the device's copy of ", variable.name, " (",
                        variable.type, ", ", bytes_text(bytes), "), after ",
                        bytes_text(this->bytes()),
                        " of other variables. Use a smaller model, float16, or off-chip storage."));
  }
  return {variable, strides, Memory(bytes)};
}

void State::release(const std::string& name) const {
  const auto& [variable, strides, memory] = entries_.at(name);
  if (streaming_.covers(variable))
    Memory::release(memory.data(), Buffer{.type = variable.type, .strides = strides}.bytes());
}

const State::Entry& State::find(const std::string& name, const Type& type) const {
  auto found = entries_.find(name);
  if (found == entries_.end()) throw UserError(cat("The device holds no '", name, "'."));
  if (found->second.variable.type != type) {
    throw UserError(cat("'", name, "' is ", found->second.variable.type, " on the device, but ",
                        type, " here."));
  }
  return found->second;
}

void State::write(const Variable& variable, const void* data) {
  check_owner();
  const std::string& name = variable.name;
  const Type& type = variable.type;
  const Dims dense = row_major_strides(type.shape);
  if (auto old = entries_.find(name); old == entries_.end() || old->second.variable.type != type) {
    entries_[name] = allocate(variable, dense);
    ++arrangement_;
  }
  ++version(name);
  const Entry& entry = entries_.at(name);
  copy(type, data, dense, entry.memory.data(), entry.strides);
  release(name);
}

void State::read(const std::string& name, const Type& type, void* data) const {
  const Entry& entry = find(name, type);
  const auto old = saved_.find(entry.memory.data());
  copy(type, old == saved_.end() ? entry.memory.data() : old->second.data(), entry.strides, data,
       row_major_strides(type.shape));
  release(name);
}

std::byte* State::arrange(const Variable& variable, const Dims& strides) {
  const Entry* old =
      entries_.contains(variable.name) ? &find(variable.name, variable.type) : nullptr;
  if (old && old->strides == strides) return old->memory.data();
  const Entry fresh = allocate(old ? old->variable : variable, strides);
  const Memory& memory = fresh.memory;
  if (old) copy(variable.type, old->memory.data(), old->strides, memory.data(), strides);
  entries_[variable.name] = fresh;
  release(variable.name);
  ++arrangement_;
  return memory.data();
}

std::byte* State::arena(int64_t bytes) {
  if (bytes > arena_bytes_) {
    arena_ = Memory(bytes);
    arena_bytes_ = bytes;
    ++arrangement_;
  }
  return arena_.data();
}

std::shared_ptr<Memory> State::derived(const std::string& recipe, int64_t bytes) {
  if (auto known = derived_.find(recipe); known != derived_.end()) {
    if (std::shared_ptr<Memory> memory = known->second.lock()) return memory;
    std::erase_if(derived_, [](const auto& entry) { return entry.second.expired(); });
  }
  std::shared_ptr<Memory> memory(new Memory(bytes), [total = derived_bytes_, bytes](Memory* old) {
    *total -= bytes;
    delete old;
  });
  *derived_bytes_ += bytes;
  if (!recipe.empty()) derived_[recipe] = memory;
  return memory;
}

bool State::has_derived(const std::string& recipe) const {
  const auto known = derived_.find(recipe);
  return known != derived_.end() && !known->second.expired();
}

void State::save(void* address, int64_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  saved_.try_emplace(address, first, first + bytes);
}

void State::undo_commit() {
  for (const auto& [address, bytes] : saved_) std::memcpy(address, bytes.data(), bytes.size());
  end_commit();
}

std::vector<Variable> State::variables() const {
  std::vector<Variable> all;
  all.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) all.push_back(entry.variable);
  return all;
}

int64_t State::bytes() const {
  int64_t total = 0;
  for (const auto& [name, entry] : entries_)
    total += streaming_.covers(entry.variable) ? 0 : entry.variable.type.bytes();
  return total;
}

}  // namespace tremula
