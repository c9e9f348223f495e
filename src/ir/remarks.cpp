#include "ir/remarks.h"

#include <utility>

#include "ir/ops.h"

namespace tremula {
namespace {

thread_local Remarks* listener = nullptr;

}  // namespace

Remarks::Remarks() : outer_(std::exchange(listener, this)) {}
Remarks::~Remarks() { listener = outer_; }
Remarks* Remarks::current() { return listener; }

void Remarks::add(Value node, const std::string& reason) {
  if (node) lines_ += cat(name_of(*node), ' ', node->type, located(*node), ": ");
  lines_ += reason + '\n';
}

std::string Remarks::take() { return std::exchange(lines_, ""); }

}  // namespace tremula
