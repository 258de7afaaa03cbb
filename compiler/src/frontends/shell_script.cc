// Follows the commands and assignments of a launch script. What would take running it (a command's
// output, the environment, a branch) is marked as in doubt.
#include <fmt/format.h>

#include "frontends/shell_text.h"
#include "frontends/shell_words.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

class ScriptReader {
 public:
  ScriptReader(std::string text, const std::string& file,
               const std::map<std::string, std::string>& given)
      : cursor_(std::move(text), file),
        variables_(cursor_, given, script_),
        words_(cursor_, variables_, script_) {}

  ShellScript Run() {
    while (!cursor_.AtEnd()) ReadCommand();
    variables_.ListUnused();
    return std::move(script_);
  }

 private:
  using Block = ShellVariables::Block;
  using Saved = ShellVariables::Saved;

  void ReadCommand() {
    std::vector<ShellText> words;
    Saved saved;
    bool empty = true;
    while (cursor_.SkipBlanks(), !cursor_.AtEnd() && !cursor_.SeesAny("\n;&|()")) {
      const std::string first = words.empty() ? "" : Spell(words[0]);
      if (cursor_.Peek() == '#') {
        ReadComment();
        continue;
      }
      empty = false;
      begun_ = true;
      if (cursor_.SeesAny("<>")) {
        ReadRedirection();
      } else if (!IsAmong(first, {"", "export", "local", "readonly", "declare", "typeset"}) ||
                 !ReadAssignment(words.empty() ? &saved : nullptr)) {
        variables_.Restore(saved);  // Assignments before a command are for its environment alone.
        AppendWords(words_.ReadWord(!words.empty() && Spell(words.back()).ends_with("layout")),
                    words);
        if (words.size() == 1 && FollowKeyword(Spell(words[0]))) words.clear();
        if (words.size() == 2 && first == "function") {
          variables_.ExpectFunctionBody();
          words.clear();
        }
      }
    }
    Finish(std::move(words));
    if (!empty) variables_.set_after_test(false);  // The command after && may be on a later line.
    ReadSeparator();
  }

  void ReadSeparator() {
    if (cursor_.Take("&&") || cursor_.Take("||")) {
      variables_.set_after_test(true);
    } else if (cursor_.Take("((")) {
      std::string formula;
      const int start_line = cursor_.line();
      for (int level = 2; level > 0; formula += cursor_.Next().c) {
        cursor_.RequireMore(start_line, "the `((`");
        level += cursor_.Peek() == '(' ? 1 : cursor_.Peek() == ')' ? -1 : 0;
      }
      for (const std::string& name : AssignedIn(formula, true))
        variables_.Distrust(name, "`((...))`");
      variables_.set_after_test(false);
    } else if (cursor_.Take("(")) {
      cursor_.SkipBlanks();
      if (cursor_.Take(")")) {
        variables_.ExpectFunctionBody();
      } else {
        variables_.Open(Block::kSubshell);
      }
    } else if (cursor_.Take(")")) {  // It may also end a pattern of `case`.
      if (variables_.InSubshell()) variables_.Close();
      variables_.set_after_test(false);
    } else if (cursor_.Next().c == '\n') {
      SkipHereDocument();
    }
  }

  bool FollowKeyword(const std::string& word) {
    if (IsAmong(word, {"if", "case", "for", "while", "until", "{"}))
      variables_.Open(Block::kBranch);
    if (IsAmong(word, {"fi", "esac", "done", "}"})) variables_.Close();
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
        variables_.Assign(
            variable,
            name == "unset"
                ? ShellText()
                : variables_.Unknown(variable, fmt::format("${} is set by `{}`", variable, name)));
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
      if (words.size() > 2 && Spell(words[1]) == "-v")
        variables_.Distrust(Spell(words[2]), "`printf`");
    } else if (name == "source" || name == ".") {
      script_.unfollowed.push_back({cursor_.line(), Quoted(name + text),
                                    "the file is not read, and may set any variable (--set)"});
    } else {
      for (const std::string& each : AssignedIn(text, name == "let"))
        variables_.Distrust(each, Quoted(name));
      if (unknown)
        script_.unfollowed.push_back(
            {cursor_.line(), Quoted(name),
             "what it runs is not known, and may set any variable (--set)"});
    }
  }

  // Slurm's directives are kept as the command `#SBATCH`. It reads none after the first command.
  void ReadComment() {
    const std::string comment = cursor_.TakeLine();
    if (begun_ || !(comment.starts_with("#SBATCH ") || comment.starts_with("#SBATCH\t"))) return;
    std::vector<ShellText>& words = script_.commands.emplace_back();
    AppendWords(SplitAtSpaces(cursor_.Literal(comment.substr(0, comment.find('#', 1)))), words);
    for (size_t i = 1; i < words.size(); ++i) {
      const std::string option = Spell(words[i]);
      std::string nodes;
      if (option.starts_with("--nodes=")) nodes = option.substr(8);
      if (option.starts_with("-N")) nodes = option.substr(2);
      if ((option == "--nodes" || option == "-N") && i + 1 < words.size())
        nodes = Spell(words[i + 1]);
      if (nodes.empty()) continue;
      for (const char* name : {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"})
        variables_.Assign(name, cursor_.Literal(nodes));
    }
  }

  void ReadRedirection() {
    const bool here_document = !cursor_.Take("<<<") && (cursor_.Take("<<-") || cursor_.Take("<<"));
    while (cursor_.SeesAny("<>&")) cursor_.Next();
    cursor_.SkipBlanks();
    const std::string target = Spell(words_.ReadWord(false));
    if (here_document) here_document_end_ = target;
  }

  void SkipHereDocument() {
    while (!here_document_end_.empty() && !cursor_.AtEnd()) {
      if (Trimmed(cursor_.TakeLine()) == here_document_end_) here_document_end_.clear();
      cursor_.Next();
    }
  }

  // `saved`, if given, keeps the value that is replaced.
  bool ReadAssignment(Saved* saved) {
    const size_t start = cursor_.offset();
    const std::string name = cursor_.TakeName();
    const bool appends = cursor_.Take("+=");
    if (name.empty() || (!appends && !cursor_.Take("="))) {
      if (!name.empty() && cursor_.Peek() == '[')
        variables_.Distrust(name, "an assignment to one element");
      cursor_.BackTo(start);
      return false;
    }
    if (saved != nullptr) {
      const ShellText* old = variables_.Find(name);
      saved->try_emplace(name, old == nullptr ? std::optional<ShellText>() : *old);
    }
    const ShellText value = cursor_.Take("(") ? ReadArray() : words_.ReadWord(false);
    const ShellText* before = appends ? variables_.Find(name) : nullptr;
    ShellText whole = before == nullptr ? ShellText() : *before;
    variables_.Append(whole, value);
    variables_.Assign(name, std::move(whole));
    return true;
  }

  ShellText ReadArray() {
    const int start_line = cursor_.line();
    ShellText text;
    while (cursor_.SkipBlanks(), !cursor_.Take(")")) {
      cursor_.RequireMore(start_line, "the `(`");
      text.push_back({.c = ' ', .splits = true, .line = cursor_.line()});
      if (cursor_.Peek() == '#') {
        cursor_.TakeLine();
      } else if (cursor_.SeesAny("\n;&|(<>")) {
        cursor_.Next();
      } else {
        variables_.Append(text, words_.ReadWord(false));
      }
    }
    return text;
  }

  ShellScript script_;
  ShellCursor cursor_;
  ShellVariables variables_;
  ShellWords words_;
  bool begun_ = false;  // a command has been read
  std::string here_document_end_;
};

}  // namespace

ShellScript ReadShellScript(std::string text, const std::string& file,
                            const std::map<std::string, std::string>& given) {
  return ScriptReader(std::move(text), file, given).Run();
}

}  // namespace ppc::importer
