// ZeRO, with tensor and expert parallelism, beside one process.
#include <cmath>

#include "precompiled.h"
#include "trial.h"

namespace ppc::test {
namespace {

// The last step is short: one replica lacks a microbatch, and any third one has none at all.
Batches BatchOfStep(const Design& design, int step) {
  if (step < 3) return FullBatches(design, step);
  std::vector<std::vector<int64_t>> rows = {{3, 3, 2}, {3, 1}};
  rows.resize(design.dp);
  return RandomBatches(rows, step);
}

void ExpectThreeStepsMatch(Design design, bool as_gpu = false) {
  design.tied = true;
  INFO(fmt::format("{}, zero {}, room {}", design.schedule, design.zero, design.has_room));
  const auto body = [&](Trial& trial) {
    for (int step = 1; step <= 3; ++step) {
      trial.ExpectStepMatches(BatchOfStep(design, step), 1e-4);
      double squares = 0;
      for (const at::Tensor& each : trial.ReferenceParameters()) {
        if (each.grad().defined()) squares += each.grad().square().sum().item<double>();
      }
      ExpectClose(trial.executor().ClipGradients().norm, std::sqrt(squares), 1e-4, "the norm");
      trial.ExpectUpdateMatches(1e-4);
    }
  };
  OnAllRanks(design, body, [&](ExecutorOptions& options) {
    options.treat_as_gpu = as_gpu;
    options.warn = [](const std::string& text) { throw std::logic_error(text); };
  });
}

constexpr const char* kSchedules[] = {"ONE_F_ONE_B", "ZB_V"};

TEST_CASE("each ZeRO stage trains as one process does") {
  for (const char* schedule : kSchedules) {
    for (const int zero : {1, 2, 3})
      ExpectThreeStepsMatch({.dp = 2, .zero = zero, .schedule = schedule});
    ExpectThreeStepsMatch({.dp = 2, .zero = 3, .has_room = true, .schedule = schedule},
                          /*as_gpu=*/true);
  }
}

TEST_CASE("tensor and expert parallelism train as one process does, with a split backward") {
  for (const char* schedule : kSchedules) {
    ExpectThreeStepsMatch({.tp = 2, .lists_calls = true, .schedule = schedule});
    ExpectThreeStepsMatch({.dp = 2, .ep = 2, .schedule = schedule});
    ExpectThreeStepsMatch({.dp = 2, .tp = 2, .zero = 3, .lists_calls = true, .schedule = schedule});
  }
}

TEST_CASE("shards may be uneven, limited to some replicas, frozen, recomputed, or of experts") {
  ExpectThreeStepsMatch({.pp = 1, .dp = 3, .zero = 3, .frozen_front = true, .recompute = true});
  ExpectThreeStepsMatch({.pp = 1, .dp = 3, .zero = 1, .frozen_front = true});
  ExpectThreeStepsMatch({.pp = 1, .dp = 4, .zero = 3, .shard = 2});
  ExpectThreeStepsMatch({.pp = 1, .dp = 4, .ep = 2, .zero = 3});
  ExpectThreeStepsMatch({.pp = 1, .dp = 4, .ep = 2, .zero = 2, .shard = 2});
}

TEST_CASE("a replica whose evaluation has ended still gives its shards and experts") {
  const Design design{.dp = 2, .ep = 2, .zero = 3};
  OnAllRanks(design, [&](Trial& trial) {
    const Batches both = RandomBatches({{3, 3}, {2}});
    const Batches first = RandomBatches({{3, 1}, {}}, 2);
    trial.executor().EvalStep(trial.Share(both));
    if (trial.executor().position().dp_rank == 0) trial.executor().EvalStep(trial.Share(first));
    const Loss loss = trial.executor().FinishEval();
    const Microbatch all = Joined({both[0], both[1], first[0]});
    Expect(loss.weight == 12);
    ExpectClose(loss.loss, trial.Reference(all)[0].item<double>(), 1e-5, "the loss");
    trial.ExpectStepMatches(FullBatches(design));
  });
}

TEST_CASE("at stage 3, only the layer that computes has its weights") {
  Tensors weights;
  Design design{.pp = 1, .dp = 2, .zero = 3};
  design.edit_layer = [&](int index, Layer& layer, at::Device) {
    if (index < kHead && std::ssize(weights) == index)
      weights.push_back(layer.parameters[0].tensor);
    Then(layer, [&, index](const LayerCall& call, Tensors&) {
      for (int i = 0; call.step > 0 && i < kHead; ++i) {
        Expect((weights[i].storage().nbytes() > 0) == (i == index));
      }
    });
  };
  OnAllRanks(design, [&](Trial& trial) {
    trial.ExpectStepMatches(FullBatches(design));
    for (const at::Tensor& weight : weights) Expect(weight.storage().nbytes() == 0);
  });
}

TEST_CASE("a layer that writes to a sharded weight is refused") {
  Design design{.pp = 1, .dp = 2, .zero = 1};
  design.edit_layer = [](int index, Layer& layer, at::Device) {
    if (index != 0) return;
    Then(layer, [table = layer.parameters[0].tensor](const LayerCall&, Tensors&) {
      table.detach().clamp_(-1, 1);
    });
  };
  OnAllRanks(design, [&](Trial& trial) {
    ExpectThrow<Error>([&] { trial.Train(FullBatches(design)); }, "was written to in a pass");
  });
}

}  // namespace
}  // namespace ppc::test
