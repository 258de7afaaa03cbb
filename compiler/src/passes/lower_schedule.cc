#include "ppc/compiler/lower_schedule.h"

#include "passes/schedule_table.h"
#include "simulate/issue_order.h"

namespace ppc {

std::vector<int> StageRanks(const ScheduleTable& table) {
  std::vector<int> ranks(table.stages);
  for (int rank = 0; rank < std::ssize(table.rows); ++rank) {
    for (const Action& action : table.rows[rank]) ranks[action.stage] = rank;
  }
  return ranks;
}

ActionLists ComputeOrder(const ScheduleTable& table) {
  ActionLists order = table.rows;
  for (std::vector<Action>& list : order) {
    std::erase_if(list, [](const Action& action) { return !action.is_compute(); });
  }
  return order;
}

ScheduleTable LowerSchedule(const ScheduleTable& table) {
  const Pipeline pipeline =
      UnitPipeline(StageRanks(table), static_cast<int>(table.rows.size()), table.microbatches);
  const ActionLists order = ComputeOrder(table);
  ScheduleTable lowered{
      .file = table.file, .stages = table.stages, .microbatches = table.microbatches};
  for (const std::vector<Issued>& list : OrderIssue(pipeline, order)) {
    std::vector<Action>& row = lowered.rows.emplace_back();
    for (const Issued& issued : list) {
      if (!issued.is_wait && issued.move == ShardMove::kNone) row.push_back(issued.action);
    }
  }
  return lowered;
}

}  // namespace ppc
