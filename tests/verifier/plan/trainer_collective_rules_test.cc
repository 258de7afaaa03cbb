#include <algorithm>
#include <set>

#include "support/support.h"

namespace ppc::test {
namespace {

std::string With(const std::string& collective, const std::string& rest = "", int nodes = 2) {
  return Codes(Check(Shapes(
      "b", "b",
      fmt::format(
          R"(cluster {{ nodes: {} devices_per_node: 4 pipeline: 2 }} batch {{ micro: 8 accumulation: 2 }}
      symbols {{ name: "n" min: 0 max: 9 varies: BY_RANK }} symbols {{ name: "k" min: 0 max: 1 }}
      collectives {{ {} }} {})",
          nodes, collective, rest))));
}

// A small job with one collective, judged by trying every rank, step and value.
struct Trial {
  Sizes sizes;
  int group = 0;
  std::string when;
  std::string size;
  std::string root;

  std::string Model() const {
    return Shapes(
        "b", "b",
        fmt::format(
            R"(cluster {{ nodes: {} devices_per_node: {} pipeline: {} tensor: {} context: {} }} batch {{ micro: 1 }}
        symbols {{ name: "n" min: 0 max: 1 varies: BY_RANK }} symbols {{ name: "k" min: 0 max: 1 }}
        collectives {{ kind: BROADCAST group: {} when: "{}" root: "{}" tensor {{ dtype: U8 shape: "{}" }} }})",
            sizes.nodes, sizes.devices_per_node, sizes.pp, sizes.tp, sizes.cp, group, when, root,
            size));
  }

  bool Together(int64_t x, int64_t y) const {
    const Position a = sizes.PositionOf(x);
    const Position b = sizes.PositionOf(y);
    return group == 0 ||
           (a.cp_rank == b.cp_rank && (group == 1 || a.dp_rank == b.dp_rank) &&
            (group == 2 || a.tp_rank == b.tp_rank) && (group == 3 || a.pp_rank == b.pp_rank));
  }

  std::string ByBruteForce() const {
    SyntaxError error;
    const Expr exprs[] = {*ParseExpression(when, error), *ParseExpression(size, error),
                          *ParseExpression(root, error)};
    const int64_t world = sizes.world();
    bool mismatch = false;
    // One bit of `state` for each rank's n, one for k and one for the step's parity.
    for (int64_t state = 0; state < 4 << world; ++state) {
      std::vector<std::vector<int64_t>> calls(world);
      for (int64_t rank = 0; rank < world; ++rank) {
        const Lookup lookup = [&](const std::string& name,
                                  std::optional<int64_t> index) -> std::optional<int64_t> {
          if (name == "k") return state >> world & 1;
          if (name == "step") return 1 + (state >> (world + 1));
          if (name != "n") return sizes.PositionValue(name, rank);
          return index.value_or(0) < 0 || index.value_or(0) >= world
                     ? std::nullopt
                     : std::optional(state >> index.value_or(rank) & 1);
        };
        const std::optional<int64_t> enters = Evaluate(exprs[0], lookup);
        if (enters == 0) continue;
        const std::optional<int64_t> length = Evaluate(exprs[1], lookup);
        const std::optional<int64_t> source = Evaluate(exprs[2], lookup);
        if (!enters || !source || length.value_or(-1) < 0) return "bad-input";
        mismatch |= *source < 0 || *source >= world || !Together(rank, *source);
        calls[rank] = {*length, *source};
      }
      for (int64_t x = 0; x < world; ++x) {
        for (int64_t y = 0; y < x; ++y) mismatch |= Together(x, y) && calls[x] != calls[y];
      }
    }
    return mismatch ? "collective-mismatch" : "ok";
  }
};

Trial RandomTrial(Dice& dice) {
  Trial trial;
  Sizes& sizes = trial.sizes;
  while (sizes.world() < 2 || sizes.world() > 6) {
    sizes = {.pp = dice.Between(1, 2),
             .dp = dice.Between(1, 3),
             .cp = dice.Between(1, 2),
             .tp = dice.Between(1, 2)};
    const int64_t world = sizes.pp * sizes.dp * sizes.cp * sizes.tp;
    sizes.nodes = world % 2 == 0 && dice.OneIn(2) ? 2 : 1;
    sizes.devices_per_node = world / sizes.nodes;
  }
  trial.group = dice.Between(0, 3);
  const std::vector<std::string> names = {"k",       "k",          "(step % 2)",    "n[0]",
                                          "n[k]",    "n",          "n[local_rank]", "n[rank + k]",
                                          "node",    "local_rank", "pp_rank",       "pp_rank",
                                          "dp_rank", "tp_rank",    "cp_rank"};
  trial.when = dice.OneIn(2) ? "1" : RandomExpression(dice, names, 2);
  trial.size = dice.OneIn(3) ? "1" : RandomExpression(dice, names, 2);
  const std::string first_member[] = {
      "0", fmt::format("rank - dp_rank * {}", sizes.cp * sizes.tp), "rank - tp_rank",
      fmt::format("rank - pp_rank * {}", sizes.dp * sizes.cp * sizes.tp)};
  trial.root = dice.OneIn(4) ? RandomExpression(dice, names, 1) : first_member[trial.group];
  return trial;
}

TEST_SUITE("collectives") {
  TEST_CASE("all members enter, or none") {
    CHECK(With("kind: BARRIER when: 'k && step % 800 == 0'") == "ok");
    CHECK(With("kind: BARRIER when: 'n == 0'") == "collective-mismatch");
    CHECK(With("kind: BARRIER when: 'n == 0'", "assume: 'n == n[0]'") == "ok");
    CHECK(With("kind: BARRIER when: 'n == 0'", "assume: 'n == n[(rank + 1) % world]'") == "ok");
    CHECK(With("kind: BARRIER group: DATA when: 'pp_rank == 1'") == "ok");
    CHECK(With("kind: BARRIER group: PIPELINE when: 'pp_rank == 1'") == "collective-mismatch");
  }

  TEST_CASE("all members name one root, which is one of them") {
    const std::string broadcast = "kind: BROADCAST tensor { dtype: I64 } ";
    CHECK(With(broadcast + "group: DATA root: 'pp_rank * dp'") == "ok");
    CHECK(With(broadcast + "group: DATA root: '0'") == "collective-mismatch");
    CHECK(With(broadcast + "group: DATA root: 'rank'") == "collective-mismatch");
    CHECK(With(broadcast + "root: 'world - 1'") == "ok");
    CHECK(With(broadcast + "root: 'world'") == "collective-mismatch");
  }

  TEST_CASE("an index by local rank works on one node and fails on two") {
    const std::string broadcast =
        "kind: BROADCAST root: '0' tensor { dtype: I64 shape: 'local_rank == 0 ? n : n[0]' }";
    CHECK(With(broadcast, "", 1) == "ok");
    CHECK(With(broadcast, "", 2) == "collective-mismatch");
  }

  TEST_CASE("replicas with different numbers of evaluation steps must not meet") {
    const std::string uneven = "eval_set { samples: 65 sharding: EXACT }";
    CHECK(With("kind: BARRIER phase: EVAL group: DATA", uneven) == "collective-mismatch");
    CHECK(With("kind: BARRIER phase: EVAL group: DATA", "eval_set { samples: 65 }") == "ok");
    CHECK(With("kind: BARRIER phase: EVAL group: DATA",
               "eval_set { samples: 63 sharding: EXACT }") == "ok");
    CHECK(With("kind: BARRIER phase: EVAL group: DATA",
               "eval_set { samples: 65 sharding: EXACT last_batch: DROP }") == "ok");
    CHECK(With("kind: BARRIER phase: EVAL group: DATA", "eval_set { sharding: EXACT }") ==
          "collective-mismatch");
    CHECK(With("kind: BARRIER phase: EVAL group: DATA when: 'step == 1'", uneven) == "ok");
    CHECK(With("kind: BARRIER phase: EVAL group: PIPELINE", uneven) == "ok");
    CHECK(With("phase: EVAL group: PIPELINE tensor { dtype: U8 shape: 'n[dp_rank]' }", uneven) ==
          "ok");
    CHECK(With("phase: EVAL group: PIPELINE tensor { dtype: U8 shape: 'n[1]' }", uneven) ==
          "collective-mismatch");
  }

  TEST_CASE("indexed reads cannot blow a query up") {
    CHECK(With("tensor { dtype: U8 shape: 'n[n[n[n[0] % 8] % 8] % 8]' }") == "ok");
    CHECK(With("tensor { dtype: U8 shape: 'n[n[n[n[n[0] % 8] % 8] % 8] % 8]' }") == "bad-input");
    std::string sum = "0";
    for (int i = 0; i < 60; ++i) sum += fmt::format(" + n[(rank + {}) % 8]", i);
    CHECK(With("tensor { dtype: U8 shape: '" + sum + "' }") == "undecided");
  }

  TEST_CASE("symbolic verdicts agree with brute force on random clusters") {
    Dice dice(2);
    std::multiset<std::string> verdicts;
    for (int i = 0; i < 300; ++i) {
      const Trial trial = RandomTrial(dice);
      CAPTURE(trial.Model());
      CHECK(Codes(Check(trial.Model())) == *verdicts.insert(trial.ByBruteForce()));
    }
    for (const char* verdict : {"ok", "collective-mismatch", "bad-input"}) {
      CHECK(verdicts.count(verdict) > 40);
    }
  }
}

}  // namespace
}  // namespace ppc::test
