// Follows a script's tree. Its flow is in shell_script.cc, assignments in shell_assignments.cc,
// builtins in shell_builtins.cc, what starts other code in shell_launchers.cc, the variables which
// that code gets in shell_environment.cc, and the files in shell_files.cc.
#pragma once

#include <deque>

#include "frontends/shell_slurm.h"
#include "frontends/shell_words.h"

namespace ppc::importer::shell {

bool IsScript(const std::string& path);

class Reader {
 public:
  Reader(const std::map<std::string, std::string>& given, ShellScript& script);

  void Read(const std::string& text, const std::string& file);

 private:
  using Saved = std::map<std::string, std::shared_ptr<const Variable>>;
  struct Loop {
    Paths broken;
    Paths continued;
  };
  // Of a function, or of a file that is sourced.
  struct Frame {
    Paths returned;
    std::optional<Truth> status;
    Saved locals;
    bool is_function = false;
  };
  struct Code {
    ShellText text;
    std::string file;  // from whose folder the files that it names are looked for
  };
  // What a subshell cannot change outside itself.
  struct Scope {
    // Each definition that may hold, with its condition.
    std::map<std::string, std::vector<std::pair<const Command*, int>>> functions;
    int unread_code = 0;  // the doubt from code that may have defined any function
    std::set<std::string> exported;
    std::set<std::string> maybe_exported;  // those of them that only an undecided branch exports
    std::set<std::string> integers;
    std::set<std::string> constants;
    bool exports_all = false;
    std::vector<Loop> loops;
    std::vector<Frame> frames;
    ShellWords launcher;  // such as `srun -N 2`, around a `bash -c`
    bool is_top = true;
  };

  Truth Run(std::span<const Command> commands);
  Truth Run(const Command& command);
  Truth RunInto(const Command& command, ShellText& output);
  Truth RunCompound(const Command& command);
  void Define(const Command& function);
  Truth Call(const std::string& name, std::span<const ShellText> arguments);
  // Follows a path that is taken under an undecided condition, and leaves it in `ends`.
  Truth RunMaybe(int condition, Paths& ends, const std::function<Truth()>& body);
  bool GivesDefault(Truth test, std::span<const Command> body);
  Truth RunIf(const Command& command);
  Truth RunCase(const Command& command);
  void RunWhile(const Command& command);
  void RunFor(const Command& command);
  void RunRound(const Commands& body);
  void RunUnknownRounds(int condition, const std::function<void()>& round);
  Truth RunPipeline(const Command& command);
  Truth InSubshell(const std::function<Truth()>& body);
  Truth InFrame(const Commands& body, std::optional<std::span<const ShellText>> arguments,
                bool is_function = true);
  ShellText OutputOf(const Commands& commands);

  Truth RunSimple(const Command& command);
  std::optional<Truth> RunBuiltin(const std::string& name, std::span<const ShellText> operands,
                                  const std::optional<ShellText>& input);
  void Assign(const Assignment& assignment);
  void AssignScalar(const Assignment& assignment);
  void AssignItems(const Assignment& assignment);
  void Declare(const Command& command);
  void Export(const std::string& name, bool is_bare);
  void Save(const std::string& name, Saved& saved);
  void Restore(const Saved& saved);
  void SetArguments(std::span<const ShellText> arguments);
  void Set(std::span<const ShellText> operands);
  Truth Shift(std::span<const ShellText> operands);
  Truth ReadInto(const std::string& builtin, std::span<const ShellText> operands);
  void Jump(const std::string& builtin, std::span<const ShellText> operands);
  void Print(ShellText text);
  void Echo(std::span<const ShellText> operands);
  void PrintOutputOf(const ShellWords& words, const std::optional<ShellText>& input);
  std::optional<ShellText> InputOf(const Command& command);

  Truth Launch(const ShellWords& words, const std::optional<ShellText>& input);
  bool IsScriptWithoutExtension(const ShellText& word, bool is_first);
  void DoubtUnreadFunction(const ShellText& command, bool gets_training);
  bool RunScript(std::span<const ShellText> words, size_t at);
  void KeepDirectives(std::vector<ShellWords> directives, size_t first_command);
  Truth RunChild(std::span<const ShellText> launcher, const ShellText& code,
                 std::span<const ShellText> arguments, bool is_submitted);
  void PassEnvironment(std::span<const ShellText> launcher);
  void SetSlurmVariables();
  Truth Source(std::span<const ShellText> operands);
  Truth Evaluate(const ShellText& code);
  void NoteUnread(const std::string& label, bool sets_up_tools, Doubt why);
  ShellText TextOf(const std::string& text, const std::string& file);
  const Commands& Keep(const ShellText& code);

  ShellText FromFolder(const ShellText& path) const;
  void ChangeFolder(std::span<const ShellText> operands);
  void Write(const ShellText& path, ShellText text, bool appends);
  ShellText UnknownText(const ShellText& path);
  // Nothing if the script has left the file alone.
  std::optional<ShellText> WrittenTo(const ShellText& path);
  void NoteChangedFiles(const ShellWords& words, const std::optional<ShellText>& input);
  void NoteDeepSpeedConfig(const ShellWords& words);
  std::optional<std::string> FindFile(const ShellText& written);
  std::optional<Code> FindCode(const ShellText& path);
  std::string HowToSupply(const ShellText& path);

  ShellScript& script_;
  ShellDoubts& doubts_;
  Variables variables_;
  Expander expander_;
  Scope scope_;
  int condition_ = 0;  // the doubt of whether the present path is taken
  int depth_ = 0;
  bool calls_by_doubt_ = false;
  size_t jumps_ = 0;                        // how many `exit`, `return` and the like were met
  ShellText* output_ = nullptr;             // of the $(...) that is being followed
  const ShellText* sure_output_ = nullptr;  // It is written if, and only if, its command runs.
  std::optional<ShellText> piped_;          // for the next command of a pipeline
  bool names_config_ = false;               // A command has had --deepspeed_config.
  std::optional<std::vector<ShellWords>> submitted_;  // the #SBATCH lines of a submitted training
  std::deque<Commands> trees_;                        // Functions point into them.
  std::vector<std::string> open_files_;
  std::set<std::string> copied_;    // the variables that went into another
  std::set<std::string> replaced_;  // the given variables that the script has assigned anew
};

}  // namespace ppc::importer::shell
