#include "dry_run/sandbox_host.h"

#include <fmt/format.h>
#include <poll.h>
#include <pwd.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <fstream>
#include <sstream>

#include "dry_run/sandbox_system.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kKernelTypes[] = {
    "binfmt_misc", "bpf",      "cgroup",  "cgroup2",    "configfs",   "debugfs", "devpts",
    "devtmpfs",    "efivarfs", "fusectl", "hugetlbfs",  "mqueue",     "nfsd",    "nsfs",
    "proc",        "pstore",   "sysfs",   "rpc_pipefs", "securityfs", "tracefs"};
constexpr std::string_view kLocalTypes[] = {"btrfs", "ext4", "overlay", "squashfs", "tmpfs", "xfs"};
constexpr int kMillisecondsToAnswer = 5000;
// Bounds on the search of the working folder, which may hold a whole data set.
constexpr int kMostEntries = 5000;
constexpr off_t kLargestCopy = 4 << 20;
constexpr off_t kMostCopiedBytes = 64 << 20;

// The kernel writes a space as \040.
std::string Unescaped(std::string text) {
  for (size_t at = 0; (at = text.find('\\', at)) != std::string::npos; ++at)
    text.replace(at, 4, 1, static_cast<char>(std::stoi(text.substr(at + 1, 3), nullptr, 8)));
  return text;
}

// A call to a dead server never returns, so another process makes it.
bool Answers(const fs::path& point) {
  int ends[2];
  RequireStep(pipe(ends) == 0, "make a pipe");
  const OwnedDescriptor done(ends[0]);
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct statfs ignored{};
    _exit(statfs(point.c_str(), &ignored));
  }
  close(ends[1]);
  RequireStep(child > 0, "start a process");
  pollfd event{.fd = done.number()};
  const bool answered = poll(&event, 1, kMillisecondsToAnswer) == 1;
  kill(child, SIGKILL);
  waitpid(child, nullptr, answered ? 0 : WNOHANG);
  return answered;
}

std::set<fs::path> MountsToAvoid(const Host& host) {
  std::set<fs::path> avoided;
  for (const Mount& mount : host.mounts) {
    const auto& [point, root, type, options] = mount;
    // Of mounts at the same point, the last is on top.
    const bool avoid = type == "autofs" || std::ranges::count(kKernelTypes, type) > 0;
    if (avoid) {
      avoided.insert(point);
      continue;
    }
    avoided.erase(point);
    const bool needed = std::ranges::any_of(
        host.likely, [&](const fs::path& folder) { return IsWithin(folder, mount.point); });
    if (needed || std::ranges::count(kLocalTypes, type) > 0 || Answers(point)) continue;
    fmt::print(stderr, "ppc: {} does not answer, so the job will find it empty\n", point.string());
    avoided.insert(point);
  }
  return avoided;
}

// To look at them also makes an automounter mount them, which it cannot do in the sandbox.
std::set<fs::path> LikelyFolders(std::vector<std::string> words) {
  words.insert(words.end(), {".", "/tmp", "/var/tmp"});
  for (const char* name : {"HOME", "TMPDIR", "SCRATCH", "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME",
                           "TRITON_CACHE_DIR", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}) {
    std::istringstream folders(std::getenv(name) == nullptr ? "" : std::getenv(name));
    for (std::string folder; std::getline(folders, folder, ':');) words.push_back(folder);
  }
  std::set<fs::path> folders;
  for (const std::string& word : words) {
    std::error_code error;
    fs::path path = fs::absolute(word.substr(word.find('=') + 1), error);
    while (path.has_relative_path() && !fs::is_directory(path / ".", error))
      path = path.parent_path();
    if (path = fs::canonical(path, error); !error) folders.insert(path);
  }
  return folders;
}

}  // namespace

std::vector<Mount> ReadMounts() {
  std::vector<Mount> mounts;
  std::ifstream table("/proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    // "id parent device root point flags [tags] - type source options"
    std::string skipped, root, point, type;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> point;
    std::istringstream(line.substr(line.find(" - "))) >> skipped >> type;
    mounts.push_back({Unescaped(point), Unescaped(root), type, line.substr(line.rfind(' ') + 1)});
  }
  return mounts;
}

Host SurveyHost(const std::vector<std::string>& command) {
  Host host;
  utsname system{};
  uname(&system);
  host.name = system.nodename;
  if (const passwd* user = getpwuid(geteuid())) {
    host.account = fmt::format("{}:x:{}:{}::{}:{}\n", user->pw_name, user->pw_uid, user->pw_gid,
                               user->pw_dir, user->pw_shell);
  }
  host.working_folder = fs::current_path();
  host.likely = LikelyFolders(command);
  host.mounts = ReadMounts();
  RequireStep(!host.mounts.empty(), "read /proc/self/mountinfo");
  host.avoided = MountsToAvoid(host);
  return host;
}

void PlanForUserNamespace(Host& host) {
  host.unprivileged = true;
  const auto add = [&](fs::path path) {
    while (path.has_relative_path() && host.copied_ahead.insert(path).second)
      path = path.parent_path();
  };
  for (const fs::path& folder : host.likely) {
    if (access(folder.c_str(), W_OK) == 0) add(folder);
  }
  // In a team's folder, even the user's own files have the team's group.
  int entries = 0;
  off_t bytes = 0;
  for (std::deque<fs::path> folders = {host.working_folder}; !folders.empty();
       folders.pop_front()) {
    std::error_code error;
    for (fs::directory_iterator entry(folders.front(), error), end; entry != end;
         entry.increment(error)) {
      if (++entries > kMostEntries) return;
      const fs::path& path = entry->path();
      struct stat status{};
      if (host.avoided.contains(path) || lstat(path.c_str(), &status) != 0) continue;
      const bool folder = S_ISDIR(status.st_mode);
      if (folder && path.filename() != ".git") folders.push_back(path);
      if (status.st_uid == geteuid() && status.st_gid == getegid()) continue;
      const bool small = S_ISREG(status.st_mode) && status.st_size <= kLargestCopy &&
                         bytes + status.st_size <= kMostCopiedBytes;
      if (!(folder || small) || access(path.c_str(), R_OK | W_OK) != 0) continue;
      if (small) bytes += status.st_size;
      add(path);
    }
  }
}

}  // namespace ppc::tools
