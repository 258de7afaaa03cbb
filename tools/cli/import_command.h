#pragma once

#include <string>
#include <vector>

#include "common/report.h"
#include "ppc/compiler/import.h"

namespace ppc::tools {

struct ImportArguments {
  std::string model;
  std::string output;
  std::vector<std::string> variables;  // NAME=VALUE
  ImportRequest request;
};
void ImportCommand(ImportArguments arguments, Report& report);

}  // namespace ppc::tools
