// Outputs and input gradients may alias what a stage received, and neighbours on one rank pass such
// aliases on. So a slot is held until the last action, on that microbatch, of the whole run of
// neighbouring local stages.
#include <map>
#include <queue>
#include <ranges>

#include "simulate/issue_order.h"

namespace ppc {

SlotAssignment AssignSlots(const Pipeline& pipeline, const std::vector<Issued>& list) {
  if (list.empty()) return {};
  const int rank = pipeline.stages[list[0].action.stage].rank;
  std::vector<size_t> run_of(pipeline.stage_count());
  size_t runs = 0;
  for (int stage = 0; stage < pipeline.stage_count(); ++stage) {
    if (pipeline.stages[stage].rank != rank) continue;
    if (stage == 0 || pipeline.stages[stage - 1].rank != rank) ++runs;
    run_of[stage] = runs - 1;
  }
  struct Use {
    size_t last = 0;
    int slots[2] = {-1, -1};  // of the run's activation and its gradient
  };
  std::vector<Use> uses(runs * pipeline.microbatches);
  const auto use_of = [&](const Action& action) -> Use& {
    return uses[run_of[action.stage] * pipeline.microbatches + action.microbatch];
  };
  for (size_t i = 0; i < list.size(); ++i) {
    if (list[i].action.kind != ActionKind::kReduceGradients) use_of(list[i].action).last = i;
  }

  SlotAssignment result;
  std::map<int64_t, std::priority_queue<int, std::vector<int>, std::greater<>>> free;  // by size
  const auto smallest_fit = [&](int64_t bytes) {
    for (auto& [size, slots] : std::ranges::subrange(free.lower_bound(bytes), free.end())) {
      if (slots.empty()) continue;
      const int slot = slots.top();
      slots.pop();
      return slot;
    }
    result.slot_bytes.push_back(bytes);
    return static_cast<int>(result.slot_bytes.size()) - 1;
  };
  for (size_t i = 0; i < list.size(); ++i) {
    const Action& action = list[i].action;
    Use& use = use_of(action);
    if (action.is_recv()) {
      const int direction = action.carries_gradient() ? 1 : 0;
      use.slots[direction] = result.slot_of_receive.emplace_back(
          smallest_fit(pipeline.stages[action.stage].slot_bytes[direction]));
    }
    if (use.last != i) continue;
    for (const int slot : use.slots) {
      if (slot >= 0) free[result.slot_bytes[slot]].push(slot);
    }
  }
  return result;
}

}  // namespace ppc
