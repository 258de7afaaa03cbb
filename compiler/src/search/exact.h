#pragma once

#include <functional>

#include "search/chain.h"

namespace ppc {

inline constexpr int64_t kMostExactOperations = 200;

// Asks Z3 again and again for an order within the limits that takes less than `to_beat`. `improved`
// gets each one and returns the time to beat next. Returns true once there is proved to be none,
// and false if `work`, in Z3's resource units for each question, runs out.
bool SolveExactly(const Chain& chain, const Limits& limits, int64_t to_beat, uint32_t work,
                  const std::function<int64_t(const TaskLists&)>& improved);

}  // namespace ppc
