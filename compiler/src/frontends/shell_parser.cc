#include "frontends/shell_parser.h"

#include <fmt/format.h>

#include "ppc/schemas/text.h"

namespace ppc::importer::shell {
namespace {

using Kind = Command::Kind;

Command Wrapped(Kind kind, Command inner) {
  Command outer{.kind = kind, .at = inner.at};
  outer.body.push_back(std::move(inner));
  return outer;
}

}  // namespace

Commands Parse(const ShellText& text, const ShellScript& script) {
  return Parser(text, script).ReadAll();
}

void Parser::FailUnexpected() const {
  const std::string word = plain_.substr(at_, plain_.find_first_of(" \t\n", at_) - at_);
  Refuse(script_.Place(Here()),
         fmt::format("bash would not expect {} here",
                     word.empty() ? "the end of the line" : Quoted(word)),
         "check the script with `bash -n`, or give its flags in a file of their own");
}

Commands Parser::ReadAll() {
  Commands commands = ReadList();
  if (!AtEnd()) FailUnexpected();
  return commands;
}

Commands Parser::ReadList() {
  const auto ends = [&] {
    return AtEnd() || Sees(")") || Sees(";;") || Sees(";&") ||
           std::ranges::any_of(
               std::initializer_list{"then", "elif", "else", "fi", "do", "done", "esac", "}"},
               [&](const char* word) { return SeesKeyword(word); });
  };
  Commands list;
  for (auto link = Command::Link::kNone; SkipLines(), !ends();) {
    list.push_back(ReadPipeline());
    list.back().link = link;
    link = Take("&&")   ? Command::Link::kAnd
           : Take("||") ? Command::Link::kOr
                        : Command::Link::kNone;
    if (link != Command::Link::kNone || ends()) continue;
    if (Take("&")) {
      // All that `&&` and `||` join goes to the background.
      auto first = list.end() - 1;
      while (first->link != Command::Link::kNone) --first;
      Command job{.kind = Kind::kSubshell, .at = first->at};
      job.body.assign(std::make_move_iterator(first), std::make_move_iterator(list.end()));
      list.erase(first, list.end());
      list.push_back(std::move(job));
    } else if (!Take(";") && Peek() != '\n') {
      FailUnexpected();
    }
  }
  return list;
}

Commands Parser::ReadListUntil(std::string_view keyword, ShellChar start, std::string_view what) {
  Commands list = ReadList();
  RequireMore(start, what);
  if (!(keyword == ")" ? Take(keyword) : TakeKeyword(keyword))) FailUnexpected();
  return list;
}

Command Parser::ReadPipeline() {
  bool negated = false;
  for (;; SkipBlanks()) {
    if (TakeKeyword("!")) {
      negated = !negated;
    } else if (!TakeKeyword("time")) {
      break;
    }
  }
  Command command = ReadCommand();
  if (Sees("|") && !Sees("||")) command = Wrapped(Kind::kPipeline, std::move(command));
  while (!Sees("||") && (Take("|&") || Take("|"))) {
    SkipLines();
    command.body.push_back(ReadCommand());
  }
  command.negated = negated;
  return command;
}

Command Parser::ReadCommand() {
  const Level level(*this);
  Command command{.at = Here()};
  if (!ReadCompound(command)) ReadSimple(command);
  while (SkipBlanks(), ReadRedirection(command)) continue;
  return command;
}

bool Parser::ReadCompound(Command& command) {
  if (TakeKeyword("if")) {
    ReadIf(command);
  } else if (TakeKeyword("case")) {
    ReadCase(command);
  } else if (TakeKeyword("for") || TakeKeyword("select")) {
    ReadFor(command);
  } else if (const bool until = TakeKeyword("until"); until || TakeKeyword("while")) {
    command.kind = Kind::kWhile;
    Clause& clause = command.clauses.emplace_back();
    clause.test.push_back({.kind = Kind::kGroup, .negated = until, .body = ReadList()});
    clause.body = ReadLoopBody(command.at);
  } else if (TakeKeyword("{")) {
    command.kind = Kind::kGroup;
    command.body = ReadListUntil("}", command.at, "the `{`");
  } else if (TakeKeyword("[[")) {
    ReadTest(command);
  } else if (TakeKeyword("function")) {
    SkipBlanks();
    ReadFunction(command, PlainText(ReadWord()));
  } else if (SeesFormula() && Take("((")) {
    command.kind = Kind::kArithmetic;
    command.words.push_back(ReadFormula("))", command.at));
  } else if (Take("(")) {
    command.kind = Kind::kSubshell;
    command.body = ReadListUntil(")", command.at, "the `(`");
  } else {
    return false;
  }
  return true;
}

void Parser::ReadIf(Command& command) {
  command.kind = Kind::kIf;
  do {
    Clause& clause = command.clauses.emplace_back();
    clause.test = ReadListUntil("then", command.at, "the `if`");
    clause.body = ReadList();
  } while (TakeKeyword("elif"));
  if (TakeKeyword("else")) command.clauses.push_back({.body = ReadList()});
  ReadListUntil("fi", command.at, "the `if`");
}

void Parser::ReadCase(Command& command) {
  command.kind = Kind::kCase;
  SkipBlanks();
  command.words.push_back(ReadWord());
  SkipLines();
  if (!TakeKeyword("in")) FailUnexpected();
  while (SkipLines(), !TakeKeyword("esac")) {
    RequireMore(command.at, "the `case`");
    Clause& clause = command.clauses.emplace_back();
    Take("(");
    do {
      SkipBlanks();
      clause.patterns.push_back(ReadUntil(" \t\n;&|)", command.at, "the `case`"));
      SkipBlanks();
    } while (Take("|"));
    if (!Take(")")) FailUnexpected();
    clause.body = ReadList();
    clause.end = Take(";;&") ? ";;&" : Take(";&") ? ";&" : ";;";
    if (clause.end == ";;") Take(";;");
  }
}

void Parser::ReadFor(Command& command) {
  SkipBlanks();
  if (Take("((")) return ReadCountingFor(command);
  command.kind = Kind::kFor;
  command.name = TakeName();
  SkipLines();
  if (TakeKeyword("in")) {
    while (SkipBlanks(), !AtEnd() && !SeesAny(";\n")) command.words.push_back(ReadWord());
  } else {
    command.words.push_back({{.kind = Part::Kind::kVariable, .quoted = true, .name = "@"}});
  }
  command.body = ReadLoopBody(command.at);
}

// `for ((a; b; c))` is `((a)); while ((b))`, with `((c))` after each round.
void Parser::ReadCountingFor(Command& command) {
  const auto formula = [&](std::string_view end) {
    return Command{
        .kind = Kind::kArithmetic, .at = command.at, .words = {ReadFormula(end, command.at)}};
  };
  command.kind = Kind::kGroup;
  command.body.push_back(formula(";"));
  Command loop{.kind = Kind::kWhile, .at = command.at, .clauses = {{}}};
  Command test = formula(";");
  if (!Trimmed(PlainText(test.words[0])).empty() || test.words[0].size() > 1)
    loop.clauses[0].test.push_back(std::move(test));
  loop.step.push_back(formula("))"));
  loop.clauses[0].body = ReadLoopBody(command.at);
  command.body.push_back(std::move(loop));
}

Commands Parser::ReadLoopBody(ShellChar start) {
  SkipBlanks();
  Take(";");
  SkipLines();
  RequireMore(start, "the loop");
  if (TakeKeyword("{")) return ReadListUntil("}", start, "the loop");
  if (!TakeKeyword("do")) FailUnexpected();
  return ReadListUntil("done", start, "the loop");
}

void Parser::ReadTest(Command& command) {
  command.kind = Kind::kTest;
  while (SkipLines(), !TakeKeyword("]]")) {
    RequireMore(command.at, "the `[[`");
    const size_t start = at_;
    if (!command.words.empty() && PlainText(command.words.back()) == "=~") {
      command.words.push_back(ReadUntil(" \t\n)", command.at, "the `[[`"));
    } else if (Take("&&") || Take("||") || Take("(") || Take(")") || Take("<") || Take(">")) {
      command.words.push_back({{.text = Written(plain_.substr(start, at_ - start), command.at)}});
    } else {
      command.words.push_back(ReadWord());
    }
  }
}

void Parser::ReadFunction(Command& command, std::string name) {
  SkipBlanks();
  if (Take("(") && (SkipBlanks(), !Take(")"))) FailUnexpected();
  SkipLines();
  command = {.kind = Kind::kFunction, .at = command.at, .name = std::move(name)};
  command.body.push_back(ReadCommand());
}

void Parser::ReadSimple(Command& command) {
  const size_t start = at_;
  std::vector<Word>& words = command.words;
  while (SkipBlanks(), !AtEnd() && (!SeesAny("\n;&|()") || Sees("&>"))) {
    if (ReadRedirection(command)) continue;
    if ((words.empty() || command.kind == Kind::kDeclaration) && ReadAssignment(command)) continue;
    words.push_back(ReadWord(!words.empty() && PlainText(words.back()).ends_with("layout")));
    if (words.size() == 1 &&
        IsAmong(PlainText(words[0]), {"export", "local", "readonly", "declare", "typeset"}))
      command.kind = Kind::kDeclaration;
  }
  if (at_ == start) FailUnexpected();
  if (words.size() == 1 && Sees("(")) ReadFunction(command, PlainText(words[0]));
}

bool Parser::ReadRedirection(Command& command) {
  const size_t start = at_;
  while (SeesAny("0123456789")) Next();
  const bool of_output = at_ == start || plain_.substr(start, at_ - start) == "1";
  if ((!SeesAny("<>") && !Sees("&>")) || Sees("<(") || Sees(">(")) {
    at_ = start;
    return false;
  }
  std::string sign;
  const bool is_line = Take("<<<");
  const bool drops_tabs = !is_line && Take("<<-");
  const bool is_document = drops_tabs || (!is_line && Take("<<"));
  while (!is_document && SeesAny("<>&|")) sign += Next().c;
  SkipBlanks();
  const size_t target = at_;
  if (!is_document && Sees("--"))
    Refuse(script_.Place(Here()),
           "the shell would take this flag for the file of a `<` or `>` before it",
           "fill in the placeholder, such as <PATH>, that comes before the flag");
  Word word = ReadWord();
  if (is_line) {
    command.input_line = std::move(word);
  } else if (of_output && sign.find('>') != std::string::npos) {
    command.redirected = true;
    command.appends = sign.ends_with(">>");
    command.file = sign.ends_with('&') ? Word() : std::move(word);
  }
  if (!is_document) return true;
  command.input = pending_.emplace_back(std::make_shared<HereDocument>());
  command.input->drops_tabs = drops_tabs;
  command.input->end = plain_.substr(target, at_ - target);
  command.input->expands = std::erase_if(command.input->end, [](char c) {
                             return c == '"' || c == '\'' || c == '\\';
                           }) == 0;
  return true;
}

void Parser::ReadHereDocuments() {
  for (const auto& document : std::exchange(pending_, {})) {
    while (!AtEnd()) {
      while (document->drops_tabs && Take("\t")) continue;
      const size_t start = at_;
      while (!AtEnd() && Next().c != '\n') continue;
      if (Trimmed(std::string_view(plain_).substr(start, at_ - start)) == document->end) break;
      document->text.insert(document->text.end(), text_.begin() + start, text_.begin() + at_);
    }
  }
}

}  // namespace ppc::importer::shell
