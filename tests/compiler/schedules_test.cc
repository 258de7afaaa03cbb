#include "schedules/schedules.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ppc/compiler/simulate.h"
#include "search/partition.h"
#include "support/support.h"

namespace ppc::test {
namespace {

Simulation Simulated(const std::string& kind, int ranks, int chunks, int microbatches,
                     LayerCost cost = {}, int latency = 0) {
  const std::string rest =
      Setup(ranks, microbatches, fmt::format("latency_us: {}", latency)) +
      fmt::format("schedule {{ kind: {} }} partition {{ stages_per_rank: {} }}", kind, chunks);
  return Simulate(
      *PlanOf(Chain(std::vector(static_cast<size_t>(ranks) * chunks, cost), rest)).plan);
}

int64_t SlowestByBruteForce(std::span<const int64_t> times, int stages) {
  if (stages == 1) return std::accumulate(times.begin(), times.end(), int64_t{0});
  int64_t best = INT64_MAX;
  for (size_t cut = 1; cut + stages - 1 <= times.size(); ++cut) {
    best = std::min(best, std::max(SlowestByBruteForce(times.first(cut), 1),
                                   SlowestByBruteForce(times.subspan(cut), stages - 1)));
  }
  return best;
}

TEST_SUITE("schedules") {
  TEST_CASE("every named schedule verifies at any size, in training and evaluation") {
    for (const NamedSchedule& named : NamedSchedules()) {
      for (int ranks = 1; ranks <= 6; ++ranks) {
        for (int microbatches = 1; microbatches <= 2 * ranks + 2; ++microbatches) {
          const int chunks = named.any_chunks ? 1 + (ranks + microbatches) % 3 : named.chunks;
          const std::string rest =
              Setup(ranks, microbatches) +
              fmt::format(
                  "eval_set {{}} schedule {{ kind: {} }} partition {{ stages_per_rank: {} }}",
                  named.name, chunks);
          CAPTURE(rest);
          CHECK(Codes(Check(Chain(std::vector<LayerCost>(static_cast<size_t>(ranks) * chunks),
                                  rest))) == "ok");
        }
      }
    }
  }

  TEST_CASE("bubbles and peaks meet their closed forms at unit costs") {
    for (int p = 3; p <= 10; ++p) {
      const int m = 3 * p;
      struct Form {
        const char* kind;
        int chunks;
        int bubble;
        int peak;
      };
      for (const Form& form :
           {Form{"GPIPE", 1, 3 * (p - 1), m}, Form{"ONE_F_ONE_B", 1, 3 * (p - 1), p},
            Form{"INTERLEAVED", 3, 3 * (p - 1), 4 * p - 1},
            Form{"LOOPED_BFS", 2, 3 * (p - 1), 2 * m}, Form{"ZB_H1", 1, p - 1, p},
            Form{"ZB_H2", 1, p - 1, 2 * p - 1}, Form{"INTERLEAVED_ZB", 2, p - 1, 2 * p},
            Form{"ZB_V", 2, p - 1, 2 * p}, Form{"DUALPIPE_V", 2, p - 1, 2 * p + 1},
            Form{"V_HALF", 2, 6 * ((p + 1) / 2) - 7, 2 * ((p + 2) / 2)},
            Form{"V_MIN", 2, 4 * p - 5 - (p % 3 == 0 ? 2 : 0), 2 * ((p + 4) / 3)}}) {
        INFO(std::string(form.kind), " on ", p);
        const Simulation result = Simulated(form.kind, p, form.chunks, m);
        CHECK(result.step_time <= int64_t{1000} * (3 * m * form.chunks + form.bubble));
        CHECK(result.PeakActivationBytes() <= form.peak);
        CHECK(result.issued_time == result.step_time);
      }
    }
  }

  // Costs and bubble rates from tables 5 and 9 of Qi et al., "Zero Bubble Pipeline Parallelism".
  TEST_CASE("the simulator reproduces the Zero Bubble paper's bubble rates to four digits") {
    struct Row {
      int ranks, microbatches, forward, input, weight, transfer, rates[3];
    };
    const Row rows[] = {{8, 24, 18522, 18086, 9337, 601, {2431, 1585, 1083}},
                        {8, 32, 18513, 18086, 9331, 626, {1985, 1242, 837}},
                        {8, 64, 18546, 18097, 9321, 762, {1240, 674, 444}},
                        {8, 24, 29718, 29444, 19927, 527, {2347, 1323, 698}},
                        {8, 32, 29802, 29428, 19530, 577, {1898, 1045, 559}},
                        {8, 64, 29935, 29621, 19388, 535, {1091, 554, 294}},
                        {16, 48, 11347, 11248, 8132, 377, {2552, 1397, 672}},
                        {16, 64, 11307, 11254, 8101, 379, {2082, 1088, 516}},
                        {16, 128, 11325, 11308, 8109, 378, {1251, 576, 266}},
                        {32, 96, 10419, 10207, 7715, 408, {2646, 1421, 641}},
                        {32, 128, 10408, 10204, 7703, 408, {2168, 1106, 490}},
                        {32, 256, 10402, 10248, 7698, 460, {1352, 594, 257}}};
    for (const Row& row : rows) {
      const int* rate = row.rates;
      for (const char* kind : {"ONE_F_ONE_B", "ZB_H1", "ZB_H2"}) {
        const Simulation result = Simulated(kind, row.ranks, 1, row.microbatches,
                                            {row.forward, row.input, row.weight}, row.transfer);
        CHECK(std::lround(1e4 * result.Bubble(result.span)) == *rate++);
        CHECK(result.issued_time >= result.step_time);
      }
    }
  }

  TEST_CASE("transfers that share a stream take longer than transfers that never contend") {
    const Simulation result = Simulated("GPIPE", 2, 1, 4, {}, 10);
    CHECK(result.step_time == (15 + 2 * 10) * 1000);
    CHECK(result.issued_time > 8 * 10 * 1000);
    CHECK(result.ranks[0].messages_sent == 4);
    CHECK(result.ranks[0].bytes_sent == 4 * 512);
  }

  TEST_CASE("the default split has the fastest slowest stage") {
    Dice dice(4);
    for (int trial = 0; trial < 500; ++trial) {
      std::vector<int64_t> times(dice.Between(1, 9));
      for (int64_t& time : times) time = dice.OneIn(4) ? 0 : dice.Between(1, 9);
      const int stages = dice.Between(1, static_cast<int>(times.size()));
      int64_t slowest = 0;
      auto next = times.begin();
      for (const int count : BalancedSplit(times, stages)) {
        REQUIRE((count >= 1 && count <= times.end() - next));
        slowest = std::max(slowest, std::accumulate(next, next + count, int64_t{0}));
        next += count;
      }
      CHECK(next == times.end());
      CHECK(slowest == SlowestByBruteForce(times, stages));
    }
  }

  TEST_CASE("receive buffers do not grow with the step, under 1F1B or in uneven evaluation") {
    const auto slots = [](int microbatches, bool frozen) {
      ModelFile file = ParseModel(Chain({{}, {2, 2, 2}, {9, 9, 9}},
                                        Setup(3, microbatches, "latency_us: 3") + "eval_set {}"));
      file.model.mutable_layers(0)->mutable_outputs(0)->set_requires_grad(!frozen);
      file.model.mutable_layers(1)->mutable_inputs(0)->set_requires_grad(!frozen);
      const PlanFile compiled = CompileOrThrow(file);
      std::vector<size_t> counts;
      for (const Role role : {Role::kTrain, Role::kEval}) {
        for (const RankProgram& list : compiled.plan->program(role)) {
          counts.push_back(list.slot_bytes.size());
        }
      }
      return counts;
    };
    for (const bool frozen : {false, true}) CHECK(slots(8, frozen) == slots(128, frozen));
  }

  TEST_CASE(
      "random models compile to plans that verify, and the simulator has the verifier's peak") {
    Dice dice(5);
    for (int trial = 0; trial < 300; ++trial) {
      const int ranks = dice.Between(1, 4);
      std::vector<LayerCost> costs(2 * ranks + dice.Between(0, 4));
      for (LayerCost& cost : costs) {
        cost = {dice.Between(0, 3),     dice.Between(0, 3),   dice.Between(0, 3),
                dice.Between(500, 900), dice.Between(0, 500), dice.Between(0, 99)};
      }
      const int microbatches = dice.Between(1, 9);
      ModelFile file = ParseModel(Chain(
          costs, Setup(ranks, microbatches, fmt::format("latency_us: {}", dice.Between(0, 2))) +
                     "ties { layers: ['l0', 'l1'] parameter { dtype: F32 } }"));
      v1::Model& model = file.model;
      model.mutable_schedule()->set_kind(
          static_cast<v1::Schedule::Kind>(dice.Between(0, v1::Schedule::Kind_MAX)));
      for (int i = 1; i < model.layers_size(); ++i) {
        model.mutable_layers(i)->set_recompute(dice.OneIn(5));
        const bool frozen = dice.OneIn(5);
        model.mutable_layers(i - 1)->mutable_outputs(0)->set_requires_grad(!frozen);
        model.mutable_layers(i)->mutable_inputs(0)->set_requires_grad(!frozen);
      }
      CAPTURE(Encode(model, Encoding::kText));
      const PlanFile compiled = CompileOrThrow(file);
      CHECK(Encode(*CompileOrThrow(file).plan, Encoding::kBinary) ==
            Encode(*compiled.plan, Encoding::kBinary));
      const int64_t peak = Simulate(*compiled.plan).PeakBytes();
      for (const int64_t limit : {peak, peak - 1}) {
        compiled.plan->model.mutable_cluster()->set_memory_bytes(limit);
        CHECK(Codes(Verify(compiled).diagnostics) == (limit == peak ? "ok" : "out-of-memory"));
      }
    }
  }
}

}  // namespace
}  // namespace ppc::test
