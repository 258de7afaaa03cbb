#include "frontends/hjson.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "frontends/facts.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

using Kind = Value::Kind;

// By JSON's grammar, which has no "08", ".5" or "1_000", and with the three that Python adds.
bool IsNumber(std::string_view text) {
  if (text == "Infinity" || text == "-Infinity" || text == "NaN") return true;
  const auto take = [&](std::string_view any_of) {
    const bool found = !text.empty() && any_of.find(text[0]) != std::string_view::npos;
    if (found) text.remove_prefix(1);
    return found;
  };
  const auto digits = [&] {
    bool any = false;
    while (take("0123456789")) any = true;
    return any;
  };
  take("-");
  if (!take("0") && !digits()) return false;
  if (take(".") && !digits()) return false;
  if (!take("eE")) return text.empty();
  take("+-");
  return digits() && text.empty();
}

class Parser {
 public:
  Parser(std::string text, std::string file) : text_(std::move(text)), file_(std::move(file)) {}

  Value Run() {
    SkipSpace();
    if (AtEnd())
      Refuse({file_}, fmt::format("`{}` is empty", file_), "check that this is the right file");
    if (Peek() == '[')
      Fail("the file holds a list, not an object", "check that this is the right file");
    Value root{.kind = Kind::kObject, .where = {file_}};
    ReadMembers(root, "", Take("{") ? '}' : '\0', 0);
    SkipSpace();
    if (!AtEnd())
      Fail("there is more text after the closing `}`", "remove it, or balance the braces");
    return root;
  }

 private:
  bool AtEnd() const { return at_ >= text_.size(); }
  char Peek() const { return AtEnd() ? '\0' : text_[at_]; }
  bool Sees(std::string_view word) const {
    return std::string_view(text_).substr(at_).starts_with(word);
  }
  bool SeesComment() const { return Sees("#") || Sees("//") || Sees("/*"); }
  Location Here() const { return {file_, line_, static_cast<int>(at_ - line_start_) + 1}; }

  char Next() {
    if (Peek() == '\n') std::tie(line_, line_start_) = std::pair(line_ + 1, at_ + 1);
    if ((Peek() & 0xC0) == 0x80) ++line_start_;  // Columns count characters, not bytes.
    return text_[at_++];
  }

  bool Take(std::string_view word) {
    if (!Sees(word)) return false;
    at_ += word.size();
    return true;
  }

  [[noreturn]] void Fail(std::string message, std::string help) const {
    Refuse(Here(), std::move(message), std::move(help));
  }

  [[noreturn]] void FailUnclosed(const Location& start, std::string_view what) const {
    Refuse(start, fmt::format("{} is never closed", what),
           "close it, or copy the file again if it is cut short. A value without quotes runs to "
           "the end of its line, and takes any bracket there with it");
  }

  // Returns the text before `close`.
  std::string ReadUntil(std::string_view close, const Location& start, std::string_view what) {
    std::string text;
    while (!Take(close)) {
      if (AtEnd()) FailUnclosed(start, what);
      text += Next();
    }
    return text;
  }

  void SkipSpace() {
    for (;;) {
      if (Peek() == ' ' || Peek() == '\t' || Peek() == '\n') {
        Next();
      } else if (Sees("/*")) {
        const Location start = Here();
        Take("/*");
        ReadUntil("*/", start, "this comment");
      } else if (SeesComment()) {
        while (!AtEnd() && Peek() != '\n') Next();
      } else {
        return;
      }
    }
  }

  // An object with no braces ends at '\0', the end of the file.
  void ReadMembers(Value& parent, const std::string& path, char close, int depth) {
    constexpr int kDeepest = 64;
    if (depth > kDeepest)
      Fail(fmt::format("values are nested more than {} deep", kDeepest),
           "check that this is the right file");
    const Location start = Here();
    std::map<std::string, int> line_of_key;
    for (SkipSpace(); Peek() != close; SkipSpace()) {
      if (AtEnd()) FailUnclosed(start, close == '}' ? "this `{`" : "this `[`");
      Value member{.where = Here()};
      if (parent.kind == Kind::kObject) {
        member.key = ReadKey();
        const auto [earlier, is_new] = line_of_key.try_emplace(member.key, member.where.line);
        if (!is_new) {
          Refuse(member.where,
                 fmt::format("the key {} is repeated; it is also on line {}", Quoted(member.key),
                             earlier->second),
                 "remove one of the two");
        }
      }
      ReadValue(member, path + member.key.substr(0, 100), depth);
      parent.members.push_back(std::move(member));
      SkipSpace();
      Take(",");
    }
    if (!AtEnd()) Next();
  }

  std::string ReadKey() {
    std::string key;
    if (Peek() == '"' || Peek() == '\'') {
      key = ReadQuoted();
    } else {
      if (Sees("\u201C") || Sees("\u2018"))
        Fail("this key has a typographic quote", "write plain quotes: \"");
      while (!AtEnd() && std::string_view(":{}[], \t\n").find(Peek()) == std::string_view::npos)
        key += Next();
      if (key.empty())
        Fail(fmt::format("expected a key, but found `{}`", Peek()),
             "look for a doubled comma or a stray bracket");
    }
    SkipSpace();
    if (!Take(":"))
      Fail(fmt::format("expected `:` after the key {}", Quoted(key)), "write \"key\": value");
    SkipSpace();
    return key;
  }

  void ReadValue(Value& value, const std::string& path, int depth) {
    value.where.label = Quoted(path);
    if (Peek() == '{' || Peek() == '[') {
      value.kind = Next() == '{' ? Kind::kObject : Kind::kArray;
      ReadMembers(value, path.substr(0, 100) + ".", value.kind == Kind::kObject ? '}' : ']',
                  depth + 1);
    } else if (Peek() == '"' || Peek() == '\'') {
      const Location start = Here();
      value.kind = Kind::kString;
      value.text =
          Take("'''") ? std::string(Trimmed(ReadUntil("'''", start, "this string"))) : ReadQuoted();
    } else {
      ReadBare(value);
    }
  }

  std::string ReadQuoted() {
    const Location start = Here();
    const char quote = Next();
    std::string text;
    while (Peek() != quote) {
      if (AtEnd() || Peek() == '\n')
        Refuse(start, "this string is never closed", "add the closing quote");
      text += Take("\\") ? ReadEscape() : Next();
    }
    Next();
    return text;
  }

  // No key or value that ppc reads has a character beyond ASCII, so those all become "?".
  char ReadEscape() {
    constexpr std::string_view kEscapes = "\"'\\/bfnrt";
    if (const size_t known = kEscapes.find(Peek()); known != std::string_view::npos) {
      Next();
      return "\"'\\/\b\f\n\r\t"[known];
    }
    unsigned point = 0;
    const char* digits = text_.data() + at_ + 1;
    if (Peek() != 'u' || at_ + 5 > text_.size() ||
        std::from_chars(digits, digits + 4, point, 16).ptr != digits + 4)
      Fail("this is not an escape that JSON has", "write a backslash as \\\\");
    at_ += 5;
    return point < 0x80 ? static_cast<char>(point) : '?';
  }

  // A number, true, false or null ends at a comma, bracket or comment. Anything else is a string
  // that runs to the end of the line.
  void ReadBare(Value& value) {
    if (AtEnd() || std::string_view(",:]}").find(Peek()) != std::string_view::npos)
      Fail(fmt::format("{} has no value", value.where.label), "give it one, or remove it");
    const size_t start = at_;
    while (!AtEnd() && std::string_view("\n,]}").find(Peek()) == std::string_view::npos &&
           !SeesComment())
      Next();
    value.text = Trimmed(std::string_view(text_).substr(start, at_ - start));
    value.kind = value.text == "null"                            ? Kind::kNull
                 : value.text == "true" || value.text == "false" ? Kind::kBool
                 : IsNumber(value.text)                          ? Kind::kNumber
                                                                 : Kind::kString;
    if (value.kind != Kind::kString) return;
    while (!AtEnd() && Peek() != '\n') Next();
    value.text = Trimmed(std::string_view(text_).substr(start, at_ - start));
    value.bare = true;
  }

  std::string text_;
  std::string file_;
  size_t at_ = 0;
  size_t line_start_ = 0;
  int line_ = 1;
};

[[noreturn]] void RefuseType(const Value& value, std::string_view wanted) {
  const std::string found = value.kind == Kind::kArray    ? "a list"
                            : value.kind == Kind::kObject ? "an object"
                            : value.kind == Kind::kString ? "the text " + Quoted(value.text)
                                                          : Quoted(value.text);
  const bool quoted = value.kind == Kind::kString &&
                      (IsNumber(value.text) || value.text == "true" || value.text == "false");
  Refuse(value.where, fmt::format("{} is {}, but must be {}", value.where.label, found, wanted),
         value.bare ? "fill in the placeholder, or write the value as JSON does"
         : quoted   ? "write the value without quotes"
                    : "correct the value; to leave it unset, write \"auto\"");
}

}  // namespace

const Value* Value::Find(std::string_view path) const {
  if (kind != Kind::kObject) RefuseType(*this, "an object");
  const size_t dot = path.find('.');
  const auto member = std::ranges::find(members, path.substr(0, dot), &Value::key);
  if (member == members.end() || member->kind == Kind::kNull || member->text == "auto")
    return nullptr;
  return dot == std::string_view::npos ? &*member : member->Find(path.substr(dot + 1));
}

std::optional<int64_t> Value::Integer(std::string_view path, int64_t least) const {
  const Value* value = Find(path);
  if (value == nullptr) return std::nullopt;
  double number = -1;
  std::from_chars(value->text.data(), value->text.data() + value->text.size(), number);
  if (value->kind != Kind::kNumber || number != std::floor(number) ||
      number < static_cast<double>(least) || number > kLargestSize)
    RefuseType(*value, fmt::format("a whole number from {} to {}", least, Grouped(kLargestSize)));
  return static_cast<int64_t>(number);
}

std::optional<bool> Value::Boolean(std::string_view path) const {
  const Value* value = Find(path);
  if (value == nullptr) return std::nullopt;
  if (value->kind == Kind::kNumber && (value->text == "0" || value->text == "1"))
    return value->text == "1";
  if (value->kind != Kind::kBool) RefuseType(*value, "true or false");
  return value->text == "true";
}

std::optional<std::string> Value::String(std::string_view path) const {
  const Value* value = Find(path);
  if (value == nullptr) return std::nullopt;
  if (value->kind != Kind::kString) RefuseType(*value, "a string");
  return value->text;
}

Value ReadHjson(const std::string& path) { return Parser(ReadText(path), path).Run(); }

Value ParseHjson(std::string text, const std::string& name) {
  return Parser(std::move(text), name).Run();
}

}  // namespace ppc::importer
