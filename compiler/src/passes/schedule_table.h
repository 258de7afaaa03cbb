#pragma once

#include <vector>

#include "ppc/schemas/action.h"

namespace ppc {

std::vector<int> StageRanks(const ScheduleTable& table);
ActionLists ComputeOrder(const ScheduleTable& table);

}  // namespace ppc
