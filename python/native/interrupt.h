// Python handles Ctrl-C only when its main thread runs bytecode, which a waiting executor does not.
#pragma once

namespace ppc::python {

// While one exists, SIGINT is noted here before Python's own handler gets it. It does nothing off
// the main thread, or where the trainer has a handler of its own. Make it with the GIL held.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  // For any thread.
  static bool Interrupted();

 private:
  bool installed_ = false;
};

}  // namespace ppc::python
