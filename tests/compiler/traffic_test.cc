#include "ppc/compiler/simulate.h"
#include "support/support.h"

namespace ppc::test {
namespace {

// A gigabyte takes 10 ms within a node, and 100 ms through a node's network.
constexpr char kLinks[] = R"(network { within_node { bytes_per_second: 1e11 }
                                       between_nodes { bytes_per_second: 1e10 } })";
constexpr int64_t kMillisecond = 1'000'000;

// Two layers, each of whose passes computes for 100 ms.
std::string Layers(const std::string& cost, const std::string& fields = "") {
  const std::string rest =
      fmt::format("cost {{ forward_us: 1e5 backward_input_us: 1e5 backward_weight_us: 1e5 {} }} {}",
                  cost, fields);
  constexpr char kHidden[] = R"({ dtype: F32 shape: "250000000" requires_grad: true })";
  return fmt::format(
      R"(layers {{ name: "a" outputs {0} {1} }}
         layers {{ name: "b" inputs {0} outputs {{ dtype: F32 requires_grad: true }} {1} }})",
      kHidden, rest);
}

std::string Cluster(int nodes, int devices, const std::string& axes, int microbatches = 1) {
  return fmt::format(
      "cluster {{ nodes: {} devices_per_node: {} {} {} }} batch {{ micro: 1 accumulation: {} }}",
      nodes, devices, axes, kLinks, microbatches);
}

Simulation Step(const std::string& model) {
  const Simulation step = Simulate(*PlanOf(model).plan, /*with_events=*/true);
  int64_t total = 0;
  for (const auto& [name, time] : step.shares.Named()) {
    CHECK(time >= 0);
    total += time;
  }
  CHECK(total == step.issued_time);
  return step;
}

constexpr char kState[] = R"(parameter_bytes: 4000000000 optimizer_us: 8000
    state { weight_bytes: 1000000000 gradient_bytes: 2000000000 optimizer_bytes: 1000000000 })";

TEST_SUITE("traffic") {
  TEST_CASE("a collective takes the time of the slowest link that its ring crosses") {
    const Network network{{1, 1e11}, {10, 1e10}};
    const auto time = [&](CollectiveKind kind, Peers peers) {
      return network.CollectiveTime(kind, 1e9, peers, {.nodes = 4, .devices_per_node = 4});
    };
    CHECK(time(CollectiveKind::kAllGather, {1, 1}) == 0);
    CHECK(time(CollectiveKind::kAllGather, {4, 1}) == doctest::Approx(2 + 7500));
    CHECK(time(CollectiveKind::kAllReduce, {4, 1}) == doctest::Approx(2 * (2 + 7500)));
    CHECK(time(CollectiveKind::kReduceScatter, {8, 1}) == doctest::Approx(12 + 87500));
    // Four such groups share each node's network.
    CHECK(time(CollectiveKind::kAllGather, {4, 4}) == doctest::Approx(20 + 4 * 75000));
    CHECK(time(CollectiveKind::kAllToAll, {8, 1}) == doctest::Approx(12 + 4 * 50000));
    CHECK(time(CollectiveKind::kBroadcast, {2, 2}) == doctest::Approx(1 + 10000));
  }

  TEST_CASE("a message takes the link between its two ranks") {
    CHECK(Step(Layers("") + Cluster(1, 2, "pipeline: 2")).issued_time == 620 * kMillisecond);
    CHECK(Step(Layers("") + Cluster(2, 1, "pipeline: 2")).issued_time == 800 * kMillisecond);
    const std::string shared = Layers("") + Cluster(2, 2, "pipeline: 2 tensor: 2");
    CHECK(Step(shared).issued_time == 1000 * kMillisecond);
    CHECK(Step(shared + "estimate { scatters_messages: true }").issued_time == 810 * kMillisecond);
  }

  TEST_CASE("a layer waits for its collectives, and again when it is recomputed") {
    const std::string sum =
        R"(collectives { group: TENSOR tensor { dtype: F32 shape: "250000000" } })";
    CHECK(Step(Layers("", sum) + Cluster(1, 2, "tensor: 2")).shares.tensor == 20 * kMillisecond);
    CHECK(Step(Layers("", sum) + Cluster(2, 1, "tensor: 2")).shares.tensor == 200 * kMillisecond);
    const Simulation again =
        Step(Layers("", sum + " recompute: true") + Cluster(1, 2, "tensor: 2"));
    CHECK(again.shares.tensor == 40 * kMillisecond);
    CHECK(again.shares.recomputation == 200 * kMillisecond);
    CHECK(again.issued_time == 840 * kMillisecond);
  }

  TEST_CASE("traffic takes what its cover leaves") {
    const auto extra = [](const char* fields) {
      const std::string traffic =
          fmt::format("traffic {{ group: DATA bytes: 1000000000 {} }}", fields);
      return Step(Layers(traffic) + Cluster(2, 1, "", 2)).issued_time / kMillisecond - 1200;
    };
    CHECK(extra("when: FORWARD") == 400);
    CHECK(extra("when: BACKWARD_WEIGHT hidden_us: 7e4") == 120);
    CHECK(extra("when: BACKWARD_INPUT calls: 2 hidden_us: 1e6") == 0);
    CHECK(extra("when: STAGE_END hidden_us: 7e4") == 60);
    CHECK(extra("when: STEP_END") == 200);
    CHECK(extra("when: UPDATE kind: ALL_GATHER hidden_us: 1e4") == 80);
  }

  TEST_CASE("the step ends with the reduction, the trainer's collectives and the optimizer") {
    const Simulation plain = Step(Layers(kState) + Cluster(2, 1, ""));
    CHECK(plain.step_time == 600 * kMillisecond);
    CHECK(plain.shares.data == 400 * kMillisecond);
    CHECK(plain.shares.optimizer == 16 * kMillisecond);
    REQUIRE(plain.ranks[0].chores.size() == 2);
    CHECK(plain.ranks[0].chores[1].end == 1016 * kMillisecond);
    const std::string sum = R"(collectives { tensor { dtype: F32 shape: "250000000" } })";
    CHECK(Step(Layers(kState) + Cluster(2, 1, "") + sum).issued_time == 1116 * kMillisecond);
    const std::string rare =
        R"(collectives { when: "step % 1000 == 0" tensor { dtype: F32 shape: "250000000" } })";
    CHECK(Step(Layers(kState) + Cluster(2, 1, "") + rare).issued_time == 1016 * kMillisecond);
  }

  TEST_CASE("only the first gather and the last scatter have no compute to hide behind") {
    const Simulation first = Step(Layers(kState) + Cluster(2, 1, "zero: 1", 2));
    CHECK(first.shares.data == (50 + 100) * kMillisecond);
    CHECK(first.shares.optimizer == 8 * kMillisecond);
    // With no limit each of the four passes gathers, and the second forward waits for a scatter.
    CHECK(Step(Layers(kState) + Cluster(2, 1, "zero: 3", 2)).shares.data ==
          (4 * 50 + 2 * 100) * kMillisecond);
  }

  TEST_CASE("a tied gradient crosses between the ranks that hold it") {
    const std::string tie = R"(ties { layers: ["a", "b"]
        parameter { dtype: F32 shape: "250000000" requires_grad: true } })";
    CHECK(Step(Layers("") + Cluster(2, 1, "pipeline: 2") + tie).issued_time == 900 * kMillisecond);
  }

  TEST_CASE("with one microbatch, sharded gradients are never all whole") {
    const auto peak = [](int microbatches, const char* zero) {
      const std::string hidden = "{ dtype: F32 requires_grad: true }";
      return Step(fmt::format("layers {{ outputs {0} }} layers {{ repeat: 10 inputs {0} outputs "
                              "{0} cost {{ {1} }} }}",
                              hidden, kState) +
                  Cluster(4, 2, zero, microbatches))
          .PeakBytes();
    };
    CHECK(peak(1, "zero: 3") == 11'000'000'000);  // the shards, two layers' weights and gradients
    CHECK(peak(2, "zero: 1") > 30'000'000'000);
  }

  TEST_CASE("bad links and traffic are refused") {
    for (const std::string& model : {Layers("") + Cluster(1, 2, "latency_us: 1"),
                                     Layers("optimizer_us: -1") + Cluster(1, 2, ""),
                                     Layers("traffic { hidden_us: nan }") + Cluster(1, 2, ""),
                                     Layers("traffic { members: 4000000000 }") + Cluster(1, 2, ""),
                                     Layers("traffic { when: 9 }") + Cluster(1, 2, "")}) {
      CHECK(Codes(Check(model)) == "bad-input");
    }
  }
}

}  // namespace
}  // namespace ppc::test
