// The two processes that run a sandbox. The keeper makes the namespaces. Its child, init, is the
// first process in them, and when that ends the kernel kills the rest.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace ppc::tools {

// What they tell ppc, one packet each, on a socket. A packet from ppc asks init to send SIGTERM to
// the job. Init ends when the job has no process left, or when ppc closes the socket.
struct SandboxNews {
  enum Kind { kStarted, kEnded, kNotIsolated, kNotStarted };
  Kind kind;             // kStarted comes with a descriptor of the sandbox's /proc.
  int number = 0;        // the status for kEnded, and errno for kNotStarted
  char text[1024] = {};  // the step that failed, for kNotIsolated
};

// Turns a new child of ppc into the keeper.
[[noreturn]] void KeepSandbox(const std::vector<std::string>& command,
                              const std::filesystem::path& scratch, bool quiet, int socket);

}  // namespace ppc::tools
