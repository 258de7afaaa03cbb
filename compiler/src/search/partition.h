// Cuts a model's layers into stages.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ppc/schemas/job.h"

namespace ppc {

// The time of each layer for one microbatch, counting repeats.
std::vector<int64_t> LayerTimes(const Job& job);

// How many layers each stage gets, so that the slowest stage is as fast as it can be. Among such
// splits it takes an even one. There must be a layer for each stage.
std::vector<int> BalancedSplit(std::span<const int64_t> times, int stages);

}  // namespace ppc
