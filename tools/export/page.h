#pragma once

#include <string>
#include <string_view>

#include "common/report.h"

namespace ppc::tools {

// One self-contained page: `body` under the styles of page.css, and `script` after the helpers of
// page.js, which gives it `data`.
std::string AssemblePage(std::string_view body, std::string_view script, const Json& data);

}  // namespace ppc::tools
