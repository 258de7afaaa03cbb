// A place in a shell script, which moves forward by characters.
#pragma once

#include <fmt/format.h>

#include <cctype>
#include <string>
#include <string_view>

#include "frontends/facts.h"
#include "frontends/shell_text.h"

namespace ppc::importer {

inline bool IsNameChar(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

class ShellCursor {
 public:
  ShellCursor(std::string text, std::string file)
      : text_(std::move(text)), file_(std::move(file)) {}

  int line() const { return line_; }
  Location place() const { return {file_, line_, 1}; }
  size_t offset() const { return at_; }
  std::string_view Since(size_t start) const {
    return std::string_view(text_).substr(start, at_ - start);
  }
  // Within the line.
  void BackTo(size_t start) { at_ = start; }

  bool AtEnd() const { return at_ >= text_.size(); }

  char Peek() const { return AtEnd() ? '\0' : text_[at_]; }

  bool Sees(std::string_view word) const {
    return std::string_view(text_).substr(at_).starts_with(word);
  }

  bool SeesAny(std::string_view characters) const {
    return characters.find(Peek()) != std::string_view::npos;
  }

  ShellChar Next() {
    const ShellChar next{.c = Peek(), .line = line_};
    line_ += next.c == '\n' ? 1 : 0;
    at_ += AtEnd() ? 0 : 1;
    return next;
  }

  bool Take(std::string_view word) {
    if (!Sees(word)) return false;
    for (size_t i = 0; i < word.size(); ++i) Next();
    return true;
  }

  std::string TakeName() {
    std::string name;
    while (IsNameChar(Peek())) name += Next().c;
    return name;
  }

  std::string TakeLine() {
    std::string line;
    while (!AtEnd() && Peek() != '\n') line += Next().c;
    return line;
  }

  // Spaces after the backslash are a slip that editors hide, and are forgiven.
  bool TakeContinuation() {
    if (Peek() != '\\') return false;
    const size_t end = text_.find_first_not_of(" \t", at_ + 1);
    if (end != std::string::npos && text_[end] != '\n') return false;
    TakeLine();
    Next();
    return true;
  }

  void SkipBlanks() {
    while (Take(" ") || Take("\t") || TakeContinuation()) continue;
  }

  void RequireMore(int start_line, std::string_view what) const {
    if (AtEnd())
      Refuse({file_, start_line, 1}, fmt::format("{} on this line is never closed", what),
             "close it, or copy the script again if it is cut short");
  }

  ShellText Literal(std::string_view text, int doubt = 0) const {
    ShellText result;
    for (const char c : text) result.push_back({.c = c, .line = line_, .doubt = doubt});
    return result;
  }

 private:
  std::string text_;
  std::string file_;
  size_t at_ = 0;
  int line_ = 1;
};

}  // namespace ppc::importer
