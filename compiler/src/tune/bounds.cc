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

bool SplitsBackward(const NamedSchedule& schedule) {
  return schedule.order != OneForwardOneBackward && schedule.order != Interleaved &&
         schedule.order != BreadthFirst;
}

// What a pass takes beyond its compute, if it gathers its weights.
int64_t GatherStall(int64_t compute, int64_t gather, int layers) {
  return std::max(gather / layers, gather + compute / layers - compute);
}

// Shards that a stage may keep whole, and the time that it loses in a step if it does not.
struct Keepable {
  double bytes = 0;
  double stall = 0;
};

// As if a stage could keep any part of them.
int64_t LeastStall(std::vector<Keepable>& choices, double room) {
  std::ranges::sort(choices, std::greater(),
                    [](const Keepable& each) { return each.stall / (each.bytes + 1); });
  double stall = 0;
  double left = room;
  for (const Keepable& each : choices) {
    const double kept = each.bytes > room ? 0 : std::min(each.bytes, left);
    stall += each.bytes > 0 ? each.stall * (1 - kept / each.bytes) : 0;
    left -= kept;
  }
  return static_cast<int64_t>(0.999 * stall);
}

double TimeOf(const estimate::Passes& passes, const Problem& problem, const Sizes& sizes) {
  const auto link = [](const v1::Network::Link& given) {
    return Network::Link{given.latency_us(), given.bytes_per_second()};
  };
  const Network network{link(problem.cluster.network().within_node()),
                        link(problem.cluster.network().between_nodes())};
  double time = passes.forward + passes.backward_input + passes.backward_weight;
  for (const v1::Traffic& each : passes.traffic)
    time += std::max(0.0, network.TrafficTime(each, sizes) - each.hidden_us());
  return time;
}

}  // namespace

Bound BoundOfSetting(const Problem& problem, const Setting& setting) {
  const estimate::Training& training = setting.training;
  const estimate::Architecture& model = *setting.model;
  Sizes sizes = training.sizes;
  sizes.ep = training.method.expert_parallel;
  const estimate::Passes head = estimate::PassesOfHead(training);
  double time = TimeOf(head, problem, sizes);
  double quickest_forward = head.forward;
  double in_use = head.held;
  estimate::Parameters parameters = estimate::OfEmbedding(model);
  for (auto at = model.blocks.begin(), end = at; at != model.blocks.end(); at = end) {
    while (end != model.blocks.end() && *end == *at) ++end;
    const estimate::Passes passes = estimate::PassesOfBlock(training, *at, /*whole=*/false);
    time += Real(end - at) * TimeOf(passes, problem, sizes);
    quickest_forward = std::min(quickest_forward, passes.forward);
    in_use = std::max(in_use, passes.held);
    const estimate::Parameters own = estimate::OfBlock(model, *at);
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
  // On average a rank waits for half of the others to start, and the first may have no block.
  const double ranks = Real(sizes.pp);
  const double start = quickest_forward * std::max(0.0, (ranks - 3) / 2);
  constexpr double kRounding = 0.999;  // Each layer's cost is rounded.
  return {
      estimate::Whole(kRounding * 1000 * (start + time * Real(sizes.accumulation) / ranks)),
      estimate::Whole(kRounding * std::max(bytes / ranks + (sizes.pp == 1 ? in_use : 0), in_use))};
}

Crowding CrowdingOf(const ActionLists& order, const Shape& shape) {
  const int stages = shape.ranks * shape.chunks;
  Crowding crowding{.held = std::vector<int>(stages), .deferred = std::vector<int>(stages)};
  const auto follow = [](const Action& action, int& held, int& deferred) {
    held += action.kind == ActionKind::kForward          ? 1
            : action.kind == ActionKind::kBackwardWeight ? 0
                                                         : -1;
    deferred += action.kind == ActionKind::kBackwardInput    ? 1
                : action.kind == ActionKind::kBackwardWeight ? -1
                                                             : 0;
  };
  for (const std::vector<Action>& list : order) {
    std::tuple<bool, int, size_t> best = {false, 0, 0};
    int held = 0;
    int deferred = 0;
    int begun = 0;
    bool has_ended = false;
    for (size_t i = 0; i < list.size(); ++i) {
      const ActionKind kind = list[i].kind;
      if (kind == ActionKind::kBackward || kind == ActionKind::kBackwardInput) {
        begun += list[i].microbatch == 0 ? 1 : 0;
        best = std::max(best, {begun == shape.chunks && !has_ended, held + deferred, i});
        has_ended |= list[i].microbatch == shape.microbatches - 1;
      }
      follow(list[i], held, deferred);
    }
    const auto& [is_steady, count, moment] = best;
    crowding.ranks.push_back({list[moment].stage, is_steady});
    for (size_t i = 0; i < moment; ++i)
      follow(list[i], crowding.held[list[i].stage], crowding.deferred[list[i].stage]);
  }
  int in_flight = 0;
  int deferred = 0;
  int most = 1;
  for (const Action& action : order[0]) {
    if (action.stage == 0) follow(action, in_flight, deferred);
    most = std::max(most, in_flight);
  }
  crowding.round_trips = static_cast<int>(CeilDivide(shape.microbatches, most));
  return crowding;
}

struct PricedLayers::StageSums {
  int rank = 0;
  int layers = 0;
  const LayerSpec* last = nullptr;
  int64_t forward = 0;
  int64_t backward_input = 0;
  int64_t backward_weight = 0;
  int64_t reduction = 0;  // less its cover
  int64_t closing = 0;
  int64_t optimizer = 0;
  int64_t gather = 0;
  int64_t scatter = 0;

  // Bytes.
  int64_t parameters = 0;
  int64_t held = 0;
  int64_t deferred = 0;
  WholeBytes whole;
  WholeBytes largest;  // of one layer

  int64_t Time() const { return forward + backward_input + backward_weight; }
};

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

std::vector<PricedLayers::StageSums> PricedLayers::Sum(const Staging& staging,
                                                       int recomputed) const {
  std::vector<StageSums> stages(staging.layer_counts.size());
  ForEach(staging, recomputed, [&](int stage, const LayerSpec& layer) {
    StageSums& sums = stages[stage];
    if (sums.layers++ == 0) {
      sums.rank = RankOf(stage, static_cast<int>(job_.sizes.pp), staging.schedule->placement);
    } else {
      sums.held += layer.memory->inputs[0].type_bytes;
    }
    sums.last = &layer;
    sums.forward += layer.work.forward;
    sums.backward_input += layer.work.backward_input;
    sums.backward_weight += layer.work.backward_weight;
    sums.reduction += layer.overhead.reduction - layer.overhead.reduction_cover;
    sums.closing += layer.overhead.closing;
    sums.optimizer += layer.overhead.optimizer;
    sums.gather += layer.overhead.gather;
    sums.scatter += layer.overhead.scatter;
    sums.parameters += layer.work.parameter_bytes;
    sums.held += layer.recompute ? 0 : layer.memory->own_activation_bytes;
    sums.deferred += layer.memory->own_weight_grad_bytes;
    sums.whole.weights += layer.whole.weights;
    sums.whole.gradients += layer.whole.gradients - layer.whole.gradient_shards;
    sums.largest.weights = std::max(sums.largest.weights, layer.whole.weights);
    sums.largest.gradients = std::max(sums.largest.gradients, layer.whole.gradients);
  });
  return stages;
}

// A rank starts once a microbatch has reached it, and does all its work. Unless weight gradients
// can wait, its last backward must then travel to the first stage, which ends the step.
int64_t PricedLayers::TimeBound(const Staging& staging, int recomputed) const {
  const int ranks = static_cast<int>(job_.sizes.pp);
  const std::vector<StageSums> stages = Sum(staging, recomputed);
  std::vector<int64_t> busy(ranks);
  std::vector<StageSums> closing(ranks);
  for (const StageSums& sums : stages) {
    busy[sums.rank] += sums.Time() * job_.sizes.accumulation;
    closing[sums.rank].closing += sums.closing;
    closing[sums.rank].optimizer += sums.optimizer;
  }
  const bool drains = !SplitsBackward(*staging.schedule);
  const int first_layers = staging.layer_counts[0];
  int64_t before = GatherStall(stages[0].forward, stages[0].gather, first_layers);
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

Bound PricedLayers::CrowdedBound(const Staging& staging, int recomputed,
                                 const Crowding& crowding) const {
  const std::vector<StageSums> stages = Sum(staging, recomputed);
  const int64_t zero = job_.sizes.zero;
  const int64_t microbatches = job_.sizes.accumulation;
  const bool splits = SplitsBackward(*staging.schedule);
  std::vector<Bound> ranks(job_.sizes.pp);
  std::vector<std::vector<Keepable>> choices(zero < 2 ? 0 : ranks.size());
  Bound bound;
  for (size_t i = 0; i < stages.size(); ++i) {
    const StageSums& stage = stages[i];
    const bool is_steady = crowding.ranks[stage.rank].is_steady && microbatches > 1;
    Bound& rank = ranks[stage.rank];
    bound.time +=
        (splits ? stage.forward + stage.backward_input : stage.Time()) * crowding.round_trips;
    rank.time += stage.Time() * microbatches;
    rank.bytes += stage.parameters + stage.held * crowding.held[i] +
                  stage.deferred * crowding.deferred[i] +
                  (zero == 1 && is_steady ? stage.whole.gradients : 0);
    if (zero < 2 || !is_steady) continue;
    const int64_t last_pass = stage.backward_weight + (splits ? 0 : stage.backward_input);
    const int64_t scatter = stage.scatter - stage.scatter / stage.layers - last_pass;
    const auto gather = [&](int64_t pass) { return GatherStall(pass, stage.gather, stage.layers); };
    const int64_t gathers =
        gather(stage.forward) + gather(last_pass) + (splits ? gather(stage.backward_input) : 0);
    choices[stage.rank].push_back(
        {Real(stage.whole.gradients), Real(std::max<int64_t>(0, scatter) * microbatches)});
    if (zero == 3)
      choices[stage.rank].push_back({Real(stage.whole.weights), Real(gathers * microbatches)});
  }
  if (!job_.ties.empty() && stages.back().rank == 0) ranks[0].bytes -= job_.ties[0].parameter_bytes;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const StageSums& stage = stages[crowding.ranks[i].stage];
    const LayerMemory& last = *stage.last->memory;
    const int64_t bytes = ranks[i].bytes + last.backward.bytes +
                          (stage.last->recompute ? last.own_activation_bytes : 0);
    const int64_t shards =
        (zero == 3 ? std::min(stage.whole.weights, 2 * stage.largest.weights) : 0) +
        (zero >= 2 && !splits ? std::min(stage.whole.gradients, stage.largest.gradients) : 0);
    bound.bytes = std::max(bound.bytes, bytes + shards);
    if (zero >= 2)
      bound.time = std::max(
          bound.time, ranks[i].time + LeastStall(choices[i], Real(job_.memory_bytes - bytes)));
  }
  return bound;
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
  bound.time += GatherStall(first.work.forward, first.overhead.gather, first.layers) + update;
  return bound;
}

}  // namespace ppc::tune
