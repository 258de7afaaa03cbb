// Shows the machine's files under a new root, such that no write reaches them.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "dry_run/sandbox_host.h"

namespace ppc::tools {

// Its folders are relative to the working folder, which must be the private tmpfs.
class Layers {
 public:
  // Throws if the system has no overlay for this user.
  explicit Layers(const Host& host);

  // Where the sandbox's `path` is, until the new root takes over.
  static std::filesystem::path Staged(const std::filesystem::path& path);

  // Shows a folder with all that is beneath it. It leaves out /dev, /proc and /sys, and whatever
  // cannot be read. The staged folder must exist.
  void ShowFolder(const std::filesystem::path& folder);

 private:
  void ShowEntry(const std::filesystem::path& path);
  void ShowFile(const std::filesystem::path& file, int64_t size);
  void ShowEntries(const std::filesystem::path& folder);
  bool Overlay(const std::filesystem::path& folder, const std::filesystem::path& target);
  void CopyAhead(const std::filesystem::path& folder, const std::filesystem::path& upper) const;
  void CopyAttributes(const std::filesystem::path& from, const std::filesystem::path& to) const;
  std::set<std::filesystem::path> NearestMountsBeneath(const std::filesystem::path& folder) const;

  const Host& host_;
  std::set<std::filesystem::path> points_;
  std::string options_;
  int overlays_ = 0;
  int64_t copied_bytes_ = 0;
};

}  // namespace ppc::tools
