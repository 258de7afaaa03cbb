// The pattern that 1F1B and its relatives share: some forwards, then a forward and a backward in
// turn, then the backwards that remain.
#pragma once

#include <functional>
#include <optional>

#include "schedules/schedules.h"

namespace ppc {

struct Alternation {
  int warm_up = 0;  // forwards before the first pair
  // Where backwards are split: how many input gradients each weight gradient lags behind.
  std::optional<int> weight_lag;
};

// With several chunks, microbatches go through in groups, chunk by chunk. `of_rank` also gets the
// size of a group.
ActionLists Alternate(const Shape& shape,
                      const std::function<Alternation(int rank, int group)>& of_rank);

}  // namespace ppc
