// The --flags of a launch script, with their values.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "frontends/facts.h"
#include "frontends/shell_script.h"

namespace ppc::importer {

// Names are without the leading dashes, and with `-` for `_`. A call that needs a flag whose value
// is not certain throws ppc::Error, and names all the variables that are missing. Slurm's options
// start with `sbatch-` or `srun-`.
class ScriptFlags {
 public:
  // `file_or_flags` is a path, unless it starts with a dash or has a space and a flag.
  ScriptFlags(const std::string& file_or_flags,
              const std::map<std::string, std::string>& variables);
  // Flags that were not read from a script, such as those in a log.
  struct Listed {
    std::string name;  // with or without its dashes
    std::vector<std::string> values;
    int line = 0;
  };
  ScriptFlags(std::string file, const std::vector<Listed>& flags);

  bool Has(const std::string& name);
  std::optional<std::string> Text(const std::string& name);
  std::optional<int64_t> Integer(const std::string& name, int64_t least = 1);
  // All the words up to the next flag. Empty if the flag is absent, or has none.
  std::vector<std::string> Values(const std::string& name);
  // The training script's file name, such as pretrain_gpt.py, or "".
  const std::string& Program() const { return program_; }
  const ShellScript& shell() const { return script_; }
  // The flag's place, or the file's if it is absent.
  Location Where(const std::string& name) const;

  // An option stands in for this flag, so its variables are not asked for with those of others.
  void Spare(const std::string& name);
  // The flags that no call above asked for.
  std::vector<std::string> Unread() const;
  // Lists what was assumed of the script, and what it left unread.
  void ListDoubts(Importer& importer) const;

 private:
  struct Flag {
    ShellText name;
    ShellWords values;
    int command = 0;
    std::set<int> commands;             // all that have it
    std::optional<ShellChar> conflict;  // where another command gives it another value
    bool read = false;
    size_t needed = 0;    // how many of its values
    bool spared = false;  // The import goes on without it.
  };
  // A word in doubt that may hold further flags.
  struct Stray {
    ShellText word;
    std::string after;  // the flag whose first value it may be instead
  };
  struct Training {
    ShellChar at;
    int condition = 0;
  };

  void FindCommands(const std::string& text);
  void AddCommand(const ShellWords& words, int command);
  void AddSlurmOptions(const ShellWords& words, size_t& at, const std::string& prefix, int command);
  void AddFlag(const std::string& name, Flag flag);
  void AddIfStray(const ShellText& word, const std::string& after);

  // In script_doubts.cc.
  const Flag* Certain(const std::string& name, size_t needed);
  void RequireOneCommand(const std::string& name, const Flag& flag) const;
  bool IsValue(const Stray& stray) const;
  void RequireNoHiddenFlags();
  [[noreturn]] void AskFor(const Location& where, const std::string& fault, int doubt) const;

  ShellScript script_;
  std::string program_;
  std::map<std::string, Flag> flags_;
  std::vector<Training> trainings_;  // command 1, 2 and so on; the others are of no program
  std::vector<Stray> strays_;
};

// Whether ScriptFlags has this name for an option of Slurm.
inline bool IsOfSlurm(const std::string& name) {
  return name.starts_with("sbatch-") || name.starts_with("srun-");
}

}  // namespace ppc::importer
