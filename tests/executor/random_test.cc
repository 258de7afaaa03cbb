// Each run of a layer draws from a stream of its own, and the trainer's generator stays its own.
#include <ATen/Context.h>

#include <map>
#include <set>

#include "precompiled.h"
#include "trial.h"

namespace ppc::test {
namespace {

at::Generator Cpu() { return at::globalContext().defaultGenerator(at::kCPU); }

double Draw(at::Device device = at::kCPU) {
  return at::rand({}, at::dtype(at::kDouble).device(device)).item<double>();
}

// What each layer drew in each microbatch, in its forward and on the way back.
struct Log {
  static constexpr int kMicrobatches = 4;
  static constexpr int64_t kSize = int64_t{kLayerCount} * kMicrobatches * 2;
  at::Tensor draws;
  int first_drawing = 0;

  void Watch(int index, Layer& layer, at::Device device) {
    if (index < first_drawing) return;
    Then(layer, [=, this](const LayerCall& call, Tensors& outputs) {
      const at::Tensor pair = draws.view({kLayerCount, kMicrobatches, 2})[index][call.microbatch];
      const double drawn = Draw(device);
      Expect(!call.replay || pair[0].item<double>() == drawn, "a replay drew another number");
      pair[0].fill_(drawn);
      if (!outputs[0].requires_grad()) return;
      outputs[0].register_hook([=](const at::Tensor&) { pair[1].fill_(Draw(device)); });
    });
  }
};

// A collective that shows each rank the logs of all.
std::string GatherLogs() {
  return fmt::format(R"(collectives {{ name: "log" kind: ALL_GATHER group: WORLD
                                       tensor {{ dtype: F64 shape: "{}" }} }})",
                     Log::kSize);
}

// The draws of one step, by replica, tensor rank and place in the log.
at::Tensor LoggedStep(Trial& trial, const Design& design, Log& log) {
  log.draws = at::zeros({Log::kSize}, at::kDouble);
  const StepResult result = trial.Train(
      FullBatches(design), {.contribute = [&](const CollectiveCall&) { return log.draws; }});
  return result.collectives[0].cpu().view({design.pp, design.dp, design.tp, -1}).sum(0);
}

int64_t CountDistinct(const at::Tensor& draws) {
  const at::Tensor dense = draws.contiguous();
  const double* first = dense.const_data_ptr<double>();
  return std::ssize(std::set(first, first + dense.numel()));
}

TEST_CASE("every layer, microbatch, replica and step has its own stream, whatever the split") {
  Log log;
  std::vector<std::pair<Design, VerifiedPlan>> jobs;
  for (Design design : {Design{.pp = 2, .dp = 2}, Design{.pp = 4, .schedule = "GPIPE"},
                        Design{.pp = 2, .dp = 2, .schedule = "ZB_V", .recompute = true},
                        Design{.pp = 1, .dp = 2, .tp = 2}}) {
    design.more = GatherLogs();
    design.edit_layer = std::bind_front(&Log::Watch, &log);
    jobs.emplace_back(design, PlanFor(design));
  }
  CheckAllPassed(RunRanks(4, [&](const Rank& rank) {
    at::Tensor expected;
    for (const auto& [design, plan] : jobs) {
      Trial trial(rank, design, plan);
      // Only rank 0's seed counts.
      Cpu().set_current_seed(7 + (design.tp == 2 ? trial.rank() : 0));
      const at::Tensor first = LoggedStep(trial, design, log);
      const at::Tensor draws = at::stack({first, LoggedStep(trial, design, log)});
      if (!expected.defined()) {
        expected = draws;
        Expect(CountDistinct(draws) == 2 * 2 * Log::kSize, "two streams are alike");
      }
      Expect(draws.eq(expected.narrow(1, 0, design.dp)).all().item<bool>(),
             fmt::format("{} on {} ranks drew other numbers", design.schedule, design.pp));
    }
  }));
}

TEST_CASE("the trainer's generator moves alike on all ranks, and only if a layer drew") {
  Log log{.first_drawing = kHead};
  const Design quiet{.dp = 2, .eval_set = "sharding: EXACT"};
  Design drawing = quiet;
  drawing.more = GatherLogs();
  drawing.edit_layer = std::bind_front(&Log::Watch, &log);
  const VerifiedPlan quiet_plan = PlanFor(quiet);
  const VerifiedPlan drawing_plan = PlanFor(drawing);
  CheckAllPassed(RunRanks(4, [&](const Rank& rank) {
    Cpu().set_current_seed(3);
    const double untouched[] = {Draw(), Draw(), Draw()};
    const auto evaluate = [&](Trial& trial) {
      Tensors logs;
      for (int step = 0; step <= trial.executor().position().dp_rank; ++step) {
        logs.push_back(log.draws = at::zeros({Log::kSize}, at::kDouble));
        trial.executor().EvalStep(trial.Share(FullBatches(quiet)));
      }
      trial.executor().FinishEval();
      return at::stack(logs);
    };
    {
      Trial trial(rank, quiet, quiet_plan);
      Cpu().set_current_seed(3);
      trial.Train(FullBatches(quiet));
      evaluate(trial);
      Expect(Draw() == untouched[0] && Cpu().current_seed() == 3);
    }
    at::Tensor saved;
    at::Tensor second;
    {
      Trial trial(rank, drawing, drawing_plan);
      Cpu().set_current_seed(3);
      LoggedStep(trial, drawing, log);
      saved = Cpu().get_state();
      Expect(Draw() == untouched[1]);
      Cpu().set_state(saved);
      second = LoggedStep(trial, drawing, log);

      Cpu().set_current_seed(3);
      const at::Tensor passes = at::stack({evaluate(trial), evaluate(trial)});
      Expect(CountDistinct(passes) == 1 + passes.count_nonzero().item<int64_t>());
      Expect(Draw() == untouched[2]);
    }
    Trial resumed(rank, drawing, drawing_plan);
    Cpu().set_state(saved);
    Expect(LoggedStep(resumed, drawing, log).equal(second), "a resumed job drew other numbers");
  }));
}

TEST_CASE("recomputed layers replay their dropout") {
  for (const std::string schedule : {"ONE_F_ONE_B", "ZB_H1"}) {
    // The reference, whose step is 0, takes the masks of the first runs.
    std::map<std::pair<int, int>, at::Tensor> masks;
    const auto add_dropout = [&](int index, Layer& layer, at::Device) {
      if (index < 1 || index > 3) return;
      Then(layer, [&masks, index](const LayerCall& call, Tensors& outputs) {
        at::Tensor& first = masks[{index, call.microbatch}];
        const at::Tensor mask =
            call.step == 0 ? first : at::dropout(at::ones_like(outputs[0]), 0.3, /*train=*/true);
        if (!first.defined()) first = mask;
        outputs[0] = outputs[0] * mask;
      });
    };
    const Design design{.schedule = schedule,
                        .recompute = true,
                        .more = "partition { layers_per_stage: [7, 2] }",
                        .edit_layer = add_dropout};
    INFO(schedule);
    OnAllRanks(design, [&](Trial& trial) {
      Cpu().set_current_seed(3);
      const double loss = trial.Train(FullBatches(design)).loss;
      if (trial.rank() != 0) return;
      ExpectClose(loss, trial.ReferenceStepByMicrobatch(FullBatches(design)), 1e-5, "the loss");
      trial.ExpectReferenceGradients();
    });
  }
}

TEST_CASE("a step that fails gives the trainer's generator back") {
  const Design design{.pp = 1, .edit_layer = [](int index, Layer& layer, at::Device) {
                        if (index != 2) return;
                        Then(layer, [](const LayerCall&, Tensors&) {
                          throw std::runtime_error(fmt::format("drew {}", Draw()));
                        });
                      }};
  OnAllRanks(design, [&](Trial& trial) {
    const at::Tensor before = Cpu().get_state();
    ExpectThrow<std::runtime_error>([&] { trial.Train(FullBatches(design)); }, "drew");
    Expect(Cpu().get_state().equal(before));
  });
}

}  // namespace
}  // namespace ppc::test
