#include <algorithm>

#include "ppc/compiler/compare.h"
#include "ppc/compiler/simulate.h"
#include "search/exact.h"
#include "search/lower_bound.h"
#include "simulate/timing.h"
#include "support/support.h"

namespace ppc::test {
namespace {

std::vector<LayerCost> RandomCosts(Dice& dice, int layers) {
  std::vector<LayerCost> costs(layers);
  for (LayerCost& cost : costs) {
    cost = {dice.Between(1, 6),
            dice.Between(1, 6),
            dice.Between(0, 5),
            int64_t{1000} * dice.Between(2, 4),
            int64_t{1000} * dice.Between(0, 2),
            int64_t{1000} * dice.Between(0, 3)};
  }
  return costs;
}

// The fastest of all orders, by trying every list on every rank.
int64_t FastestByBruteForce(const Pipeline& pipeline, TaskLists& lists, int rank, int64_t limit) {
  const ppc::Chain chain(pipeline);
  if (rank == pipeline.ranks) {
    const ActionLists order = chain.ToOrder(lists);
    const std::optional<Timing> timing = Time(pipeline, order);
    const bool fits = std::ranges::all_of(
        order, [&](const auto& list) { return PeakActivations(pipeline, list) <= limit; });
    return timing && fits ? timing->step_time : INT64_MAX;
  }
  int64_t best = INT64_MAX;
  std::ranges::sort(lists[rank]);
  do {
    best = std::min(best, FastestByBruteForce(pipeline, lists, rank + 1, limit));
  } while (std::ranges::next_permutation(lists[rank]).found);
  return best;
}

TEST_SUITE("search") {
  TEST_CASE("Z3's optimum is that of brute force") {
    Dice dice(6);
    for (int trial = 0; trial < 8; ++trial) {
      Pipeline pipeline{2, 2};
      for (int rank = 0; rank < 2; ++rank) {
        const Work work{dice.Between(0, 5), dice.Between(0, 5), dice.Between(0, 5)};
        const int deferred = dice.Between(0, 2);
        pipeline.stages.push_back(
            {rank, work, {2, deferred, 2, 2, 2, deferred}, dice.Between(0, 2), dice.Between(0, 2)});
      }
      const int64_t limit = dice.Between(2, 4);
      const ppc::Chain chain(pipeline);
      int64_t best = INT64_MAX;
      REQUIRE(SolveExactly(chain, {limit, limit}, best, 10'000'000, [&](const TaskLists& lists) {
        return best = Time(pipeline, chain.ToOrder(lists))->step_time;
      }));
      TaskLists lists = {{0, 0, 3, 3, 4, 4}, {1, 1, 2, 2, 5, 5}};
      CHECK(best == FastestByBruteForce(pipeline, lists, 0, limit));
    }
  }

  TEST_CASE("the lower bound is never above the proved optimum, and the search all but meets it") {
    Dice dice(7);
    constexpr int kTrials = 40;
    int optimal = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      const bool vee = dice.OneIn(2);
      const int ranks = vee ? 2 : dice.Between(2, 3);
      const std::vector<LayerCost> costs = RandomCosts(dice, vee ? 4 : ranks);
      const int microbatches = dice.Between(2, vee ? 3 : 4);
      const int limit = 1000 * dice.Between(vee ? 8 : 4, 14);
      const ModelFile file = ParseModel(Chain(
          costs,
          Setup(ranks, microbatches, fmt::format("latency_us: {}", dice.Between(0, 2))) +
              fmt::format("partition {{ {} }} schedule {{ kind: AUTO activation_limit_bytes: {} }}",
                          vee ? "placement: V" : "stages_per_rank: 1", limit)));
      CAPTURE(Encode(file.model, Encoding::kText));
      const SearchReport found = *Compile(file).search;

      // Ask Z3 directly, so that the bound under test prunes nothing.
      Diagnostics none;
      const Job job = *AnalyzeModel(file.model, file.source, none);
      const Pipeline pipeline =
          Boundaries(job, Phase::kTrain)
              .PipelineOf(AssignRanks(std::vector(costs.size(), 1), ranks,
                                      vee ? Placement::kVee : Placement::kLooped));
      const ppc::Chain chain(pipeline);
      int64_t optimum = found.step_time;
      REQUIRE(SolveExactly(chain, Limits(ranks, limit), optimum, 100'000'000,
                           [&](const TaskLists& lists) {
                             return optimum = Time(pipeline, chain.ToOrder(lists))->step_time;
                           }));
      CHECK(found.lower_bound <= optimum);
      CHECK(found.step_time <= optimum + optimum / 20);
      optimal += found.step_time == optimum ? 1 : 0;

      Compilation exact = Compile(file, {.exact = true});
      CHECK(exact.search->proved_optimal);
      CHECK(Simulate(*exact.file.plan).step_time == optimum);
      CHECK(Codes(Verify(std::move(exact.file)).diagnostics) == "ok");
    }
    CHECK(optimal >= kTrials * 9 / 10);
  }

  TEST_CASE("AUTO fits, and is never slower than a named schedule that fits") {
    Dice dice(8);
    int compared = 0;
    for (int trial = 0; trial < 40; ++trial) {
      const int ranks = dice.Between(2, 4);
      const std::vector<LayerCost> costs = RandomCosts(dice, dice.Between(2 * ranks, 3 * ranks));
      const int microbatches = dice.Between(1, 12);
      const bool whole_device = dice.OneIn(2);
      const int limit = 1000 * dice.Between(24, 70);
      ModelFile file = ParseModel(Chain(
          costs, Setup(ranks, microbatches,
                       fmt::format("latency_us: 1 memory_bytes: {}", whole_device ? limit : 0)) +
                     fmt::format("schedule {{ kind: AUTO activation_limit_bytes: {} }}",
                                 whole_device ? 0 : limit)));
      file.model.mutable_layers(1)->set_recompute(dice.OneIn(3));
      CAPTURE(Encode(file.model, Encoding::kText));
      const std::vector<Comparison> rows = CompareSchedules(file);
      REQUIRE(rows.back().fits);
      for (const Comparison& row : rows) {
        if (row.fits) CHECK(rows.back().simulation->step_time <= row.simulation->step_time);
        compared += row.fits ? 1 : 0;
      }
      Compilation compiled = Compile(file);
      CHECK(compiled.search->step_time == rows.back().simulation->step_time);
      CHECK(compiled.search->lower_bound <= compiled.search->step_time);
      CHECK(Codes(Verify(std::move(compiled.file)).diagnostics) == "ok");
    }
    CHECK(compared > 200);
  }

  TEST_CASE("if nothing fits, the memory that it asks for is just enough") {
    Dice dice(9);
    for (int trial = 0; trial < 20; ++trial) {
      const std::vector<LayerCost> costs = RandomCosts(dice, dice.Between(3, 8));
      const auto with = [&](int64_t limit) {
        return Check(Chain(
            costs,
            trial % 2 == 0
                ? Setup(3, 6, fmt::format("memory_bytes: {}", limit)) +
                      "schedule { kind: AUTO } eval_set {}"
                : Setup(3, 6) +
                      fmt::format("schedule {{ kind: AUTO activation_limit_bytes: {} }}", limit)));
      };
      const Diagnostics refusal = with(1);
      REQUIRE(Codes(refusal) == "out-of-memory");
      const int64_t needed = WitnessOf(refusal.all()[0], "needed_bytes");
      CHECK(Codes(with(needed)) == "ok");
      if (trial % 2 == 1) CHECK(Codes(with(needed - 1)) == "out-of-memory");
    }
  }

  TEST_CASE("AUTO finds the one cut whose messages fit") {
    ModelFile file =
        ParseModel(Chain(std::vector<LayerCost>(12),
                         Setup(2, 4, "memory_bytes: 100000") + "schedule { kind: AUTO }"));
    for (int i = 1; i < 12; ++i) {
      const char* width = i == 2 ? "64" : "1000000";
      file.model.mutable_layers(i - 1)->mutable_outputs(0)->set_shape(1, width);
      file.model.mutable_layers(i)->mutable_inputs(0)->set_shape(1, width);
    }
    const PlanFile compiled = CompileOrThrow(file);
    CHECK(compiled.plan->stages[0].layer_count() == 2);
    CHECK(Codes(Verify(compiled).diagnostics) == "ok");
  }

  TEST_CASE("AUTO keeps what the model fixes") {
    Dice dice(10);
    const PlanFile file = PlanOf(Chain(
        RandomCosts(dice, 8), Setup(2, 6) + "schedule { kind: AUTO } partition { layers_per_stage: "
                                            "[5, 1, 1, 1] placement: LOOPED }"));
    CHECK(file.plan->stages[0].layer_count() == 5);
    CHECK(file.plan->stages[2].rank() == 0);
  }

  TEST_CASE("--exact refuses a large problem at once") {
    const ModelFile file =
        ParseModel(Chain(std::vector<LayerCost>(8), Setup(8, 64) + "schedule { kind: AUTO }"));
    CHECK(Codes(Compile(file, {.exact = true}).diagnostics) == "bad-input");
  }
}

}  // namespace
}  // namespace ppc::test
