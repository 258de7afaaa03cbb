// Text from a shell script, which remembers where each character was written and whether it is
// certain. Expansion copies characters, so a flag that went through three variables still points
// at its own line.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ppc::importer {

struct ShellChar {
  char c = 0;
  bool splits : 1 = false;  // it ends a word
  bool quoted : 1 = false;
  bool opaque : 1 = false;  // part of a placeholder, such as `$TP`, for text that is not known
  uint16_t file = 0;        // into ShellScript::files
  int line = 0;
  int doubt = 0;  // into ShellDoubts; 0 if the character is certain
};
using ShellText = std::vector<ShellChar>;
using ShellWords = std::vector<ShellText>;

inline bool IsNameChar(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

inline bool IsName(std::string_view text) {
  return !text.empty() && (text[0] < '0' || text[0] > '9') && std::ranges::all_of(text, IsNameChar);
}

inline bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

inline std::string_view BaseName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

inline std::string Spell(std::span<const ShellChar> text) {
  std::string spelled;
  for (const ShellChar& each : text) spelled += each.c;
  return spelled;
}

// Certain text, as if written at `at`.
inline ShellText Written(std::string_view text, ShellChar at) {
  ShellText result;
  for (const char c : text) result.push_back({.c = c, .file = at.file, .line = at.line});
  return result;
}

inline int DoubtOf(std::span<const ShellChar> text) {
  const auto doubted = std::ranges::find_if(text, &ShellChar::doubt);
  return doubted == text.end() ? 0 : doubted->doubt;
}

inline bool Same(const ShellText& first, const ShellText& second) {
  return std::ranges::equal(first, second, [](ShellChar one, ShellChar other) {
    return one.c == other.c && one.doubt == other.doubt;
  });
}

inline bool IsPlaceholder(const ShellText& text) {
  return !text.empty() && std::ranges::all_of(text, [](ShellChar each) { return each.opaque; });
}

inline bool IsFlag(const ShellText& word) {
  return word.size() > 2 && word[0].c == '-' && word[1].c == '-';
}

inline bool HoldsFlags(const ShellText& text) {
  return Spell(text).find("--") != std::string::npos;
}

inline bool IsSpace(ShellChar each) {
  return !each.opaque && (each.c == ' ' || each.c == '\t' || each.c == '\n');
}

inline ShellWords SplitAtSpaces(const ShellText& text) {
  ShellWords words;
  bool in_word = false;
  for (const ShellChar& each : text) {
    if (!IsSpace(each) && !in_word) words.emplace_back();
    in_word = !IsSpace(each);
    if (in_word) words.back().push_back(each);
  }
  return words;
}

inline ShellText JoinWithSpaces(std::span<const ShellText> words) {
  ShellText text;
  for (const ShellText& word : words) {
    if (&word != words.data()) text.push_back({.c = ' '});
    text.insert(text.end(), word.begin(), word.end());
  }
  return text;
}

}  // namespace ppc::importer
