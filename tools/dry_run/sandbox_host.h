// What must be learned about the machine from outside the sandbox, before it is built.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace ppc::tools {

struct Mount {
  std::filesystem::path point;
  std::filesystem::path root;  // the folder of its file system that it shows
  std::string type;
  std::string options;
};

std::vector<Mount> ReadMounts();

struct Host {
  std::string name;
  std::string account;  // the user's line for /etc/passwd, which may have come from a server
  std::filesystem::path working_folder;
  std::vector<Mount> mounts;
  // Mounts to leave untouched: the kernel's own, automounts, and servers that do not answer.
  std::set<std::filesystem::path> avoided;
  // Folders that the job is likely to use, with no link in their paths.
  std::set<std::filesystem::path> likely;
  // Whether the sandbox needs a user namespace, in which only the user's own ids exist.
  bool unprivileged = false;
  // An overlay cannot copy up what belongs to other ids. These must be in its upper layer at once.
  std::set<std::filesystem::path> copied_ahead;
};

Host SurveyHost(const std::vector<std::string>& command);
// Sets `unprivileged` and `copied_ahead`.
void PlanForUserNamespace(Host& host);

}  // namespace ppc::tools
