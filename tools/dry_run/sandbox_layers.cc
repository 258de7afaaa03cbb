// Each file system goes behind an overlay. A socket or a named pipe that is seen through one is
// another than the real one, so this also cuts the job off from the machine's services.
#include "dry_run/sandbox_layers.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <utility>

#include "dry_run/sandbox_system.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

// For files that no overlay can cover. The others are read-only.
constexpr int64_t kLargestCopy = 4 << 20;
constexpr int64_t kMostCopiedBytes = 64 << 20;

// Paths sort by their parts, so those beneath a folder follow it.
std::vector<fs::path> Beneath(const std::set<fs::path>& paths, const fs::path& folder) {
  std::vector<fs::path> found;
  for (auto path = paths.upper_bound(folder); path != paths.end() && IsWithin(*path, folder);
       ++path)
    found.push_back(*path);
  return found;
}

// Only the machine's own root may keep the marks that let an overlay rename a folder, or a large
// file, without a copy.
const char* BestOptions() {
  const bool all_users = TextOf("/proc/self/uid_map").find("4294967295") != std::string::npos;
  return all_users ? ",redirect_dir=on,metacopy=on,xino=auto" : ",userxattr";
}

}  // namespace

Layers::Layers(const Host& host) : host_(host), options_(BestOptions()) {
  for (const Mount& mount : host.mounts) points_.insert(mount.point);
  fs::create_directory("trial");
  if (Overlay("trial", "trial")) return;
  options_.clear();
  RequireStep(Overlay("trial", "trial"), "mount an overlay");
}

fs::path Layers::Staged(const fs::path& path) { return "root" / path.relative_path(); }

void Layers::ShowFolder(const fs::path& folder) {
  const std::set<fs::path> mounts = NearestMountsBeneath(folder);
  if (!host_.avoided.contains(folder)) {
    CopyAttributes(folder, Staged(folder));
    if (access(folder.c_str(), X_OK) != 0) return;
    // In a user namespace, an overlay must not uncover what a mount hides.
    if ((host_.unprivileged && !mounts.empty()) || !Overlay(folder, Staged(folder))) {
      if (mounts.empty()) BindReadOnly(folder, Staged(folder), MS_NODEV);
      if (!mounts.empty()) ShowEntries(folder);
      return;
    }
  }
  for (const fs::path& point : mounts) {
    if (host_.avoided.contains(point) && Beneath(points_, point).empty()) continue;
    // A later mount may hide this one. A link there would lead out of the new root.
    std::error_code error;
    if (fs::canonical(point.parent_path(), error) != point.parent_path()) continue;
    fs::create_directories(Staged(point.parent_path()), error);
    ShowEntry(point);
  }
}

void Layers::ShowEntries(const fs::path& folder) {
  std::set<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error))
    entries.insert(entry->path());
  // Some folders can be entered but not listed, as /home often is.
  for (const std::set<fs::path>* known : {&std::as_const(points_), &host_.likely}) {
    for (const fs::path& path : Beneath(*known, folder))
      entries.insert(folder / *path.lexically_relative(folder).begin());
  }
  for (const fs::path& entry : entries) ShowEntry(entry);
}

void Layers::ShowEntry(const fs::path& path) {
  if (path == "/dev" || path == "/proc" || path == "/sys") return;
  struct stat status{.st_mode = S_IFDIR};
  if (!host_.avoided.contains(path) && lstat(path.c_str(), &status) != 0) return;
  std::error_code error;
  if (S_ISDIR(status.st_mode)) {
    fs::create_directory(Staged(path), error);
    if (fs::is_directory(fs::symlink_status(Staged(path), error))) ShowFolder(path);
  } else if (S_ISLNK(status.st_mode)) {
    fs::copy_symlink(path, Staged(path), error);
  } else if (S_ISREG(status.st_mode)) {
    ShowFile(path, status.st_size);
  }
}

void Layers::ShowFile(const fs::path& file, int64_t size) {
  const fs::path target = Staged(file);
  std::error_code error;
  if (fs::remove(target, error); error) return;
  if (size <= kLargestCopy && copied_bytes_ + size <= kMostCopiedBytes &&
      fs::copy_file(file, target, error)) {
    copied_bytes_ += size;
    CopyAttributes(file, target);
    return;
  }
  mknod(target.c_str(), S_IFREG, 0);
  BindReadOnly(file, target, MS_NODEV);
}

bool Layers::Overlay(const fs::path& folder, const fs::path& target) {
  const std::string upper = fmt::format("upper{}", ++overlays_);
  const std::string work = fmt::format("work{}", overlays_);
  fs::create_directory(upper);
  fs::create_directory(work);
  CopyAhead(folder, upper);
  CopyAttributes(folder, upper);
  // By its descriptor, since a name may hold the commas and colons that part the options.
  const OwnedDescriptor lower(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  const std::string options = fmt::format("lowerdir={},upperdir={},workdir={}{}",
                                          PathOf(lower.number()), upper, work, options_);
  return mount("overlay", target.c_str(), "overlay", MS_NOSUID | MS_NODEV, options.c_str()) == 0;
}

void Layers::CopyAhead(const fs::path& folder, const fs::path& upper) const {
  const std::vector<fs::path> paths = Beneath(host_.copied_ahead, folder);
  for (const fs::path& path : paths) {
    std::error_code error;
    const fs::path copy = upper / path.lexically_relative(folder);
    if (fs::is_directory(path, error)) {
      fs::create_directory(copy, error);
    } else if (!fs::copy_file(path, copy, error)) {
      fs::remove(copy, error);  // A part must not hide the whole.
    }
  }
  for (const fs::path& path : paths) CopyAttributes(path, upper / path.lexically_relative(folder));
}

void Layers::CopyAttributes(const fs::path& from, const fs::path& to) const {
  struct stat status{};
  if (stat(from.c_str(), &status) != 0) return;
  mode_t mode = status.st_mode & ALLPERMS;
  if (host_.unprivileged || chown(to.c_str(), status.st_uid, status.st_gid) != 0) {
    // The copy stays the user's, so its owner gets the rights that the user has.
    mode &= ~S_IRWXU;
    for (const int right : {R_OK, W_OK, X_OK}) {
      if (access(from.c_str(), right) == 0) mode |= right << 6;
    }
  }
  chmod(to.c_str(), mode);
  const timespec times[] = {status.st_atim, status.st_mtim};
  utimensat(AT_FDCWD, to.c_str(), times, 0);
}

std::set<fs::path> Layers::NearestMountsBeneath(const fs::path& folder) const {
  std::set<fs::path> nearest;
  for (const fs::path& point : Beneath(points_, folder)) {
    if (nearest.empty() || !IsWithin(point, *nearest.rbegin())) nearest.insert(point);
  }
  return nearest;
}

}  // namespace ppc::tools
