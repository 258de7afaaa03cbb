// The table of arguments that Megatron prints as it starts.
#pragma once

#include "frontends/script_flags.h"

namespace ppc::importer {

// The flags that would give the file's last table, or nothing if `path` is no file with one.
std::optional<ScriptFlags> ReadMegatronLog(const std::string& path, Importer& importer);

}  // namespace ppc::importer
