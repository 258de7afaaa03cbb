// What the compiler's passes hand on to each other.
#pragma once

#include <optional>

#include "ppc/compiler/compile.h"
#include "search/layouts.h"

namespace ppc {

struct Draft {
  const ModelFile& input;
  const CompileOptions& options;
  Compilation& result;

  std::optional<Job> job;
  LayoutRequest request;
  Layout layout;
  ActionLists order;  // of the compute of a training step
};

// Each pass returns whether the next can run.
bool CheckPartition(Draft& draft);
bool ChooseOrder(Draft& draft);
bool EmitPlan(Draft& draft);

}  // namespace ppc
