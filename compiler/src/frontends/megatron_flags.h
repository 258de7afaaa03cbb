// What ppc knows of each flag of Megatron and of its launchers.
#pragma once

#include <string_view>

namespace ppc::importer {

// Whether no value of the flag changes the model. Names are as in ScriptFlags.
bool IsHarmlessFlag(std::string_view name);

}  // namespace ppc::importer
