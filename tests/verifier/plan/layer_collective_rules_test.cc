// What a layer declares besides its types: its limits on sizes, and its own collectives.
#include <set>

#include "layer_calls.h"
#include "support/support.h"

namespace ppc::test {
namespace {

// Two layers, with `front` and `back` as their further fields.
std::string Layers(const std::string& front, const std::string& back, const std::string& rest) {
  return fmt::format(
      R"(layers {{ name: "front" outputs {0} {1} }}
      layers {{ name: "back" inputs {0} outputs {{ dtype: F32 requires_grad: true }} {2} }}
      {3})",
      R"({ dtype: F32 shape: "b" requires_grad: true })", front, back, rest);
}

// On pipeline 2 x data 4 (expert 2) x tensor 2.
std::string OnSixteenRanks(const std::string& front, const std::string& rest,
                           const std::string& back = "") {
  return Layers(front, back,
                R"(
      cluster { nodes: 2 devices_per_node: 8 pipeline: 2 tensor: 2 expert: 2 }
      batch { micro: 4 accumulation: 2 }
      symbols { name: "s" min: 1 max: 64 varies: BY_MICROBATCH }
      symbols { name: "k" min: 0 max: 1 })" +
                    rest);
}

Diagnostics Judge(const std::string& front, const std::string& rest = "",
                  const std::string& back = "") {
  return Check(OnSixteenRanks(front, rest, back));
}

std::string With(const std::string& front, const std::string& rest = "") {
  return Codes(Judge(front, rest));
}

std::string Call(const std::string& fields, const std::string& type = "F32 shape: 'b'") {
  return fmt::format("collectives {{ {} tensor {{ dtype: {} }} }}\n", fields, type);
}

const std::string kFirst = "group: TENSOR when: 'tp_rank == 0' ";
const std::string kSecond = "group: TENSOR when: 'tp_rank == 1' ";

std::string RandomCalls(Dice& dice) {
  const auto fields = [&] {
    return fmt::format("kind: {}", dice.OneIn(6) ? "ALL_TO_ALL" : "ALL_REDUCE");
  };
  const auto type = [&] {
    return fmt::format("{} shape: '{}'", dice.OneIn(10) ? "F16" : "F32",
                       dice.OneIn(5) ? dice.Pick<std::string>({"1 + tp_rank", "1 + dp_rank / 2",
                                                               "1 + k", "1 + k * dp_rank"})
                                     : "b");
  };
  std::string text;
  for (int count = dice.Between(0, 2); count > 0; --count) {
    const std::string where = fmt::format(
        "group: {} pass: {} ",
        dice.OneIn(12) ? "PIPELINE" : dice.Pick<std::string>({"TENSOR", "DATA", "EXPERT"}),
        dice.Pick<std::string>({"FORWARD", "FORWARD", "BACKWARD_INPUT", "BACKWARD_WEIGHT"}));
    const std::string when = dice.Pick<std::string>(
        {"1", "k", "tp_rank", "dp_rank / 2", "ep_rank", "pp_rank", "k && tp_rank"});
    text += Call(fmt::format("{}{} when: '{}'", where, fields(), when), type());
    // The other ranks' way to make the same call, or by chance another.
    if (dice.OneIn(2))
      text += Call(fmt::format("{}{} when: '!({})'", where, fields(), when), type());
  }
  return text;
}

TEST_SUITE("layers") {
  TEST_CASE("peers agree on the kind") {
    CHECK(With(Call(kFirst) + Call(kSecond)) == "ok");
    const Diagnostics found = Judge(Call(kFirst) + Call(kSecond + "kind: ALL_GATHER"));
    REQUIRE(Codes(found) == "collective-mismatch");
    const Diagnostic& error = found.all()[0];
    CHECK(error.message.starts_with("in the forward of layer `front`, rank"));
    CHECK(error.message.find("the all-reduce") != std::string::npos);
    CHECK(error.message.find("the all-gather") != std::string::npos);
    CHECK(std::set{error.locations[0].line, error.locations[1].line} == std::set{1, 2});
  }

  TEST_CASE("peers agree on the order") {
    const auto in_order = [](const std::string& first, const std::string& second) {
      return With(Call(kFirst + "name: 'x'") + Call(kFirst + "name: 'y'") + Call(kSecond + first) +
                  Call(kSecond + second));
    };
    CHECK(in_order("name: 'x'", "name: 'y'") == "ok");
    CHECK(in_order("name: 'y'", "name: 'x'") == "collective-mismatch");
    // Each group agrees by itself, but the ranks take the two in different orders.
    const std::string data = Call("group: DATA");
    CHECK(With(Call(kFirst) + Call(kSecond) + data) == "ok");
    CHECK(With(Call(kFirst) + data + Call(kSecond)) == "undecided");
  }

  TEST_CASE("peers agree on the type, but for the rows of an all-to-all") {
    CHECK(With(Call(kFirst) + Call(kSecond, "BF16 shape: 'b'")) == "collective-mismatch");
    CHECK(With(Call(kFirst) + Call(kSecond, "F32 shape: ['b', '1']")) == "collective-mismatch");
    const std::string part =
        Call("group: TENSOR kind: ALL_GATHER", "F32 shape: '(s + tp_rank) / tp'");
    CHECK(With(part) == "collective-mismatch");
    CHECK(With(part, "assume: 's % 2 == 0'") == "ok");
    // Replicas have microbatches of their own, and so lengths of their own.
    CHECK(With(Call("group: TENSOR", "F32 shape: 's'")) == "ok");
    CHECK(With(Call("group: EXPERT", "F32 shape: 's'")) == "collective-mismatch");
    CHECK(With(Call("group: EXPERT kind: ALL_TO_ALL", "F32 shape: ['b * s', '8']")) == "ok");
    CHECK(With(Call("group: EXPERT kind: ALL_TO_ALL", "F32 shape: ['b', 's']")) ==
          "collective-mismatch");
  }

  TEST_CASE("peers agree on the count, in each pass") {
    for (const std::string pass : {"FORWARD", "BACKWARD_INPUT", "BACKWARD_WEIGHT"}) {
      const std::string both = Call("group: TENSOR pass: " + pass);
      CHECK(With(both + both) == "ok");
      CHECK(With(both + Call(kFirst + "pass: " + pass)) == "collective-mismatch");
    }
    CHECK(With(Call(kFirst) + Call(kSecond + "pass: BACKWARD_INPUT")) == "collective-mismatch");
    // Only the first stage holds the layer.
    CHECK(With(Call("group: TENSOR when: 'pp_rank == 0 || tp_rank == 0'")) == "ok");
  }

  TEST_CASE("a reduce-scatter has equal parts") {
    const std::string scatter =
        Call("group: TENSOR kind: REDUCE_SCATTER", "F32 shape: ['s', '16']");
    CHECK(With(scatter) == "shape-mismatch");
    CHECK(With(scatter, "assume: 's % tp == 0'") == "ok");
    CHECK(With(Call("group: CONTEXT kind: REDUCE_SCATTER", "F32")) == "ok");
  }

  TEST_CASE("a group or an axis that may have been forgotten gets a warning") {
    const auto warnings = [](const std::string& fields, const std::string& axes) {
      const Diagnostics found =
          Check(Layers(Call(fields), "",
                       "batch { micro: 1 } cluster { nodes: 1 devices_per_node: 2 " + axes + "}"));
      REQUIRE(found.ok());
      return found.all().size();
    };
    CHECK(warnings("", "") == 1);
    CHECK(warnings("", "tensor: 2") == 0);
    CHECK(warnings("group: EXPERT", "") == 1);
    CHECK(warnings("group: EXPERT", "expert: 1") == 0);
  }

  TEST_CASE("a broadcast has one root, within the group") {
    const std::string broadcast = "group: TENSOR kind: BROADCAST root: ";
    CHECK(With(Call(broadcast + "'rank - tp_rank'")) == "ok");
    CHECK(With(Call(broadcast + "'rank'")) == "collective-mismatch");
    CHECK(With(Call(broadcast + "'0'")) == "collective-mismatch");
  }

  TEST_CASE("all replicas reach a call that spans them, or none") {
    CHECK(With(Call("group: DATA when: 'k'")) == "ok");
    CHECK(With(Call("group: DATA when: 's > 32'")) == "collective-mismatch");
    CHECK(With(Call("group: TENSOR when: 's > 32'")) == "ok");
    CHECK(With(Call("group: DATA when: 'dp_rank < 2'")) == "collective-mismatch");
    CHECK(With(Call("group: EXPERT when: 'dp_rank < 2'")) == "ok");
    CHECK(With(Call("group: EXPERT when: 'ep_rank == 0'")) == "collective-mismatch");
  }

  TEST_CASE("a replica whose data runs out first leaves the others waiting") {
    const std::string fixed = Call("group: DATA", "F32 shape: '8'");
    for (const std::string set : {"train_set", "eval_set"}) {
      CAPTURE(set);
      const Diagnostics found = Judge(fixed, set + " { samples: 65 sharding: EXACT }");
      REQUIRE(Codes(found) == "collective-mismatch");
      CHECK(found.all()[0].message.starts_with("only some replicas reach"));
      CHECK(With(fixed, set + " { sharding: EXACT }") == "collective-mismatch");
      CHECK(With(fixed, set + " { samples: 65 }") == "ok");
      CHECK(With(fixed, set + " { samples: 62 sharding: EXACT }") == "ok");
      CHECK(With(Call("group: DATA"), set + " { samples: 62 sharding: EXACT }") ==
            "collective-mismatch");
      CHECK(With(Call("group: TENSOR"), set + " { samples: 65 sharding: EXACT }") == "ok");
    }
    CHECK(With(Call("group: DATA pass: BACKWARD_WEIGHT"), "eval_set { sharding: EXACT }") == "ok");
  }

  TEST_CASE("replicas compare their rows only if they are proved to keep pace") {
    const std::string uneven = "eval_set { samples: 65 sharding: EXACT }";
    const auto compare_rows = [](const std::string& front, const std::string& rest) {
      const Verdict verdict = Verify(PlanOf(OnSixteenRanks(front, rest)));
      REQUIRE(verdict.plan);
      return std::ranges::count(verdict.plan->plan().collectives, Planned::ROWS, &Planned::purpose);
    };
    CHECK(compare_rows(Call("group: DATA"), "eval_set {}") == 2);
    CHECK(compare_rows(Call("group: DATA when: 'dp > 4'"), uneven) == 0);
    CHECK(compare_rows(Call("group: WORLD when: 'b > 100'"), uneven) == 0);
    CHECK(With(Call("group: DATA when: 'b > 100'"), uneven) == "collective-mismatch");
  }

  TEST_CASE("a call across stages closes a cycle with the message between them") {
    const std::string across = Call("group: PIPELINE");
    const Diagnostics found = Judge(across, "", across);
    REQUIRE(Codes(found) == "deadlock");
    const std::string text = RenderText(found);
    CHECK(text.find("of layer `front` over the PIPELINE group") != std::string::npos);
    CHECK(text.find("the activation receive of stage 1, microbatch 0") != std::string::npos);
    CHECK(With(across).find("collective-mismatch") != std::string::npos);
    CHECK(With(Call("group: PIPELINE when: 'pp_rank == 1'")) == "ok");
    CHECK(Codes(Check(Layers(across, across, Setup(1, 2)))) == "ok");
  }

  TEST_CASE("what the layers list is proved, and the rest is assumed") {
    const auto says = [](const std::string& front, const std::string& words) {
      const Verdict verdict = Verify(PlanOf(OnSixteenRanks(front, "")));
      const auto has = [&](const std::string& line) { return line.find(words) != line.npos; };
      return std::ranges::any_of(verdict.proved, has)    ? std::string("proved")
             : std::ranges::any_of(verdict.assumed, has) ? "assumed"
                                                         : "nothing";
    };
    CHECK(says("", "(tensor and expert parallelism)") == "assumed");
    CHECK(says(Call("group: TENSOR"), "(expert parallelism)") == "assumed");
    CHECK(says(Call("group: TENSOR") + Call("group: EXPERT"), " parallelism)") == "nothing");
    CHECK(says(Call("group: DATA"), "(tensor and expert parallelism)") == "assumed");
    // A replica with no data adds zeros to a sum, but it has nothing to give to a gather.
    CHECK(says(Call("group: DATA"), "weightless") == "nothing");
    CHECK(says(Call("group: DATA kind: ALL_GATHER", "F32"), "weightless") == "assumed");
    CHECK(says(Call("group: TENSOR"), "1 collective inside layers") == "proved");
    CHECK(says(Call("group: TENSOR when: '0'"), "inside layers") == "nothing");
  }

  TEST_CASE("a declaration that makes no sense is bad input") {
    CHECK(With(Call("group: TENSOR phase: EVAL")) == "bad-input");
    CHECK(With(Call("group: TENSOR when: 'step == 1'")) == "bad-input");
    CHECK(With(Call("group: TENSOR kind: ALL_TO_ALL", "F32")) == "bad-input");
    CHECK(With(Call("group: TENSOR", "F32 shape: 's - 2'")) == "bad-input");
    CHECK(With(Call("group: TENSOR when: 's > 1'", "F32 shape: 's - 2'")) == "ok");
    CHECK(With("", Call("pass: BACKWARD_INPUT", "F32")) == "bad-input");
    CHECK(With("limits { condition: 'tp_rank == 0' }") == "bad-input");
  }

  TEST_CASE("the expert axis divides the data axis") {
    const auto with = [](int expert) {
      return Codes(Check(Layers(
          "", "",
          fmt::format("cluster {{ nodes: 1 devices_per_node: 6 expert: {} }} batch {{ micro: 1 }}",
                      expert))));
    };
    CHECK(with(3) == "ok");
    CHECK(with(4) == "world-size-mismatch");
  }

  TEST_CASE("the job stays within each layer's limits") {
    const std::string limit = "limits { condition: 'b > 1' reason: 'one row has no variance' }";
    CHECK(With(limit, "train_set { samples: 40 }") == "ok");
    CHECK(With(limit, "train_set { samples: 36 last_batch: DROP }") == "ok");
    const Diagnostics found = Judge(limit, "train_set { samples: 36 }");
    REQUIRE(Codes(found) == "shape-mismatch");
    CHECK(WitnessOf(found.all()[0], "b") == 1);
    CHECK(WitnessOf(found.all()[0], "step") == 2);
    CHECK(RenderText(found).find("one row has no variance") != std::string::npos);
    CHECK(With("limits { condition: 's % tp == 0' }") == "shape-mismatch");
    CHECK(With("limits { condition: 's % tp == 0' }", "assume: 's % 4 == 0'") == "ok");
    CHECK(With("limits { condition: '64 / (s - 1) >= 0' }") == "shape-mismatch");
  }

  TEST_CASE("verdicts agree with the explorer on random layers") {
    const std::vector<std::string> clusters = {"pipeline: 2 tensor: 2", "pipeline: 2 expert: 2",
                                               "tensor: 2 expert: 2", "expert: 2"};
    Dice dice(11);
    std::multiset<std::string> verdicts;
    for (int trial = 0; trial < 300; ++trial) {
      const std::string front = RandomCalls(dice);
      const std::string model =
          Layers(front, RandomCalls(dice),
                 fmt::format("cluster {{ nodes: 1 devices_per_node: 4 {} }} batch {{ micro: 1 }} "
                             "symbols {{ name: 'k' max: 1 }}",
                             dice.Pick(clusters)));
      CAPTURE(model);
      const PlanFile file = PlanOf(model);
      const std::string verdict = *verdicts.insert(Codes(Verify(file).diagnostics));
      if (verdict == "undecided") continue;
      CHECK((LayersCanHang(*file.plan, 0) || LayersCanHang(*file.plan, 1)) == (verdict != "ok"));
    }
    CHECK(verdicts.count("ok") > 60);
    CHECK(verdicts.count("collective-mismatch") > 60);
    CHECK(verdicts.count("undecided") < 5);
  }
}

}  // namespace
}  // namespace ppc::test
