// Runs a plan on one rank, with stand-in layers, data and collectives.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ppc/executor/executor.h"

namespace ppc {

struct RehearsalResult {
  std::vector<double> step_milliseconds;  // of training
  int64_t eval_steps = 0;
};

// Takes `steps` training steps and one evaluation pass, which is cut to as many steps where the
// plan allows that. Throws if anything arrives other than as it was sent.
RehearsalResult Rehearse(const VerifiedPlan& plan, const Rendezvous& rendezvous,
                         ExecutorOptions options, int64_t steps,
                         const std::optional<std::string>& trace_file);

}  // namespace ppc
