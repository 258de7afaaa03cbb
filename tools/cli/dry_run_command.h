#pragma once

#include <string>
#include <vector>

#include "common/report.h"

namespace ppc::tools {

// A 0 or an empty string stands for an option that was not given.
struct DryRunArguments {
  std::string device;
  double memory_gib = 0;
  int nodes = 0;
  int devices_per_node = 0;
  int steps = 0;
  double timeout_seconds = 0;
  std::string output;
  std::vector<std::string> command;
};
void DryRunCommand(const DryRunArguments& arguments, Report& report);

}  // namespace ppc::tools
