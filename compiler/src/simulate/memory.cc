#include "simulate/memory.h"

#include <algorithm>
#include <utility>

#include "ppc/schemas/arithmetic.h"

namespace ppc {

namespace {

// The results that a rank holds between the action that makes them and their last use.
class Results {
 public:
  explicit Results(const Pipeline& pipeline) : pipeline_(pipeline) {}

  WideInt bytes() const { return bytes_; }

  void Begin(const Action& compute) {
    if (pipeline_.stages[compute.stage].memory.itemized) return;
    if (const std::optional<Action> send = pipeline_.SendAfter(compute)) bytes_ += BytesOf(*send);
  }

  void End(const Action& compute) {
    const StageMemory& memory = pipeline_.stages[compute.stage].memory;
    if (!memory.itemized || compute.kind == ActionKind::kBackwardWeight) return;
    const bool is_forward = compute.kind == ActionKind::kForward;
    const int direction = is_forward ? 0 : 1;
    const int step = is_forward ? 1 : -1;
    if (IsLocal(compute.stage, -step)) {
      bytes_ -= pipeline_.stages[compute.stage - step].memory.result[direction];
    }
    const bool sends = pipeline_.SendAfter(compute).has_value();
    if (sends || IsLocal(compute.stage, step)) bytes_ += memory.result[direction];
    const std::pair cell(compute.stage, compute.microbatch);
    if (is_forward && sends) sharing_.push_back(cell);
    if (!is_forward && std::erase(sharing_, cell) > 0) bytes_ += memory.held_result;
  }

  void Sent(const Action& send) {
    bytes_ -= BytesOf(send);
    const StageMemory& memory = pipeline_.stages[send.stage].memory;
    if (!send.carries_gradient() &&
        std::erase(sharing_, std::pair(send.stage, send.microbatch)) == 0) {
      bytes_ -= memory.held_result;
    }
  }

 private:
  bool IsLocal(int stage, int step) const {
    return stage + step >= 0 && stage + step < pipeline_.stage_count() &&
           pipeline_.stages[stage + step].rank == pipeline_.stages[stage].rank;
  }

  int64_t BytesOf(const Action& send) const {
    const PipelineStage& stage = pipeline_.stages[send.stage];
    const int direction = send.carries_gradient() ? 1 : 0;
    return stage.memory.itemized ? stage.memory.result[direction] : stage.sent_bytes[direction];
  }

  const Pipeline& pipeline_;
  WideInt bytes_ = 0;
  // By stage and microbatch: the sends whose tensors are also held for the backward.
  std::vector<std::pair<int, int>> sharing_;
};

// The sharded weights and gradients that are whole for now.
class WholeParameters {
 public:
  WholeParameters(const Pipeline& pipeline, const std::vector<Issued>& list)
      : pipeline_(pipeline), stages_(pipeline.zero > 0 ? pipeline.stage_count() : 0) {
    for (const auto& [action, is_wait, move] : list) {
      if (move == ShardMove::kScatter && !is_wait) ++stages_[action.stage].scatters;
    }
  }

  void Move(const Issued& issued) {
    const ShardMemory& shards = pipeline_.stages[issued.action.stage].shards;
    Stage& stage = stages_[issued.action.stage];
    bytes_ -= stage.Bytes();
    if (issued.move == ShardMove::kGather) {
      stage.weights = shards.kept_weights + (issued.is_wait ? 0 : shards.gather);
    } else if (issued.move != ShardMove::kScatter) {
      const bool starts = issued.move == ShardMove::kBriefGather && !issued.is_wait;
      stage.weights = starts ? shards.brief_gather : 0;
    } else if (issued.is_wait) {
      stage.tail = 0;
      if (++stage.ended == stage.scatters) stage.gradients = 0;
    }
    bytes_ += stage.Bytes();
  }

  WideInt During(const Action& compute) {
    if (stages_.empty()) return 0;
    const ShardMemory& shards = pipeline_.stages[compute.stage].shards;
    Stage& own = stages_[compute.stage];
    bytes_ -= own.Bytes();
    bool scatters = false;
    if (own.scatters == 1 && pipeline_.microbatches > 1 && compute.kind != ActionKind::kForward) {
      own.gradients = shards.kept_gradients;
    } else if (compute.kind == ActionKind::kBackwardInput) {
      own.gradients = shards.early_gradients;
    } else {
      scatters = compute.kind != ActionKind::kForward;
    }
    const WideInt bytes = bytes_ + own.Bytes() + (scatters ? shards.scatter : 0);
    if (scatters) own.tail = shards.scatter_tail;
    bytes_ += own.Bytes();
    return bytes;
  }

 private:
  struct Stage {
    int scatters = 0;
    int ended = 0;
    int64_t weights = 0;
    int64_t gradients = 0;
    int64_t tail = 0;

    WideInt Bytes() const { return WideInt{weights} + gradients + tail; }
  };

  const Pipeline& pipeline_;
  std::vector<Stage> stages_;
  WideInt bytes_ = 0;  // of all stages
};

}  // namespace

RankMemory MeasureRank(const Pipeline& pipeline, int rank, const std::vector<Issued>& list,
                       const std::vector<int64_t>& slot_bytes, std::vector<int64_t>* levels) {
  RankMemory memory{.parameters = pipeline.resident[rank].parameters};
  WideInt fixed = WideInt{memory.parameters} + pipeline.resident[rank].data;
  for (const int64_t bytes : slot_bytes) fixed += bytes;
  Results results(pipeline);
  int64_t held = 0;
  WholeParameters whole(pipeline, list);
  for (const Issued& issued : list) {
    const Action& action = issued.action;
    if (issued.move != ShardMove::kNone) {
      whole.Move(issued);
    } else if (issued.is_wait) {
      results.Sent(action);
    }
    if (!action.is_compute()) continue;
    results.Begin(action);
    const int64_t during = SaturatingAdd(held, pipeline.HeldRise(action));
    memory.peak_activations = std::max(memory.peak_activations, during);
    const int64_t level = Saturate(fixed + results.bytes() + during + whole.During(action));
    memory.peak = std::max(memory.peak, level);
    if (levels != nullptr) levels->push_back(level);
    held += pipeline.HeldChange(action);
    results.End(action);
  }
  for (const PipelineStage& stage : pipeline.stages) {
    if (stage.rank == rank)
      memory.peak = std::max(memory.peak, Saturate(fixed + stage.memory.closing));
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
