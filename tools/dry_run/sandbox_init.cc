#include "dry_run/sandbox_init.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <tuple>

#include "dry_run/sandbox_environment.h"
#include "dry_run/sandbox_host.h"
#include "dry_run/sandbox_root.h"
#include "dry_run/sandbox_system.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

void Tell(int socket, SandboxNews news, int descriptor = -1) {
  iovec part{&news, sizeof news};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  if (descriptor >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    cmsghdr* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  }
  sendmsg(socket, &message, MSG_NOSIGNAL);
}

// Leaves ppc's terminal, handlers and descriptors behind.
void Detach(int socket) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setsid();
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  for (int signal = 1; signal < NSIG; ++signal) std::signal(signal, SIG_DFL);
  std::vector<int> descriptors;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd"))
    descriptors.push_back(std::stoi(entry.path().filename()));
  for (const int descriptor : descriptors) {
    if (descriptor > STDERR_FILENO && descriptor != socket) close(descriptor);
  }
}

void MakeNamespaces(Host& host) {
  constexpr int kAll = CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS;
  if (unshare(kAll) == 0) return;
  PlanForUserNamespace(host);
  const uid_t user = geteuid();
  const gid_t group = getegid();
  RequireStep(unshare(CLONE_NEWUSER) == 0, "make a user namespace");
  WriteText("/proc/self/setgroups", "deny");
  WriteText("/proc/self/uid_map", fmt::format("{0} {0} 1", user));
  WriteText("/proc/self/gid_map", fmt::format("{0} {0} 1", group));
  RequireStep(unshare(kAll) == 0, "make mount, network and process namespaces");
}

void SetUpNetwork() {
  RequireStep(sethostname("node0", 5) == 0, "set the host name");
  const OwnedDescriptor any(socket(AF_INET, SOCK_DGRAM, 0));
  ifreq request{};
  std::memcpy(request.ifr_name, "lo", 2);
  request.ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING;
  RequireStep(ioctl(any.number(), SIOCSIFFLAGS, &request) == 0, "start the loopback interface");
}

// Points standard input and output at what the job gets. If ppc's errors go to a file, the job gets
// a pipe, or `>/dev/stderr` would empty that file. Returns the pipe's other end, or -1.
int ConnectStreams(bool quiet) {
  const OwnedDescriptor null(open("/dev/null", O_RDWR));
  RequireStep(dup2(null.number(), STDIN_FILENO) >= 0, "open /dev/null");
  struct stat status{};
  if (quiet || fstat(STDERR_FILENO, &status) != 0 || !S_ISREG(status.st_mode)) {
    dup2(quiet ? null.number() : STDERR_FILENO, STDOUT_FILENO);
    return -1;
  }
  int ends[2];
  RequireStep(pipe2(ends, O_CLOEXEC) == 0, "make a pipe");
  dup2(ends[1], STDOUT_FILENO);
  close(ends[1]);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return ends[0];
}

// A pipe holds no more than this takes at once.
void Relay(int output) {
  char text[1 << 16];
  const ssize_t size = read(output, text, sizeof text);
  if (size > 0) std::ignore = write(STDERR_FILENO, text, size);
}

// Returns errno.
int Spawn(std::vector<std::string> command, pid_t& child) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  return posix_spawnp(&child, arguments[0], &actions, &attributes, arguments.data(), environ);
}

void Watch(pid_t child, int socket, int output) {
  sigset_t ends;
  sigemptyset(&ends);
  sigaddset(&ends, SIGCHLD);
  const OwnedDescriptor signals(signalfd(-1, &ends, SFD_NONBLOCK));
  for (;;) {
    pollfd events[] = {{socket, POLLIN}, {output, POLLIN}, {signals.number(), POLLIN}};
    poll(events, std::size(events), -1);
    if (events[1].revents != 0) Relay(output);
    if (events[0].revents != 0) {
      if (char request = 0; recv(socket, &request, 1, 0) <= 0) return;
      // All are frozen first, so that none sees a peer die and logs that in place of where it was.
      for (const int signal : {SIGSTOP, SIGTERM, SIGCONT}) kill(-1, signal);
    }
    if (signalfd_siginfo ignored; read(signals.number(), &ignored, sizeof ignored) <= 0) continue;
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG | __WALL)) != 0;) {
      if (ended < 0) return;
      if (ended != child) continue;
      Relay(output);
      Tell(socket,
           {SandboxNews::kEnded, WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status)});
    }
  }
}

void RunInit(const Host& host, const std::vector<std::string>& command, const fs::path& scratch,
             bool quiet, int socket) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  SetUpNetwork();
  EnterNewRoot(host, scratch);
  const int output = ConnectStreams(quiet);
  SetJobVariables();
  SetJobLimits();
  DropPrivileges();
  pid_t child = 0;
  if (const int error = Spawn(command, child); error != 0)
    return Tell(socket, {SandboxNews::kNotStarted, error});
  const OwnedDescriptor processes(open("/proc", O_PATH | O_DIRECTORY));
  Tell(socket, {SandboxNews::kStarted}, processes.number());
  Watch(child, socket, output);
  Relay(output);
}

}  // namespace

void KeepSandbox(const std::vector<std::string>& command, const fs::path& scratch, bool quiet,
                 int socket) {
  try {
    Detach(socket);
    const fs::path real_scratch = fs::canonical(scratch);
    Host host = SurveyHost(command);
    MakeNamespaces(host);
    const pid_t init = fork();
    RequireStep(init >= 0, "start a process");
    if (init == 0) {
      RunInit(host, command, real_scratch, quiet, socket);
    } else {
      waitpid(init, nullptr, 0);  // It returns once every process of the sandbox is gone.
    }
  } catch (const std::exception& error) {
    SandboxNews news{SandboxNews::kNotIsolated};
    std::string_view(error.what()).copy(news.text, sizeof news.text - 1);
    Tell(socket, news);
  }
  _exit(0);
}

}  // namespace ppc::tools
