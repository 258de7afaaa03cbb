// Verifies a recorded run. It reports first causes, and leaves out the errors that follow.
#pragma once

#include "ppc/schemas/trace.h"
#include "ppc/verifier/options.h"

namespace ppc {

Findings VerifyTrace(const Trace& trace, const VerifyOptions& options = {});

}  // namespace ppc
