// The first cause of a pass's failure, from the ranks' logs and what the hub saw.
#pragma once

#include "dry_run/pass.h"
#include "ppc/verifier/options.h"

namespace ppc::tools {

struct Verdict {
  Findings findings;
  bool has_logs = false;
  bool cut_short = false;  // by --steps, or because the logs were full
  int steps = 0;           // that the verdict covers
};

// It leaves out the devices' memory. `steps` is the option.
Verdict Judge(const Pass& pass, int steps);

// An error in how the ranks' calls fit together, which no further call can undo.
bool IsDisagreement(const Diagnostic& diagnostic);

// What `ppc verify` needs, beside the logs, to reach no better verdict.
std::string DescribeOutcome(const Pass& pass, const Verdict& verdict,
                            const std::vector<std::string>& command);

}  // namespace ppc::tools
