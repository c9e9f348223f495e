#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "ir/type.h"  // declares the << for Dims, which argument-dependent lookup would miss

namespace tremula {

/// Something that the user's program or data did wrong, and can put right.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A broken invariant: a bug in Tremula, or malformed IR.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw InternalError(cat(parts...));
}

}  // namespace tremula
