// The --flags of a launch script, with their values.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "frontends/facts.h"
#include "frontends/shell_text.h"

namespace ppc::importer {

// Names are without the leading dashes, and with `-` for `_`. A call that needs a flag whose value
// is not certain throws ppc::Error, and names the variable. Slurm's options start with `sbatch-`
// or `srun-`.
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
  // The flag's place, or the file's if it is absent.
  Location Where(const std::string& name) const;

  // The flags that no call above asked for.
  std::vector<std::string> Unread() const;
  // Lists what is left as a variable, and the defaults that were taken.
  void ListDoubts(Importer& importer) const;

 private:
  struct Flag {
    ShellText name;
    std::vector<ShellText> values;
    std::vector<ShellText> more;  // the words after the first value
    int command = 0;
    std::set<int> commands;    // all that have it
    int conflicting_line = 0;  // where another command gives it another value
    bool read = false;
    bool needed = false;
  };

  void AddCommand(const std::vector<ShellText>& words, int command);
  void AddFlag(const std::string& name, Flag flag);
  const Flag* Certain(const std::string& name);

  std::string file_;
  std::string program_;
  ShellScript script_;
  std::map<std::string, Flag> flags_;
  std::vector<int> training_lines_;  // of command 1, 2 and so on; 0 is for flags of no command
  std::vector<ShellText> strays_;    // words in doubt that may hold further flags
};

}  // namespace ppc::importer
