// Where a rank gathers its stages' weights and scatters their gradients, under Cluster.zero.
#pragma once

#include <cstdint>
#include <vector>

#include "simulate/issue_order.h"

namespace ppc {

std::vector<Issued> WithShardMoves(const Pipeline& pipeline, const std::vector<Issued>& list);

// Lets stages keep their weights and gradients whole between microbatches, as far as `limit` has
// room. A job that states no limit asked for its ZeRO stage to save memory, so it keeps none.
void KeepWhatFits(Pipeline& pipeline, const ActionLists& order, Phase phase, int64_t limit);

}  // namespace ppc
