// Predicts a plan's training step from the model's costs. docs/schedules.md has the cost model.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "ppc/schemas/action.h"
#include "ppc/schemas/plan.h"

namespace ppc {

// Times are in nanoseconds.
struct Simulation {
  // Events lie where the step has them as it is issued.
  struct Event {
    Action action;
    int64_t start = 0;
    int64_t end = 0;
    // For compute:
    int64_t held_bytes = 0;  // the rank's activations after it
    int64_t peak_bytes = 0;  // all that the rank holds during it, at most
    int64_t waiting = 0;     // the part of its time that goes to its layers' collectives
  };

  // A collective outside the layers, or the optimizer's step. Those of a rank may overlap.
  struct Chore {
    enum class Kind : uint8_t { kGather, kScatter, kReduction, kTie, kOptimizer, kTrainer };
    Kind kind = Kind::kReduction;
    int stage = -1;  // -1 for one of the whole rank
    int64_t start = 0;
    int64_t end = 0;

    std::string_view Name() const;  // such as "gradient reduction"
  };

  // Where the busiest rank's time goes. The parts add up to `issued_time`.
  struct Shares {
    int64_t compute = 0;
    int64_t recomputation = 0;
    // What it waits for collectives. Those of `data` include all that is outside the layers.
    int64_t tensor = 0;
    int64_t context = 0;
    int64_t expert = 0;
    int64_t data = 0;
    int64_t optimizer = 0;
    int64_t bubble = 0;  // waiting for other pipeline ranks, and their messages

    std::vector<std::pair<std::string_view, int64_t>> Named() const;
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
    std::vector<Chore> chores;   // likewise
  };

  std::vector<Rank> ranks;
  int64_t step_time = 0;  // of the passes alone, end to end, where transfers never contend
  int64_t span = 0;       // the longest of any rank: the Zero Bubble paper's measure
  int64_t busy = 0;       // of the busiest rank
  // The whole step, with its reductions and the optimizer. A rank's messages share one stream, in
  // the plan's order.
  int64_t issued_time = 0;
  Shares shares;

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
