// Diagnostics in the forms that CI systems show beside the code.
#pragma once

#include <string>

#include "common/report.h"

namespace ppc::tools {

Json ToSarif(const Diagnostics& diagnostics);
// GitHub Actions' workflow commands, one line for each diagnostic.
std::string ToGithubAnnotations(const Diagnostics& diagnostics);

}  // namespace ppc::tools
