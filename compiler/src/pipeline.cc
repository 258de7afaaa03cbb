#include "pipeline.h"

#include <algorithm>
#include <utility>

#include "ppc/schemas/arithmetic.h"

namespace ppc {

int RankOf(int stage, int ranks, Placement placement) {
  return placement == Placement::kVee ? std::min(stage, 2 * ranks - 1 - stage) : stage % ranks;
}

Layout Place(std::vector<int> layer_counts, int ranks, Placement placement) {
  Layout layout{std::move(layer_counts)};
  for (int stage = 0; stage < std::ssize(layout.layer_counts); ++stage) {
    layout.ranks.push_back(RankOf(stage, ranks, placement));
  }
  return layout;
}

int64_t Pipeline::Duration(const Action& compute) const {
  const Work& work = stages[compute.stage].work;
  switch (compute.kind) {
    case ActionKind::kForward:
      return work.forward;
    case ActionKind::kBackwardInput:
      return work.backward_input;
    case ActionKind::kBackwardWeight:
      return work.backward_weight;
    default:
      return work.backward_input + work.backward_weight;
  }
}

int64_t Pipeline::HeldChange(const Action& compute) const {
  const Work& work = stages[compute.stage].work;
  switch (compute.kind) {
    case ActionKind::kForward:
      return work.activation_bytes;
    case ActionKind::kBackwardInput:
      return work.weight_grad_bytes - work.activation_bytes;
    case ActionKind::kBackwardWeight:
      return -work.weight_grad_bytes;
    default:
      return -work.activation_bytes;
  }
}

int64_t Pipeline::HeldRise(const Action& compute) const {
  if (compute.kind == ActionKind::kBackwardWeight) return 0;
  return std::max<int64_t>(0, HeldChange(compute)) + stages[compute.stage].work.transient_bytes;
}

std::optional<Action> Pipeline::SendAfter(const Action& compute) const {
  const bool is_forward = compute.kind == ActionKind::kForward;
  const Action send{is_forward ? ActionKind::kSendActivation : ActionKind::kSendGradient,
                    compute.stage, compute.microbatch};
  const int other = send.other_stage();
  const bool crosses = compute.kind != ActionKind::kBackwardWeight && other >= 0 &&
                       other < stage_count() && stages[other].rank != stages[compute.stage].rank &&
                       (is_forward || stages[compute.stage].returns_gradient);
  return crosses ? std::optional(send) : std::nullopt;
}

int64_t Pipeline::Delay(const Action& send) const {
  return send.carries_gradient() ? stages[send.stage].gradient_delay
                                 : stages[send.stage].activation_delay;
}

std::vector<int64_t> Pipeline::BusyTimes() const {
  std::vector<int64_t> busy(ranks);
  for (const PipelineStage& stage : stages) {
    busy[stage.rank] +=
        (stage.work.forward + stage.work.backward_input + stage.work.backward_weight) *
        microbatches;
  }
  return busy;
}

Pipeline UnitPipeline(const std::vector<int>& stage_ranks, int ranks, int microbatches) {
  Pipeline pipeline{ranks, microbatches};
  for (const int rank : stage_ranks) pipeline.stages.push_back({rank, {1, 1, 1, 1, 1}});
  return pipeline;
}

const Boundaries::Crossing& Boundaries::Before(int copy) {
  const int index = job_.LayerIndexOf(copy);
  std::optional<Crossing>& known =
      known_[2 * index + (job_.layers[index].first_copy == copy ? 0 : 1)];
  if (known) return *known;
  // The sides may disagree. Each then speaks for its own end, and the verifier finds the fault.
  const Tuple& outputs = job_.LayerOf(copy - 1).outputs;
  const Tuple& inputs = job_.layers[index].inputs;
  const Tuple sent[] = {outputs, GradientMembers(inputs)};
  const Tuple received[] = {inputs, GradientMembers(outputs)};
  known = Crossing{!sent[1].empty() || !received[1].empty()};
  for (int direction = 0; direction < (known->returns_gradient ? 2 : 1); ++direction) {
    known->delay[direction] = job_.TransferTime(sent[direction], phase_);
    known->payload_bytes[direction] = job_.PayloadBytes(sent[direction], phase_);
    known->slot_bytes[direction] = job_.Largest(SlotBytes(received[direction]), phase_);
  }
  return *known;
}

Pipeline Boundaries::PipelineOf(const Layout& layout) {
  Pipeline pipeline{static_cast<int>(job_.sizes.pp), static_cast<int>(job_.sizes.accumulation)};
  int first_copy = 0;
  for (size_t i = 0; i < layout.ranks.size(); first_copy += layout.layer_counts[i++]) {
    PipelineStage& stage = pipeline.stages.emplace_back(
        PipelineStage{layout.ranks[i], job_.WorkOf(first_copy, layout.layer_counts[i])});
    if (phase_ == Phase::kEval) {
      const WideInt held =
          WideInt{std::exchange(stage.work.activation_bytes, 0)} + stage.work.transient_bytes;
      stage.work.transient_bytes =
          Saturate(-FloorDivide(-held * job_.sizes.eval_micro, job_.sizes.micro));
    }
    if (i == 0) continue;
    const Crossing& crossing = Before(first_copy);
    stage.returns_gradient = crossing.returns_gradient;
    if (layout.ranks[i - 1] == stage.rank) continue;
    PipelineStage& before = pipeline.stages[i - 1];
    before.activation_delay = crossing.delay[0];
    before.sent_bytes[0] = crossing.payload_bytes[0];
    stage.slot_bytes[0] = crossing.slot_bytes[0];
    stage.gradient_delay = crossing.delay[1];
    stage.sent_bytes[1] = crossing.payload_bytes[1];
    before.slot_bytes[1] = crossing.slot_bytes[1];
  }
  return pipeline;
}

}  // namespace ppc
