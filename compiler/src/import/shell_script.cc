// Follows assignments, arrays, quotes, defaults and arithmetic through a launch script. What would
// take running it (a command's output, the environment, a branch) is marked as in doubt.
#include <fmt/format.h>

#include <set>

#include "import/facts.h"
#include "import/shell_text.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

bool IsNameChar(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }
bool IsSpace(char c) { return c == ' ' || c == '\t' || c == '\n'; }
bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

void AppendWords(const ShellText& text, std::vector<ShellText>& words) {
  bool in_word = false;
  for (const ShellChar& each : text) {
    if (!each.splits && !in_word) words.emplace_back();
    in_word = !each.splits;
    if (in_word) words.back().push_back(each);
  }
}

ShellText SplitAtSpaces(ShellText text) {
  for (ShellChar& each : text) each.splits = IsSpace(each.c);
  return text;
}

// The names that arithmetic, or else shell code, may assign to.
std::vector<std::string> AssignedIn(std::string_view text, bool arithmetic) {
  std::vector<std::string> names;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t start = at;
    while (at < text.size() && IsNameChar(text[at])) ++at;
    if (at == start) continue;
    const std::string_view before = Trimmed(text.substr(0, start));
    const std::string_view after = Trimmed(text.substr(at));
    const std::string_view rest =
        after.substr(std::min(after.size(), after.find_first_not_of("+-*/%&|^<>")));
    const bool steps = before.ends_with("++") || before.ends_with("--") ||
                       after.starts_with("++") || after.starts_with("--");
    if ((arithmetic && steps) || after.starts_with('[') ||
        (rest.starts_with('=') && !rest.starts_with("==")))
      names.emplace_back(text.substr(start, at - start));
  }
  return names;
}

class ScriptReader {
 public:
  ScriptReader(std::string text, const std::string& file,
               const std::map<std::string, std::string>& given)
      : text_(std::move(text)), file_(file), given_(given) {
    for (const auto& [name, value] : given) variables_[name] = Literal(value);
  }

  ShellScript Run() {
    while (!AtEnd()) ReadCommand();
    for (const auto& [name, value] : variables_) {
      if (!used_.contains(name)) AppendWords(SplitAtSpaces(value), script_.unused.emplace_back());
    }
    return std::move(script_);
  }

 private:
  enum class Block { kBranch, kSubshell, kFunction };
  using Saved = std::map<std::string, std::optional<ShellText>>;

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

  int AddDoubt(std::string variable, std::string reason) {
    script_.doubts.push_back({std::move(variable), std::move(reason)});
    return static_cast<int>(script_.doubts.size() - 1);
  }

  ShellText Unknown(const std::string& variable, std::string reason) {
    return Literal("$" + variable, AddDoubt(variable, std::move(reason)));
  }

  void Append(ShellText& text, const ShellText& more) {
    constexpr size_t kMostCopied = 8'000'000;
    copied_ += more.size();
    if (copied_ > kMostCopied) {
      Refuse({file_, line_, 1},
             fmt::format("the script's variables expand to more than {} characters",
                         Grouped(kMostCopied)),
             "put the flags in a file of their own");
    }
    text.insert(text.end(), more.begin(), more.end());
  }

  // Commands

  void ReadCommand() {
    std::vector<ShellText> words;
    Saved saved;
    bool empty = true;
    while (SkipBlanks(), !AtEnd() && !SeesAny("\n;&|()")) {
      const std::string first = words.empty() ? "" : Spell(words[0]);
      if (Peek() == '#') {
        ReadComment();
        continue;
      }
      empty = false;
      begun_ = true;
      if (SeesAny("<>")) {
        ReadRedirection();
      } else if (!IsAmong(first, {"", "export", "local", "readonly", "declare", "typeset"}) ||
                 !ReadAssignment(words.empty() ? &saved : nullptr)) {
        Restore(saved);  // Assignments before a command are for its environment alone.
        AppendWords(ReadWord(!words.empty() && Spell(words.back()).ends_with("layout")), words);
        if (words.size() == 1 && FollowKeyword(Spell(words[0]))) words.clear();
        if (words.size() == 2 && first == "function") {
          body_follows_ = true;
          words.clear();
        }
      }
    }
    Finish(std::move(words));
    if (!empty) after_test_ = false;  // The command after && may be on a later line.
    ReadSeparator();
  }

  void Restore(Saved& saved) {
    for (auto& [name, value] : saved) {
      if (value) {
        variables_[name] = std::move(*value);
      } else {
        variables_.erase(name);
      }
    }
    saved.clear();
  }

  void ReadSeparator() {
    if (Take("&&") || Take("||")) {
      after_test_ = true;
    } else if (Take("((")) {
      std::string formula;
      const int start_line = line_;
      for (int level = 2; level > 0; formula += Next().c) {
        RequireMore(start_line, "the `((`");
        level += Peek() == '(' ? 1 : Peek() == ')' ? -1 : 0;
      }
      for (const std::string& name : AssignedIn(formula, true)) Distrust(name, "`((...))`");
      after_test_ = false;
    } else if (Take("(")) {
      SkipBlanks();
      if (Take(")")) {
        body_follows_ = true;
      } else {
        Open(Block::kSubshell);
      }
    } else if (Take(")")) {  // It may also end a pattern of `case`.
      if (!blocks_.empty() && blocks_.back() == Block::kSubshell) Close();
      after_test_ = false;
    } else if (Next().c == '\n') {
      SkipHereDocument();
    }
  }

  void Open(Block block) {
    blocks_.push_back(body_follows_ && block != Block::kSubshell ? Block::kFunction : block);
    functions_ += blocks_.back() == Block::kFunction ? 1 : 0;
    body_follows_ = false;
  }

  void Close() {
    if (blocks_.empty()) return;
    functions_ -= blocks_.back() == Block::kFunction ? 1 : 0;
    blocks_.pop_back();
  }

  void SkipBlanks() {
    while (Take(" ") || Take("\t") || TakeContinuation()) continue;
  }

  bool FollowKeyword(const std::string& word) {
    if (IsAmong(word, {"if", "case", "for", "while", "until", "{"})) Open(Block::kBranch);
    if (IsAmong(word, {"fi", "esac", "done", "}"})) Close();
    return IsAmong(word, {"if", "while", "until", "then", "elif", "else", "do", "fi", "esac",
                          "done", "{", "}"});
  }

  void Finish(std::vector<ShellText> words) {
    if (words.empty()) return;
    const std::string name = Spell(words[0]);
    if (name == "unset" || name == "read" || name == "for") {
      for (size_t i = 1; i < (name == "for" ? std::min<size_t>(2, words.size()) : words.size());
           ++i) {
        const std::string variable = Spell(words[i]);
        Assign(variable, name == "unset" ? ShellText()
                                         : Unknown(variable, fmt::format("${} is set by `{}`",
                                                                         variable, name)));
      }
    }
    NoteHiddenAssignments(words);
    if (!IsAmong(name, {"echo", "printf", "for", "case", "[", "[[", "test"}))
      script_.commands.push_back(std::move(words));
  }

  void NoteHiddenAssignments(const std::vector<ShellText>& words) {
    const std::string name = Spell(words[0]);
    if (!IsAmong(name, {"source", ".", "let", "eval", "printf"})) return;
    std::string text;
    bool unknown = false;
    for (size_t i = 1; i < words.size(); ++i) {
      text += " " + Spell(words[i]);
      unknown |= i == 1 && DoubtOf(words[i]) != 0;
    }
    if (name == "printf") {
      if (words.size() > 2 && Spell(words[1]) == "-v") Distrust(Spell(words[2]), "`printf`");
    } else if (name == "source" || name == ".") {
      script_.unfollowed.push_back(
          {line_, Quoted(name + text), "the file is not read, and may set any variable (--set)"});
    } else {
      for (const std::string& each : AssignedIn(text, name == "let")) Distrust(each, Quoted(name));
      if (unknown)
        script_.unfollowed.push_back(
            {line_, Quoted(name), "what it runs is not known, and may set any variable (--set)"});
    }
  }

  // Slurm's directives are kept as the command `#SBATCH`. It reads none after the first command.
  void ReadComment() {
    const std::string comment = TakeLine();
    if (begun_ || !(comment.starts_with("#SBATCH ") || comment.starts_with("#SBATCH\t"))) return;
    std::vector<ShellText>& words = script_.commands.emplace_back();
    AppendWords(SplitAtSpaces(Literal(comment.substr(0, comment.find('#', 1)))), words);
    for (size_t i = 1; i < words.size(); ++i) {
      const std::string option = Spell(words[i]);
      std::string nodes;
      if (option.starts_with("--nodes=")) nodes = option.substr(8);
      if (option.starts_with("-N")) nodes = option.substr(2);
      if ((option == "--nodes" || option == "-N") && i + 1 < words.size())
        nodes = Spell(words[i + 1]);
      if (nodes.empty()) continue;
      for (const char* name : {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"}) Assign(name, Literal(nodes));
    }
  }

  void ReadRedirection() {
    const bool here_document = !Take("<<<") && (Take("<<-") || Take("<<"));
    while (SeesAny("<>&")) Next();
    SkipBlanks();
    const std::string target = Spell(ReadWord(false));
    if (here_document) here_document_end_ = target;
  }

  void SkipHereDocument() {
    while (!here_document_end_.empty() && !AtEnd()) {
      if (Trimmed(TakeLine()) == here_document_end_) here_document_end_.clear();
      Next();
    }
  }

  // Variables

  // `saved`, if given, keeps the value that is replaced.
  bool ReadAssignment(Saved* saved) {
    const size_t start = at_;
    const std::string name = TakeName();
    const bool appends = Take("+=");
    if (name.empty() || (!appends && !Take("="))) {
      if (!name.empty() && Peek() == '[') Distrust(name, "an assignment to one element");
      at_ = start;
      return false;
    }
    if (saved != nullptr) {
      const auto old = variables_.find(name);
      saved->try_emplace(name, old == variables_.end() ? std::optional<ShellText>() : old->second);
    }
    const ShellText value = Take("(") ? ReadArray() : ReadWord(false);
    ShellText whole = appends ? variables_[name] : ShellText();
    Append(whole, value);
    Assign(name, std::move(whole));
    return true;
  }

  ShellText ReadArray() {
    const int start_line = line_;
    ShellText text;
    while (SkipBlanks(), !Take(")")) {
      RequireMore(start_line, "the `(`");
      text.push_back({.c = ' ', .splits = true, .line = line_});
      if (Peek() == '#') {
        TakeLine();
      } else if (SeesAny("\n;&|(<>")) {
        Next();
      } else {
        Append(text, ReadWord(false));
      }
    }
    return text;
  }

  // Keeps a variable's text, so that the flags in it are refused and not lost.
  void Distrust(const std::string& name, const std::string& cause) {
    ShellText value;
    if (variables_.contains(name)) Append(value, variables_[name]);
    if (value.empty()) value = Literal("$" + name);
    const int doubt =
        AddDoubt(name, fmt::format("${} is changed by {}, on line {}", name, cause, line_));
    for (ShellChar& each : value) each.doubt = doubt;
    Assign(name, std::move(value));
  }

  // Why an assignment here may not be the one that counts, or nothing.
  std::string WhyUncertain(const std::string& name) {
    if (functions_ > 0) set_in_function_.try_emplace(name, line_);
    if (const auto found = set_in_function_.find(name); found != set_in_function_.end())
      return fmt::format("${} is set in a function, on line {}", name, found->second);
    if (blocks_.empty() && !after_test_) return "";
    const bool in_subshell = !blocks_.empty() && blocks_.back() == Block::kSubshell;
    return fmt::format("${} is set {}, on line {}", name,
                       in_subshell ? "in a subshell" : "under a condition", line_);
  }

  // In a branch, what is added to a variable is in doubt, and so is what would be replaced.
  void Assign(const std::string& name, ShellText value) {
    if (given_.contains(name)) return;
    ShellText& old = variables_[name];
    if (functions_ == 0 && read_in_function_.erase(name) > 0)
      script_.unfollowed.push_back(
          {line_, "`$" + name + "`", "a function above is read with its earlier value (--set)"});
    if (const std::string why = WhyUncertain(name); !why.empty()) {
      const int doubt = AddDoubt(name, why);
      size_t kept = Spell(value).find(Spell(old));
      const size_t certain =
          kept != std::string::npos && Spell(old).find("--") != std::string::npos ? old.size() : 0;
      if (certain == 0 && !old.empty()) {
        value.push_back({.c = ' ', .splits = true, .line = line_});
        Append(value, old);
      }
      if (value.empty()) value = Literal("$" + name);
      for (size_t i = 0; i < value.size(); ++i) {
        if ((i < kept || i >= kept + certain) && value[i].doubt == 0) value[i].doubt = doubt;
      }
    }
    old = std::move(value);
    used_.erase(name);
  }

  ShellText ValueOf(const std::string& name) {
    used_.insert(name);
    const auto found = variables_.find(name);
    if (functions_ > 0 && found != variables_.end()) read_in_function_.insert(name);
    return found != variables_.end()
               ? found->second
               : Unknown(name, fmt::format("${} is not set in the script", name));
  }

  // Words

  // A layout string is often pasted without its quotes, so there `|` and brackets are plain.
  ShellText ReadWord(bool is_layout) {
    ShellText word;
    const size_t start = at_;
    while (!AtEnd() && !SeesAny(is_layout ? " \t\n;" : " \t\n;&|()<>")) {
      if (TakeContinuation()) continue;
      is_layout |=
          Peek() == '=' && std::string_view(text_).substr(start, at_ - start).ends_with("-layout");
      ReadPiece(word, false);
    }
    return word;
  }

  void ReadPiece(ShellText& text, bool quoted) {
    const int start_line = line_;
    if (TakeContinuation()) return;
    if (Peek() == '$' || Peek() == '`') {
      const ShellText value = ReadExpansion();
      Append(text, quoted ? value : SplitAtSpaces(value));
    } else if (!quoted && Take("'")) {
      for (; !Take("'"); text.push_back(Next())) RequireMore(start_line, "the quote");
    } else if (!quoted && Take("\"")) {
      for (; !Take("\""); ReadPiece(text, true)) RequireMore(start_line, "the quote");
    } else {
      Take("\\");
      text.push_back(Next());
    }
  }

  ShellText ReadExpansion() {
    constexpr int kDeepest = 50;
    if (++depth_ > kDeepest)
      Refuse({file_, line_, 1}, fmt::format("expansions are nested more than {} deep", kDeepest),
             "simplify this line");
    ShellText value = Take("$((")  ? ReadArithmetic()
                      : Take("${") ? ReadBraces()
                      : Take("$(") ? ReadCommandOutput('(', ')')
                      : Take("`")  ? ReadCommandOutput('\0', '`')
                                   : ReadPlainVariable();
    --depth_;
    return value;
  }

  ShellText ReadPlainVariable() {
    Next();
    if (SeesAny("0123456789@*#?!$")) return ValueOf(std::string(1, Next().c));
    const std::string name = TakeName();
    return name.empty() ? Literal("$") : ValueOf(name);
  }

  ShellText ReadCommandOutput(char open, char close) {
    const int start_line = line_;
    std::string command;
    for (int level = 1;; command += Next().c) {
      RequireMore(start_line, "the command substitution");
      level += Peek() == close ? -1 : Peek() == open ? 1 : 0;
      if (level == 0) break;
    }
    Next();
    if (Trimmed(command).starts_with('#')) return {};  // the idiom for a comment among flags
    return Literal("$(...)", AddDoubt("", fmt::format("it is the output of {}", Quoted(command))));
  }

  ShellText ReadBraces() {
    const int start_line = line_;
    const std::string name = SeesAny("@*") ? std::string(1, Next().c) : TakeName();
    if (!Take("[@]")) Take("[*]");
    if (Take("}")) return ValueOf(name);
    const bool if_empty = Take(":");
    const char operation = Peek();
    ShellText operand;
    for (Next(); !Take("}"); ReadPiece(operand, false)) RequireMore(start_line, "the `${`");
    if (operation == '?') return ValueOf(name);
    if (operation != '-' && operation != '=')
      return Unknown(
          name, fmt::format("ppc does not work out the `${{{}...}}` on line {}", name, start_line));
    if (variables_.contains(name) && !(if_empty && variables_[name].empty())) return ValueOf(name);
    if (!operand.empty()) script_.defaulted.push_back(name);
    if (operation == '=') Assign(name, operand);
    return operand;
  }

  ShellText ReadArithmetic() {
    const int start_line = line_;
    const size_t start = at_;
    ShellText formula;
    for (int level = 0; level > 0 || !Take("))");) {
      RequireMore(start_line, "the `$((`");
      level += Peek() == '(' ? 1 : Peek() == ')' ? -1 : 0;
      if (IsNameChar(Peek()) && !SeesAny("0123456789")) {
        Append(formula, Literal("("));
        Append(formula, ValueOf(TakeName()));
        Append(formula, Literal(")"));
      } else {
        ReadPiece(formula, false);
      }
    }
    for (const std::string& name : AssignedIn(text_.substr(start, at_ - start), true))
      Distrust(name, "`$((...))`");
    if (DoubtOf(formula) != 0) return Literal("$((...))", DoubtOf(formula));
    if (const auto value = EvaluateArithmetic(Spell(formula)))
      return Literal(std::to_string(*value));
    return Literal("$((...))", AddDoubt("", "ppc cannot work out " + Quoted(Spell(formula))));
  }

  std::string text_;
  const std::string& file_;
  const std::map<std::string, std::string>& given_;
  size_t at_ = 0;
  int line_ = 1;
  int depth_ = 0;
  size_t copied_ = 0;
  std::vector<Block> blocks_;  // those that are open
  int functions_ = 0;          // among them
  bool body_follows_ = false;  // the next block is that of a function
  bool begun_ = false;         // a command has been read
  bool after_test_ = false;    // this command follows && or ||
  std::string here_document_end_;
  std::map<std::string, ShellText> variables_;
  std::set<std::string> used_;
  std::map<std::string, int> set_in_function_;  // to the line; any later call may set it again
  std::set<std::string> read_in_function_;
  ShellScript script_;
};

}  // namespace

ShellScript ReadShellScript(std::string text, const std::string& file,
                            const std::map<std::string, std::string>& given) {
  return ScriptReader(std::move(text), file, given).Run();
}

}  // namespace ppc::importer
