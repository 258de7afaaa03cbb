// Why some text of a script is not known without running it, and what would settle that.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "frontends/shell_text.h"

namespace ppc::importer {

struct Doubt {
  // From the mildest to the gravest.
  enum class Kind : uint8_t {
    kBranch,    // The text is known, but not whether it is there.
    kUnset,     // It comes from the environment or an argument, so a plain run has none.
    kValue,     // It is a number, a path or the like, and no flag.
    kAnything,  // It may hold flags.
  };

  Kind kind = Kind::kBranch;
  std::set<std::string> variables;  // to give with --set
  std::string reason;               // such as "$TP is not set in the script"
  std::string remedy;               // besides --set

  auto operator<=>(const Doubt&) const = default;
};

// The options with which a user gives these variables.
std::string SetOptions(const std::set<std::string>& variables);

// Whether a command succeeds.
struct Truth {
  bool value = false;
  int doubt = 0;
  bool tests_absence = false;   // It holds if the doubt's variable is not set.
  bool tests_presence = false;  // It holds if that variable is set.

  bool Is(bool wanted) const { return doubt == 0 && value == wanted; }
  Truth operator!() const { return {!value, doubt, tests_presence, tests_absence}; }
};

// Doubts are numbered from 1. Equal ones have the same number.
class ShellDoubts {
 public:
  Doubt operator[](int doubt) const { return doubts_[doubt]; }
  Doubt::Kind KindOf(int doubt) const { return doubts_[doubt].kind; }
  int Add(Doubt doubt);
  // Either may be 0.
  int Union(int first, int second);
  int Union(std::span<const ShellChar> text);
  // For a condition that no variable settles, such as whether a file exists.
  Truth Undecided() { return {.doubt = Add({.kind = Doubt::Kind::kValue})}; }
  Truth Both(Truth first, Truth second);
  Truth Either(Truth first, Truth second) { return !Both(!first, !second); }

  ShellText Placeholder(std::string_view spelling, Doubt doubt, ShellChar at);
  // The words of a variable that has one of two values, as `condition` decides. What both have
  // stays certain; the rest of both is kept, in doubt, so that no flag is lost.
  ShellWords Merge(const ShellWords& first, const ShellWords& second, const std::string& variable,
                   int condition);

 private:
  ShellText UnderCondition(ShellText word, const std::string& variable, int condition);

  std::vector<Doubt> doubts_ = {{}};
  std::map<Doubt, int> numbers_;
};

}  // namespace ppc::importer
