#include "frontends/shell_words.h"

#include <fmt/format.h>

#include "ppc/schemas/text.h"

namespace ppc::importer {

ShellText ShellWords::ReadWord(bool is_layout) {
  ShellText word;
  const size_t start = cursor_.offset();
  while (!cursor_.AtEnd() && !cursor_.SeesAny(is_layout ? " \t\n;" : " \t\n;&|()<>")) {
    if (cursor_.TakeContinuation()) continue;
    is_layout |= cursor_.Peek() == '=' && cursor_.Since(start).ends_with("-layout");
    ReadPiece(word, false);
  }
  return word;
}

void ShellWords::ReadPiece(ShellText& text, bool quoted) {
  const int start_line = cursor_.line();
  if (cursor_.TakeContinuation()) return;
  if (cursor_.Peek() == '$' || cursor_.Peek() == '`') {
    const ShellText value = ReadExpansion();
    variables_.Append(text, quoted ? value : SplitAtSpaces(value));
  } else if (!quoted && cursor_.Take("'")) {
    for (; !cursor_.Take("'"); text.push_back(cursor_.Next()))
      cursor_.RequireMore(start_line, "the quote");
  } else if (!quoted && cursor_.Take("\"")) {
    for (; !cursor_.Take("\""); ReadPiece(text, true)) cursor_.RequireMore(start_line, "the quote");
  } else {
    cursor_.Take("\\");
    text.push_back(cursor_.Next());
  }
}

ShellText ShellWords::ReadExpansion() {
  constexpr int kDeepest = 50;
  if (++depth_ > kDeepest)
    Refuse(cursor_.place(), fmt::format("expansions are nested more than {} deep", kDeepest),
           "simplify this line");
  ShellText value = cursor_.Take("$((")  ? ReadArithmetic()
                    : cursor_.Take("${") ? ReadBraces()
                    : cursor_.Take("$(") ? ReadCommandOutput('(', ')')
                    : cursor_.Take("`")  ? ReadCommandOutput('\0', '`')
                                         : ReadPlainVariable();
  --depth_;
  return value;
}

ShellText ShellWords::ReadPlainVariable() {
  cursor_.Next();
  if (cursor_.SeesAny("0123456789@*#?!$"))
    return variables_.ValueOf(std::string(1, cursor_.Next().c));
  const std::string name = cursor_.TakeName();
  return name.empty() ? cursor_.Literal("$") : variables_.ValueOf(name);
}

ShellText ShellWords::ReadCommandOutput(char open, char close) {
  const int start_line = cursor_.line();
  std::string command;
  for (int level = 1;; command += cursor_.Next().c) {
    cursor_.RequireMore(start_line, "the command substitution");
    level += cursor_.Peek() == close ? -1 : cursor_.Peek() == open ? 1 : 0;
    if (level == 0) break;
  }
  cursor_.Next();
  if (Trimmed(command).starts_with('#')) return {};  // the idiom for a comment among flags
  return cursor_.Literal(
      "$(...)", variables_.AddDoubt("", fmt::format("it is the output of {}", Quoted(command))));
}

ShellText ShellWords::ReadBraces() {
  const int start_line = cursor_.line();
  const std::string name =
      cursor_.SeesAny("@*") ? std::string(1, cursor_.Next().c) : cursor_.TakeName();
  if (!cursor_.Take("[@]")) cursor_.Take("[*]");
  if (cursor_.Take("}")) return variables_.ValueOf(name);
  const bool if_empty = cursor_.Take(":");
  const char operation = cursor_.Peek();
  ShellText operand;
  for (cursor_.Next(); !cursor_.Take("}"); ReadPiece(operand, false))
    cursor_.RequireMore(start_line, "the `${`");
  if (operation == '?') return variables_.ValueOf(name);
  if (operation != '-' && operation != '=')
    return variables_.Unknown(
        name, fmt::format("ppc does not work out the `${{{}...}}` on line {}", name, start_line));
  const ShellText* value = variables_.Find(name);
  if (value != nullptr && !(if_empty && value->empty())) return variables_.ValueOf(name);
  if (!operand.empty()) script_.defaulted.push_back(name);
  if (operation == '=') variables_.Assign(name, operand);
  return operand;
}

ShellText ShellWords::ReadArithmetic() {
  const int start_line = cursor_.line();
  const size_t start = cursor_.offset();
  ShellText formula;
  for (int level = 0; level > 0 || !cursor_.Take("))");) {
    cursor_.RequireMore(start_line, "the `$((`");
    level += cursor_.Peek() == '(' ? 1 : cursor_.Peek() == ')' ? -1 : 0;
    if (IsNameChar(cursor_.Peek()) && !cursor_.SeesAny("0123456789")) {
      variables_.Append(formula, cursor_.Literal("("));
      variables_.Append(formula, variables_.ValueOf(cursor_.TakeName()));
      variables_.Append(formula, cursor_.Literal(")"));
    } else {
      ReadPiece(formula, false);
    }
  }
  for (const std::string& name : AssignedIn(cursor_.Since(start), true))
    variables_.Distrust(name, "`$((...))`");
  if (DoubtOf(formula) != 0) return cursor_.Literal("$((...))", DoubtOf(formula));
  if (const auto value = EvaluateArithmetic(Spell(formula)))
    return cursor_.Literal(std::to_string(*value));
  return cursor_.Literal("$((...))",
                         variables_.AddDoubt("", "ppc cannot work out " + Quoted(Spell(formula))));
}

}  // namespace ppc::importer
