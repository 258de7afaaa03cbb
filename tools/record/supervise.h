// Runs a command, and leaves none of its processes behind.
#pragma once

#include <string>
#include <vector>

namespace ppc::tools {

struct CommandEnd {
  int status = 0;  // as a shell gives it: 128 + n for signal n
  bool timed_out = false;
  bool interrupted = false;  // this process was told to stop
};

// Waits for the command, for at most `timeout_seconds` unless that is 0. Then it ends whatever is
// left of this process's descendants, and nothing else. Throws ppc::Error if it cannot start.
CommandEnd Supervise(const std::vector<std::string>& command, double timeout_seconds);

}  // namespace ppc::tools
