// The memory of models whose layers declare all that they hold, and what is said of the others.
#include <algorithm>

#include "ppc/compiler/simulate.h"
#include "ppc/schemas/files.h"
#include "ppc/schemas/plan.h"
#include "schedules/schedules.h"
#include "support/support.h"

namespace ppc::test {
namespace {

constexpr int64_t kTensor = 512;  // between two layers of a Chain

// Each entry is the text of one layer's Cost.
ModelFile Itemized(const std::vector<std::string>& costs, const std::string& rest) {
  ModelFile file = ParseModel(Chain(std::vector<LayerCost>(costs.size()), rest));
  for (int i = 0; i < std::ssize(costs); ++i) {
    *file.model.mutable_layers(i)->mutable_cost() =
        ParseModel("layers { cost { forward_us: 1 " + costs[i] + " } }").model.layers(0).cost();
  }
  return file;
}

// The simulator's peak, which the verifier must find too.
int64_t Peak(const ModelFile& file) {
  PlanFile compiled = CompileOrThrow(file);
  const int64_t peak = Simulate(*compiled.plan).PeakBytes();
  compiled.plan->model.mutable_cluster()->set_memory_bytes(1);
  const Diagnostics refusal = Verify(std::move(compiled)).diagnostics;
  REQUIRE(Codes(refusal) == "out-of-memory");
  int64_t needed = 0;
  for (const Diagnostic& each : refusal.all()) {
    needed = std::max(needed, WitnessOf(each, "needed_bytes"));
  }
  CHECK(needed == peak);
  return peak;
}

bool Says(const std::vector<std::string>& lines, std::string_view text) {
  return std::ranges::any_of(
      lines, [&](const std::string& line) { return line.find(text) != std::string::npos; });
}

std::string RandomCost(Dice& dice, bool is_first) {
  const auto bytes = [&] { return dice.OneIn(3) ? 0 : dice.Between(1, 3000); };
  const auto pass = [&] {
    return fmt::format(
        "{{ bytes: {} bytes_with_outputs: {} bytes_with_gradients: {} waiting_bytes: {} "
        "finishing_bytes: {} }}",
        bytes(), bytes(), bytes(), bytes(), bytes());
  };
  const auto member = [&] {
    return fmt::format("needed: {} strided: {}", dice.Between(0, 2), dice.OneIn(3));
  };
  return fmt::format(
      "backward_input_us: {} backward_weight_us: {} activation_bytes: {} weight_grad_bytes: {} "
      "parameter_bytes: {} memory {{ forward {} backward {} backward_input {} backward_weight {} "
      "eval_bytes: {} {} outputs {{ {} {} frees_gradient: {} }} opaque: {} replay_bytes: {} "
      "packed_gradients: 1 packed_bytes: {} }}",
      dice.Between(1, 3), dice.Between(1, 3), bytes(), bytes(), 2000 + bytes(), pass(), pass(),
      pass(), pass(), 5 * bytes(), is_first ? "" : "inputs { " + member() + " }", member(),
      !is_first && dice.OneIn(3) ? "view_of_input: 0" : fmt::format("bytes: {}", bytes()),
      dice.OneIn(2), dice.OneIn(8), bytes(), 5 * bytes());
}

ModelFile RandomModel(Dice& dice, int ranks, const std::string& schedule) {
  std::vector<std::string> costs;
  for (int i = dice.Between(2 * ranks, 3 * ranks); i > 0; --i) {
    costs.push_back(RandomCost(dice, costs.empty()));
  }
  ModelFile file = Itemized(
      costs, Setup(ranks, dice.Between(1, 8)) + "schedule { kind: " + schedule + R"( } eval_set {}
      data { name: "x" dtype: F32 shape: ["b", "100"] }
      ties { layers: ["l0", "l1"] parameter_bytes: 1000
             parameter { dtype: F32 shape: "100" requires_grad: true } })");
  file.model.mutable_cluster()->set_nodes(dice.Between(1, 2));
  for (v1::Layer& layer : *file.model.mutable_layers()) {
    layer.set_recompute(dice.OneIn(4));
    layer.mutable_module()->set_writes_input(dice.OneIn(4));
    if (dice.OneIn(3)) layer.add_reads("x");
  }
  return file;
}

TEST_SUITE("memory") {
  TEST_CASE("each pass's transient bytes count, on top of what is then held") {
    const auto with = [](const std::string& memory, const std::string& schedule) {
      return Peak(Itemized({"activation_bytes: 1000 weight_grad_bytes: 400 parameter_bytes: 50 "
                            "memory { outputs { bytes: 0 } " +
                            memory + " }"},
                           Setup(1, 3) + "schedule { kind: " + schedule + " }"));
    };
    CHECK(with("", "GPIPE") == 3050);
    CHECK(with("forward { bytes: 70 }", "GPIPE") == 3120);
    CHECK(with("forward { bytes: 70 } backward { bytes: 90 }", "GPIPE") == 3140);
    CHECK(with("backward_input { bytes: 9000 }", "ONE_F_ONE_B") == 1050);
    CHECK(with("backward_input { bytes: 9000 } backward_weight {}", "ZB_H2") == 10'050);
    CHECK(with("backward_input {} backward_weight { bytes: 9000 }", "ZB_H2") == 9450);
  }

  TEST_CASE("a tensor between layers counts once, and only while something needs it") {
    const auto with = [](const std::string& middle) {
      return Peak(Itemized({"memory { outputs { needed: FORWARD } }", "memory { " + middle + " }",
                            "memory { outputs { bytes: 0 } forward { bytes: 10000 } }"},
                           Setup(1, 1))) -
             10'000;
    };
    CHECK(with("") == 2 * kTensor);
    CHECK(with("inputs { needed: FORWARD }") == kTensor);
    CHECK(with("outputs { view_of_input: 0 }") == kTensor);
  }

  TEST_CASE("a rank holds a tied parameter and a data field once") {
    const auto with = [](int ranks) {
      ModelFile file =
          Itemized({"parameter_bytes: 90000 memory { outputs { bytes: 0 } }",
                    "parameter_bytes: 90000 memory { outputs { bytes: 0 } }"},
                   Setup(ranks, 4) + R"(data { name: "x" dtype: F32 shape: ["b", "1000"] }
          ties { layers: ["l0", "l1"] parameter { dtype: F32 shape: "10" } parameter_bytes: 80000 })");
      for (v1::Layer& layer : *file.model.mutable_layers()) layer.add_reads("x");
      return Peak(file);
    };
    CHECK(with(1) == 100'000 + 4 * 8000 + kTensor);
    CHECK(with(2) >= 90'000 + 4 * 8000);
    CHECK(with(2) <= 90'000 + 4 * 8000 + 4 * kTensor);
  }

  TEST_CASE("the simulator and the verifier agree on every schedule") {
    Dice dice(11);
    for (int trial = 0; trial < 150; ++trial) {
      const NamedSchedule& named = NamedSchedules()[trial % NamedSchedules().size()];
      const ModelFile file = RandomModel(dice, dice.Between(1, 4), std::string(named.name));
      CAPTURE(Encode(file.model, Encoding::kText));
      CHECK(Peak(file) > 0);
    }
  }

  TEST_CASE("AUTO keeps to a limit that a named schedule keeps to") {
    Dice dice(12);
    for (int trial = 0; trial < 24; ++trial) {
      ModelFile file = RandomModel(dice, dice.Between(1, 3), trial % 4 < 2 ? "ZB_V" : "GPIPE");
      const Simulation named = Simulate(*CompileOrThrow(file).plan);
      if (trial % 2 == 0) {
        file.model.mutable_cluster()->set_memory_bytes(named.PeakBytes());
      } else {
        file.model.mutable_schedule()->set_activation_limit_bytes(named.PeakActivationBytes());
      }
      file.model.mutable_schedule()->set_kind(v1::Schedule::AUTO);
      CAPTURE(Encode(file.model, Encoding::kText));
      const PlanFile found = CompileOrThrow(file);
      CHECK(Simulate(*found.plan).step_time <= named.step_time);
      CHECK(Codes(Verify(found).diagnostics) == "ok");
    }
  }

  TEST_CASE("only a model that declares everything is proved to fit") {
    const auto verdict = [](const std::vector<std::string>& costs) {
      return Verify(
          CompileOrThrow(Itemized(costs, Setup(2, 4, "memory_bytes: 1000000") +
                                             "schedule { activation_limit_bytes: 9999 }")));
    };
    const Verdict whole = verdict({"memory {}", "memory {}"});
    CHECK(Says(whole.proved, "fits in"));
    CHECK(Says(whole.proved, "activations peak at"));
    CHECK(Says(whole.assumed, "a step starts without gradients"));
    const Verdict times = verdict({"", ""});
    CHECK(!Says(times.proved, "peak"));
    CHECK(Says(times.assumed, "2 layers declare no bytes"));
    CHECK(Says(times.assumed, "2 layers declare no activation bytes"));
    const Verdict saved = verdict({"memory {}", "activation_bytes: 8 parameter_bytes: 8"});
    CHECK(!Says(saved.proved, "fits in"));
    CHECK(Says(saved.assumed, "1 layer declares no transient bytes"));
  }

  TEST_CASE("a tie that cannot fit is reported, whatever its layers declare") {
    const std::string rest = Setup(2, 4, "memory_bytes: 1000000") + R"(ties { layers: ["l0", "l1"]
        parameter { dtype: F32 shape: "125001" requires_grad: true } })";
    const Verdict verdict = Verify(CompileOrThrow(Itemized({"", ""}, rest)));
    CHECK(Says(verdict.assumed, "2 layers declare no bytes"));
    REQUIRE(verdict.diagnostics.all().size() == 1);
    CHECK(verdict.diagnostics.all()[0].code == Code::kOutOfMemory);
    CHECK(Codes(Compile(Itemized({"memory {}", "memory {}"}, rest)).diagnostics) == "bad-input");
  }

  TEST_CASE("a memory that contradicts its layer is refused") {
    for (const char* cost :
         {"memory { shared_activation_bytes: 1 }", "memory { shared_weight_grad_bytes: 1 }",
          "memory { inputs {} inputs {} }", "memory { outputs { view_of_input: 1 } }",
          "memory { outputs { view_of_output: 0 } }", "memory { outputs { needed: 7 } }",
          "memory { backward { waiting_bytes: 18446744073709551615 } }"}) {
      CAPTURE(cost);
      CHECK(Codes(Compile(Itemized({"", cost}, Setup(2, 4))).diagnostics) == "bad-input");
    }
  }
}

}  // namespace
}  // namespace ppc::test
