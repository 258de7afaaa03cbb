// Text from a shell script, which remembers where each character was written and whether it is
// certain. Expansion copies characters, so a flag that went through three variables still points
// at its own line.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ppc::importer {

struct ShellChar {
  char c = 0;
  bool splits = false;  // an unquoted space, which ends a word
  int line = 0;
  int doubt = 0;  // into ShellScript::doubts, from 1
};
using ShellText = std::vector<ShellChar>;

inline std::string Spell(const ShellText& text) {
  std::string spelled;
  for (const ShellChar& each : text) spelled += each.c;
  return spelled;
}

inline int DoubtOf(const ShellText& text) {
  const auto doubted = std::ranges::find_if(text, &ShellChar::doubt);
  return doubted == text.end() ? 0 : doubted->doubt;
}

inline void AppendWords(const ShellText& text, std::vector<ShellText>& words) {
  bool in_word = false;
  for (const ShellChar& each : text) {
    if (!each.splits && !in_word) words.emplace_back();
    in_word = !each.splits;
    if (in_word) words.back().push_back(each);
  }
}

inline ShellText SplitAtSpaces(ShellText text) {
  for (ShellChar& each : text) each.splits = each.c == ' ' || each.c == '\t' || each.c == '\n';
  return text;
}

// Why some text is not known without running the script.
struct Doubt {
  std::string variable;  // empty for the output of a command
  std::string reason;    // such as "$TP is not set in the script"
};

// A line that may change variables in a way that is not followed.
struct Unfollowed {
  int line = 0;
  std::string label;
  std::string consequence;
};

struct ShellScript {
  std::vector<std::vector<ShellText>> commands;  // the words of each
  std::vector<std::vector<ShellText>> unused;    // the words of each variable that nothing reads
  std::vector<Doubt> doubts = {{}};
  std::vector<std::string> defaulted;  // variables of the form ${NAME:-default} that took it
  std::vector<Unfollowed> unfollowed;
};

// Reads a script as bash would, but runs nothing and ignores the environment. `given` variables
// keep their values whatever the script assigns. Throws ppc::Error.
ShellScript ReadShellScript(std::string text, const std::string& file,
                            const std::map<std::string, std::string>& given);

// The value of $((text)), if it has only numbers, + - * / % ** and brackets.
std::optional<int64_t> EvaluateArithmetic(std::string_view text);

}  // namespace ppc::importer
