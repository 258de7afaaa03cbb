// torchrun starts each rank in a session of its own, so a process group does not reach them.
// Instead this process adopts its orphaned descendants, and finds them all by their parents.
#include "record/supervise.h"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <thread>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::seconds kTimeToExit(5);

std::vector<pid_t> Descendants() {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    if (std::isdigit(entry.path().filename().native()[0]) == 0) continue;
    std::string stat;  // "pid (name) state parent ...", where the name may hold anything
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    char state = 0;
    pid_t parent = 0;
    if (std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent)
      children.emplace(parent, std::stoi(stat));
  }
  std::vector<pid_t> found = {getpid()};
  for (size_t next = 0; next < found.size(); ++next) {
    const auto [first, last] = children.equal_range(found[next]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  return {found.begin() + 1, found.end()};
}

class Family {
 public:
  Family() {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    std::signal(SIGCHLD, SIG_DFL);
    sigemptyset(&awaited_);
    sigaddset(&awaited_, SIGCHLD);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN) sigaddset(&awaited_, signal);  // as under nohup
    }
    sigprocmask(SIG_BLOCK, &awaited_, &original_mask_);
  }
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;

  void Start(std::vector<std::string> command) {
    std::vector<char*> arguments(command.size() + 1);
    for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &original_mask_);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    const int failure =
        posix_spawnp(&child_, arguments[0], nullptr, &attributes, arguments.data(), environ);
    posix_spawnattr_destroy(&attributes);
    if (failure == 0) return;
    throw Error(Code::kBadInput,
                fmt::format("cannot start {}: {}", Quoted(command[0]), std::strerror(failure)),
                "check the command after `--`, and that its environment is activated");
  }

  CommandEnd Wait(double timeout_seconds) {
    CommandEnd end;
    const Clock::time_point start = Clock::now();
    while (Reap() && !status_ && !end.timed_out && !end.interrupted) {
      const timespec tick{0, 50'000'000};
      const int signal = sigtimedwait(&awaited_, nullptr, &tick);
      end.interrupted = signal > 0 && signal != SIGCHLD;
      end.timed_out = timeout_seconds > 0 && signal != SIGCHLD &&
                      std::chrono::duration<double>(Clock::now() - start).count() > timeout_seconds;
    }
    EndAll();
    end.status = status_.value_or(1);
    return end;
  }

 private:
  // Returns whether any child is left.
  bool Reap() {
    for (int status = 0;;) {
      const pid_t ended = waitpid(-1, &status, WNOHANG);
      if (ended <= 0) return ended == 0;
      if (ended == child_)
        status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
  }

  bool AllEndWithin(Clock::duration patience) {
    for (const auto deadline = Clock::now() + patience; Reap();) {
      if (Clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    return true;
  }

  // All are frozen first, so that none sees a peer die and logs that in place of where it was.
  void EndAll() {
    if (!Reap()) return;
    const std::vector<pid_t> members = Descendants();
    for (const int signal : {SIGSTOP, SIGTERM, SIGCONT}) {
      for (const pid_t member : members) kill(member, signal);
    }
    for (int round = 0; round < 5 && !AllEndWithin(kTimeToExit); ++round) {
      for (const pid_t member : Descendants()) kill(member, SIGKILL);
    }
  }

  sigset_t awaited_{};
  sigset_t original_mask_{};
  pid_t child_ = 0;
  std::optional<int> status_;
};

}  // namespace

CommandEnd Supervise(const std::vector<std::string>& command, double timeout_seconds) {
  Family family;
  family.Start(command);
  return family.Wait(timeout_seconds);
}

}  // namespace ppc::tools
