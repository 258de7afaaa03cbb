// Plans under Cluster.zero: their memory, where the compiler puts their moves, and faults in those.

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>

#include "ppc/compiler/simulate.h"
#include "schedules/schedules.h"
#include "support/support.h"

namespace ppc::test {
namespace {

TEST_SUITE_BEGIN("shards");

// Eight layers of 400 bytes of weights, as much of gradients, and twice that for the optimizer.
std::string Sharded(const std::string& cluster, const std::string& schedule = "ONE_F_ONE_B") {
  return fmt::format(
      R"(
    layers {{ name: "first" outputs {{ {0} }} {1} }}
    layers {{ name: "block" repeat: 6 inputs {{ {0} }} outputs {{ {0} }} {1} }}
    layers {{ name: "last" inputs {{ {0} }} outputs {{ {0} }} {1} }}
    cluster {{ nodes: 1 devices_per_node: 8 pipeline: 2 {2} }}
    batch {{ micro: 1 accumulation: 4 }} eval_set {{}} schedule {{ kind: {3} }})",
      "dtype: F32 requires_grad: true",
      R"(cost { forward_us: 1 backward_input_us: 1 backward_weight_us: 1 parameter_bytes: 1600
                        state { weight_bytes: 400 gradient_bytes: 400 optimizer_bytes: 800 } })",
      cluster, schedule);
}

int64_t Peak(const std::string& cluster) {
  return Simulate(*PlanOf(Sharded(cluster)).plan).PeakBytes();
}

// On the last rank, which has the highest peak.
int64_t Starts(const Plan& plan, Planned::Purpose purpose) {
  return std::ranges::count_if(plan.program(Role::kTrain)[1].ops, [&](const Op& op) {
    return op.kind == Op::kCollective && plan.CollectiveOf(op)->purpose() == purpose;
  });
}

TEST_CASE("each stage of ZeRO spares what it should, and counts what is whole for a time") {
  const int64_t messages = Peak("") - 4 * 1600;
  const auto is_near = [&](int64_t peak, int64_t expected) {
    return std::abs(peak - messages - expected) <= 8;
  };
  // Whole weights and gradients, a quarter of the rest, and one layer's shard of the gradients.
  CHECK(is_near(Peak("zero: 1"), 4 * (400 + 400 + 200) + 100));
  // Two layers have whole gradients at once.
  CHECK(is_near(Peak("zero: 2"), 4 * (400 + 100 + 200) + 800));
  // And two have whole weights.
  CHECK(is_near(Peak("zero: 3"), 4 * 400 + 800 + 800));
  CHECK(is_near(Peak("zero: 3 shard: 2"), 4 * 800 + 800 + 800));
  CHECK(Peak("zero: 3 shard: 1") == Peak(""));
}

TEST_CASE("whole gradients count however the plan states its batch") {
  PlanFile file = PlanOf(Sharded(fmt::format("zero: 1 memory_bytes: {}", Peak("zero: 1") - 1)));
  file.plan->model.mutable_batch()->clear_accumulation();
  CHECK(Codes(Verify(file).diagnostics) == "out-of-memory");
}

TEST_CASE("the compiler keeps whole what the limit has room for") {
  const auto moves = [](int64_t limit) {
    const PlanFile file = PlanOf(Sharded(fmt::format("zero: 3 memory_bytes: {}", limit)));
    return std::array{Starts(*file.plan, Planned::BRIEF_GATHER),
                      Starts(*file.plan, Planned::GATHER), Starts(*file.plan, Planned::SCATTER)};
  };
  const int64_t least = Peak("zero: 3");
  CHECK(Codes(Check(Sharded(fmt::format("zero: 3 memory_bytes: {}", least - 1)))) ==
        "out-of-memory");
  CHECK(moves(least) == std::array<int64_t, 3>{8, 0, 4});
  CHECK(moves(least + 900) == std::array<int64_t, 3>{0, 1, 4});
  CHECK(moves(least + 1400) == std::array<int64_t, 3>{0, 1, 1});
}

TEST_CASE("under every schedule, the verifier finds just the peak that the compiler does") {
  for (const NamedSchedule& named : NamedSchedules()) {
    const std::string schedule(named.name);
    for (const char* cluster : {"zero: 1", "zero: 2", "zero: 3", "zero: 3 memory_bytes: 4300",
                                "zero: 3 shard: 2 memory_bytes: 9000"}) {
      INFO(schedule, " ", cluster);
      PlanFile file = PlanOf(Sharded(cluster, schedule));
      const int64_t peak = Simulate(*file.plan).PeakBytes();
      file.plan->model.mutable_cluster()->set_memory_bytes(peak);
      CHECK(Codes(Verify(file).diagnostics) == "ok");
      file.plan->model.mutable_cluster()->set_memory_bytes(peak - 1);
      CHECK(Codes(Verify(file).diagnostics) == "out-of-memory");
    }
  }
}

TEST_CASE("no gather, scatter or release can be left out") {
  for (const char* cluster : {"zero: 1", "zero: 3", "zero: 3 memory_bytes: 9000"}) {
    const PlanFile good = PlanOf(Sharded(cluster, "ZB_V"));
    for (const Role role : {Role::kTrain, Role::kEval}) {
      const std::vector<Op>& ops = good.plan->program(role)[0].ops;
      for (int start = 0; start < std::ssize(ops); ++start) {
        const Planned* call =
            ops[start].kind == Op::kCollective ? good.plan->CollectiveOf(ops[start]) : nullptr;
        if (ops[start].kind != Op::kRelease && (call == nullptr || !MovesShards(call->purpose())))
          continue;
        INFO(cluster, ": ", Describe(ops[start], *good.plan));
        const auto plan = std::make_shared<Plan>(*good.plan);
        std::vector<Op>& left = plan->program(role)[0].ops;
        if (call != nullptr) {
          left.erase(std::find(left.begin() + start, left.end(),
                               Op{.kind = Op::kCollectiveWait, .index = ops[start].index}));
        }
        left.erase(left.begin() + start);
        CHECK(Codes(Verify({plan, good.source}).diagnostics) == "bad-dataflow");
      }
    }
  }
}

TEST_CASE("shards must be summed over their copies, and not over all replicas") {
  PlanFile file = PlanOf(Sharded("zero: 2 shard: 2"));
  for (Planned& call : file.plan->collectives) {
    if (call.purpose() == Planned::GRADIENTS) file.plan->groups[call.group()].set_replica_stride(1);
  }
  const Diagnostics faults = Verify(file).diagnostics;
  CHECK(Codes(faults) == "bad-dataflow");
  CHECK(faults.all()[0].message.ends_with("with replica_count 2 and replica_stride 2"));
}

TEST_CASE("sizes that do not fit, and bytes that say nothing of their parts, are refused") {
  CHECK(Codes(Check(Sharded("zero: 4"))) == "bad-input");
  CHECK(Codes(Check(Sharded("shard: 2"))) == "bad-input");
  CHECK(Codes(Check(Sharded("zero: 1 shard: 3"))) == "world-size-mismatch");
  const std::string sizes = "cluster { nodes: 1 devices_per_node: 2 zero: 1 } batch { micro: 1 }";
  CHECK(Codes(Check(Chain({{}, {}}, sizes))) == "ok");
  CHECK(Codes(Check(Chain({{.parameters = 8}, {}}, sizes))) == "bad-input");
}

TEST_SUITE_END();

}  // namespace
}  // namespace ppc::test
