// The options of sbatch and srun, and the variables that Slurm makes of them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "frontends/shell_text.h"

namespace ppc::importer {

struct SlurmOption {
  std::string name;  // the long one, without dashes; "" for a word in doubt
  ShellText written;
  ShellText value;
};

bool IsSlurmCommand(const ShellText& word);
// Reads from `at` up to the program, where it leaves `at`.
std::vector<SlurmOption> ReadSlurmOptions(const ShellWords& words, size_t& at);
// The words of the #SBATCH lines. Slurm reads none after the first command.
std::vector<ShellWords> ReadSlurmDirectives(const ShellText& script);
// The variables that the options determine. The last value of an option wins. Without a value, a
// variable is set, but to what only Slurm knows.
std::map<std::string, ShellText> SlurmVariables(const std::vector<SlurmOption>& options);
// As against those that only repeat an option, if it is given.
bool IsAlwaysSetBySlurm(std::string_view variable);

}  // namespace ppc::importer
