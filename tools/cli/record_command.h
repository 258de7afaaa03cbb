#pragma once

#include <string>
#include <vector>

#include "common/report.h"

namespace ppc::tools {

struct RecordArguments {
  std::string output = "trace";
  double timeout_seconds = 0;  // 0: none
  std::vector<std::string> command;
};
void RecordCommand(const RecordArguments& arguments, Report& report);

}  // namespace ppc::tools
