// A script's variables, and how sure their values are, given the blocks in which they were set.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "frontends/shell_cursor.h"

namespace ppc::importer {

// The names that arithmetic, or else shell code, may assign to.
std::vector<std::string> AssignedIn(std::string_view text, bool arithmetic);

class ShellVariables {
 public:
  enum class Block : uint8_t { kBranch, kSubshell, kFunction };
  using Saved = std::map<std::string, std::optional<ShellText>>;

  // Doubts, and lines that are not followed, go into `script`.
  ShellVariables(const ShellCursor& cursor, const std::map<std::string, std::string>& given,
                 ShellScript& script);

  // Null if it is not set. Unlike ValueOf, this does not count as a use.
  const ShellText* Find(const std::string& name) const;
  ShellText ValueOf(const std::string& name);
  // In a branch, what is added to a variable is in doubt, and so is what would be replaced.
  void Assign(const std::string& name, ShellText value);
  // Keeps a variable's text, so that the flags in it are refused and not lost.
  void Distrust(const std::string& name, const std::string& cause);
  void Restore(Saved& saved);
  void ListUnused();

  int AddDoubt(std::string variable, std::string reason);
  ShellText Unknown(const std::string& variable, std::string reason);
  // Counts what it copies, since a few lines can double a value without end.
  void Append(ShellText& text, const ShellText& more);

  void Open(Block block);
  void Close();
  bool InSubshell() const { return !blocks_.empty() && blocks_.back() == Block::kSubshell; }
  // The next block is that of a function.
  void ExpectFunctionBody() { body_follows_ = true; }
  // Whether this command follows && or ||.
  void set_after_test(bool after_test) { after_test_ = after_test; }

 private:
  // Why an assignment here may not be the one that counts, or nothing.
  std::string WhyUncertain(const std::string& name);

  const ShellCursor& cursor_;
  const std::map<std::string, std::string>& given_;
  ShellScript& script_;
  size_t copied_ = 0;
  std::vector<Block> blocks_;  // those that are open
  int functions_ = 0;          // among them
  bool body_follows_ = false;
  bool after_test_ = false;
  std::map<std::string, ShellText> variables_;
  std::set<std::string> used_;
  std::map<std::string, int> set_in_function_;  // to the line; any later call may set it again
  std::set<std::string> read_in_function_;
};

}  // namespace ppc::importer
