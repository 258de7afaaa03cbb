#include "search/layouts.h"

#include <algorithm>
#include <functional>

#include "ppc/schemas/limits.h"
#include "schedules/schedules.h"
#include "search/lower_bound.h"
#include "search/order_search.h"
#include "search/partition.h"

namespace ppc {
namespace {

// Lower is better. Comparing all ranks, worst first, lets a climb past several equally bad ones.
using Score = std::function<std::vector<int64_t>(const Layout&)>;

// Moves up to `stride` layers at random, and keeps each move that improves the score.
Layout Climb(Layout layout, const Score& score_ranks, int effort, int stride = 1) {
  const int stages = static_cast<int>(layout.ranks.size());
  const auto evaluate = [&](const Layout& each, int& worst_rank) {
    std::vector<int64_t> scores = score_ranks(each);
    worst_rank = static_cast<int>(std::ranges::max_element(scores) - scores.begin());
    std::ranges::sort(scores, std::greater());
    return scores;
  };
  if (std::ranges::max(layout.layer_counts) == 1) return layout;
  int worst_rank = 0;
  std::vector<int64_t> best = evaluate(layout, worst_rank);
  Random random(stages);
  const int64_t trials = std::min(20 * stages * stride, 40'000 / stages) * int64_t{effort};
  for (int64_t trial = 0; trial < trials; ++trial) {
    int from = random.Between(0, stages - 1);
    while (trial % 2 == 0 && layout.ranks[from] != worst_rank) from = (from + 1) % stages;
    const int to = random.Between(0, stages - 1);
    if (from == to || layout.layer_counts[from] == 1) continue;
    Layout moved = MoveLayers(
        layout, from, to,
        stride == 1 ? 1 : random.Between(1, std::min(stride, layout.layer_counts[from] - 1)));
    int moved_worst = 0;
    std::vector<int64_t> scores = evaluate(moved, moved_worst);
    if (scores < best) {
      std::tie(layout, best, worst_rank) =
          std::tuple(std::move(moved), std::move(scores), moved_worst);
    }
  }
  return layout;
}

// What each layer needs with one microbatch in flight.
std::vector<int64_t> LayerBytes(const Job& job) {
  std::vector<int64_t> bytes;
  for (const LayerSpec& layer : job.layers) {
    bytes.insert(
        bytes.end(), layer.repeat,
        layer.work.activation_bytes + (job.memory_bytes > 0 ? layer.work.parameter_bytes : 0));
  }
  return bytes;
}

// How far each rank is over its limits with one microbatch in flight, buffers included.
std::vector<int64_t> Shortfalls(const Job& job, Pipeline pipeline, Phase phase) {
  pipeline.microbatches = std::min(pipeline.microbatches, 5);  // By then no buffer is added.
  std::vector<int64_t> shortfalls;
  for (const RankMemory& rank : MeasureOrder(
           pipeline, phase == Phase::kTrain ? SerialOrder(pipeline) : EvaluationOrder(pipeline),
           phase)) {
    shortfalls.push_back(std::max(job.memory_bytes > 0 ? rank.peak - job.memory_bytes : INT64_MIN,
                                  job.activation_limit_bytes > 0
                                      ? rank.peak_activations - job.activation_limit_bytes
                                      : INT64_MIN));
  }
  return shortfalls;
}

bool AddSplits(std::vector<int>& counts, int layers, int stages, size_t most,
               std::vector<std::vector<int>>& splits) {
  for (int count = stages == 1 ? layers : 1; count <= layers - (stages - 1); ++count) {
    counts.push_back(count);
    if (stages == 1) splits.push_back(counts);
    if (stages == 1 ? splits.size() > most
                    : !AddSplits(counts, layers - count, stages - 1, most, splits)) {
      return false;
    }
    counts.pop_back();
  }
  return true;
}

}  // namespace

Layout MoveLayers(Layout layout, int from, int to, int count) {
  layout.layer_counts[from] -= count;
  layout.layer_counts[to] += count;
  return layout;
}

std::vector<Arrangement> Arrangements(const Job& job, const LayoutRequest& request,
                                      int most_chunks) {
  const int64_t ranks = job.sizes.pp;
  const int64_t room = std::min({int64_t{job.copy_count()}, limits::kStages,
                                 limits::kStageMicrobatches / job.sizes.accumulation}) /
                       ranks;
  const int64_t most =
      request.chunks.value_or(ranks == 1 && !job.eval ? 1 : std::min<int64_t>(room, most_chunks));
  std::vector<Arrangement> all;  // On one rank, more stages change nothing but evaluation's peak.
  for (int chunks = request.chunks.value_or(1); chunks <= most; ++chunks) {
    if (chunks == 2 && request.placement != Placement::kLooped) {
      all.push_back({Placement::kVee, chunks});
    }
    if (request.placement != Placement::kVee) all.push_back({Placement::kLooped, chunks});
  }
  return all;
}

std::vector<Layout> PromisingLayouts(Boundaries& boundaries, const LayoutRequest& request,
                                     Arrangement arrangement, int effort) {
  const Job& job = boundaries.job();
  const int ranks = static_cast<int>(job.sizes.pp);
  const auto place = [&](std::vector<int> counts) {
    return AssignRanks(std::move(counts), ranks, arrangement.placement);
  };
  if (!request.layer_counts.empty()) return {place(request.layer_counts)};

  std::vector<Layout> layouts;
  const auto add = [&](Layout layout) {
    if (std::ranges::count(layouts, layout) == 0) layouts.push_back(std::move(layout));
  };
  const Score busy = [&](const Layout& layout) {
    return boundaries.PipelineOf(layout).BusyTimes();
  };
  const Score bounds = [&](const Layout& layout) {
    const Pipeline pipeline = boundaries.PipelineOf(layout);
    return RankBounds(Chain(pipeline), ActivationLimits(job, pipeline));
  };
  add(place(BalancedSplit(LayerTimes(job), ranks * arrangement.chunks)));
  // What counts is the slowest rank, not the slowest stage, and the room that each has.
  const Layout even_ranks = Climb(layouts[0], busy, effort);
  add(even_ranks);
  add(Climb(even_ranks, bounds, effort));
  if (job.memory_bytes > 0 || job.activation_limit_bytes > 0) {
    add(place(BalancedSplit(LayerBytes(job), ranks * arrangement.chunks)));
  }
  return layouts;
}

Layout LeanestLayout(Boundaries& train, Boundaries& eval, const LayoutRequest& request,
                     Arrangement arrangement, int effort) {
  const Job& job = train.job();
  const Score score = [&](const Layout& layout) {
    std::vector<int64_t> worst = Shortfalls(job, train.PipelineOf(layout), Phase::kTrain);
    if (job.eval) {
      std::ranges::transform(worst, Shortfalls(job, eval.PipelineOf(layout), Phase::kEval),
                             worst.begin(), [](int64_t x, int64_t y) { return std::max(x, y); });
    }
    return worst;
  };
  const int ranks = static_cast<int>(job.sizes.pp);
  const int stages = ranks * arrangement.chunks;
  if (const auto all = AllLayouts(job, request, arrangement, size_t{20'000} * effort / stages)) {
    std::vector<int64_t> worst(all->size());
    std::ranges::transform(*all, worst.begin(),
                           [&](const Layout& each) { return std::ranges::max(score(each)); });
    return (*all)[std::ranges::min_element(worst) - worst.begin()];
  }
  // Long strides, since a cut may have to cross several wide activations to reach a narrow one.
  constexpr int kStride = 8;
  return Climb(AssignRanks(BalancedSplit(LayerBytes(job), stages), ranks, arrangement.placement),
               score, effort, kStride);
}

std::optional<std::vector<Layout>> AllLayouts(const Job& job, const LayoutRequest& request,
                                              Arrangement arrangement, size_t most) {
  const int ranks = static_cast<int>(job.sizes.pp);
  std::vector<std::vector<int>> splits;
  std::vector<int> counts;
  if (!request.layer_counts.empty()) {
    splits.push_back(request.layer_counts);
  } else if (!AddSplits(counts, job.copy_count(), ranks * arrangement.chunks, most, splits)) {
    return std::nullopt;
  }
  std::vector<Layout> layouts;
  layouts.reserve(splits.size());
  for (std::vector<int>& split : splits) {
    layouts.push_back(AssignRanks(std::move(split), ranks, arrangement.placement));
  }
  return layouts;
}

}  // namespace ppc
