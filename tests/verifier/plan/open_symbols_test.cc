// Symbols with a typical value: types are proved for the whole range, and nothing is sized for it.
#include <fmt/ranges.h>

#include "ppc/compiler/simulate.h"
#include "support/support.h"

namespace ppc::test {
namespace {

std::string Open(const std::string& name, int typical = 16) {
  return fmt::format(
      R"(symbols {{ name: "{}" min: 1 max: 1048576 typical: {} varies: BY_MICROBATCH }})", name,
      typical);
}

const std::string kOpenJob = Open("s") + Open("t") + Open("u") + Open("v") + Setup(2, 4);
const std::string kScores = R"({ dtype: F32 shape: ["b", "32", "s", "s"] requires_grad: true })";

std::string Lines(const std::vector<std::string>& lines) {
  return fmt::to_string(fmt::join(lines, "\n"));
}

TEST_SUITE("open") {
  TEST_CASE("slots, messages and the peak are those of the typical size") {
    const std::string job = Setup(2, 4, "bytes_per_second: 1e6");
    const PlanFile open = PlanOf(TwoLayers(kScores, kScores, Open("s") + job));
    const PlanFile closed = PlanOf(TwoLayers(
        kScores, kScores, R"(symbols { name: "s" min: 1 max: 16 varies: BY_MICROBATCH })" + job));
    CHECK(open.plan->program(Role::kTrain)[1].slot_bytes[0] == 2 * 32 * 16 * 16 * 4);
    const Simulation ours = Simulate(*open.plan);
    const Simulation theirs = Simulate(*closed.plan);
    CHECK(ours.ranks[0].bytes_sent == theirs.ranks[0].bytes_sent);
    CHECK(ours.step_time == theirs.step_time);
    CHECK(ours.PeakBytes() == theirs.PeakBytes());

    const Verdict verdict = Verify(open);
    CHECK(Codes(verdict.diagnostics) == "ok");
    CHECK(Lines(verdict.proved).find("s = 1..1048576") != std::string::npos);
    CHECK(Lines(verdict.proved).find("peak") == std::string::npos);
    CHECK(Lines(verdict.assumed).find("costs are for the typical s = 16") != std::string::npos);
  }

  TEST_CASE("a slot must still hold the typical size") {
    PlanFile file = PlanOf(TwoLayers(kScores, kScores, kOpenJob));
    file.plan->programs[static_cast<int>(Role::kTrain)][1].slot_bytes[0] -= 256;
    CHECK(Codes(Verify(std::move(file)).diagnostics) == "bad-dataflow");
  }

  TEST_CASE("faults past the typical size are found") {
    CHECK(Codes(Check(Shapes("s", "min(s, 5000)", kOpenJob))) == "shape-mismatch");
    for (const char* size : {"5000 - s", "s > 5000 ? 7 / (t - 1) : 1", "max(0, 7 / (s - 5000))"}) {
      CHECK_MESSAGE(Codes(Check(Shapes(size, size, kOpenJob))) == "bad-input", size);
    }
    for (const char* size : {"t > 1 ? 7 / (t - 1) : 1", "t == 1 || 7 / (t - 1)",
                             "t > 1 && 7 / (t - 1)", "t == 1 ? 1 : 7 / (t - 1)"}) {
      CHECK_MESSAGE(Codes(Check(Shapes(size, size, kOpenJob))) == "ok", size);
    }
  }

  TEST_CASE("an overflow is a fault only up to the typical size") {
    const std::string product = "b * s * t * u * v";
    CHECK(Codes(Check(Shapes(product, product, kOpenJob))) == "ok");
    CHECK(Codes(Check(Shapes("s", "s", kOpenJob + R"(assume: "s * t * u * v > 1")"))) == "ok");
    const std::string limited = R"(layers { outputs { dtype: F32 }
                                            limits { condition: "s * t * u * v > 0" } })";
    CHECK(Codes(Check(limited + kOpenJob.substr(0, kOpenJob.find("cluster")) + Setup(1, 1))) ==
          "ok");
    const std::string large = Open("s", 1 << 20) + Setup(2, 4);
    CHECK(Codes(Check(Shapes("s * s * s * s", "s * s * s * s", large))) == "bad-input");
    CHECK(Codes(Check(Shapes("s * s * s * 4", "s * s * s * 4", large))) == "bad-input");
  }

  TEST_CASE("a typical value is in range, varies by microbatch, and excludes memory limits") {
    const auto with = [](const std::string& rest) { return Codes(Check(Shapes("s", "s", rest))); };
    CHECK(with(Open("s", 0) + Setup(2, 4)) == "bad-input");
    CHECK(with(R"(symbols { name: "s" min: 1 max: 8 typical: 4 })" + Setup(2, 4)) == "bad-input");
    CHECK(with(Open("s") + Setup(2, 4, "memory_bytes: 1000000000")) == "bad-input");
    CHECK(with(kOpenJob + "schedule { activation_limit_bytes: 1000000000 }") == "bad-input");
  }

  TEST_CASE("the types of sampled layers are said to be assumed") {
    const auto assumed = [](const std::string& module) {
      const std::string layer = "layers { outputs { dtype: F32 } " + module + "}";
      return Verify(PlanOf(layer + Setup(1, 1))).assumed;
    };
    const std::vector<std::string> sampled = assumed("module { sampled: true }");
    CHECK(sampled.size() == assumed("module {}").size() + 1);
    CHECK(Lines(sampled).find("traced at a few sizes") != std::string::npos);
  }
}

}  // namespace
}  // namespace ppc::test
