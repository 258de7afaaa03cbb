// A script's variables, on the paths that it may have taken so far.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "frontends/shell_script.h"

namespace ppc::importer::shell {

struct Variable {
  ShellWords items;               // one, unless it is an array
  std::vector<std::string> keys;  // of the items of an associative array
  bool is_array = false;
  bool has_keys = false;
  int order = 0;  // a doubt of which item stands where
};

// The working folder, and each file that the script writes, differ by path as variables do. So they
// are noted among them. A file's note is ">NAME", with its path and its text.
inline constexpr char kFolder[] = ".";
inline bool IsNote(std::string_view name) { return name == kFolder || name.starts_with('>'); }

// The variables on one path. A copy is cheap.
struct State {
  std::map<std::string, std::shared_ptr<const Variable>> variables;  // The arguments are "@".
  int unread = 0;  // the doubt from code that may have set any variable
  bool live = true;
};

// The paths that left early, by the end of a branch, a `break` or a `return`.
struct Paths {
  State state{.live = false};
  int condition = 0;
};

class Variables {
 public:
  Variables(const std::map<std::string, std::string>& given, ShellScript& script);

  // Null if it is not set.
  const Variable* Find(const std::string& name) const;
  // A placeholder for a variable that is not set.
  Variable Get(const std::string& name);
  // Of a scalar, or of an argument by its number.
  ShellText Value(const std::string& name);
  bool IsSet(const std::string& name) const;
  bool IsGiven(const std::string& name) const { return given_.contains(name); }
  // These leave a given variable as it is.
  void Assign(const std::string& name, Variable variable);
  void Assign(const std::string& name, ShellText value);
  void Put(const std::string& name, Variable variable);  // This does not.
  // Keeps a variable's text, so that the flags in it are refused and not lost.
  void Distrust(const std::string& name, Doubt why);
  void DistrustAll(const Doubt& why);
  // Whether this stands for the arguments that nobody gave.
  static bool IsFurtherArguments(const ShellText& item);

  // The present path joins `paths`, and ends.
  void Leave(Paths& paths, int condition);
  // The present path goes on as one with `paths`.
  void Resume(Paths paths);
  size_t CountDoubted() const;

  // A few lines can double a value, or loop, without end. Work is in characters.
  void Spend(size_t work);
  ShellText Placeholder(std::string_view spelling, Doubt doubt) {
    return script_.doubts.Placeholder(spelling, std::move(doubt), at);
  }

  State state;
  ShellChar at;           // the command that is being followed
  bool in_slurm = false;  // Slurm has set its variables.

 private:
  void GiveArguments();
  Variable Unset(const std::string& name, int unread);
  Variable Merge(const Variable& first, const Variable& second, const std::string& name,
                 int condition);

  const std::map<std::string, std::string>& given_;
  ShellScript& script_;
  size_t work_ = 0;
};

// The value of a formula, or a placeholder. It makes the formula's assignments.
ShellText Calculate(const ShellText& formula, Variables& variables, ShellDoubts& doubts);

}  // namespace ppc::importer::shell
