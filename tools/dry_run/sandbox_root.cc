#include "dry_run/sandbox_root.h"

#include <fmt/format.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <sstream>

#include "dry_run/sandbox.h"
#include "dry_run/sandbox_layers.h"
#include "dry_run/sandbox_system.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

constexpr int kNamedNodes = 1024;
constexpr unsigned long kDataOnly = MS_NOSUID | MS_NODEV | MS_NOEXEC;

void MountNew(const char* type, const fs::path& point, unsigned long flags,
              const std::string& options = "") {
  fs::create_directory(point);
  RequireStep(mount(type, point.c_str(), type, flags, options.c_str()) == 0,
              fmt::format("mount a new {}", type));
}

void Bind(const fs::path& source, const fs::path& target, unsigned long flags = 0) {
  RequireStep(mount(source.c_str(), target.c_str(), nullptr, MS_BIND | flags, nullptr) == 0,
              "mount " + source.string());
}

void AddProc() {
  const fs::path proc = Layers::Staged("/proc");
  MountNew("proc", proc, kDataOnly | LockedFlags("/proc"));
  // All but the processes' own folders are settings of the whole machine.
  for (const fs::directory_entry& entry : fs::directory_iterator(proc)) {
    if (entry.is_symlink() || entry.path().filename() == "1") continue;
    const bool writable =
        (entry.status().permissions() & fs::perms::owner_write) != fs::perms::none;
    if (entry.is_directory() || writable)
      RequireStep(BindReadOnly(entry, entry, kDataOnly), "protect /proc");
  }
}

void AddSys(const Host& host) {
  MountNew("sysfs", Layers::Staged("/sys"), MS_RDONLY | kDataOnly | LockedFlags("/sys"));
  // Libraries read their limits there.
  const fs::path groups = "/sys/fs/cgroup";
  if (std::ranges::count(host.mounts, groups, &Mount::point) == 0) return;
  Bind(groups, Layers::Staged(groups), MS_REC);
  for (const Mount& mount : ReadMounts()) {
    std::error_code hidden;
    if (IsWithin(mount.point, groups) && fs::exists(mount.point, hidden))
      MakeReadOnly(Layers::Staged(mount.point), kDataOnly);
  }
}

void AddDev(Layers& layers) {
  const fs::path dev = Layers::Staged("/dev");
  fs::create_directories("dev/shm");
  fs::permissions("dev/shm", fs::perms::all | fs::perms::sticky_bit);
  fs::create_directory(dev);
  Bind("dev", dev);
  for (const std::string name : {"null", "zero", "full", "random", "urandom", "tty"}) {
    if (!fs::exists("/dev/" + name)) continue;
    WriteText(dev / name, "");
    // That still lets a device be written, but not its mode be changed.
    RequireStep(BindReadOnly("/dev/" + name, dev / name, 0), "mount /dev/" + name);
  }
  fs::create_symlink("/proc/self/fd", dev / "fd");
  fs::create_symlink("fd/0", dev / "stdin");
  fs::create_symlink("fd/1", dev / "stdout");
  fs::create_symlink("fd/2", dev / "stderr");
  MountNew("devpts", dev / "pts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666");
  fs::create_symlink("pts/ptmx", dev / "ptmx");
  layers.ShowFolder("/dev/shm");
}

void AddScratch(const fs::path& scratch) {
  const fs::path inside = Layers::Staged("/.ppc");
  fs::create_directory(inside);
  Bind(scratch, inside);
  if ((LockedFlags(scratch) & MS_NOEXEC) == 0) return;
  for (const char* name : {"bin", "libppc_hollow.so"}) {
    fs::copy(scratch / name, name);
    Bind(name, inside / name);
  }
}

void Pivot() {
  RequireStep(chdir(Layers::Staged("/").c_str()) == 0 && syscall(SYS_pivot_root, ".", ".") == 0 &&
                  umount2(".", MNT_DETACH) == 0 && chdir("/") == 0,
              "change to the new root");
}

void Replace(const fs::path& file, std::string_view text) {
  umount2(file.c_str(), MNT_DETACH | UMOUNT_NOFOLLOW);
  unlink(file.c_str());
  WriteText(file, text);
}

// This comes after the pivot, when no link can lead to a real file.
void WriteSettings(const Host& host) {
  Replace("/etc/ld.so.preload", "/.ppc/libppc_hollow.so\n" + TextOf("/etc/ld.so.preload"));
  Replace("/etc/hostname", "node0\n");
  std::string hosts = "127.0.0.1 localhost\n::1 localhost\n";
  for (int node = 0; node < kNamedNodes; ++node) hosts += fmt::format("127.0.0.1 node{}\n", node);
  Replace("/etc/hosts", fmt::format("{}127.0.0.1 {}\n", hosts, host.name));
  // Any other name is then unknown at once, and no client takes that for a passing failure.
  std::string sources = "hosts: files\n";
  std::istringstream lines(TextOf("/etc/nsswitch.conf"));
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("hosts:")) sources += line + "\n";
  }
  Replace("/etc/nsswitch.conf", sources);
  const std::string accounts = TextOf("/etc/passwd");
  if (accounts.find(fmt::format(":x:{}:", geteuid())) == std::string::npos)
    Replace("/etc/passwd", host.account + accounts);
}

}  // namespace

void EnterNewRoot(const Host& host, const fs::path& scratch) {
  const mode_t mask = umask(022);
  // No mount gets out, and none that the machine makes later gets in.
  RequireStep(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0,
              "make the mounts private");
  // What the job writes is held in memory, most of which its ranks need.
  MountNew("tmpfs", scratch / "layers", MS_NOSUID | MS_NODEV,
           fmt::format("mode=0755,size={}", std::max<int64_t>(AvailableMemory() / 4, 1 << 20)));
  fs::current_path(scratch / "layers");
  fs::create_directory(Layers::Staged("/"));
  Bind(Layers::Staged("/"), Layers::Staged("/"));
  Layers layers(host);
  layers.ShowFolder("/");
  AddProc();
  AddSys(host);
  AddDev(layers);
  AddScratch(scratch);
  Pivot();
  WriteSettings(host);
  umask(mask);
  RequireStep(chdir(host.working_folder.c_str()) == 0,
              "enter the working folder " + host.working_folder.string());
}

}  // namespace ppc::tools
