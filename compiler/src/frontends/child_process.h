// Runs another program to its end, without a shell.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

namespace ppc::importer {

struct ChildResult {
  enum class End { kExited, kKilled, kTimedOut, kNotStarted };

  End end = End::kExited;
  int status = 0;  // the exit status, or the signal
  std::string output;
  std::string errors;
};

// Looks the program up on PATH. Its process group is gone when this returns, and the program ends
// too if this process is killed.
ChildResult RunChild(std::vector<std::string> command, std::string_view input,
                     std::chrono::seconds limit);

}  // namespace ppc::importer
