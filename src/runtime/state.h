#pragma once

#include <atomic>
#include <map>

#include "ir/graph.h"
#include "plan/plan.h"
#include "runtime/memory.h"

namespace tremula {

/// What programs share: one arena, and variables such as weights and optimizer state. Each variable
/// lies in the layout that the last program to use it wanted. Callers take turns.
class State {
 public:
  explicit State(Streaming streaming = {});

  const Streaming& streaming() const { return streaming_; }
  /// Throws UserError in a forked child, if that would change its parent's streamed variables.
  void check_owner() const;

  /// Sets a variable from dense row-major data, and adds it if it is new or its type has changed.
  void write(const Variable& variable, const void* data);
  /// Throws UserError unless there is such a variable of this type.
  void read(const std::string& name, const Type& type, void* data) const;
  std::vector<Variable> variables() const;
  bool holds(const std::string& name) const { return entries_.contains(name); }
  /// Leaves out what is streamed.
  int64_t bytes() const;

  /// The variable's memory with these strides. A new variable is zero.
  std::byte* arrange(const Variable& variable, const Dims& strides);
  /// At least so many bytes. They keep nothing from one run to the next.
  std::byte* arena(int64_t bytes);
  int64_t arena_bytes() const { return arena_bytes_; }
  /// Changes whenever a variable or the arena moves.
  int64_t arrangement() const { return arrangement_; }

  /// Rises with each change of the variable. The reference stays valid.
  int64_t& version(const std::string& name) { return versions_[name]; }
  /// Memory for what a prologue makes. Programs share it while their recipes are equal.
  std::shared_ptr<Memory> derived(const std::string& recipe, int64_t bytes);
  bool has_derived(const std::string& recipe) const;
  int64_t derived_bytes() const { return *derived_bytes_; }

  /// Before a kernel overwrites a variable. Until the commit ends, `read` gives the old value.
  void save(void* address, int64_t bytes);
  void end_commit() { saved_.clear(); }
  void undo_commit();

 private:
  struct Entry {
    Variable variable;
    Dims strides;
    Memory memory;
  };

  const Entry& find(const std::string& name, const Type& type) const;

  Entry allocate(const Variable& variable, const Dims& strides) const;
  void release(const std::string& name) const;

  Streaming streaming_;
  int owner_;  // process
  std::map<std::string, Entry> entries_;
  std::map<void*, std::vector<std::byte>> saved_;
  std::map<std::string, int64_t> versions_;
  std::map<std::string, std::weak_ptr<Memory>> derived_;
  std::shared_ptr<std::atomic<int64_t>> derived_bytes_ = std::make_shared<std::atomic<int64_t>>();
  Memory arena_;
  int64_t arena_bytes_ = 0;
  int64_t arrangement_ = 0;
};

}  // namespace tremula
