#include "memory.h"

#include <algorithm>

#include "ppc/schemas/arithmetic.h"

namespace ppc {

RankMemory MeasureRank(const Pipeline& pipeline, int rank, const std::vector<Issued>& list,
                       const std::vector<int64_t>& slot_bytes) {
  RankMemory memory;
  for (const PipelineStage& stage : pipeline.stages) {
    memory.parameters += stage.rank == rank ? stage.work.parameter_bytes : 0;
  }
  WideInt others = memory.parameters;
  for (const int64_t bytes : slot_bytes) others += bytes;
  const auto bytes_of = [&](const Action& send) {
    return pipeline.stages[send.stage].sent_bytes[send.carries_gradient() ? 1 : 0];
  };
  int64_t held = 0;
  for (const auto& [action, is_wait] : list) {
    if (is_wait) others -= bytes_of(action);
    if (!action.is_compute()) continue;
    if (const std::optional<Action> send = pipeline.SendAfter(action)) others += bytes_of(*send);
    const int64_t during = SaturatingAdd(held, pipeline.HeldRise(action));
    memory.peak_activations = std::max(memory.peak_activations, during);
    memory.peak = std::max(memory.peak, Saturate(others + during));
    held += pipeline.HeldChange(action);
  }
  return memory;
}

std::vector<RankMemory> MeasureOrder(const Pipeline& pipeline, const ActionLists& order,
                                     Phase phase) {
  const std::vector<std::vector<Issued>> lists = OrderIssue(pipeline, order, phase);
  std::vector<RankMemory> memory(pipeline.ranks);
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    memory[rank] =
        MeasureRank(pipeline, rank, lists[rank], AssignSlots(pipeline, lists[rank]).slot_bytes);
  }
  return memory;
}

}  // namespace ppc
