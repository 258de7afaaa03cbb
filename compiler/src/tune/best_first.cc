#include "tune/best_first.h"

#include <algorithm>
#include <deque>
#include <queue>
#include <set>

#include "ppc/compiler/compile.h"
#include "ppc/compiler/simulate.h"
#include "simulate/issued_time.h"
#include "simulate/memory.h"
#include "simulate/shard_moves.h"
#include "tune/bounds.h"

namespace ppc::tune {
namespace {

// The best layout so far for each set of axes.
class Leaders {
 public:
  explicit Leaders(int count) : count_(count) {}

  // No layout that takes longer can be among the best.
  int64_t threshold() const { return threshold_; }
  int64_t TimeToBeat(const Setting& setting) const {
    const auto found = best_.find(AxesOf(setting));
    return found == best_.end() ? threshold_ : std::min(threshold_, found->second.time);
  }

  void Offer(const Timed& timed) {
    Timed& best = best_.try_emplace(AxesOf(timed.candidate.setting), timed).first->second;
    if (Merit(timed) < Merit(best)) best = timed;
    const std::vector<Timed> first = Best();
    if (std::ssize(first) == count_) threshold_ = first.back().time;
  }

  std::vector<Timed> Best() const {
    std::vector<Timed> all;
    all.reserve(best_.size());
    for (const auto& [axes, timed] : best_) all.push_back(timed);
    std::ranges::stable_sort(all, {}, Merit);
    all.resize(std::min<size_t>(all.size(), count_));
    return all;
  }

 private:
  using Axes = std::array<int64_t, 4>;

  static Axes AxesOf(const Setting& setting) {
    const Sizes& sizes = setting.training.sizes;
    return {sizes.pp, sizes.tp, sizes.cp, setting.training.method.expert_parallel};
  }
  static std::tuple<int64_t, int64_t, int> Merit(const Timed& timed) {
    return {timed.time, timed.peak_bytes, timed.candidate.setting.training.method.zero};
  }

  int count_;
  int64_t threshold_ = INT64_MAX;
  std::map<Axes, Timed> best_;
};

class BestFirst {
 public:
  BestFirst(const Problem& problem, int count)
      : problem_(problem),
        limit_(static_cast<int64_t>(problem.cluster.memory_bytes())),
        settings_(ListSettings(problem)),
        leaders_(count) {}

  Outcome Run(bool stops_at_first) {
    for (size_t i = 0; i < settings_.size(); ++i) {
      const Bound bound = BoundOfSetting(problem_, settings_[i]);
      if (bound.bytes <= limit_) queue_.push({bound.time, Step::kSetting, i});
    }
    while (!queue_.empty() && queue_.top().time <= leaders_.threshold()) {
      const Node node = queue_.top();
      queue_.pop();
      if (node.time > leaders_.TimeToBeat(settings_[node.setting])) continue;
      if (node.step >= Step::kOrder && fits_at_stage_one_.contains(ApartFromZero(node))) continue;
      if (node.step == Step::kSetting) Open(node);
      if (node.step == Step::kSums) CheckSums(node);
      if (node.step == Step::kOrder) CheckOrder(node);
      if (node.step == Step::kSimulation && Simulate(node) && stops_at_first) break;
    }
    return {leaders_.Best(), HasLayouts(), simulated_};
  }

 private:
  // What is to be done next for a node.
  enum class Step : uint8_t { kSetting, kSums, kOrder, kSimulation };

  struct Node {
    int64_t time = 0;
    Step step = Step::kSetting;
    size_t setting = 0;
    size_t opened = 0;
    int staging = 0;
    int recomputed = 0;

    auto operator<=>(const Node&) const = default;
  };

  // A schedule, with its ranks, chunks and microbatches.
  using OrderKey = std::tuple<const NamedSchedule*, int, int, int>;

  struct Opened {
    PricedLayers layers;
    std::vector<Staging> stagings;
  };

  const Staging& StagingOf(const Node& node) const {
    return opened_[node.opened].stagings[node.staging];
  }
  const PricedLayers& LayersOf(const Node& node) const { return opened_[node.opened].layers; }
  OrderKey KeyOf(const Node& node) const {
    const Sizes& sizes = settings_[node.setting].training.sizes;
    return {StagingOf(node).schedule, sizes.pp, StagingOf(node).chunks, sizes.accumulation};
  }

  // It lasts until the next call.
  const ActionLists& OrderOf(const Node& node) {
    constexpr int64_t kMostCachedCells = 4'000'000;
    const OrderKey key = KeyOf(node);
    if (const auto found = orders_.find(key); found != orders_.end()) return found->second;
    const auto& [schedule, ranks, chunks, microbatches] = key;
    if (cached_cells_ > kMostCachedCells) {
      orders_.clear();
      cached_cells_ = 0;
    }
    cached_cells_ += int64_t{ranks} * chunks * microbatches;
    return orders_[key] = schedule->order({ranks, chunks, microbatches});
  }

  bool HasLayouts() const {
    const std::vector<int64_t> times(problem_.model.layers() + 2, 1);
    return std::ranges::any_of(settings_, [&](const Setting& setting) {
      return !ListStagings(problem_, setting, times).empty();
    });
  }

  // ppc's later ZeRO stages are at best as fast as the first, and differ in nothing else.
  std::tuple<size_t, int, int> ApartFromZero(const Node& node) const {
    const int64_t zero = settings_[node.setting].training.method.zero;
    const bool follows = problem_.framework == Framework::kPpc && !problem_.zero && zero > 1;
    return {node.setting - (follows ? zero - 1 : 0), node.staging, node.recomputed};
  }

  void Push(Node node, Step step, int64_t time) {
    node.step = step;
    node.time = time;
    if (time <= leaders_.TimeToBeat(settings_[node.setting])) queue_.push(node);
  }

  void Open(Node node) {
    const Setting& setting = settings_[node.setting];
    std::optional<PricedLayers> layers = PricedLayers::Of(problem_, setting);
    if (!layers) return;
    std::vector<Staging> stagings = ListStagings(problem_, setting, layers->Times());
    node.opened = opened_.size();
    const Opened& opened = opened_.emplace_back(Opened{std::move(*layers), std::move(stagings)});
    for (const Staging& staging : opened.stagings) {
      node.recomputed = RecomputationsOf(problem_, setting, staging).first;
      Push(node, Step::kSums, opened.layers.TimeBound(staging, node.recomputed));
      ++node.staging;
    }
  }

  Bound CrowdedBound(const Node& node, int recomputed) {
    const auto [entry, is_new] = crowding_.try_emplace(KeyOf(node));
    const auto& [schedule, ranks, chunks, microbatches] = entry->first;
    if (is_new) entry->second = CrowdingOf(OrderOf(node), {ranks, chunks, microbatches});
    return LayersOf(node).CrowdedBound(StagingOf(node), recomputed, entry->second);
  }

  // More recomputation is tried even where this much fits, as it may leave room for whole weights.
  void CheckSums(Node node) {
    const Ladder ladder = RecomputationsOf(problem_, settings_[node.setting], StagingOf(node));
    if (const Bound bound = CrowdedBound(node, node.recomputed); bound.bytes <= limit_) {
      Push(node, Step::kOrder, std::max(node.time, bound.time));
    } else if (node.recomputed == ladder.first && CrowdedBound(node, ladder.last).bytes > limit_) {
      return;
    }
    node.recomputed += ladder.step;
    if (node.recomputed <= ladder.last)
      Push(node, Step::kSums, LayersOf(node).TimeBound(StagingOf(node), node.recomputed));
  }

  void CheckOrder(const Node& node) {
    const Bound bound = BoundOfOrder(LayersOf(node).PipelineOf(StagingOf(node), node.recomputed),
                                     OrderOf(node), limit_);
    if (bound.bytes <= limit_) Push(node, Step::kSimulation, std::max(node.time, bound.time));
  }

  // Returns whether it fits.
  bool Simulate(const Node& node) {
    ++simulated_;
    Pipeline pipeline = LayersOf(node).PipelineOf(StagingOf(node), node.recomputed);
    const ActionLists& order = OrderOf(node);
    KeepWhatFits(pipeline, order, Phase::kTrain, limit_);
    const std::vector<std::vector<Issued>> lists = OrderIssue(pipeline, order);
    int64_t peak = 0;
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      const std::vector<int64_t> slots = AssignSlots(pipeline, lists[rank]).slot_bytes;
      peak = std::max(peak, MeasureRank(pipeline, rank, lists[rank], slots).peak);
      if (peak > limit_) return false;
    }
    if (pipeline.zero == 1) fits_at_stage_one_.insert(ApartFromZero(node));
    leaders_.Offer({{settings_[node.setting], StagingOf(node), node.recomputed},
                    PlayStep(pipeline, lists).time,
                    peak});
    return true;
  }

  const Problem& problem_;
  int64_t limit_;
  std::vector<Setting> settings_;
  std::deque<Opened> opened_;
  std::map<OrderKey, Crowding> crowding_;
  std::map<OrderKey, ActionLists> orders_;
  int64_t cached_cells_ = 0;
  std::priority_queue<Node, std::vector<Node>, std::greater<>> queue_;
  std::set<std::tuple<size_t, int, int>> fits_at_stage_one_;
  Leaders leaders_;
  int64_t simulated_ = 0;
};

}  // namespace

Outcome SearchBestFirst(const Problem& problem, int count) {
  return BestFirst(problem, count).Run(/*stops_at_first=*/false);
}

Outcome SearchAll(const Problem& problem, int count) {
  Leaders leaders(count);
  Outcome outcome;
  for (const Setting& setting : ListSettings(problem)) {
    const std::optional<PricedLayers> layers = PricedLayers::Of(problem, setting);
    if (!layers) continue;
    for (const Staging& staging : ListStagings(problem, setting, layers->Times())) {
      const Ladder ladder = RecomputationsOf(problem, setting, staging);
      for (int recomputed = ladder.first; recomputed <= ladder.last; recomputed += ladder.step) {
        const Candidate candidate{setting, staging, recomputed};
        const Simulation step =
            ppc::Simulate(*CompileOrThrow({ModelOf(problem, candidate), SourceMap()}).plan);
        ++outcome.simulated;
        if (std::cmp_less_equal(step.PeakBytes(), problem.cluster.memory_bytes()))
          leaders.Offer({candidate, step.issued_time, step.PeakBytes()});
      }
    }
  }
  return {leaders.Best(), outcome.simulated > 0, outcome.simulated};
}

bool AnyFits(Problem problem) {
  problem.recomputes_all = true;
  problem.micro = std::max<int64_t>(1, problem.micro);
  return !BestFirst(problem, 1).Run(/*stops_at_first=*/true).best.empty();
}

}  // namespace ppc::tune
