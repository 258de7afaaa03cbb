#include "dry_run/sandbox.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <sstream>
#include <utility>

#include "dry_run/sandbox_environment.h"
#include "dry_run/sandbox_init.h"
#include "dry_run/sandbox_system.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kTimeToExit(5);

// Blocks. Returns nothing once the keeper is gone.
std::optional<SandboxNews> Receive(int socket, int& descriptor) {
  SandboxNews news{};
  iovec part{&news, sizeof news};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
  msghdr message{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  ssize_t size = 0;
  // A reset says only that a request went unread. What was sent before it is still there.
  do {
    size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  } while (size < 0 && (errno == EINTR || errno == ECONNRESET));
  if (size <= 0) return std::nullopt;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message))
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
  return news;
}

Error NotIsolated(std::string_view cause) {
  const bool apparmor =
      TextOf("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").starts_with('1');
  return {
      Code::kBadInput,
      fmt::format("the job was not run, since it cannot be isolated here: {}", Printable(cause)),
      fmt::format("a dry run needs namespaces and overlay mounts. Run it as root, or on Linux "
                  "5.11 or later with user namespaces allowed ({}). Start a container with "
                  "`--cap-add SYS_ADMIN --security-opt apparmor=unconfined`",
                  apparmor ? "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
                           : "`sysctl user.max_user_namespaces` must not be 0")};
}

Error NotStarted(const std::string& program, int error) {
  const auto failure = [&](std::string_view cause, const std::string& help) {
    return Error(Code::kBadInput, fmt::format("cannot start {}: {}", Quoted(program), cause), help);
  };
  std::error_code ignored;
  if (!fs::is_regular_file(program, ignored) || access(program.c_str(), R_OK) != 0) {
    return failure(std::strerror(error),
                   "check the command after `--`, and that its environment is activated");
  }
  const fs::path extension = fs::path(program).extension();
  const char* const interpreter = extension == ".py"                                ? "python"
                                  : extension == ".sbatch" || extension == ".slurm" ? "sbatch"
                                                                                    : "bash";
  return failure(access(program.c_str(), X_OK) != 0       ? "the file is not executable"
                 : program.find('/') == std::string::npos ? "its folder is not on PATH"
                 : error == ENOENT || error == ENOEXEC
                     ? "it has no `#!` line that names an installed interpreter"
                     : std::strerror(error),
                 fmt::format("name the program that runs it, as in `ppc dry-run -- {} {}`",
                             interpreter, Printable(program)));
}

}  // namespace

Sandbox::Sandbox(const std::vector<std::string>& command, const fs::path& scratch, bool quiet) {
  RequireAddressSpace();
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
    throw NotIsolated(fmt::format("cannot make a socket: {}", std::strerror(errno)));
  socket_ = ends[0];
  keeper_ = fork();
  if (keeper_ == 0) KeepSandbox(command, scratch, quiet, ends[1]);
  close(ends[1]);
  const std::optional<SandboxNews> news = Receive(socket_, processes_);
  if (news && news->kind == SandboxNews::kStarted) return;
  Kill();
  if (news && news->kind == SandboxNews::kNotStarted) throw NotStarted(command[0], news->number);
  throw NotIsolated(news ? news->text : "the sandbox's first process could not start");
}

Sandbox::~Sandbox() { Kill(); }

std::optional<int> Sandbox::Status() {
  Listen(0);
  return status_;
}

void Sandbox::End() {
  send(socket_, "", 1, MSG_NOSIGNAL);
  const Clock::time_point deadline = Clock::now() + kTimeToExit;
  while (socket_ >= 0 && Clock::now() < deadline) Listen(100);
  Kill();
}

double Sandbox::CpuSeconds() const {
  int64_t ticks = 0;
  std::error_code error;
  for (fs::directory_iterator entry(PathOf(processes_), error), end; entry != end;
       entry.increment(error)) {
    if (std::isdigit(entry->path().filename().native()[0]) == 0) continue;
    // "pid (name) state ...". Fields 14 to 17 are its own time, and that of its ended children.
    const std::string stat = TextOf(entry->path() / "stat");
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    std::string field;
    for (int number = 3; number <= 17 && fields >> field; ++number) {
      if (number >= 14) ticks += std::stoll(field);
    }
  }
  return static_cast<double>(ticks) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

void Sandbox::Listen(int milliseconds) {
  pollfd event{.fd = socket_, .events = POLLIN};
  if (poll(&event, 1, milliseconds) != 1) return;
  if (const std::optional<SandboxNews> news = Receive(socket_, processes_)) {
    status_ = news->number;
  } else {
    Kill();
  }
}

void Sandbox::Kill() {
  if (socket_ < 0) return;
  shutdown(socket_, SHUT_RDWR);
  while (keeper_ > 0 && waitpid(keeper_, nullptr, 0) < 0 && errno == EINTR) {
  }
  close(std::exchange(socket_, -1));
  if (processes_ >= 0) close(std::exchange(processes_, -1));
  if (!status_) status_ = 128 + SIGKILL;
}

}  // namespace ppc::tools
