// Outputs and input gradients may alias what a stage received, and neighbours on one rank pass such
// aliases on. So a slot is held until the last action, on that microbatch, of the whole run of
// neighbouring local stages.
#include <queue>
#include <set>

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
  std::vector<size_t> last_use(runs * pipeline.microbatches);
  const auto last_use_of = [&](const Action& action) -> size_t& {
    return last_use[run_of[action.stage] * pipeline.microbatches + action.microbatch];
  };
  for (size_t i = 0; i < list.size(); ++i) {
    if (list[i].action.kind != ActionKind::kReduceGradients) last_use_of(list[i].action) = i;
  }

  SlotAssignment result;
  using Lease = std::pair<size_t, int>;  // the last use, and the slot
  std::priority_queue<Lease, std::vector<Lease>, std::greater<>> leases;
  std::set<std::pair<int64_t, int>> free;  // by size
  for (size_t i = 0; i < list.size(); ++i) {
    if (!list[i].action.is_recv()) continue;
    for (; !leases.empty() && leases.top().first < i; leases.pop()) {
      free.emplace(result.slot_bytes[leases.top().second], leases.top().second);
    }
    const int64_t bytes =
        pipeline.stages[list[i].action.stage].slot_bytes[list[i].action.carries_gradient() ? 1 : 0];
    int slot = static_cast<int>(result.slot_bytes.size());
    if (const auto smallest_fit = free.lower_bound({bytes, 0}); smallest_fit != free.end()) {
      slot = free.extract(smallest_fit).value().second;
    } else {
      result.slot_bytes.push_back(bytes);
    }
    leases.emplace(last_use_of(list[i].action), slot);
    result.slot_of_receive.push_back(slot);
  }
  return result;
}

}  // namespace ppc
