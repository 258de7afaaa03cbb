// The second pass. Where a script tests values for being finite, one rank's overflow, so that a
// collective under a rank's own test shows.
#pragma once

#include "dry_run/verdict.h"

namespace ppc::tools {

// Nothing if no rank made such a test.
std::optional<Pass::Request> PlanOverflow(const Pass& first, Pass::Request request);

// Adds what the second pass shows to the findings of the first. Returns whether that is a fault.
bool AddOverflow(const Pass& first, const Pass& second, const Verdict& of_second,
                 Findings& findings);

}  // namespace ppc::tools
