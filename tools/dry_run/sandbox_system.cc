#include "dry_run/sandbox_system.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <system_error>

namespace ppc::tools {

namespace fs = std::filesystem;

void RequireStep(bool worked, std::string_view step) {
  if (worked) return;
  const int error = errno;
  throw std::system_error(error, std::generic_category(), "cannot " + std::string(step));
}

std::string PathOf(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

std::string TextOf(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

void WriteText(const fs::path& file, std::string_view text) {
  const std::string step = "write " + file.string();
  const OwnedDescriptor opened(open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
  RequireStep(opened.number() >= 0, step);
  RequireStep(write(opened.number(), text.data(), text.size()) == std::ssize(text), step);
}

unsigned long LockedFlags(const fs::path& path) {
  struct statvfs status{};
  if (statvfs(path.c_str(), &status) != 0) return 0;
  // These have the same values for both calls.
  const unsigned long flags =
      status.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC | ST_NOATIME | ST_NODIRATIME);
  return (status.f_flag & (ST_NOATIME | ST_RELATIME)) == 0 ? flags | MS_STRICTATIME : flags;
}

void MakeReadOnly(const fs::path& point, unsigned long flags) {
  const std::string step = "make a read-only mount at " + point.string();
  flags |= MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | LockedFlags(point);
  RequireStep(mount(nullptr, point.c_str(), nullptr, flags, nullptr) == 0, step);
}

bool BindReadOnly(const fs::path& source, const fs::path& target, unsigned long flags) {
  if (mount(source.c_str(), target.c_str(), nullptr, MS_BIND, nullptr) != 0) return false;
  MakeReadOnly(target, flags);
  return true;
}

}  // namespace ppc::tools
