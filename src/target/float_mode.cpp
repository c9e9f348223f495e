#include "target/float_mode.h"

#include <cfenv>

namespace tremula {

#if defined(__x86_64__)

FloatMode float_mode() {
  constexpr unsigned kRaisedExceptions = 0x3f;
  return __builtin_ia32_stmxcsr() & ~kRaisedExceptions;
}

void set_float_mode(FloatMode mode) { __builtin_ia32_ldmxcsr(mode); }

#elif defined(__aarch64__)

FloatMode float_mode() {
  FloatMode mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

void set_float_mode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }

#else

FloatMode float_mode() { return std::fegetround(); }
void set_float_mode(FloatMode mode) { std::fesetround(static_cast<int>(mode)); }

#endif

}  // namespace tremula
