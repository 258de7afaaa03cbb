// The loss and every gradient equal those of one process, whatever the plan.
#include <algorithm>
#include <thread>

#include "precompiled.h"
#include "trial.h"

namespace ppc::test {
namespace {

using namespace std::chrono_literals;

// The second step reuses every buffer, and ends in a short microbatch.
void ExpectTwoStepsMatch(const Design& design) {
  OnAllRanks(design, [&](Trial& trial) {
    trial.ExpectStepMatches(FullBatches(design));
    Batches short_last = FullBatches(design, 2);
    short_last.back().back() = RandomMicrobatch(1, 5, 3);
    trial.ExpectStepMatches(short_last);
  });
}

TEST_CASE("GPipe and 1F1B match one process") {
  for (const std::string schedule : {"GPIPE", "ONE_F_ONE_B"}) {
    for (const auto& [pp, dp] : {std::pair{1, 1}, {1, 2}, {2, 1}, {4, 1}, {2, 2}}) {
      INFO(schedule, " on ", pp, " stages and ", dp, " replicas");
      ExpectTwoStepsMatch({.pp = pp, .dp = dp, .schedule = schedule, .accumulation = 6});
    }
  }
}

TEST_CASE("every named schedule trains and evaluates like one process") {
  for (int kind = v1::Schedule::Kind_MIN; kind <= v1::Schedule::Kind_MAX; ++kind) {
    if (kind == v1::Schedule::AUTO) continue;
    for (const auto& [pp, dp, count] : {std::tuple{2, 2, 5}, {3, 1, 2}}) {
      const Design design{
          .pp = pp,
          .dp = dp,
          .schedule = v1::Schedule::Kind_Name(static_cast<v1::Schedule::Kind>(kind)),
          .accumulation = count,
          .tied = true};
      INFO(design.schedule, " on ", pp, " ranks");
      OnAllRanks(design, [&](Trial& trial) {
        Batches batches = FullBatches(design);
        trial.ExpectStepMatches(batches);
        batches[0][1] = RandomMicrobatch(2, 5, 9);
        trial.executor().EvalStep(trial.Share(batches));
        ExpectClose(trial.executor().FinishEval().loss,
                    trial.Reference(Joined(batches))[0].item<double>(), 1e-5,
                    "the evaluation loss");
        trial.ExpectStepMatches(batches);
      });
    }
  }
}

TEST_CASE("microbatches with no rows are skipped, even all of a replica's") {
  OnAllRanks({.dp = 2}, [](Trial& trial) {
    trial.ExpectStepMatches(RandomBatches({{3, 0, 2, 3}, {1}}));
    trial.ExpectStepMatches(RandomBatches({{}, {3, 3}}));
    const StepResult nothing = trial.Train(RandomBatches({{}, {0}}));
    Expect(nothing.loss == 0 && nothing.weight == 0);
    trial.ExpectReferenceGradients();
  });
}

TEST_CASE("a tensor that passes straight through reaches a slow receiver intact") {
  const Design design{.pp = 3,
                      .accumulation = 8,
                      .more = "partition { layers_per_stage: [3, 1, 5] }",
                      .edit_layer = [](int index, Layer& layer, at::Device) {
                        if (index == 3) layer = {[](const LayerCall& call) { return call.inputs; }};
                        if (index != 4) return;
                        Then(layer,
                             [](const LayerCall&, Tensors&) { std::this_thread::sleep_for(5ms); });
                      }};
  OnAllRanks(design, [&](Trial& trial) {
    const Batches batches = FullBatches(design);
    trial.ExpectStepMatches(batches);
    trial.executor().EvalStep(trial.Share(batches));
    ExpectClose(trial.executor().FinishEval().loss,
                trial.Reference(Joined(batches))[0].item<double>(), 1e-5, "the evaluation loss");
  });
}

TEST_CASE("a gradient that autograd adopts from a message does not stay in its buffer") {
  // The gradient of `offset` is a view of the one that stage 0 receives, or that stage 1 sends.
  const auto add_offset = [](int index, Layer& layer, at::Device device) {
    if (index != 3 && index != 4) return;
    const at::Tensor offset = Random({3 * 5 * kWidth}, index).to(device).set_requires_grad(true);
    layer = {[=](const LayerCall& call) -> Tensors {
               return {call.inputs[0] + offset.view({3, 5, kWidth}), call.inputs[1],
                       call.inputs[2]};
             },
             {{"offset", offset}}};
  };
  for (const std::string schedule : {"GPIPE", "ONE_F_ONE_B", "ZB_H1"}) {
    const Design design{.schedule = schedule,
                        .accumulation = 6,
                        .more = "partition { layers_per_stage: [4, 5] }",
                        .edit_layer = add_offset};
    INFO(schedule);
    OnAllRanks(design,
               [&](Trial& trial) { trial.ExpectStepMatchesByMicrobatch(FullBatches(design)); });
  }
}

TEST_CASE("outputs need not be contiguous, and a layer may write to its input") {
  const Design design{.pp = 4, .edit_layer = [](int index, Layer& layer, at::Device) {
                        if (index == 0 || index >= kHead) return;
                        layer.forward = [block = layer.forward](const LayerCall& call) {
                          call.inputs[0].mul_(0.9);
                          Tensors outputs = block(call);
                          for (at::Tensor& output : outputs) {
                            output = output.transpose(0, 1).contiguous().transpose(0, 1);
                          }
                          return outputs;
                        };
                      }};
  ExpectTwoStepsMatch(design);
}

TEST_CASE("frozen stages get no gradient") {
  for (const std::string schedule : {"ONE_F_ONE_B", "ZB_H1"}) {
    INFO(schedule);
    ExpectTwoStepsMatch({.dp = 2,
                         .schedule = schedule,
                         .frozen_front = true,
                         .more = "partition { layers_per_stage: [2, 7] }"});
  }
}

TEST_CASE("an input may get no gradient for some microbatches") {
  for (const std::string schedule : {"ONE_F_ONE_B", "ZB_V"}) {
    const Design design{.schedule = schedule,
                        .edit_layer = [](int index, Layer& layer, at::Device) {
                          if (index != 5) return;
                          Then(layer, [](const LayerCall& call, Tensors& outputs) {
                            if (call.microbatch % 2 == 0) outputs[0] = outputs[0].detach();
                          });
                        }};
    INFO(schedule);
    OnAllRanks(design,
               [&](Trial& trial) { trial.ExpectStepMatchesByMicrobatch(FullBatches(design)); });
  }
}

TEST_CASE("a parameter keeps no gradient unless some replica used it") {
  const auto add_extras = [](int index, Layer& layer, at::Device device) {
    if (index != 2) return;
    const at::Tensor rare = Random({kWidth}, 1).to(device).set_requires_grad(true);
    layer.parameters.push_back({"rare", rare});
    layer.parameters.push_back({"unused", Random({4}, 2).to(device).set_requires_grad(true)});
    Then(layer, [=](const LayerCall& call, Tensors& outputs) {
      if (call.real_rows == 2) outputs[0] = outputs[0] * rare;
    });
  };
  // A bucket for each parameter, a few in each, and one for all.
  for (const int64_t bucket_bytes : {1, 400, 1 << 20}) {
    INFO("buckets of ", bucket_bytes);
    OnAllRanks(
        {.dp = 2, .edit_layer = add_extras},
        [](Trial& trial) { trial.ExpectStepMatchesByMicrobatch(RandomBatches({{3, 3}, {3, 2}})); },
        [&](ExecutorOptions& options) { options.bucket_bytes = bucket_bytes; });
  }
}

TEST_CASE("a stage that cannot be split trains all the same, and warns once") {
  const Design design{
      .schedule = "ZB_H1", .edit_layer = [](int index, Layer& layer, at::Device) {
        if (index != 6) return;
        Then(layer, [](const LayerCall&, Tensors& outputs) { outputs[0] = Opaque(outputs[0]); });
      }};
  const VerifiedPlan plan = PlanFor(design);
  CheckAllPassed(RunRanks(2, [&](Rank rank) {
    std::vector<std::string> warnings;
    rank.options.warn = [&](const std::string& text) { warnings.push_back(text); };
    Trial trial(rank, design, plan);
    trial.ExpectStepMatches(FullBatches(design));
    Expect(warnings.size() == (trial.Holds(6) ? 1 : 0));
    if (trial.Holds(6)) ExpectContains(warnings[0], "the backward of stage 1 cannot be split");
  }));
}

TEST_CASE("a plan that was edited by hand runs to the same result") {
  const auto is_message = [](const Op& op) { return op.kind == Op::kSend || op.kind == Op::kWait; };
  Design design{
      .schedule = "GPIPE", .frozen_front = true, .more = "partition { layers_per_stage: [2, 7] }"};
  // The microbatches go last to first, and stage 0 sends only after all its backwards.
  design.edit_plan = [&](Plan& plan) {
    for (RankProgram& program : plan.program(Role::kTrain)) {
      for (Op& op : program.ops) {
        if (op.kind <= Op::kWait) op.microbatch = 3 - op.microbatch;
      }
    }
    std::vector<Op>& ops = plan.program(Role::kTrain)[0].ops;
    const auto loss = std::ranges::find_if(ops, [&](const Op& op) {
      return op.kind == Op::kCollective && plan.CollectiveOf(op)->purpose() == Planned::LOSS;
    });
    std::stable_partition(ops.begin(), loss, std::not_fn(is_message));
  };
  ExpectTwoStepsMatch(design);
}

}  // namespace
}  // namespace ppc::test
