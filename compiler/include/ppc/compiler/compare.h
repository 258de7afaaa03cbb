// Compiles and simulates one model under every schedule.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ppc/compiler/compile.h"
#include "ppc/compiler/simulate.h"

namespace ppc {

struct Comparison {
  std::string schedule;
  int stages_per_rank = 0;
  std::optional<Simulation> simulation;
  bool fits = false;
  bool own_partition = false;  // the model has a partition, and it was set aside
  std::string obstacle;        // why there is no simulation
};

// Every named schedule, then AUTO, for one model. A named schedule keeps the model's partition if
// it can take it, and otherwise gets its own. AUTO chooses everything.
std::vector<Comparison> CompareSchedules(const ModelFile& model,
                                         const CompileOptions& options = {});

}  // namespace ppc
