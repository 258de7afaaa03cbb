#include "tune/bounds.h"

#include <algorithm>

#include "estimate/passes.h"
#include "estimate/real.h"
#include "estimate/state.h"
#include "ppc/schemas/arithmetic.h"
#include "simulate/issued_time.h"
#include "simulate/timing.h"

namespace ppc::tune {
namespace {

using estimate::Real;

bool SplitsBackward(const NamedSchedule& schedule) {
  return schedule.order != OneForwardOneBackward && schedule.order != Interleaved &&
         schedule.order != BreadthFirst;
}

// The parts of a stage's overhead that the bounds need.
struct StageSums {
  int64_t forward = 0;
  int64_t backward_input = 0;
  int64_t backward_weight = 0;
  int64_t reduction = 0;  // less its cover
  int64_t closing = 0;
  int64_t optimizer = 0;
  int64_t gather = 0;
  int64_t scatter = 0;
};

// What the first forward of the step takes beyond its compute, if it gathers its weights.
int64_t FirstStall(int64_t forward, int64_t gather, int layers) {
  return std::max(gather / layers, gather + forward / layers - forward);
}

}  // namespace

Bound BoundOfSetting(const Setting& setting) {
  const estimate::Training& training = setting.training;
  const estimate::Architecture& model = *setting.model;
  const auto time_of = [](const estimate::Passes& passes) {
    return passes.forward + passes.backward_input + passes.backward_weight;
  };
  double time = time_of(estimate::PassesOfHead(training));
  estimate::Parameters parameters = estimate::OfEmbedding(model);
  for (auto at = model.blocks.begin(), end = at; at != model.blocks.end(); at = end) {
    while (end != model.blocks.end() && *end == *at) ++end;
    const estimate::Parameters own = estimate::OfBlock(model, *at);
    time += Real(end - at) * time_of(estimate::PassesOfBlock(training, *at, /*whole=*/true));
    parameters.split += Real(end - at) * own.split;
    parameters.expert += Real(end - at) * own.expert;
  }
  v1::Cost cost;
  estimate::WriteState(training, parameters, false, cost);
  auto bytes = static_cast<double>(cost.parameter_bytes());
  if (cost.has_state() && training.method.zero > 0) {
    const uint64_t weights = cost.state().weight_bytes() + cost.expert_state().weight_bytes();
    bytes = std::max(bytes / Real(training.sizes.dp),
                     training.method.zero < 3 ? static_cast<double>(weights) : 0);
  }
  const double share = 0.999 / Real(training.sizes.pp);  // Each layer's cost is rounded.
  return {estimate::Whole(share * 1000 * time * Real(training.sizes.accumulation)),
          estimate::Whole(share * bytes)};
}

std::vector<int> InFlight(const ActionLists& order, int stages) {
  std::vector<int> held(stages);
  const auto change = [](const Action& action) {
    return action.kind == ActionKind::kForward          ? 1
           : action.kind == ActionKind::kBackwardWeight ? 0
                                                        : -1;
  };
  for (const std::vector<Action>& list : order) {
    size_t fullest = 0;
    int count = 0;
    int most = 0;
    for (size_t i = 0; i < list.size(); ++i) {
      count += change(list[i]);
      if (count > most) std::tie(most, fullest) = std::pair(count, i);
    }
    for (size_t i = 0; i <= fullest; ++i) held[list[i].stage] += change(list[i]);
  }
  return held;
}

std::optional<PricedLayers> PricedLayers::Of(const Problem& problem, const Setting& setting) {
  PricedLayers priced;
  std::vector<estimate::LayerChoice> kinds = {{'E'}};
  priced.kinds_.push_back({0, 0});
  for (const estimate::Block& block : setting.model->blocks) {
    const auto index = static_cast<int>(
        std::ranges::find(kinds, estimate::LayerChoice{'t', block}) - kinds.begin());
    if (index == std::ssize(kinds)) kinds.insert(kinds.end(), {{'t', block}, {'t', block, true}});
    priced.kinds_.push_back({index, index + 1});
  }
  const int head = static_cast<int>(kinds.size());
  priced.kinds_.push_back({head, head});
  kinds.push_back({'L'});
  v1::Model model = StartModel(problem, setting);
  estimate::WriteTransformer(setting.training, kinds, model);
  Diagnostics faults;
  std::optional<Job> job = AnalyzeModel(model, SourceMap(), faults);
  if (!faults.ok()) return std::nullopt;
  priced.job_ = std::move(*job);
  return priced;
}

template <typename Visit>
void PricedLayers::ForEach(const Staging& staging, int recomputed, Visit visit) const {
  auto kind = kinds_.begin();
  for (int stage = 0; stage < std::ssize(staging.layer_counts); ++stage) {
    const int marked = recomputed + (stage == 0 ? 1 : 0);  // The embedding is no block.
    for (int i = 0; i < staging.layer_counts[stage]; ++i, ++kind)
      visit(stage, job_.layers[(*kind)[i < marked ? 1 : 0]]);
  }
}

std::vector<int64_t> PricedLayers::Times() const {
  std::vector<int64_t> times;
  for (const auto& [plain, recomputed] : kinds_) {
    const Work& work = job_.layers[plain].work;
    times.push_back(work.forward + work.backward_input + work.backward_weight);
  }
  return times;
}

// A rank starts once a microbatch has reached it, and does all its work. Unless weight gradients
// can wait, its last backward must then travel to the first stage, which ends the step.
int64_t PricedLayers::TimeBound(const Staging& staging, int recomputed) const {
  const int ranks = static_cast<int>(job_.sizes.pp);
  std::vector<StageSums> stages(staging.layer_counts.size());
  ForEach(staging, recomputed, [&](int stage, const LayerSpec& layer) {
    StageSums& sums = stages[stage];
    sums.forward += layer.work.forward;
    sums.backward_input += layer.work.backward_input;
    sums.backward_weight += layer.work.backward_weight;
    sums.reduction += layer.overhead.reduction - layer.overhead.reduction_cover;
    sums.closing += layer.overhead.closing;
    sums.optimizer += layer.overhead.optimizer;
    sums.gather += layer.overhead.gather;
    sums.scatter += layer.overhead.scatter;
  });
  std::vector<int64_t> busy(ranks);
  std::vector<StageSums> closing(ranks);
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const StageSums& sums = stages[stage];
    const int rank = RankOf(stage, ranks, staging.schedule->placement);
    busy[rank] +=
        (sums.forward + sums.backward_input + sums.backward_weight) * job_.sizes.accumulation;
    closing[rank].closing += sums.closing;
    closing[rank].optimizer += sums.optimizer;
  }
  const bool drains = !SplitsBackward(*staging.schedule);
  const int first_layers = staging.layer_counts[0];
  int64_t before = FirstStall(stages[0].forward, stages[0].gather, first_layers);
  int64_t time = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const StageSums& own = stages[rank];
    time = std::max(time, before + busy[rank] + (drains ? 0 : closing[rank].closing));
    before += own.forward + (drains ? own.backward_input + own.backward_weight : 0);
  }
  if (drains) {
    // More recomputation covers more of the reduction, but takes at least as long itself.
    time += stages[0].scatter / first_layers + std::max<int64_t>(0, stages[0].reduction) +
            closing[0].closing;
  }
  return time + std::ranges::max(closing, {}, &StageSums::optimizer).optimizer;
}

int64_t PricedLayers::MemoryBound(const Staging& staging, int recomputed,
                                  const std::vector<int>& in_flight) const {
  const int ranks = static_cast<int>(job_.sizes.pp);
  const auto rank_of = [&](int stage) { return RankOf(stage, ranks, staging.schedule->placement); };
  std::vector<int64_t> bytes(ranks);
  int rank = 0;
  int last_stage = -1;
  ForEach(staging, recomputed, [&](int stage, const LayerSpec& layer) {
    const bool is_first = std::exchange(last_stage, stage) != stage;
    if (is_first) rank = rank_of(stage);
    const int64_t held = (layer.recompute ? 0 : layer.memory->own_activation_bytes) +
                         (is_first ? 0 : layer.memory->inputs[0].type_bytes);
    bytes[rank] += layer.work.parameter_bytes + held * in_flight[stage];
  });
  if (!job_.ties.empty() && rank == 0) bytes[0] -= job_.ties[0].parameter_bytes;
  return std::ranges::max(bytes);
}

Pipeline PricedLayers::PipelineOf(const Staging& staging, int recomputed) const {
  Job job = job_;
  job.layers.clear();
  const LayerSpec* last = nullptr;
  int copy = 0;
  ForEach(staging, recomputed, [&](int, const LayerSpec& layer) {
    if (std::exchange(last, &layer) == &layer) {
      ++job.layers.back().repeat;
    } else {
      job.layers.emplace_back(layer).first_copy = copy;
    }
    ++copy;
  });
  for (TieSpec& tie : job.ties) tie.layers = {0, static_cast<int>(job.layers.size()) - 1};
  return Boundaries(job, Phase::kTrain)
      .PipelineOf(AssignRanks(staging.layer_counts, static_cast<int>(job.sizes.pp),
                              staging.schedule->placement));
}

Bound BoundOfOrder(const Pipeline& pipeline, const ActionLists& order, int64_t limit) {
  Bound bound;
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    bound.bytes = std::max(bound.bytes, SaturatingAdd(pipeline.resident[rank].parameters,
                                                      PeakActivations(pipeline, order[rank])));
  }
  if (bound.bytes > limit) return bound;
  const Timing timing = Time(pipeline, order).value();
  int64_t update = 0;
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    const Action& last = order[rank].back();
    const PipelineStage& stage = pipeline.stages[last.stage];
    const Overhead& overhead = stage.overhead;
    const int64_t tail =
        std::max(overhead.scatter / stage.layers, overhead.scatter - pipeline.Duration(last));
    bound.time = std::max(bound.time,
                          timing.slots[rank].back().end + tail +
                              std::max<int64_t>(0, overhead.reduction - overhead.reduction_cover));
    update = std::max(update, UpdateTime(pipeline, rank));
  }
  const PipelineStage& first = pipeline.stages[0];
  bound.time += FirstStall(first.work.forward, first.overhead.gather, first.layers) + update;
  return bound;
}

}  // namespace ppc::tune
