// Verifies a schedule in PyTorch's CSV form. It has no types, so only its order is proved.
#pragma once

#include "ppc/schemas/action.h"
#include "ppc/verifier/options.h"

namespace ppc {

// Whose demands on the order apply, beyond those of the dataflow.
enum class Runtime { kTorch, kPpc };

// Checks the compute actions alone: all work is there once, in an order that can be run.
Findings VerifyComputeOrder(const ScheduleTable& table, Runtime runtime,
                            const VerifyOptions& options = {});

// Checks a schedule with its sends and receives as they stand.
Findings VerifySchedule(const ScheduleTable& table, const VerifyOptions& options = {});

}  // namespace ppc
