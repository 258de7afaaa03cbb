// What a launch script would run, as far as that is known without running it.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "frontends/facts.h"
#include "frontends/shell_doubts.h"

namespace ppc::importer {

struct ShellCommand {
  ShellWords words;
  int condition = 0;  // the doubt of whether it runs
};

struct ShellScript {
  Location Place(ShellChar at, std::string label = {}) const {
    return {files[at.file], at.line, 1, std::move(label)};
  }

  std::vector<std::string> files;  // the script, and those that it reads
  std::vector<ShellCommand> commands;
  std::vector<ShellWords> directives;  // the words after each #SBATCH
  std::vector<ShellWords> unused;      // of each variable that went into no other
  std::optional<ShellChar> exit;       // where the script is sure to end early
  ShellDoubts doubts;
  std::set<std::string> defaulted;         // the variables that took the script's default
  std::set<std::string> assumed;           // what else was taken for granted
  std::map<std::string, Location> unread;  // by label, the code that could not be followed
  std::optional<Location> unread_script;   // one that it starts, and that was not found
  // What the script has written into the file of --deepspeed_config when the training starts.
  std::optional<ShellText> deepspeed_config;
};

// Follows a script as bash would, but runs nothing and ignores the environment. `given` variables
// keep their values whatever the script assigns. Throws ppc::Error.
ShellScript ReadShellScript(const std::string& text, const std::string& file,
                            const std::map<std::string, std::string>& given);

// Whether the text has a flag that only a training has, as against `pip install --upgrade`.
bool MentionsTraining(const ShellText& text);

}  // namespace ppc::importer
