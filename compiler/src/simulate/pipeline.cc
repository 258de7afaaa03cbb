#include "simulate/pipeline.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ppc/schemas/arithmetic.h"

namespace ppc {

int RankOf(int stage, int ranks, Placement placement) {
  return placement == Placement::kVee ? std::min(stage, 2 * ranks - 1 - stage) : stage % ranks;
}

Layout AssignRanks(std::vector<int> layer_counts, int ranks, Placement placement) {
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
  const StageMemory& memory = stages[compute.stage].memory;
  switch (compute.kind) {
    case ActionKind::kForward:
      return memory.held;
    case ActionKind::kBackwardInput:
      return memory.deferred - memory.held;
    case ActionKind::kBackwardWeight:
      return -memory.deferred;
    default:
      return -memory.held;
  }
}

int64_t Pipeline::HeldRise(const Action& compute) const {
  const StageMemory& memory = stages[compute.stage].memory;
  switch (compute.kind) {
    case ActionKind::kForward:
      return memory.forward_peak;
    case ActionKind::kBackwardInput:
      return memory.input_peak - memory.held;
    case ActionKind::kBackwardWeight:
      return memory.weight_peak - memory.deferred;
    default:
      return memory.backward_peak - memory.held;
  }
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
  for (const int rank : stage_ranks)
    pipeline.stages.push_back({rank, {1, 1, 1}, {1, 1, 1, 1, 1, 1}});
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
    known->payload_bytes[direction] = job_.PayloadBytes(sent[direction], phase_);
    known->slot_bytes[direction] = job_.Largest(SlotBytes(received[direction]), phase_);
  }
  return *known;
}

StageMemory Boundaries::MemoryAt(const StageSpan& place) {
  if (!job_.layers.front().memory) return MemoryOfStage(job_, place, phase_);  // That is quick.
  const auto [entry, is_new] = memory_.try_emplace(place);
  if (is_new) entry->second = MemoryOfStage(job_, place, phase_);
  return entry->second;
}

// A rank has one copy of a tied parameter or of a data field, however many of its layers use it.
void Boundaries::AddTiesAndData(const Layout& layout, Pipeline& pipeline) {
  const bool counts_data = job_.layers.front().memory != nullptr;
  if (!counts_data && std::ranges::none_of(job_.ties, &TieSpec::parameter_bytes)) return;
  // Padding makes a copy of the last microbatch.
  const bool pads = job_.feed(phase_).last_batch == Feed::LastBatch::kPad;
  while (counts_data && data_bytes_.size() < job_.data.size()) {
    const WideInt bytes = job_.Largest(job_.data[data_bytes_.size()].Bytes(), phase_);
    data_bytes_.push_back(Saturate(bytes * (job_.sizes.accumulation + (pads ? 1 : 0))));
  }
  std::set<std::pair<int, const void*>> counted;
  int copy = 0;
  for (size_t i = 0; i < layout.ranks.size(); ++i) {
    const int rank = layout.ranks[i];
    Resident& resident = pipeline.resident[rank];
    for (const int end = copy + layout.layer_counts[i]; copy < end; ++copy) {
      for (const TieSpec& tie : job_.ties) {
        if (job_.Holds(tie, copy, 1) && !counted.emplace(rank, &tie).second) {
          resident.parameters -= tie.parameter_bytes;
        }
      }
      for (const int field : job_.LayerOf(copy).reads) {
        if (counts_data && counted.emplace(rank, &job_.data[field]).second) {
          resident.data = SaturatingAdd(resident.data, data_bytes_[field]);
        }
      }
    }
  }
}

void Boundaries::AddTieSums(const Layout& layout, Pipeline& pipeline) const {
  for (const TieSpec& tie : job_.ties) {
    if (job_.network.IsFree() || !tie.parameter.requires_grad) continue;
    std::set<int> ranks;
    int copy = 0;
    for (size_t i = 0; i < layout.ranks.size(); copy += layout.layer_counts[i++]) {
      if (job_.Holds(tie, copy, layout.layer_counts[i])) ranks.insert(layout.ranks[i]);
    }
    if (ranks.size() < 2) continue;
    const double bytes = static_cast<double>(job_.Largest(tie.parameter.Bytes(), Phase::kTrain)) /
                         static_cast<double>(job_.sizes.shard);
    const auto holders = static_cast<double>(ranks.size());
    pipeline.ties.push_back(
        {{ranks.begin(), ranks.end()},
         Nanoseconds(job_.network.MessageTime(2 * bytes * (1 - 1 / holders), *ranks.begin(),
                                              *ranks.rbegin(), job_.sizes))});
  }
}

Pipeline Boundaries::PipelineOf(const Layout& layout) {
  Pipeline pipeline{static_cast<int>(job_.sizes.pp), static_cast<int>(job_.sizes.accumulation)};
  pipeline.zero = job_.sizes.zero;
  pipeline.trainer_time = job_.trainer_time;
  int first_copy = 0;
  for (size_t i = 0; i < layout.ranks.size(); first_copy += layout.layer_counts[i++]) {
    const int rank = layout.ranks[i];
    const StageSpan place{first_copy, layout.layer_counts[i], i > 0 && layout.ranks[i - 1] == rank,
                          i + 1 < layout.ranks.size() && layout.ranks[i + 1] == rank};
    PipelineStage& stage = pipeline.stages.emplace_back(
        PipelineStage{rank, job_.WorkOf(first_copy, place.count), MemoryAt(place)});
    pipeline.resident[rank].parameters += stage.work.parameter_bytes;
    stage.shards = ShardMemoryOfStage(job_, place);
    stage.overhead = job_.OverheadOf(first_copy, place.count);
    stage.layers = place.count;
    stage.keeps_weights = pipeline.zero < 3;
    stage.keeps_gradients = pipeline.zero < 2;
    if (i == 0) continue;
    const Crossing& crossing = Before(first_copy);
    stage.returns_gradient = crossing.returns_gradient;
    if (layout.ranks[i - 1] == stage.rank) continue;
    PipelineStage& before = pipeline.stages[i - 1];
    before.activation_delay = job_.TransferTime(crossing.payload_bytes[0], before.rank, rank);
    before.sent_bytes[0] = crossing.payload_bytes[0];
    stage.slot_bytes[0] = crossing.slot_bytes[0];
    stage.gradient_delay = crossing.returns_gradient
                               ? job_.TransferTime(crossing.payload_bytes[1], rank, before.rank)
                               : 0;
    stage.sent_bytes[1] = crossing.payload_bytes[1];
    before.slot_bytes[1] = crossing.slot_bytes[1];
  }
  AddTiesAndData(layout, pipeline);
  AddTieSums(layout, pipeline);
  return pipeline;
}

}  // namespace ppc
