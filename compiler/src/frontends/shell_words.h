// Expands the words of a script: their variables, defaults, arithmetic and substitutions.
#pragma once

#include <functional>
#include <set>

#include "frontends/shell_syntax.h"
#include "frontends/shell_variables.h"

namespace ppc::importer::shell {

class Expander {
 public:
  // `output_of` gives what some commands print.
  Expander(Variables& variables, ShellScript& script,
           std::function<ShellText(const Commands&)> output_of)
      : variables_(variables), script_(script), output_of_(std::move(output_of)) {}

  // As a command gets them.
  ShellWords Fields(std::span<const Word> words);
  // As an assignment gets it, without splitting.
  ShellText Joined(const Word& word);
  // The place of an item in an array, or just past its end if there is none yet.
  std::optional<size_t> IndexIn(const Variable& array, const ShellText& index);

  std::set<std::string> read;  // the variables that were expanded
  // In the test of a loop, the script has no arguments but those that were given.
  bool in_loop_test = false;

 private:
  // With `splits` between words, and a null character in each that stays even if it is empty.
  ShellText Expand(const Word& word);
  ShellText Separators();
  ShellText ExpandVariable(const Part& part);
  ShellText ExpandList(const Part& part, const std::string& name);
  ShellText Scalar(const Part& part, const std::string& name);
  ShellText CountOf(const std::string& name);
  ShellText Default(const Part& part, const std::string& name, ShellText value);
  ShellText Edit(const Part& part, const ShellText& value);
  std::optional<std::pair<size_t, size_t>> Range(const Part& part, size_t size, int64_t first);
  ShellText NotWorkedOut(const Part& part, const ShellText& from);
  void AssumeNoFurtherArguments();

  Variables& variables_;
  ShellScript& script_;
  std::function<ShellText(const Commands&)> output_of_;
};

// The characters of a word that are neither quoted nor expanded.
std::string BareText(const Word& word);
// The doubt of how many words these are, or 0.
int DoubtOfCount(const ShellWords& fields);

}  // namespace ppc::importer::shell
