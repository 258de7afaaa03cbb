// Runs a command where it can do no harm: it reaches no other host or process, and what it writes
// is thrown away.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ppc::tools {

// Fills a new folder with what the job finds at /.ppc: its Python, programs and library, and an
// empty trace/.
void FurnishScratch(const std::filesystem::path& scratch);

// What the machine, or this process's control group, can still give without swapping.
int64_t AvailableMemory();

class Sandbox {
 public:
  // Starts the command, with `scratch` at /.ppc. Its output goes to standard error, or nowhere if
  // it is `quiet`. Throws ppc::Error if the system cannot isolate it, or if it cannot start.
  // The job is killed if the calling thread ends.
  Sandbox(const std::vector<std::string>& command, const std::filesystem::path& scratch,
          bool quiet);
  ~Sandbox();  // Ends every process in it.
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;

  // The command's status as a shell gives it, once it has ended. It does not block.
  std::optional<int> Status();
  // Asks every process to end with SIGTERM, so that ranks say where they were, and kills those that
  // are left a moment later.
  void End();
  // The CPU time of the processes that are in it now, and of those that they have waited for.
  double CpuSeconds() const;

 private:
  void Listen(int milliseconds);
  void Kill();

  int keeper_ = 0;      // the child that lives as long as any process in it
  int socket_ = -1;     // to its first process
  int processes_ = -1;  // its /proc
  std::optional<int> status_;
};

}  // namespace ppc::tools
