#pragma once

#include "ppc/schemas/action.h"

namespace ppc {

// Adds sends, receives and gradient reductions to a compute order, as for a plan. The order must
// have passed VerifyComputeOrder.
ScheduleTable LowerSchedule(const ScheduleTable& table);

}  // namespace ppc
