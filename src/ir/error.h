#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "ir/type.h"  // declares the << for Dims, which argument-dependent lookup would miss

namespace tremula {

/// " (at file:line)", or nothing for an empty location.
inline std::string located(const std::string& location) {
  return location.empty() ? "" : " (at " + location + ")";
}

/// Something that the user's program or data did wrong, and can put right.
class UserError : public std::runtime_error {
 public:
  /// `location` is the user's file:line, if it is known. `what()` gives both.
  explicit UserError(const std::string& message, const std::string& location = "")
      : std::runtime_error(message + located(location)), message_(message), location_(location) {}

  const char* message() const { return message_.what(); }
  const char* location() const { return location_.what(); }

 private:
  // Unlike strings, these are copied without throwing, as the parts of an exception must be.
  std::runtime_error message_;
  std::runtime_error location_;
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
