#pragma once

#include <string>

#include "common/report.h"
#include "ppc/compiler/tune.h"

namespace ppc::tools {

struct TuneArguments {
  TuneRequest request;
  std::string framework = "ppc";
  std::string output;  // for the best layout's model
  std::string page;
};

void TuneCommand(TuneArguments arguments, Report& report);

}  // namespace ppc::tools
