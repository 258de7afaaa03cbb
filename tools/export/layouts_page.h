#pragma once

#include <string>

#include "common/report.h"

namespace ppc::tools {

// A page that plots and lists the layouts of `report`, which is the JSON of `ppc tune`. It needs
// at least one.
std::string LayoutsPage(const Json& report);

}  // namespace ppc::tools
