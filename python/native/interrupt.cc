#include "interrupt.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <csignal>

namespace ppc::python {
namespace {

std::atomic<bool> interrupted = false;
struct sigaction previous;

void OnInterrupt(int signal) {
  interrupted = true;
  previous.sa_handler(signal);
}

bool RaisesKeyboardInterrupt() {
  const auto signal = pybind11::module_::import("signal");
  const auto threading = pybind11::module_::import("threading");
  return threading.attr("current_thread")().is(threading.attr("main_thread")()) &&
         signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

bool CanChainTo(const struct sigaction& action) {
  return (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN && action.sa_handler != OnInterrupt;
}

}  // namespace

InterruptWatch::InterruptWatch() {
  struct sigaction action = {};
  if (!RaisesKeyboardInterrupt() || sigaction(SIGINT, nullptr, &action) != 0) return;
  if (!CanChainTo(action)) return;
  previous = action;
  action.sa_handler = OnInterrupt;
  installed_ = sigaction(SIGINT, &action, nullptr) == 0;
}

InterruptWatch::~InterruptWatch() {
  if (!installed_) return;
  sigaction(SIGINT, &previous, nullptr);
  interrupted = false;
}

bool InterruptWatch::Interrupted() { return interrupted; }

}  // namespace ppc::python
