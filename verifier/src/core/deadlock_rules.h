// Reports deadlocks, as their cycles, with what they mean on each backend.
#pragma once

#include "core/program.h"
#include "core/wait_graph.h"
#include "ppc/verifier/options.h"

namespace ppc {

// Reports the faults of a plan's or a schedule's matching, and looks for a deadlock.
void CheckCommunication(const Program& program, const Matching& matching, Semantics semantics,
                        bool cross_check, Findings& findings);

// Looks for a deadlock under one set of rules. Returns whether there is none.
bool CheckDeadlock(const Program& program, const Matching& matching, const WaitRules& rules,
                   bool cross_check, Findings& findings);

}  // namespace ppc
