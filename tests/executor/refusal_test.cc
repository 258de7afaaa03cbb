// What the proof relied on is checked at run time, and every rank learns what was wrong.
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "precompiled.h"
#include "trial.h"

namespace ppc::test {
namespace {

void ExpectRefused(const Design& design, const std::string& message,
                   const std::function<void(Trial&)>& action) {
  INFO(message);
  OnAllRanks(design, [&](Trial& trial) { ExpectThrow<Error>([&] { action(trial); }, message); });
}

void ExpectDataRefused(const Design& design, const std::string& message,
                       const std::function<void(int rank, std::vector<Microbatch>&)>& spoil) {
  ExpectRefused(design, message, [&](Trial& trial) {
    std::vector<Microbatch> share = trial.Share(FullBatches(design));
    spoil(trial.rank(), share);
    trial.executor().TrainStep(share);
  });
}

void ExpectStartRefused(const Design& design, const std::string& message,
                        const std::function<void(int rank, int index, Layer&)>& spoil) {
  INFO(message);
  const VerifiedPlan plan = PlanFor(design);
  CheckAllPassed(RunRanks(design.world(), [&](const Rank& rank) {
    Design spoilt = design;
    spoilt.edit_layer = [&](int index, Layer& layer, at::Device) {
      spoil(rank.rendezvous.rank, index, layer);
    };
    ExpectThrow<Error>([&] { const Trial trial(rank, spoilt, plan); }, message);
  }));
}

Design WithOutputs(const std::function<void(Tensors&)>& spoil) {
  return {.edit_layer = [=](int index, Layer& layer, at::Device) {
    if (index != 3) return;
    Then(layer, [=](const LayerCall& call, Tensors& outputs) {
      if (call.microbatch == 2) spoil(outputs);
    });
  }};
}

TEST_CASE("data outside what was proved is refused") {
  const auto replace = [](int64_t rows, int64_t length) {
    return
        [=](int, std::vector<Microbatch>& share) { share[1] = RandomMicrobatch(rows, length, 1); };
  };
  ExpectDataRefused({.train_set = "samples: 31"},
                    "microbatch 1 has 2 rows, but the plan was proved only for 3 or 1",
                    replace(2, 5));
  ExpectDataRefused({}, "microbatch 1 has 4 rows", replace(4, 5));
  ExpectDataRefused({}, "`s` is 9 in microbatch 1, but the plan was proved only from 1 to 8",
                    replace(3, 9));
  ExpectDataRefused({.more = R"(assume: "s % 2 == 1")"},
                    "the assumption `s % 2 == 1` is false in microbatch 1, where s = 4",
                    replace(3, 4));
  ExpectDataRefused({}, "the step was given 5 microbatches, but the plan has 4",
                    [](int, auto& share) { share.push_back(share[0]); });
}

TEST_CASE("data that is malformed, missing or differs between ranks is refused") {
  ExpectDataRefused({},
                    "ranks disagree on the rows of microbatch 2: rank 0 has 3, but rank 1 has 2",
                    [](int rank, auto& share) { share[2] = RandomMicrobatch(3 - rank, 5, 1); });
  ExpectDataRefused(
      {}, "ranks disagree on the weight of microbatch 0: rank 0 has 1.5, but rank 1 has 2.5",
      [](int rank, auto& share) { share[0].weight = 1.5 + rank; });
  ExpectDataRefused({}, "the field `labels` of microbatch 0 is missing, but layer `loss`",
                    [](int rank, auto& share) { share.resize(rank == 0 ? 4 : 0); });
  ExpectDataRefused(
      {}, "the field `tokens` of microbatch 3 is f32[3, 5], but the plan declares i64[b, s]",
      [](int, auto& share) { share[3].data["tokens"] = at::zeros({3, 5}); });
  ExpectDataRefused({}, "the model declares no data field `label`",
                    [](int, auto& share) { share[0].data["label"] = at::zeros({3, 5}); });
  ExpectDataRefused({}, "the weight of microbatch 0 is -1",
                    [](int, auto& share) { share[0].weight = -1; });
}

TEST_CASE("replicas must agree on a step's symbols and options") {
  const Design design{.dp = 2, .more = R"(symbols { name: "t" min: 0 max: 9 varies: BY_STEP })"};
  const auto train = [&](const std::function<StepOptions(int replica)>& options) {
    return [&design, options](Trial& trial) {
      trial.Train(FullBatches(design), options(trial.rank() % 2));
    };
  };
  ExpectRefused(design, "ranks disagree on `t`",
                train([](int replica) { return StepOptions{.symbols = {{"t", replica}}}; }));
  ExpectRefused(design, "ranks disagree on the loss scale",
                train([](int replica) { return StepOptions{.loss_scale = 1.0 + replica}; }));
  ExpectRefused(design, "the total weight is 12, but this call alone weighs 24",
                train([](int) { return StepOptions{.total_weight = 12}; }));
}

TEST_CASE("padding that cannot be cut from the loss is refused") {
  const auto fix_rows = [](Plan& plan) {
    plan.model.mutable_layers()->rbegin()->mutable_inputs(0)->set_shape(0, "3");
  };
  ExpectDataRefused(
      {.train_set = "last_batch: PAD", .eval_set = "last_batch: PAD", .edit_plan = fix_rows},
      "the padding of microbatch 3 would enter the loss",
      [](int, std::vector<Microbatch>& share) { share[3].padding_rows = 1; });
}

TEST_CASE("ranks that make different calls are told so") {
  ExpectRefused({}, "ranks disagree on whether to train (1), evaluate (0) or end a pass (2)",
                [](Trial& trial) {
                  trial.rank() == 0 ? trial.executor().TrainStep({})
                                    : trial.executor().EvalStep({});
                });
  ExpectRefused({}, "only 1 of 2 ranks made this call", [](Trial& trial) {
    trial.rank() == 0 ? (void)trial.executor().ClipGradients()
                      : (void)trial.executor().FinishEval();
  });
  ExpectRefused({}, "made this call with different arguments",
                [](Trial& trial) { trial.executor().ClipGradients(1.0 + trial.rank()); });
  ExpectRefused({}, "made this call with different arguments",
                [](Trial& trial) { trial.executor().ClipGradients(1.0, 1.0 + trial.rank()); });
}

TEST_CASE("what a layer really returns is checked against the plan") {
  const auto train = [](Trial& trial) { trial.Train(FullBatches({})); };
  ExpectRefused(WithOutputs([](Tensors& outputs) { outputs.pop_back(); }),
                "layer `block` (number 3) returned 2 tensors, but the plan declares 3", train);
  ExpectRefused(
      WithOutputs([](Tensors& outputs) { outputs[1] = outputs[1].to(at::kHalf); }),
      "output 1 of layer `block` (number 3) is f16[3, 5], but the plan declares bool[b, s]", train);
  ExpectRefused(WithOutputs([](Tensors& outputs) { outputs[0] = outputs[0].transpose(0, 1); }),
                "is f32[5, 3, 8], but the plan declares f32[b, s, 8], which here is f32[3, 5, 8]",
                train);
  ExpectRefused(WithOutputs([](Tensors& outputs) { outputs[2].reset(); }), "is undefined", train);
  ExpectRefused(
      {.frozen_front = true,
       .edit_layer =
           [](int index, Layer& layer, at::Device) {
             if (index == 1) layer.parameters[0].tensor.set_requires_grad(true);
           }},
      "output 0 of layer `first` (number 1) requires a gradient, but the plan sends none back",
      train);
}

TEST_CASE("a layer that overwrites what is still needed is caught") {
  const auto train = [](Trial& trial) { trial.Train(FullBatches({})); };
  const auto reuse_buffer = [](int index, Layer& layer, at::Device device) {
    if (index != 0) return;
    Then(layer, [ids = at::zeros({3, 5}, at::dtype(at::kInt).device(device))](
                    const LayerCall&, Tensors& outputs) { outputs[2] = ids.copy_(outputs[2]); });
  };
  const auto send_late = [](Plan& plan) {
    auto& ops = plan.program(Role::kTrain)[0].ops;
    std::stable_partition(ops.begin() + 4, ops.end(),
                          [](const Op& op) { return op.kind == Op::kForward; });
  };
  ExpectRefused({.schedule = "GPIPE", .edit_layer = reuse_buffer, .edit_plan = send_late},
                "a result of stage 0 for microbatch 0 was written to before it had been sent",
                train);
  ExpectRefused({.recompute = true,
                 .edit_layer =
                     [](int index, Layer& layer, at::Device) {
                       if (index != 2) return;
                       Then(layer, [](const LayerCall& call, Tensors&) { call.inputs[0].mul_(2); });
                     }},
                "an input of layer `second` (number 2) was written to", train);
}

TEST_CASE("a recomputed layer that says it writes to its input trains correctly") {
  const auto edit_layer = [](int index, Layer& layer, at::Device) {
    if (index != 2) return;
    layer.writes_input = true;
    layer.forward = [inner = layer.forward](const LayerCall& call) {
      call.inputs[0].mul_(2);
      return inner(call);
    };
  };
  const Design design{.recompute = true, .edit_layer = edit_layer};
  OnAllRanks(design, [&](Trial& trial) { trial.ExpectStepMatches(FullBatches(design)); });
}

TEST_CASE("parameters that would go unreduced are refused") {
  ExpectRefused({.edit_layer =
                     [](int index, Layer& layer, at::Device) {
                       if (index == 2) layer.parameters.pop_back();
                     }},
                "uses a trainable f32[8] that is not among its stage's parameters",
                [](Trial& trial) { trial.Train(FullBatches({})); });
  ExpectRefused({.frozen_front = true}, "was frozen when the executor was made", [](Trial& trial) {
    trial.executor().parameters()[0].set_requires_grad(true);
    trial.Train(FullBatches({}));
  });
  ExpectStartRefused({.tied = true},
                     "layer `head` (number 7) is in tie 0, but has no parameter marked",
                     [](int, int index, Layer& layer) {
                       if (index == kHead) layer.parameters[0].tie.reset();
                     });
  ExpectStartRefused({.dp = 2}, "parameter 1 of stage 0 differs: rank 1 has f32[8, 16] in bucket 0",
                     [](int rank, int index, Layer& layer) {
                       if (rank == 1 && index == 1) {
                         std::swap(layer.parameters[0], layer.parameters[1]);
                       }
                     });
  at::Tensor shared;
  ExpectStartRefused({.schedule = "ZB_V"}, "but no one tie covers both",
                     [&](int, int index, Layer& layer) {
                       if (index == 0) shared = layer.parameters[0].tensor;
                       if (index == kLayerCount - 1) layer.parameters.push_back({"again", shared});
                     });
}

TEST_CASE("context parallelism is refused by name") {
  ExpectStartRefused({.pp = 1, .cp = 2}, "context parallelism", [](int, int, Layer&) {});
}

TEST_CASE("a plan for another world size is refused") {
  const VerifiedPlan plan = PlanFor({.pp = 4});
  CheckAllPassed(RunRanks(2, [&](const Rank& rank) {
    const Error error = ExpectThrow<Error>([&] { const Trial trial(rank, {}, plan); }, "4");
    Expect(error.diagnostics().Has(Code::kWorldSizeMismatch));
  }));
}

enum class Stall { kArrival, kSecondConnection, kFirstPoll, kAgreement };

// Stalls for longer than a host waits for ranks in mid-run.
class StallingStore : public c10d::PrefixStore {
 public:
  StallingStore(c10::intrusive_ptr<c10d::Store> store, std::optional<Stall> stall,
                bool is_clone = false)
      : PrefixStore("stalling", std::move(store)), stall_(stall), is_clone_(is_clone) {
    if (!is_clone_) StallAt(Stall::kArrival);
  }

  c10::intrusive_ptr<c10d::Store> clone() override {
    StallAt(Stall::kSecondConnection);
    return c10::make_intrusive<StallingStore>(getUnderlyingStore()->clone(), stall_, true);
  }

  bool check(const std::vector<std::string>& keys) override {
    if (is_clone_) StallAt(Stall::kFirstPoll);
    if (keys[0].ends_with("/agreed/0")) StallAt(Stall::kAgreement);
    return PrefixStore::check(keys);
  }

 private:
  void StallAt(Stall place) {
    if (stall_ != place) return;
    stall_.reset();
    std::this_thread::sleep_for(std::chrono::seconds(4));
  }

  std::optional<Stall> stall_;
  bool is_clone_;
};

TEST_CASE("a late rank gets the host's refusal") {
  const VerifiedPlan too_large = PlanFor({.pp = 4});
  const VerifiedPlan fitting = PlanFor({});
  for (const Stall stall :
       {Stall::kArrival, Stall::kSecondConnection, Stall::kFirstPoll, Stall::kAgreement}) {
    CAPTURE(stall);
    CheckAllPassed(RunRanks(2, [&](Rank rank) {
      const bool is_late = rank.rendezvous.rank == 1;
      rank.rendezvous.store = c10::make_intrusive<StallingStore>(
          rank.rendezvous.store, is_late ? std::optional(stall) : std::nullopt);
      if (stall == Stall::kSecondConnection || stall == Stall::kAgreement) {
        const Error error =
            ExpectThrow<Error>([&] { const Trial trial(rank, {}, too_large); }, "4");
        return Expect(error.diagnostics().Has(Code::kWorldSizeMismatch));
      }
      const Design design{.edit_layer = [&](int, Layer&, at::Device) {
        if (!is_late) throw Error(Code::kBadInput, "no such weights");
      }};
      ExpectThrow<Error>([&] { const Trial trial(rank, design, fitting); }, "no such weights");
    }));
  }
}

TEST_CASE("a rank that loads another plan is named by all") {
  const VerifiedPlan usual = PlanFor({.pp = 3});
  const VerifiedPlan odd = PlanFor({.pp = 3, .schedule = "GPIPE"});
  for (const int culprit : {0, 2}) {
    CheckAllPassed(RunRanks(3, [&](const Rank& rank) {
      const RunError error = ExpectThrow<RunError>(
          [&] { const Trial trial(rank, {}, rank.rendezvous.rank == culprit ? odd : usual); },
          fmt::format("rank {} loaded another plan", culprit));
      Expect(error.culprit() == culprit);
    }));
  }
}

TEST_CASE("an exception keeps its type on its rank, and a failed step changes nothing") {
  struct Trouble : std::out_of_range {
    using std::out_of_range::out_of_range;
  };
  const Design design{.dp = 2, .edit_layer = [](int index, Layer& layer, at::Device) {
                        if (index != 6) return;
                        Then(layer, [](const LayerCall& call, Tensors&) {
                          if (call.step == 2 && call.real_rows == 1) {
                            throw Trouble("no such expert");
                          }
                        });
                      }};
  OnAllRanks(design, [&](Trial& trial) {
    trial.ExpectStepMatches(FullBatches(design));
    const at::Tensor before = trial.executor().parameters()[0].detach().clone();
    const auto fail = [&] { trial.Train(RandomBatches({{3, 3, 3, 3}, {3, 3, 3, 1}})); };
    const std::string cause = "rank 3 failed in train step 2, at FORWARD of stage 1, microbatch 3";
    if (trial.rank() == 3) {
      ExpectThrow<Trouble>(fail, "no such expert");
    } else {
      const RunError error = ExpectThrow<RunError>(fail, cause);
      ExpectContains(error.what(), "no such expert");
      Expect(error.culprit() == 3 && error.cause() == RunError::Cause::kRankFailed);
    }
    trial.ExpectReferenceGradients();
    Expect(trial.executor().parameters()[0].equal(before));
    ExpectThrow<RunError>([&] { trial.executor().ClipGradients(); }, cause);
  });
}

}  // namespace
}  // namespace ppc::test
