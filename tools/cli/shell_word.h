// For the commands that ppc suggests, which people paste into a shell.
#pragma once

#include <string>

namespace ppc::tools {

// A path as one word that no shell expands, and that is not taken for an option.
inline std::string ShellWord(std::string path) {
  if (path.starts_with('-')) path.insert(0, "./");
  constexpr char kPlain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./+,";
  if (!path.empty() && path.find_first_not_of(kPlain) == std::string::npos) return path;
  std::string word = "'";
  for (const char c : path) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

}  // namespace ppc::tools
