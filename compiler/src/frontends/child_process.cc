#include "frontends/child_process.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <thread>

#include "frontends/facts.h"

namespace ppc::importer {
namespace {

constexpr int kCannotStart = 127;  // as shells and version managers report it

[[noreturn]] void RefuseToStart() {
  Refuse({}, fmt::format("cannot start a process: {}", std::generic_category().message(errno)),
         "check the limits on memory, processes and open files");
}

// Unlike a pipe, it never makes one side wait for the other.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view content = {}) : file_(memfd_create("ppc", MFD_CLOEXEC)) {
    if (file_ < 0 || pwrite(file_, content.data(), content.size(), 0) != std::ssize(content))
      RefuseToStart();
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(file_); }

  void Become(int descriptor) const { dup2(file_, descriptor); }

  std::string Tail() const {
    constexpr off_t kMostBytes = off_t{16} << 20;
    const off_t size = std::max<off_t>(0, lseek(file_, 0, SEEK_END));
    std::string text(std::min(size, kMostBytes), '\0');
    const ssize_t length = pread(file_, text.data(), text.size(), size - std::ssize(text));
    text.resize(std::max<ssize_t>(0, length));
    return text;
  }

 private:
  int file_;
};

// Leaves the child unreaped, so that no other process can take its id.
bool HasEnded(pid_t child) {
  siginfo_t info{};
  return waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

}  // namespace

ChildResult RunChild(std::vector<std::string> command, std::string_view input,
                     std::chrono::seconds limit) {
  const MemoryFile in(input);
  const MemoryFile out;
  const MemoryFile errors;
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& each) { return each.data(); });
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) RefuseToStart();
  if (child == 0) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    in.Become(STDIN_FILENO);
    out.Become(STDOUT_FILENO);
    errors.Become(STDERR_FILENO);
    if (getppid() == parent) execvp(arguments[0], arguments.data());
    _exit(kCannotStart);
  }
  setpgid(child, child);
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!HasEnded(child) && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const bool is_late = !HasEnded(child);
  kill(-child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;

  using End = ChildResult::End;
  ChildResult result{.status = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status),
                     .output = out.Tail(),
                     .errors = errors.Tail()};
  if (WIFSIGNALED(status)) result.end = is_late ? End::kTimedOut : End::kKilled;
  if (result.end == End::kExited && result.status == kCannotStart) result.end = End::kNotStarted;
  return result;
}

}  // namespace ppc::importer
