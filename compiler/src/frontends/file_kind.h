// Names a file that was given for one of another kind.
#pragma once

#include <string>

#include "frontends/hjson.h"

namespace ppc::importer {

// These throw ppc::Error if the file is plainly something else.
void RequireShellScript(const std::string& path, const std::string& text);
// Returns the config.
Value RequireDeepSpeedConfig(const std::string& path);

}  // namespace ppc::importer
