#include "search/chain.h"

#include <algorithm>

namespace ppc {

Chain::Chain(const Pipeline& pipeline)
    : ranks(pipeline.ranks),
      stages(pipeline.stage_count()),
      microbatches(pipeline.microbatches),
      tasks(size_t{3} * stages),
      stages_of(ranks) {
  for (int stage = 0; stage < stages; ++stage) {
    const int rank = pipeline.stages[stage].rank;
    stages_of[rank].push_back(stage);
    const auto describe = [&](ActionKind kind, int64_t delay) {
      const Action action{kind, stage, 0};
      return Task{action,
                  rank,
                  pipeline.Duration(action),
                  delay,
                  pipeline.HeldChange(action),
                  pipeline.HeldRise(action)};
    };
    tasks[Forward(stage)] =
        describe(ActionKind::kForward, stage > 0 ? pipeline.stages[stage - 1].activation_delay : 0);
    tasks[InputGradient(stage)] =
        describe(ActionKind::kBackwardInput,
                 stage + 1 < stages ? pipeline.stages[stage + 1].gradient_delay : 0);
    tasks[WeightGradient(stage)] = describe(ActionKind::kBackwardWeight, 0);
  }
  for (int task = 1; task < 3 * stages; ++task) {
    const Task& source =
        tasks[task < length() ? task - 1 : InputGradient(tasks[task].action.stage)];
    tasks[task].earliest = source.earliest + source.duration + tasks[task].delay;
  }
  period = std::ranges::max(pipeline.BusyTimes()) / microbatches;
}

int64_t Chain::Lifespan(int stage) const {
  return tasks[WeightGradient(stage)].earliest - tasks[Forward(stage)].earliest;
}

TaskLists Chain::FromOrder(const ActionLists& order) const {
  TaskLists lists(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& [kind, stage, microbatch] : order[rank]) {
      if (kind == ActionKind::kForward) lists[rank].push_back(Forward(stage));
      if (kind == ActionKind::kBackward || kind == ActionKind::kBackwardInput) {
        lists[rank].push_back(InputGradient(stage));
      }
      if (kind == ActionKind::kBackward || kind == ActionKind::kBackwardWeight) {
        lists[rank].push_back(WeightGradient(stage));
      }
    }
  }
  return lists;
}

ActionLists Chain::ToOrder(const TaskLists& lists) const {
  ActionLists order(ranks);
  std::vector<int32_t> done(tasks.size());
  for (int rank = 0; rank < ranks; ++rank) {
    order[rank].reserve(lists[rank].size());
    for (const int task : lists[rank]) {
      order[rank].push_back({tasks[task].action.kind, tasks[task].action.stage, done[task]++});
    }
  }
  return order;
}

}  // namespace ppc
