#include "simulate/timing.h"

#include <algorithm>
#include <numeric>

namespace ppc {
namespace {

constexpr int64_t kPending = -1;

class Timer {
 public:
  Timer(const Pipeline& pipeline, const ActionLists& order, Phase phase, Frozen frozen)
      : pipeline_(pipeline),
        order_(order),
        phase_(phase),
        frozen_(frozen),
        ends_(size_t{2} * pipeline.stage_count() * pipeline.microbatches, kPending),
        runnable_(order.size()),
        blocked_(order.size()) {
    timing_.slots.resize(order.size());
    for (size_t rank = 0; rank < order.size(); ++rank) {
      timing_.slots[rank].reserve(order[rank].size());
    }
    std::iota(runnable_.rbegin(), runnable_.rend(), 0);
  }

  std::optional<Timing> Run() {
    while (!runnable_.empty()) {
      const int rank = runnable_.back();
      runnable_.pop_back();
      Advance(rank);
    }
    if (std::ranges::count(blocked_, true) > 0) return std::nullopt;
    return std::move(timing_);
  }

 private:
  int64_t& EndOf(bool backward, int stage, int microbatch) {
    return ends_[2 * (static_cast<size_t>(stage) * pipeline_.microbatches + microbatch) +
                 (backward ? 1 : 0)];
  }

  // When what the action needs from other stages is there, or kPending.
  int64_t ReadyTime(const Action& action) {
    const int stage = action.stage;
    const bool is_last = stage + 1 == pipeline_.stage_count();
    const auto arrival = [](int64_t end, int64_t delay) {
      return end == kPending ? kPending : end + delay;
    };
    if (action.kind == ActionKind::kBackwardWeight) return EndOf(true, stage, action.microbatch);
    if (action.kind != ActionKind::kForward) {
      const int64_t forward = EndOf(false, stage, action.microbatch);
      if (is_last || forward == kPending) return forward;
      if (frozen_ == Frozen::kRunsAhead && !pipeline_.stages[stage + 1].returns_gradient) {
        return forward;
      }
      return arrival(EndOf(true, stage + 1, action.microbatch),
                     pipeline_.stages[stage + 1].gradient_delay);
    }
    const int64_t input = stage == 0 ? 0
                                     : arrival(EndOf(false, stage - 1, action.microbatch),
                                               pipeline_.stages[stage - 1].activation_delay);
    if (phase_ == Phase::kTrain || is_last || action.microbatch < kEvalLead) return input;
    const int64_t consumed = EndOf(false, stage + 1, action.microbatch - kEvalLead);
    return input == kPending || consumed == kPending ? kPending : std::max(input, consumed);
  }

  void Advance(int rank) {
    std::vector<Timing::Slot>& slots = timing_.slots[rank];
    while (slots.size() < order_[rank].size()) {
      const Action& action = order_[rank][slots.size()];
      const int64_t ready = ReadyTime(action);
      if (ready == kPending) {
        blocked_[rank] = true;
        return;
      }
      const int64_t end =
          std::max(ready, slots.empty() ? 0 : slots.back().end) + pipeline_.Duration(action);
      slots.push_back({end, sequence_++});
      timing_.step_time = std::max(timing_.step_time, end);
      if (action.kind == ActionKind::kBackwardWeight) continue;
      EndOf(action.kind != ActionKind::kForward, action.stage, action.microbatch) = end;
      Wake(action.stage - 1);
      Wake(action.stage + 1);
    }
  }

  void Wake(int stage) {
    if (stage < 0 || stage >= pipeline_.stage_count() || !blocked_[pipeline_.stages[stage].rank]) {
      return;
    }
    blocked_[pipeline_.stages[stage].rank] = false;
    runnable_.push_back(pipeline_.stages[stage].rank);
  }

  const Pipeline& pipeline_;
  const ActionLists& order_;
  Phase phase_;
  Frozen frozen_;
  std::vector<int64_t> ends_;  // of each forward and input gradient
  std::vector<int> runnable_;
  std::vector<char> blocked_;
  int64_t sequence_ = 0;
  Timing timing_;
};

}  // namespace

std::optional<Timing> Time(const Pipeline& pipeline, const ActionLists& order, Phase phase,
                           Frozen frozen) {
  return Timer(pipeline, order, phase, frozen).Run();
}

int64_t PeakActivations(const Pipeline& pipeline, const std::vector<Action>& list) {
  int64_t held = 0;
  int64_t peak = 0;
  for (const Action& action : list) {
    peak = std::max(peak, held + pipeline.HeldRise(action));
    held += pipeline.HeldChange(action);
  }
  return peak;
}

}  // namespace ppc
