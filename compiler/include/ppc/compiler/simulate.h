// Predicts a plan's training step from the model's costs. docs/schedules.md has the cost model.
#pragma once

#include <cstdint>
#include <vector>

#include "ppc/schemas/action.h"
#include "ppc/schemas/plan.h"

namespace ppc {

// Times are in nanoseconds.
struct Simulation {
  struct Event {
    Action action;
    int64_t start = 0;
    int64_t end = 0;
    int64_t held_bytes = 0;  // for compute: the rank's activations after it
  };

  struct Rank {
    int64_t busy = 0;
    int64_t span = 0;  // from its first start to its last end
    int64_t parameter_bytes = 0;
    int64_t peak_activation_bytes = 0;
    int64_t peak_bytes = 0;  // with parameters and message buffers
    int64_t messages_sent = 0;
    int64_t bytes_sent = 0;
    std::vector<Event> compute;  // on request
    std::vector<Event> sends;    // likewise
  };

  std::vector<Rank> ranks;
  int64_t step_time = 0;  // end to end, where transfers never contend
  int64_t span = 0;       // the longest of any rank: the Zero Bubble paper's measure
  int64_t busy = 0;       // of the busiest rank
  // As the executor issues the plan: a rank's transfers share one stream, in the plan's order.
  int64_t issued_time = 0;

  // The share of `time` in which even the busiest rank idles.
  double Bubble(int64_t time) const {
    return time == 0 ? 0 : static_cast<double>(time - busy) / static_cast<double>(time);
  }
  int64_t PeakBytes() const;
  int64_t PeakActivationBytes() const;
};

// The plan must have passed the verifier's rules of structure and order; it may be over its memory
// limits or have faults of types.
Simulation Simulate(const Plan& plan, bool with_events = false);

// The compute of a plan's training step, without its messages.
ActionLists ComputeOrderOf(const Plan& plan);

}  // namespace ppc
