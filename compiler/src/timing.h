// When each action of a compute order runs, if every rank starts each as early as it can and
// transfers never contend. All in integers, so every machine gets the same plan.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pipeline.h"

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

// Nothing if the order deadlocks. A backward waits for the next stage's even where no gradient
// crosses: otherwise a frozen stage would run ahead without bound. In evaluation, a stage waits
// rather than run more than kEvalLead microbatches ahead of the next, for the same reason.
inline constexpr int kEvalLead = 2;
std::optional<Timing> Time(const Pipeline& pipeline, const ActionLists& order,
                           Phase phase = Phase::kTrain);

// The most activation bytes that one rank's list holds at once.
int64_t PeakActivations(const Pipeline& pipeline, const std::vector<Action>& list);

}  // namespace ppc
