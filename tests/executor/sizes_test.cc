// Microbatches past their typical size, and tensors with no elements.
#include "precompiled.h"
#include "trial.h"

namespace ppc::test {
namespace {

constexpr int64_t kFar = 1 << 20;

Batches WithLengths(const std::vector<int64_t>& lengths) {
  Batches batches(1);
  for (const int64_t length : lengths) {
    batches[0].push_back(RandomMicrobatch(3, length, length + batches[0].size()));
    batches[0].back().weight = static_cast<double>(3 * length);
  }
  return batches;
}

TEST_CASE("receive slots start at the typical size and grow with the microbatches") {
  for (const char* schedule : {"ONE_F_ONE_B", "ZB_V"}) {
    Design design{.schedule = schedule};
    const VerifiedPlan closed = PlanFor(design);
    design.edit_model = [](v1::Model& model) {
      v1::Symbol& length = *model.mutable_symbols(0);
      length.set_typical(length.max());
      length.set_max(kFar);
    };
    const VerifiedPlan plan = PlanFor(design);
    CheckAllPassed(RunRanks(2, [&](const Rank& rank) {
      const int64_t typical = Trial(rank, design, closed).executor().receive_buffer_bytes();
      Trial trial(rank, design, plan);
      const auto bytes = [&] { return trial.executor().receive_buffer_bytes(); };
      trial.ExpectStepMatches(WithLengths({8, 1, 5, 8}));
      Expect(bytes() == typical, "the slots are not those of the typical size");
      trial.ExpectStepMatches(WithLengths({2, 40, 8, 96}));
      const int64_t grown = bytes();
      Expect(grown > typical && grown <= typical * 96 / 8, "the slots did not follow the step");
      trial.ExpectStepMatches(WithLengths({3, 3}));
      Expect(bytes() == grown, "the slots shrank");

      // One of these is too large for a mailbox in shared memory.
      const Batches held_out = WithLengths({4, 12'000, 70});
      trial.executor().EvalStep(trial.Share(held_out));
      ExpectClose(trial.executor().FinishEval().loss,
                  trial.Reference(Joined(held_out))[0].item<double>(), 1e-4,
                  "the loss of evaluation");
      trial.ExpectStepMatches(WithLengths({200, 1, 1, 100}));
    }));
  }
}

TEST_CASE("a microbatch past an open symbol's range, or past 64 bits, is refused") {
  const VerifiedPlan plan = PlanForText(R"(
      symbols { name: "s" min: 1 max: 1048576 typical: 2 varies: BY_MICROBATCH }
      layers { outputs { dtype: F32 shape: ["s", "s", "s", "s"] } }
      layers { inputs { dtype: F32 shape: ["s", "s", "s", "s"] } outputs { dtype: F32 } }
      cluster { nodes: 1 devices_per_node: 2 pipeline: 2 } batch { micro: 1 })");
  for (const auto& [length, reason] :
       {std::pair{kFar, "f32[s, s, s, s] overflows 64 bits in microbatch 0, where s = 1048576"},
        {kFar + 1, "proved only from 1 to 1048576"}}) {
    const Outcomes outcomes = RunRanks(2, [&](const Rank& rank) {
      const auto make = [](int, const LayerSpec&) {
        return Layer{[](const LayerCall&) -> Tensors { throw std::logic_error("it ran"); }};
      };
      Executor executor(plan, rank.rendezvous, make, rank.options);
      executor.TrainStep(std::vector{Microbatch{.symbols = {{"s", length}}}});
    });
    for (const std::string& outcome : outcomes) {
      CHECK_MESSAGE(outcome.find(reason) != std::string::npos, outcome);
    }
  }
}

// The first layer weighs images, of which there may be none. The second adds them to the text.
struct Images {
  Images(at::Device device, bool skips_empty)
      : front(Random({4}, 1).to(device).set_requires_grad(true)),
        back(Random({4}, 2).to(device).set_requires_grad(true)),
        skips_empty(skips_empty) {}

  at::Tensor Loss(const at::Tensor& features, const at::Tensor& text) const {
    const bool skips = skips_empty && features.numel() == 0;
    return ((skips ? text : text + features.sum(0)) * back).square().mean();
  }

  Layer Make(int index) const {
    if (index == 0) {
      return {[this](const LayerCall& call) -> Tensors { return {call.data[0] * front}; },
              {{"front", front}}};
    }
    return {
        [this](const LayerCall& call) -> Tensors { return {Loss(call.inputs[0], call.data[0])}; },
        {{"back", back}}};
  }

  at::Tensor front;
  at::Tensor back;
  bool skips_empty;
};

void ExpectImagesMatch(const Rank& rank, const VerifiedPlan& plan, bool skips_empty,
                       const std::vector<int64_t>& counts) {
  const at::Device device = rank.options.device;
  const Images model(device, skips_empty);
  const Images reference(device, skips_empty);
  Executor executor(
      plan, rank.rendezvous, [&](int index, const LayerSpec&) { return model.Make(index); },
      rank.options);
  std::vector<Microbatch> given;
  for (const int64_t count : counts) {
    const at::Tensor images = Random({count, 4}, 10 + given.size()).to(device);
    const at::Tensor text = Random({2, 4}, 20 + given.size()).to(device);
    given.push_back({{{"images", images}, {"text", text}}});
    (reference.Loss(images * reference.front, text) / std::ssize(counts)).backward();
  }
  executor.TrainStep(given);
  const auto weight = rank.rendezvous.rank == 0 ? &Images::front : &Images::back;
  Expect((model.*weight).grad().defined() == (reference.*weight).grad().defined(),
         "only one of the two has a gradient");
  ExpectClose((model.*weight).grad(), (reference.*weight).grad(), 1e-5, "the gradient");
}

TEST_CASE("tensors with no elements cross ranks, and an unused one leaves no gradient") {
  for (const char* schedule : {"ONE_F_ONE_B", "ZB_H1"}) {
    const VerifiedPlan plan = PlanForText(fmt::format(
        R"(symbols {{ name: "n" min: 0 max: 9 typical: 0 varies: BY_MICROBATCH }}
        data {{ name: "images" dtype: F32 shape: ["n", "4"] }}
        data {{ name: "text" dtype: F32 shape: ["b", "4"] }}
        layers {{ reads: "images" outputs {0} }}
        layers {{ reads: "text" inputs {0} outputs {{ dtype: F32 requires_grad: true }} }}
        cluster {{ nodes: 1 devices_per_node: 2 pipeline: 2 }}
        batch {{ micro: 2 accumulation: 3 }} schedule {{ kind: {1} }})",
        R"({ dtype: F32 shape: ["n", "4"] requires_grad: true })", schedule));
    CheckAllPassed(RunRanks(2, [&](Rank rank) {
      for (const bool treat_as_gpu : {false, true}) {
        rank.options.treat_as_gpu = treat_as_gpu;
        for (const bool skips_empty : {false, true}) {
          ExpectImagesMatch(rank, plan, skips_empty, {0, 0, 0});
          ExpectImagesMatch(rank, plan, skips_empty, {0, 5, 0});
        }
      }
    }));
  }
}

}  // namespace
}  // namespace ppc::test
