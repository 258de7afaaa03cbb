// What ppc knows of each flag of Megatron and of its launchers. Names are as in ScriptFlags, and
// are matched whole.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ppc::importer {

enum class FlagKind {
  kUnknown,
  kHarmless,
  kUnpriced,  // It changes only the speed, and is listed as not modelled.
  kRead,
  kRefused,
};

struct FlagClass {
  FlagKind kind = FlagKind::kUnknown;
  std::string_view reason;
  std::string_view remedy;
  std::string_view neutral;  // the values, between `|`, with which a refused flag does nothing
};

FlagClass ClassOfFlag(std::string_view name);
// Whether no value of the flag changes the model.
bool IsHarmlessFlag(std::string_view name);
std::vector<std::string> KnownFlags();

// Each has names between spaces.
std::span<const std::string_view> HarmlessFlagLists();

}  // namespace ppc::importer
