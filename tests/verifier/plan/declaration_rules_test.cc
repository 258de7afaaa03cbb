// Each rule about what a model declares: a fault, beside a near miss that passes.
#include "support/support.h"

namespace ppc::test {
namespace {

const std::string kLength = R"(symbols { name: "s" min: 1 max: 1024 varies: BY_MICROBATCH })";
const std::string kTwoRanks = Setup(2, 4);

std::string OnCluster(const std::string& cluster, const std::string& batch = "micro: 8") {
  return Shapes("b", "b", fmt::format("cluster {{ {} }} batch {{ {} }}", cluster, batch));
}

TEST_SUITE("declarations") {
  TEST_CASE("axes multiply to the world size") {
    CHECK(Codes(Check(OnCluster("nodes: 2 devices_per_node: 4 pipeline: 2 tensor: 2 data: 2"))) ==
          "ok");
    CHECK(Codes(Check(OnCluster("nodes: 2 devices_per_node: 4 pipeline: 2 tensor: 2 data: 1"))) ==
          "world-size-mismatch");
    CHECK(Codes(Check(OnCluster("nodes: 2 devices_per_node: 4 pipeline: 2 context: 3"))) ==
          "world-size-mismatch");
    CHECK(Codes(Check(OnCluster("devices_per_node: 4"))) == "bad-input");
    CHECK(Codes(Verify(PlanOf(OnCluster("nodes: 1 devices_per_node: 4")), {.world_size = 4})
                    .diagnostics) == "ok");
    CHECK(Codes(Verify(PlanOf(OnCluster("nodes: 1 devices_per_node: 4")), {.world_size = 2})
                    .diagnostics) == "batch-mismatch world-size-mismatch");
  }

  TEST_CASE("any two batch sizes give the third, and nothing is rounded") {
    const std::string cluster = "nodes: 1 devices_per_node: 4";
    for (const char* batch :
         {"global: 64 micro: 8", "global: 64 accumulation: 2", "micro: 8 accumulation: 2"}) {
      const v1::Batch resolved = PlanOf(OnCluster(cluster, batch)).plan->model.batch();
      CHECK(std::tuple(resolved.global(), resolved.micro(), resolved.accumulation()) ==
            std::tuple(64U, 8U, 2U));
    }
    CHECK(PlanOf(OnCluster(cluster, "global: 64")).plan->model.batch().micro() == 16);
    for (const char* batch : {"global: 65 micro: 8", "global: 64 accumulation: 3", "global: 66",
                              "global: 64 micro: 8 accumulation: 3"}) {
      CHECK(Codes(Check(OnCluster(cluster, batch))) == "batch-mismatch");
    }
    CHECK(Codes(Check(OnCluster(cluster, "accumulation: 2"))) == "bad-input");
  }

  TEST_CASE("a partition covers the layers and suits the schedule") {
    const auto with = [](const std::string& rest) {
      return Codes(Check(Chain(std::vector<LayerCost>(5), kTwoRanks + rest)));
    };
    CHECK(with("partition { layers_per_stage: [4, 1] }") == "ok");
    CHECK(with("partition { layers_per_stage: [2, 1, 1, 1] } schedule { kind: ZB_V }") == "ok");
    for (const char* rest :
         {"partition { layers_per_stage: [3, 1] }", "partition { layers_per_stage: [5, 0] }",
          "partition { layers_per_stage: [3, 1, 1] }", "partition { stages_per_rank: 2 }",
          "partition { placement: V }",
          "partition { stages_per_rank: 3 } schedule { kind: INTERLEAVED }",
          "partition { stages_per_rank: 1 placement: V } schedule { kind: AUTO }"}) {
      CAPTURE(rest);
      CHECK(with(rest) == "bad-partition");
    }
  }

  TEST_CASE("neighbours agree on arity, dtype and gradients, on one rank too") {
    const std::string h = R"({ dtype: F16 shape: "b" requires_grad: true })";
    const std::string mask = R"({ dtype: BOOL shape: "b" })";
    for (const std::string& setup : {kTwoRanks, Setup(1, 4)}) {
      CHECK(Codes(Check(TwoLayers(h + "," + mask, h + "," + mask, setup))) == "ok");
      CHECK(Codes(Check(TwoLayers(h, h + "," + mask, setup))) == "arity-mismatch");
      CHECK(Codes(Check(TwoLayers(h + "," + mask, h, setup))) == "arity-mismatch");
      CHECK(Codes(Check(TwoLayers(h, R"({ dtype: BF16 shape: "b" requires_grad: true })",
                                  setup))) == "dtype-mismatch");
      CHECK(Codes(Check(TwoLayers(h, R"({ dtype: F16 shape: "b" })", setup))) ==
            "gradient-mismatch");
      CHECK(Codes(Check(TwoLayers(R"({ dtype: F16 shape: "b" })", h, setup))) ==
            "gradient-mismatch");
      CHECK(Codes(Check(TwoLayers(h, R"({ dtype: F16 shape: ["b", "1"] requires_grad: true })",
                                  setup))) == "shape-mismatch");
    }
    const std::string counted = R"({ dtype: I64 shape: "b" requires_grad: true })";
    CHECK(Codes(Check(TwoLayers(counted, counted, kTwoRanks))) == "bad-input");
  }

  TEST_CASE("a repeated layer is its own neighbour") {
    const auto with = [](int repeat) {
      return fmt::format(R"(layers {{ outputs {{ dtype: F32 shape: "4" }} }}
      layers {{ repeat: {} inputs {{ dtype: F32 shape: "4" }} outputs {{ dtype: F32 shape: "5" }} }}
      layers {{ inputs {{ dtype: F32 shape: "5" }} outputs {{ dtype: F32 }} }} {})",
                         repeat, kTwoRanks);
    };
    CHECK(Codes(Check(with(1))) == "ok");
    CHECK(Codes(Check(with(2))) == "shape-mismatch");
  }

  TEST_CASE("shapes agree for every value of the symbols") {
    CHECK(Codes(Check(Shapes("b * (s + s)", "2 * s * b", kLength + kTwoRanks))) == "ok");
    CHECK(Codes(Check(Shapes("s", "min(s, 1024)", kLength + kTwoRanks))) == "ok");
    const Diagnostics found = Check(Shapes("s", "min(s, 1023)", kLength + kTwoRanks));
    REQUIRE(Codes(found) == "shape-mismatch");
    CHECK(WitnessOf(found.all()[0], "s") == 1024);
    CHECK(Codes(Check(Shapes("s / 2", "ceil_div(s, 2)", kLength + kTwoRanks))) == "shape-mismatch");
    CHECK(Codes(Check(Shapes("s / 2", "ceil_div(s, 2)",
                             kLength + kTwoRanks + "assume: 's % 2 == 0'"))) == "ok");
  }

  TEST_CASE("the witness has the first step that meets a short microbatch") {
    const auto with = [](const std::string& dataset) {
      return Check(Shapes(
          "b", "8",
          "cluster { nodes: 1 devices_per_node: 8 pipeline: 2 } batch { global: 256 micro: 8 }" +
              dataset));
    };
    const auto witness = [&](const std::string& dataset) { return with(dataset).all()[0].witness; };
    CHECK(witness("train_set { samples: 50000 }") ==
          Witness{{"b", 4}, {"step", 196}, {"microbatch", 2}});
    // Shares of 65 and 64: only the larger has a remainder. Of 64 and 63: only the smaller.
    CHECK(witness("train_set { samples: 257 sharding: EXACT }") ==
          Witness{{"b", 1}, {"step", 2}, {"microbatch", 0}});
    CHECK(witness("train_set { samples: 255 sharding: EXACT }") ==
          Witness{{"b", 7}, {"step", 1}, {"microbatch", 7}});
    CHECK(witness("") == Witness{{"b", 1}});
    CHECK(Codes(with("train_set { samples: 255 }")) == "ok");
    CHECK(Codes(with("train_set { samples: 50000 last_batch: PAD }")) == "ok");
    CHECK(Codes(with("train_set { last_batch: DROP } eval_set { samples: 100 }")) ==
          "shape-mismatch");
  }

  TEST_CASE("a size that can be negative, overflow or divide by zero is bad input") {
    for (const auto& [bad, good] : {std::pair{"s - 2", "s - 1"},
                                    {"8 / (s - 1)", "s > 1 ? 8 / (s - 1) : 0"},
                                    {"s * s * s * s * s * s * s", "s * s * s * s * s"},
                                    {"s * s * s * s * s * s * 2", "s * s * s * s * s * 2"}}) {
      CAPTURE(bad);
      CHECK(Codes(Check(Shapes(bad, bad, kLength + kTwoRanks))) == "bad-input");
      CHECK(Codes(Check(Shapes(good, good, kLength + kTwoRanks))) == "ok");
    }
  }

  TEST_CASE("assumptions must be able to hold, for every row count and on every rank") {
    const auto with = [](const std::string& assumptions) {
      return Codes(Check(Shapes(
          "b", "b",
          kLength + kTwoRanks + "symbols { name: 'n' min: 0 max: 1 varies: BY_RANK } assume: [" +
              assumptions + "]")));
    };
    CHECK(with("'s > 1023'") == "ok");
    CHECK(with("'s > 1024'") == "bad-input");
    CHECK(with("'s % 4 == 1', 's % 2 == 0'") == "bad-input");
    CHECK(with("'s == b'") == "ok");
    CHECK(with("'b == 2'") == "bad-input");
    CHECK(with("'8 % (s - 1) == 0'") == "bad-input");
    CHECK(with("'8 % (s - 1) == 0', 's > 1'") == "ok");
    CHECK(with("'n == rank'") == "ok");
    CHECK(with("'n == rank + 1'") == "bad-input");
    CHECK(with("'n[rank + 1] == 0'") == "bad-input");
    CHECK(with("'n <= b'") == "bad-input");
  }

  TEST_CASE("a contradiction is found among many ranks, and between the two scopes") {
    const auto with = [](const std::string& assumptions) {
      return Codes(Check(Shapes("b", "b",
                                R"(cluster { nodes: 8 devices_per_node: 8 } batch { micro: 4 }
        symbols { name: "n" max: 99 varies: BY_RANK } symbols { name: "k" max: 99 } assume: [)" +
                                    assumptions + "]")));
    };
    CHECK(with("'n == rank'") == "ok");
    CHECK(with("'n == rank', 'node != 6'") == "bad-input");
    CHECK(with("'b * k <= 40', 'k >= 9 + step'") == "ok");
    CHECK(with("'b * k <= 40', 'k >= 10 + step'") == "bad-input");
  }

  TEST_CASE("a dataset that is dropped whole draws a warning") {
    CHECK(Check(Shapes("b", "b", kTwoRanks + "train_set { samples: 1 last_batch: DROP }"))
              .all()
              .size() == 1);
    CHECK(Check(Shapes("b", "b", kTwoRanks + "train_set { samples: 2 last_batch: DROP }"))
              .all()
              .empty());
  }

  TEST_CASE("each name has its scope") {
    const std::string symbols =
        kLength + kTwoRanks + "symbols { name: 'n' min: 1 max: 4 varies: BY_RANK }";
    for (const char* size : {"n", "rank", "step", "s[0]", "unknown"}) {
      CHECK(Codes(Check(Shapes(size, size, symbols))) == "bad-input");
    }
    const auto with = [&](const std::string& rest) {
      return Codes(Check(Shapes("world * s", "2 * s", symbols + rest)));
    };
    CHECK(with("collectives { tensor { dtype: F32 shape: 'n[1] + step' } }") == "ok");
    CHECK(with("collectives { tensor { dtype: F32 shape: 'n[2]' } }") == "bad-input");
    CHECK(with("collectives { tensor { dtype: F32 shape: 's' } }") == "bad-input");
    CHECK(with("ties { layers: ['front', 'back'] parameter { dtype: F32 shape: 'pp' } }") == "ok");
    CHECK(with("ties { layers: ['front', 'back'] parameter { dtype: F32 shape: 'b' } }") ==
          "bad-input");
    CHECK(with("ties { layers: ['front', 'bakc'] parameter { dtype: F32 } }") == "bad-input");
  }

  TEST_CASE("all independent faults are reported") {
    const std::string sent = R"({ dtype: F16 shape: "b" }, { dtype: F32 shape: "3" })";
    const std::string received =
        R"({ dtype: F32 shape: "b" }, { dtype: F32 shape: "4" requires_grad: true })";
    const std::string rest =
        "cluster { nodes: 1 devices_per_node: 2 pipeline: 2 } collectives { kind: BARRIER when: "
        "'rank' }";
    CHECK(Codes(Check(TwoLayers(
              sent, received,
              rest + "batch { global: 3 micro: 2 } partition { layers_per_stage: [1, 2] }"))) ==
          "bad-partition batch-mismatch collective-mismatch dtype-mismatch gradient-mismatch "
          "shape-mismatch");
  }

  TEST_CASE("a query past the solver's limit is undecided, never proved") {
    const std::string model = Shapes("s / b * b + s % b", "s", kLength + kTwoRanks);
    CHECK(Codes(Check(model)) == "ok");
    const Verdict verdict = Verify(PlanOf(model), {.solver_limit = 1});
    CHECK(Codes(verdict.diagnostics) == "undecided");
    CHECK(verdict.diagnostics.ExitStatus() == 3);
    CHECK_FALSE(verdict.plan);
  }
}

}  // namespace
}  // namespace ppc::test
