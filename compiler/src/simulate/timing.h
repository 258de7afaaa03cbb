// When each action of a compute order runs, if every rank starts each as early as it can and
// transfers never contend. All in integers, so every machine gets the same plan.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "simulate/pipeline.h"

namespace ppc {

struct Timing {
  struct Slot {
    int64_t end = 0;
    // Rises along every dependency, so it keeps them where costs are zero and times are equal.
    int64_t sequence = 0;
    auto operator<=>(const Slot&) const = default;
  };
  std::vector<std::vector<Slot>> slots;  // beside the order
  int64_t step_time = 0;                 // end to end
};

// A stage that ran ahead of the next without bound would make its buffers grow with the step. So in
// evaluation it leads by at most this many microbatches. And a frozen stage's backward normally
// waits for the next stage's, although no gradient crosses.
inline constexpr int kEvalLead = 2;
enum class Frozen { kKeepsPace, kRunsAhead };

// Nothing if the order deadlocks.
std::optional<Timing> Time(const Pipeline& pipeline, const ActionLists& order,
                           Phase phase = Phase::kTrain, Frozen frozen = Frozen::kKeepsPace);

// The most activation bytes that one rank's list holds at once.
int64_t PeakActivations(const Pipeline& pipeline, const std::vector<Action>& list);

}  // namespace ppc
