// The parser's characters, words and assignments.
#include <fmt/format.h>

#include "frontends/shell_parser.h"

namespace ppc::importer::shell {
namespace {

void AddText(Word& word, ShellChar each, bool quoted) {
  if (word.empty() || word.back().kind != Part::Kind::kText || word.back().quoted != quoted)
    word.push_back({.quoted = quoted, .at = each});
  word.back().text.push_back(each);
}

}  // namespace

std::string PlainText(const Word& word) {
  return word.size() == 1 && !word[0].quoted ? Spell(word[0].text) : "";
}

Word ParseHereDocument(const ShellText& text, const ShellScript& script) {
  return Parser(text, script).ReadAllAsQuoted();
}

Parser::Parser(const ShellText& text, const ShellScript& script, int depth)
    : text_(text), script_(script), depth_(depth) {
  for (const ShellChar& each : text) plain_ += each.opaque || each.c == '\0' ? '\1' : each.c;
}

Parser::Level::Level(Parser& parser) : parser_(parser) {
  constexpr int kDeepest = 60;
  if (++parser.depth_ <= kDeepest) return;
  Refuse(parser.script_.Place(parser.Here()),
         fmt::format("the script is nested more than {} deep", kDeepest), "simplify this line");
}

bool Parser::SeesKeyword(std::string_view word) const {
  const size_t end = at_ + word.size();
  return Sees(word) && (end == plain_.size() ||
                        std::string_view(" \t\n;&|()<>").find(plain_[end]) != std::string::npos);
}

ShellChar Parser::Here() const {
  return text_.empty() ? ShellChar() : text_[std::min(at_, text_.size() - 1)];
}

ShellChar Parser::Next() {
  const ShellChar next = Here();
  at_ += AtEnd() ? 0 : 1;
  return next;
}

bool Parser::Take(std::string_view text) {
  if (!Sees(text)) return false;
  at_ += text.size();
  return true;
}

std::string Parser::TakeName() {
  std::string name;
  while (IsNameChar(Peek())) name += Next().c;
  return name;
}

// Spaces after the backslash are a slip that editors hide, and are forgiven.
bool Parser::TakeContinuation() {
  if (Peek() != '\\') return false;
  const size_t end = plain_.find_first_not_of(" \t", at_ + 1);
  if (end != std::string::npos && plain_[end] != '\n') return false;
  at_ = end == std::string::npos ? plain_.size() : end + 1;
  return true;
}

void Parser::SkipBlanks() {
  while (Take(" ") || Take("\t") || TakeContinuation()) continue;
  if (Peek() == '#') at_ = std::min(plain_.find('\n', at_), plain_.size());
}

void Parser::SkipLines() {
  while (SkipBlanks(), Take("\n")) ReadHereDocuments();
}

void Parser::RequireMore(ShellChar start, std::string_view what) const {
  if (!AtEnd()) return;
  Refuse(script_.Place(start), fmt::format("{} on this line is never closed", what),
         "close it, or copy the script again if it is cut short");
}

// The `[index]` of `[index]=value`, or nothing.
Word Parser::ReadIndexBeforeEquals() {
  if (Peek() != '[') return {};
  const size_t close = plain_.find_first_of("=\n", at_);
  if (close == std::string::npos || plain_[close] != '=' ||
      plain_[close - (plain_[close - 1] == '+' ? 2 : 1)] != ']')
    return {};
  Word index = ReadUntil("]", Next(), "the `[`");
  Next();
  return index;
}

bool Parser::ReadAssignment(Command& command) {
  const size_t start = at_;
  Assignment assignment{.name = TakeName()};
  Word index = IsName(assignment.name) ? ReadIndexBeforeEquals() : Word();
  assignment.appends = Take("+=");
  if (!IsName(assignment.name) || (!assignment.appends && !Take("="))) {
    at_ = start;
    return false;
  }
  assignment.is_array = Take("(");
  if (!assignment.is_array) {
    const bool is_empty = AtEnd() || SeesAny(" \t\n;&|()<>");
    assignment.elements.push_back({std::move(index), is_empty ? Word() : ReadWord()});
  }
  while (assignment.is_array && (SkipLines(), !Take(")"))) {
    RequireMore(text_[start], "the `(`");
    Word key = ReadIndexBeforeEquals();
    if (!key.empty() && Take("=") && SeesAny(" \t\n)")) {
      assignment.elements.push_back({std::move(key), {}});
    } else {
      assignment.elements.push_back({std::move(key), ReadWord()});
    }
  }
  command.assignments.push_back(std::move(assignment));
  return true;
}

Word Parser::ReadWord(bool is_layout) {
  Word word;
  const size_t start = at_;
  if (Take("<(") || Take(">(")) {  // It stands for a file's name.
    ReadListUntil(")", text_[start], "the `(`");
    return {{.text = Written("/dev/fd/63", text_[start])}};
  }
  for (int open = 0; !AtEnd();) {
    if (Peek() == '(' && at_ > start &&
        std::string_view("?*+@!").find(plain_[at_ - 1]) != std::string::npos) {
      ++open;  // an extended pattern
    } else if (open > 0 && !SeesAny("\n")) {
      open -= Peek() == ')' ? 1 : 0;
    } else if (SeesAny(is_layout ? " \t\n;" : " \t\n;&|()<>")) {
      break;
    }
    is_layout |= Peek() == '=' && std::string_view(plain_).substr(0, at_).ends_with("-layout");
    ReadPiece(word, false);
  }
  if (at_ == start) FailUnexpected();
  return word;
}

// Up to one of `ends` that is outside quotes and round brackets.
Word Parser::ReadUntil(std::string_view ends, ShellChar start, std::string_view what) {
  Word word;
  for (int open = 0; !SeesAny(ends) || (open > 0 && !SeesAny("}]\n")); ReadPiece(word, false)) {
    RequireMore(start, what);
    open += Peek() == '(' ? 1 : Peek() == ')' ? -1 : 0;
  }
  return word;
}

// `((` may also open two subshells, whose brackets then close apart.
bool Parser::SeesFormula() const {
  if (!Sees("((")) return false;
  size_t at = at_ + 2;
  for (int open = 1; open > 0 && at < plain_.size(); ++at)
    open += plain_[at] == '(' ? 1 : plain_[at] == ')' ? -1 : 0;
  return at >= plain_.size() || plain_[at] == ')';
}

Word Parser::ReadFormula(std::string_view end, ShellChar start) {
  Word formula;
  for (int open = 0; open > 0 || !Take(end); ReadPiece(formula, false)) {
    RequireMore(start, "the formula");
    open += Peek() == '(' ? 1 : Peek() == ')' ? -1 : 0;
  }
  return formula;
}

Word Parser::ReadAllAsQuoted() {
  Word word;
  while (!AtEnd()) ReadPiece(word, true);
  return word;
}

void Parser::ReadPiece(Word& word, bool quoted) {
  const ShellChar start = Here();
  if (TakeContinuation()) return;
  if (!quoted && Take("$'")) return ReadEscapedString(word);
  if (!quoted && (Take("$\"") || SeesAny("\"'"))) {
    const bool single = plain_[at_ - (at_ > 0 && start.c == '$' ? 1 : 0)] == '\'';
    if (start.c != '$') Next();
    const std::string_view quote = single ? "'" : "\"";
    if (Sees(quote)) word.push_back({.quoted = true, .at = start});
    while (!Take(quote)) {
      RequireMore(start, "the quote");
      single ? AddText(word, Next(), true) : ReadPiece(word, true);
    }
  } else if (SeesAny("$`")) {
    word.push_back(ReadExpansion());
    word.back().quoted = quoted;
  } else if (Take("\\")) {
    if (quoted && !SeesAny("$`\"\\")) AddText(word, start, true);
    AddText(word, Next(), true);
  } else {
    AddText(word, Next(), quoted);
  }
}

void Parser::ReadEscapedString(Word& word) {
  const ShellChar start = Here();
  word.push_back({.quoted = true, .at = start});
  while (!Take("'")) {
    RequireMore(start, "the quote");
    const bool escaped = Take("\\");
    ShellChar each = Next();
    if (escaped) each.c = each.c == 'n' ? '\n' : each.c == 't' ? '\t' : each.c;
    AddText(word, each, true);
  }
}

Part Parser::ReadExpansion() {
  const Level level(*this);
  Part part{.kind = Part::Kind::kVariable, .at = Next()};
  if (part.at.c == '`') {
    ReadBackquotes(part);
  } else if (const bool is_new = SeesFormula() && Take("(("); is_new || Take("[")) {
    part.kind = Part::Kind::kArithmetic;
    part.operand = ReadFormula(is_new ? "))" : "]", part.at);
  } else if (Take("(")) {
    part.kind = Part::Kind::kOutput;
    part.commands = ReadListUntil(")", part.at, "the command substitution");
  } else if (Take("{")) {
    ReadBraces(part);
  } else {
    part.name = SeesAny("0123456789@*#?!$-") ? std::string(1, Next().c) : TakeName();
    if (part.name.empty()) return {.at = part.at, .text = {part.at}};
  }
  return part;
}

void Parser::ReadBraces(Part& part) {
  const auto until = [&](std::string_view ends) { return ReadUntil(ends, part.at, "the `${`"); };
  if (SeesAny("#!") && !Sees("#}") && !Sees("!}")) part.prefix = Next().c;
  part.name = SeesAny("@*#?!$-") ? std::string(1, Next().c) : TakeName();
  if (Take("[")) {
    part.index = until("]");
    Next();
  }
  if (Take("}")) return;
  part.operation = "other";
  for (const char* each : {":-", ":=", ":?", ":+", "-", "=", "?", "+", "##", "#", "%%", "%", "//",
                           "/#", "/%", "/", "^^", ",,", ":"}) {
    if (!Take(each)) continue;
    part.operation = each;
    break;
  }
  part.operand = until(part.operation[0] == '/' ? "/}" : part.operation == ":" ? ":}" : "}");
  if (Next().c == '}') return;
  part.second = until("}");
  Next();
}

void Parser::ReadBackquotes(Part& part) {
  ShellText inner;
  while (!Take("`")) {
    RequireMore(part.at, "the command substitution");
    if (Sees("\\`") || Sees("\\\\") || Sees("\\$")) Next();
    inner.push_back(Next());
  }
  part.kind = Part::Kind::kOutput;
  part.commands = Parser(inner, script_, depth_).ReadAll();
}

}  // namespace ppc::importer::shell
