// AUTO in three rounds. Every promising layout gets the named schedules and a few greedy runs. The
// best few then get the bulk of the work. Last, single layers are moved under the winning order.
// Work is counted in operations visited, so the result does not depend on the machine.
#include "search/search.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "ppc/schemas/text.h"
#include "schedules/schedules.h"
#include "search/exact.h"
#include "search/layouts.h"
#include "search/order_search.h"

namespace ppc {
namespace {

constexpr int64_t kWorkPerEffort = 11'000'000;
constexpr int kMostChunks = 16;
constexpr size_t kFinalists = 3;
constexpr size_t kMostExactLayouts = 200;

// Two halves cost a little more than a whole backward, so they are joined again wherever the
// weight gradient follows at once and the gradient would only have waited for its consumer.
ActionLists JoinHalves(const Pipeline& pipeline, const ActionLists& order) {
  const Timing timing = *Time(pipeline, order);
  std::vector<int64_t> needed_at(
      static_cast<size_t>(pipeline.stage_count()) * pipeline.microbatches, INT64_MAX);
  const auto cell = [&](int stage, int microbatch) -> int64_t& {
    return needed_at[static_cast<size_t>(stage) * pipeline.microbatches + microbatch];
  };
  for (size_t rank = 0; rank < order.size(); ++rank) {
    for (size_t i = 0; i < order[rank].size(); ++i) {
      const Action& action = order[rank][i];
      const bool takes_gradient =
          action.kind == ActionKind::kBackward || action.kind == ActionKind::kBackwardInput;
      if (takes_gradient && action.stage + 1 < pipeline.stage_count()) {
        cell(action.stage + 1, action.microbatch) =
            timing.slots[rank][i].end - pipeline.Duration(action);
      }
    }
  }
  ActionLists joined(order.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    for (size_t i = 0; i < order[rank].size(); ++i) {
      const auto [kind, stage, microbatch] = order[rank][i];
      if (kind == ActionKind::kBackwardWeight &&
          joined[rank].back() == Action{ActionKind::kBackwardInput, stage, microbatch} &&
          timing.slots[rank][i].end + pipeline.stages[stage].gradient_delay <=
              cell(stage, microbatch)) {
        joined[rank].back().kind = ActionKind::kBackward;
      } else {
        joined[rank].push_back(order[rank][i]);
      }
    }
  }
  return joined;
}

class AutoSearch {
 public:
  AutoSearch(const SearchProblem& problem, Diagnostics& out)
      : problem_(problem),
        out_(out),
        job_(problem.job),
        effort_(std::max(1, problem.options.effort)),
        budget_(kWorkPerEffort * effort_),
        boundaries_(job_, Phase::kTrain),
        eval_boundaries_(job_, Phase::kEval) {}

  std::optional<SearchResult> Run() {
    std::optional<std::vector<Option>> options =
        problem_.options.exact ? AllOptions() : PromisingOptions();
    if (!options) return std::nullopt;
    Survey(*options);
    if (finalists_.empty() && !problem_.options.exact) {
      const std::vector<Option> leanest = LeanestOptions();
      Survey(leanest);
      options->insert(options->end(), leanest.begin(), leanest.end());
    }
    if (finalists_.empty()) {
      ReportNothingFits(*options);
      return std::nullopt;
    }
    Refine();
    if (problem_.request.layer_counts.empty() && !problem_.options.exact) ShiftLayers();
    if (problem_.options.exact && !ProveOptimum(*options)) return std::nullopt;

    const OrderSearch& best = *finalists_[0];
    ActionLists order = JoinHalves(best.pipeline(), best.order());
    if ((job_.memory_bytes > 0 || job_.activation_limit_bytes > 0) &&
        !Fits(job_, MeasureOrder(best.pipeline(), order))) {
      order = best.order();
    }
    const int64_t bound = std::max(best.lower_bound(), proved_bound_);
    return SearchResult{
        best.layout(),
        std::move(order),
        {best.step_time(), bound, best.step_time() <= bound, static_cast<int>(options->size())}};
  }

 private:
  struct Option {
    Layout layout;
    Placement placement;
    bool is_default = false;  // the split that a named schedule would get
  };

  std::vector<Option> PromisingOptions() {
    std::vector<Option> options;
    for (const Arrangement arrangement : Arrangements(job_, problem_.request, kMostChunks)) {
      const size_t first = options.size();
      for (Layout& layout : PromisingLayouts(boundaries_, problem_.request, arrangement, effort_)) {
        options.push_back({std::move(layout), arrangement.placement, options.size() == first});
      }
    }
    return options;
  }

  std::vector<Option> LeanestOptions() {
    std::vector<Option> options;
    for (const Arrangement arrangement : Arrangements(job_, problem_.request, kMostChunks)) {
      options.push_back(
          {LeanestLayout(boundaries_, eval_boundaries_, problem_.request, arrangement, effort_),
           arrangement.placement});
    }
    return options;
  }

  std::optional<std::vector<Option>> AllOptions() {
    std::vector<Option> options;
    for (const Arrangement arrangement : Arrangements(job_, problem_.request, INT32_MAX)) {
      const int64_t operations = 3 * job_.sizes.pp * arrangement.chunks * job_.sizes.accumulation;
      const auto layouts =
          operations > kMostExactOperations
              ? std::nullopt
              : AllLayouts(job_, problem_.request, arrangement, kMostExactLayouts - options.size());
      if (!layouts || options.size() + layouts->size() > kMostExactLayouts) {
        Fail(Code::kBadInput, fmt::format("the problem is too large for --exact, which takes up to "
                                          "{} operations (3 x stages x microbatches) "
                                          "and {} ways to split the layers",
                                          kMostExactOperations, kMostExactLayouts))
            .Help("set the partition or use fewer microbatches; or use --effort instead");
        return std::nullopt;
      }
      for (const Layout& layout : *layouts) {
        options.push_back({layout, arrangement.placement, true});
      }
    }
    return options;
  }

  Diagnostic& Fail(Code code, std::string message, const std::string& field = "schedule") {
    return out_.Error(code, std::move(message)).At(problem_.source.Find(field, field));
  }

  std::unique_ptr<OrderSearch> Start(Layout layout, Placement placement) {
    return std::make_unique<OrderSearch>(
        boundaries_, std::move(layout), placement, [this](int64_t work) {
          spent_ += work;
          if (problem_.options.progress && !finalists_.empty()) {
            problem_.options.progress(
                std::min(1.0, static_cast<double>(spent_) / static_cast<double>(budget_)),
                BestTime());
          }
        });
  }

  int64_t BestTime() const {
    int64_t best = INT64_MAX;
    for (const auto& each : finalists_) best = std::min(best, each->step_time());
    return best;
  }

  std::vector<RankMemory> EvalMemory(const Layout& layout) {
    if (!job_.eval || (job_.memory_bytes == 0 && job_.activation_limit_bytes == 0)) return {};
    const Pipeline pipeline = eval_boundaries_.PipelineOf(layout);
    return MeasureOrder(pipeline, EvaluationOrder(pipeline), Phase::kEval);
  }

  void Rank() {
    std::ranges::stable_sort(finalists_, {}, [](const auto& each) {
      return std::pair(each->step_time(), each->layout().ranks.size());
    });
    if (finalists_.size() > kFinalists) finalists_.pop_back();
  }

  void Survey(const std::vector<Option>& options) {
    const int64_t work = budget_ / 4 / std::ssize(options);
    for (const Option& option : options) {
      std::unique_ptr<OrderSearch> search = Start(option.layout, option.placement);
      if (search->lower_bound() >= std::min(BestTime(), kNoLimit) ||
          !Fits(job_, EvalMemory(option.layout))) {
        continue;
      }
      if (option.is_default || work > 8 * search->chain().operations()) search->TryNamedSchedules();
      search->TryGreedy(work, 24 * effort_);
      if (!search->found()) search->Offer(SerialOrder(search->pipeline()));
      if (!search->found()) continue;
      finalists_.push_back(std::move(search));
      Rank();
    }
  }

  void Refine() {
    const int64_t work = std::max(budget_ / 2, budget_ - spent_);
    const auto improve = [&](OrderSearch& search, int64_t share) {
      search.TryGreedy(share * 2 / 5, 200 * effort_);
      search.Polish(share * 3 / 5, 400 * effort_);
    };
    const bool contested = finalists_.size() > 1;
    for (const auto& each : finalists_) {
      if (contested && each->lower_bound() < BestTime()) {
        improve(*each, work / 2 / std::ssize(finalists_));
      }
    }
    Rank();
    improve(*finalists_[0], contested ? work / 2 : work);
  }

  // The estimates that chose the splits are rough, so try their neighbours for real.
  void ShiftLayers() {
    const int stages = finalists_[0]->chain().stages;
    const int64_t trials =
        std::min(budget_ / 16 / finalists_[0]->chain().operations(), int64_t{8} * stages * effort_);
    Random random(stages);
    for (int64_t trial = 0; trial < trials; ++trial) {
      const OrderSearch& best = *finalists_[0];
      const int from = random.Between(0, stages - 1);
      const int to = random.Between(0, stages - 1);
      if (from == to || best.layout().layer_counts[from] == 1) continue;
      std::unique_ptr<OrderSearch> moved =
          Start(MoveLayers(best.layout(), from, to), best.placement());
      if (moved->lower_bound() >= best.step_time()) continue;
      moved->Offer(best.order());
      if (moved->step_time() < best.step_time() && Fits(job_, EvalMemory(moved->layout()))) {
        finalists_[0] = std::move(moved);
      }
    }
  }

  bool ProveOptimum(const std::vector<Option>& options) {
    const auto work =
        static_cast<uint32_t>(std::min<int64_t>(int64_t{100'000'000} * effort_, UINT32_MAX));
    proved_bound_ = BestTime();
    for (const Option& option : options) {
      std::unique_ptr<OrderSearch> search = Start(option.layout, option.placement);
      if (search->lower_bound() >= proved_bound_ || !Fits(job_, EvalMemory(option.layout))) {
        continue;
      }
      // Z3 knows nothing of buffers. If its order does not fit with them, its time is still a
      // bound.
      const bool proved = SolveExactly(search->chain(), ActivationLimits(job_, search->pipeline()),
                                       proved_bound_, work, [&](const TaskLists& lists) {
                                         return proved_bound_ =
                                                    search->Offer(search->chain().ToOrder(lists));
                                       });
      if (!proved) {
        Fail(Code::kUndecided, "Z3 reached its limit before it had proved the optimum")
            .Help("raise --effort, use fewer microbatches, or leave out --exact");
        return false;
      }
      if (search->step_time() < BestTime()) finalists_[0] = std::move(search);
    }
    return true;
  }

  void ReportNothingFits(const std::vector<Option>& options) {
    struct Need {
      std::string field;
      int64_t limit;
      int64_t bytes = 0;
      int64_t excess() const { return limit == 0 ? 0 : std::max<int64_t>(0, bytes - limit); }
    };
    std::vector<Need> least;
    for (const Option& option : options) {
      const Pipeline pipeline = boundaries_.PipelineOf(option.layout);
      std::vector<RankMemory> memory = MeasureOrder(pipeline, SerialOrder(pipeline));
      std::ranges::copy(EvalMemory(option.layout), std::back_inserter(memory));
      std::vector<Need> needs = {
          {"schedule.activation_limit_bytes", job_.activation_limit_bytes,
           std::ranges::max(memory, {}, &RankMemory::peak_activations).peak_activations},
          {"cluster.memory_bytes", job_.memory_bytes,
           std::ranges::max(memory, {}, &RankMemory::peak).peak}};
      const auto worst = [](const std::vector<Need>& each) {
        return std::max(each[0].excess(), each[1].excess());
      };
      if (least.empty() || worst(needs) < worst(least)) least = needs;
    }
    for (const Need& need : least) {
      if (need.excess() == 0) continue;
      Fail(Code::kOutOfMemory,
           fmt::format("no schedule was found that fits in {}: the leanest, one microbatch at a "
                       "time, needs {}",
                       ByteSize(need.limit), ByteSize(need.bytes)),
           need.field)
          .With({{"needed_bytes", need.bytes}, {"limit_bytes", need.limit}})
          .Help(fmt::format(
              "use smaller microbatches, recomputation or more ranks, or raise {} to {}",
              need.field, need.bytes));
    }
    if (out_.ok()) {
      throw std::logic_error("an order fits, but the search missed it");
    }
  }

  const SearchProblem& problem_;
  Diagnostics& out_;
  const Job& job_;
  int effort_;
  int64_t budget_;
  int64_t spent_ = 0;
  int64_t proved_bound_ = 0;
  Boundaries boundaries_;
  Boundaries eval_boundaries_;
  std::vector<std::unique_ptr<OrderSearch>> finalists_;  // fastest first
};

}  // namespace

std::optional<SearchResult> Search(const SearchProblem& problem, Diagnostics& out) {
  return AutoSearch(problem, out).Run();
}

}  // namespace ppc
