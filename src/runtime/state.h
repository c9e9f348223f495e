#pragma once

#include <map>

#include "ir/graph.h"
#include "runtime/memory.h"

namespace tremula {

/// The variables that programs share: weights, buffers, optimizer state. Each lies in the layout
/// that the last program to use it wanted. Callers take turns.
class State {
 public:
  /// Sets a variable from dense row-major data, and adds it if it is new or its type has changed.
  void write(const std::string& name, const Type& type, const void* data);
  /// Throws UserError unless there is such a variable of this type.
  void read(const std::string& name, const Type& type, void* data) const;
  std::vector<Variable> variables() const;
  int64_t bytes() const;

  /// The variable's memory with these strides. A new variable is zero.
  std::byte* arrange(const Variable& variable, const Dims& strides);
  /// Changes whenever a variable moves.
  int64_t arrangement() const { return arrangement_; }

 private:
  struct Entry {
    Type type;
    Dims strides;
    Memory memory;
  };

  const Entry& find(const std::string& name, const Type& type) const;

  std::map<std::string, Entry> entries_;
  int64_t arrangement_ = 0;
};

}  // namespace tremula
