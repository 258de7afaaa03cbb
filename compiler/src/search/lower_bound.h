#pragma once

#include "search/chain.h"

namespace ppc {

// For each rank, a time that no order within the limits can beat; the largest is the bound. It is
// kNoLimit for a rank without room for one microbatch. The cost does not grow with microbatches.
std::vector<int64_t> RankBounds(const Chain& chain, const Limits& limits);

}  // namespace ppc
