// Python runs signal handlers on its main thread only, which may be asleep inside TensorFlow. This
// lets a program on another thread see that Ctrl-C was pressed.

#include <atomic>
#include <csignal>

#include "bindings/bindings.h"

namespace tremula {
namespace {

std::atomic<int> presses = 0;
void (*pythons_handler)(int) = nullptr;

void count_press(int number) {
  ++presses;
  pythons_handler(number);
}

int ctrl_c_presses() {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  const bool is_plain = !(action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_DFL &&
                        action.sa_handler != SIG_IGN;
  if (is_plain && !pythons_handler) pythons_handler = action.sa_handler;
  // Never in front of any other handler, which may itself pass the signal on to this one.
  if (is_plain && action.sa_handler == pythons_handler) {
    action.sa_handler = count_press;
    sigaction(SIGINT, &action, nullptr);
  }
  return presses;
}

}  // namespace

void bind_ctrl_c(nb::module_& module) {
  module.def("ctrl_c_presses", ctrl_c_presses, "Starts counting, if need be.");
}

}  // namespace tremula
