#pragma once

#include "plan/plan_rules.h"

namespace ppc {

// Says what has been proved of a plan that passed every rule, and what that relies on.
void Summarize(const Plan& plan, const Job& job, Semantics semantics, const MemoryPeak& peak,
               Findings& findings);

}  // namespace ppc
