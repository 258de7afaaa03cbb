// Forwards only. Each gets a tick that is after its input's, and after the next stage's forward of
// the microbatch two before; a rank takes its forwards by tick.
#include <algorithm>

#include "schedules/schedules.h"

namespace ppc {

ActionLists EvaluationOrder(const Pipeline& pipeline) {
  ActionLists order(pipeline.ranks);
  bool looped = true;
  for (int stage = 0; stage < pipeline.stage_count(); ++stage) {
    const int rank = pipeline.stages[stage].rank;
    looped &= rank == stage % pipeline.ranks;
    for (int microbatch = 0; microbatch < pipeline.microbatches; ++microbatch) {
      order[rank].push_back({ActionKind::kForward, stage, microbatch});
    }
  }
  // On a loop, groups as large as the pipeline is deep keep every rank busy. On a V, one at a time.
  const int64_t group = looped ? pipeline.ranks : 1;
  const int64_t chunks = (pipeline.stage_count() + pipeline.ranks - 1) / pipeline.ranks;
  for (std::vector<Action>& list : order) {
    std::ranges::sort(list, {}, [&](const Action& forward) {
      const int64_t tick =
          forward.microbatch / group * group * chunks + forward.microbatch % group + forward.stage;
      return std::pair(tick, forward.microbatch);
    });
  }
  return order;
}

}  // namespace ppc
