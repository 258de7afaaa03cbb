// What the ranks pool besides gradients: digests of their data, counts, metrics and buffers.
#include <set>

#include "precompiled.h"
#include "step/digest.h"
#include "trial.h"

namespace ppc::test {
namespace {

using runtime::DigestOnHost;
using runtime::DigestsOnDevice;

void ExpectAllThrew(const Outcomes& outcomes, std::string_view fragment) {
  for (const std::string& outcome : outcomes) {
    CHECK_MESSAGE(outcome.find(fragment) != std::string::npos, outcome);
  }
}

TEST_CASE("a digest follows the values and their order, and not the strides or the device") {
  CheckAllPassed(RunRanks(1, [](const Rank& rank) {
    for (const at::ScalarType dtype :
         {at::kBool, at::kBFloat16, at::kFloat, at::kDouble, at::kInt, at::kLong}) {
      for (const int64_t columns : {16, 50'000}) {
        const at::Tensor random = Random({3, columns}, 1) * 100;
        const at::Tensor values = dtype == at::kBool ? random.gt(0) : random.to(dtype);
        at::Tensor last_changed = values.clone();
        last_changed[2][columns - 1].copy_(values[2][columns - 1].eq(0));
        const Tensors different{values, values.flip(0), values.roll(1), last_changed,
                                dtype == at::kBool ? values.logical_not() : values.neg()};
        std::set<int64_t> digests;
        for (const at::Tensor& tensor : different) digests.insert(DigestOnHost(tensor));
        Expect(digests.size() == different.size(), "two digests are equal");

        const at::Tensor strided = values.t().contiguous().t();
        Expect(DigestOnHost(strided) == DigestOnHost(values));
        const at::Device device = rank.options.device;
        Expect(DigestsOnDevice({strided.to(device)}).item<int64_t>() == DigestOnHost(values));
        const at::Tensor both = DigestsOnDevice({strided.to(device), last_changed.to(device)});
        Expect(both[0].item<int64_t>() == DigestOnHost(values) &&
               both[1].item<int64_t>() == DigestOnHost(last_changed));
      }
    }
  }));
}

TEST_CASE("ranks of one replica that hold different data are refused") {
  struct Case {
    Design design;
    bool training;
    bool treat_as_gpu;
  };
  for (const Case& each :
       {Case{{}, true, false}, Case{{}, false, true}, Case{{.pp = 1, .tp = 2}, true, false}}) {
    const VerifiedPlan plan = PlanFor(each.design);
    const Outcomes outcomes = RunRanks(2, [&](Rank rank) {
      rank.options.treat_as_gpu = each.treat_as_gpu;
      Trial trial(rank, each.design, plan);
      std::vector<Microbatch> given = FullBatches(each.design)[0];
      at::Tensor& tokens = given[2].data["tokens"];
      if (trial.rank() == 1) tokens = tokens.t().contiguous().t().to(trial.device());
      const double loss = trial.executor().TrainStep(given).loss;
      ExpectClose(loss, trial.ReferenceStep({given}), 1e-5, "the loss");

      if (trial.rank() == 1) tokens = tokens.flip(0);
      each.training ? trial.executor().TrainStep(given) : trial.executor().EvalStep(given);
    });
    ExpectAllThrew(outcomes,
                   "ranks 0 and 1 belong to one replica, but were given different values for the "
                   "field `tokens` of microbatch 2");
  }
}

TEST_CASE("counts are summed over the replicas before the compute, and metrics after it") {
  int forwards = 0;
  const Design design{.dp = 2, .edit_layer = [&](int, Layer& layer, at::Device) {
                        Then(layer, [&](const LayerCall&, Tensors&) { ++forwards; });
                      }};
  const VerifiedPlan plan = PlanFor(design);
  CheckAllPassed(RunRanks(4, [&](Rank rank) {
    const Position at = plan.job().sizes.PositionOf(rank.rendezvous.rank);
    rank.options.count_size = 2 * at.pp_rank;
    rank.options.metric_size = 2;
    Trial trial(rank, design, plan);
    const auto replica = static_cast<double>(at.dp_rank);
    std::vector<std::vector<double>> totals;
    const MetricSource metrics = [&] {
      Expect(forwards > 0);
      return at::tensor({1.5, replica + 10}, at::kDouble).to(trial.device());
    };
    const StepOptions options{
        .counts = at.pp_rank == 0 ? std::vector<double>() : std::vector{replica + 1, -0.25},
        .on_totals =
            [&](const std::vector<double>& sums) {
              Expect(forwards == 0);
              totals.push_back(sums);
            },
        .metrics = metrics};
    const Batches same{FullBatches(design)[0], FullBatches(design)[0]};
    Expect(trial.Train(same, options).metrics == std::vector{3.0, 21.0});
    Expect(totals.size() == 1 &&
           totals[0] == (at.pp_rank == 0 ? std::vector<double>() : std::vector{3.0, -0.5}));
    Expect(!trial.executor().ClipGradients().overflow);

    trial.executor().EvalStep(trial.Share(same));
    Expect(trial.executor().FinishEval(at.dp_rank == 1 ? metrics : nullptr).metrics ==
           std::vector{1.5, 11.0});
  }));
}

TEST_CASE("ranks must agree on the numbers of counts and metrics") {
  const Design design{.pp = 1, .dp = 2};
  const VerifiedPlan plan = PlanFor(design);
  const auto run = [&](int64_t ExecutorOptions::* size, bool on_both, const StepOptions& options) {
    return RunRanks(2, [&](Rank rank) {
      if (on_both || rank.rendezvous.rank == 1) rank.options.*size = 3;
      Trial(rank, design, plan).Train(FullBatches(design), options);
    });
  };
  ExpectAllThrew(run(&ExecutorOptions::count_size, false, {}),
                 "count_size: rank 0 has 0, but rank 1 has 3");
  ExpectAllThrew(run(&ExecutorOptions::metric_size, false, {}),
                 "metric_size: rank 0 has 0, but rank 1 has 3");
  ExpectAllThrew(run(&ExecutorOptions::count_size, true, {.counts = {1}}),
                 "given 1 count, but count_size is 3");
  ExpectAllThrew(
      run(&ExecutorOptions::metric_size, true, {.metrics = [] { return at::ones({3}); }}),
      "the metrics are f32[3]");
}

TEST_CASE("replicas start from the first one's buffers") {
  const auto buffers_of = [](int64_t seed, at::Device device) -> Tensors {
    const at::Tensor values = Random({4, 3}, seed).to(device);
    return {values.clone(),
            values.clone().t(),
            values.gt(0),
            values[0].clone().expand({2, 3}),
            values[0][0].to(at::kShort).add(seed),
            values.to_sparse()};
  };
  Design design{.pp = 1, .dp = 2};
  const VerifiedPlan plan = PlanFor(design);
  CheckAllPassed(RunRanks(2, [&](const Rank& rank) {
    const Tensors own = buffers_of(1 + 9 * rank.rendezvous.rank, rank.options.device);
    design.edit_layer = [&](int index, Layer& layer, at::Device) {
      if (index == 2) layer.buffers = own;
    };
    const Trial trial(rank, design, plan);
    const Tensors first = buffers_of(1, rank.options.device);
    for (size_t i = 0; i < own.size(); ++i) {
      Expect(own[i].to_dense().equal(first[i].to_dense()), fmt::format("buffer {} differs", i));
    }
  }));
}

}  // namespace
}  // namespace ppc::test
