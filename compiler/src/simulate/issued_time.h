// The time of a whole step as its lists are issued: a rank's messages share one stream, its shards
// and its reductions have one each, and the optimizer waits for all ranks.
#pragma once

#include "ppc/compiler/simulate.h"
#include "simulate/issue_order.h"

namespace ppc {

struct IssuedStep {
  int64_t time = 0;  // 0 if the lists do not pass STRICT
  Simulation::Shares shares;
};

// With `ranks`, it adds the times of their events and chores.
IssuedStep PlayStep(const Pipeline& pipeline, const std::vector<std::vector<Issued>>& lists,
                    std::vector<Simulation::Rank>* ranks = nullptr);

// What a rank does after the ranks have agreed on the gradients' norm.
int64_t UpdateTime(const Pipeline& pipeline, int rank);

}  // namespace ppc
