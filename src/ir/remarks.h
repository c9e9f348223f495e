#pragma once

#include "ir/error.h"
#include "ir/graph.h"

namespace tremula {

/// While it lives, it collects the reasons that this thread's compiler gives for its decisions.
class Remarks {
 public:
  Remarks();
  Remarks(const Remarks&) = delete;
  ~Remarks();

  /// Null if nobody listens.
  static Remarks* current();
  void add(Value node, const std::string& reason);
  /// A line for each remark since the last time.
  std::string take();

 private:
  Remarks* outer_;
  std::string lines_;
};

/// `node` may be null.
template <class... Parts>
void remark(Value node, const Parts&... reason) {
  if (Remarks* remarks = Remarks::current()) remarks->add(node, cat(reason...));
}

}  // namespace tremula
