#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>

#include "dry_run/sandbox.h"
#include "dry_run/sandbox_host.h"
#include "dry_run/sandbox_system.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// The number after `key` in a file of lines "key number". Without a key, the file's only number.
std::optional<int64_t> Number(const fs::path& file, std::string_view key = "") {
  std::istringstream words(TextOf(file));
  for (std::string word; word != key && words >> word;) {
  }
  int64_t number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

// The cache of files counts as free, as the kernel drops it when it must.
int64_t RoomInGroup(const fs::path& group, bool version2) {
  const auto limit = [&](const char* name) { return Number(group / name).value_or(kNoLimit); };
  const int64_t most = version2 ? std::min(limit("memory.max"), limit("memory.high"))
                                : limit("memory.limit_in_bytes");
  int64_t used =
      Number(group / (version2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const std::string list : {"active_file", "inactive_file"})
    used -= Number(group / "memory.stat", version2 ? list : "total_" + list).value_or(0);
  return most - std::clamp<int64_t>(used, 0, most);
}

bool NamesMemory(const std::string& list) {
  return ("," + list + ",").find(",memory,") != std::string::npos;
}

// The least room in `group`, and in those above it that can be seen from here.
int64_t RoomInHierarchy(const fs::path& group, bool version2) {
  int64_t room = kNoLimit;
  for (const Mount& mount : ReadMounts()) {
    if (version2 ? mount.type != "cgroup2" : mount.type != "cgroup" || !NamesMemory(mount.options))
      continue;
    if (!IsWithin(group, mount.root)) continue;
    fs::path folder = mount.point;
    room = std::min(room, RoomInGroup(folder, version2));
    for (const fs::path& part : group.lexically_relative(mount.root))
      room = std::min(room, RoomInGroup(folder /= part, version2));
  }
  return room;
}

}  // namespace

int64_t AvailableMemory() {
  int64_t room = Number("/proc/meminfo", "MemAvailable:").value_or(kNoLimit / 1024) * 1024;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (id == "0" || NamesMemory(controllers))
      room = std::min(room, RoomInHierarchy(group, id == "0"));
  }
  return room;
}

}  // namespace ppc::tools
