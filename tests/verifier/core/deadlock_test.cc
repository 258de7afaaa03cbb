#include <algorithm>

#include "core/wait_graph.h"
#include "explorer.h"
#include "support/support.h"

namespace ppc::test {
namespace {

// Starts from one global order, which cannot hang, then shuffles and groups it a little.
Script RandomScript(Dice& dice) {
  const int ranks = dice.Between(2, 4);
  Script script{std::vector<std::vector<Statement>>(ranks), {{}, {0, 1}}};
  for (int rank = 0; rank < ranks; ++rank) script.members[0].push_back(rank);
  for (int event = dice.Between(2, 5); event > 0; --event) {
    const int communicator = dice.OneIn(5) ? 1 : 0;
    const int from = dice.Pick(script.members[communicator]);
    const int to = dice.Pick(script.members[communicator]);
    if (from == to && dice.OneIn(2)) {
      for (const int rank : script.members[communicator]) {
        script.ranks[rank].push_back({Statement::kPost, communicator, {{Call::kCollective}}});
      }
    } else if (from != to) {
      script.ranks[from].push_back({Statement::kPost, communicator, {{Call::kSend, to}}});
      script.ranks[to].push_back({Statement::kPost, communicator, {{Call::kRecv, from}}});
    }
  }
  for (std::vector<Statement>& list : script.ranks) {
    if (list.size() > 1 && dice.OneIn(2)) {
      const int place = dice.Between(0, static_cast<int>(list.size()) - 2);
      std::swap(list[place], list[place + 1]);
    }
    std::vector<Statement> built;
    for (const Statement& post : list) {
      const auto joinable = [&](const Statement& each) {
        return each.kind == Statement::kPost && each.communicator == post.communicator &&
               each.calls[0].kind != Call::kCollective;
      };
      if (!built.empty() && joinable(built.back()) && joinable(post) && dice.OneIn(4)) {
        built.back().calls.push_back(post.calls[0]);
      } else {
        built.push_back(post);
      }
      const int earlier = dice.OneIn(2) ? static_cast<int>(built.size()) - 1
                                        : dice.Between(0, static_cast<int>(built.size()) - 1);
      if (built[earlier].kind == Statement::kPost && dice.OneIn(2)) {
        built.push_back({.kind = Statement::kWait, .post = earlier});
      }
      if (dice.OneIn(8)) built.push_back({Statement::kCompute});
    }
    list = built;
  }
  return script;
}

void DropOnePost(Dice& dice, Script& script) {
  std::vector<Statement>& list = script.ranks[0];
  if (list.empty()) return;
  const int place = dice.Between(0, static_cast<int>(list.size()) - 1);
  list[place] = {Statement::kCompute};
  for (Statement& each : list) {
    if (each.kind == Statement::kWait && each.post == place) each = {Statement::kCompute};
  }
}

Program Lower(const Script& script) {
  Program program{.communicators = script.members};
  program.describe = [](int, const Item&) { return "an item"; };
  program.locate = [](int, const Item&) { return Location{}; };
  for (const std::vector<Statement>& list : script.ranks) {
    std::vector<ItemId> ids;
    for (const Statement& statement : list) {
      ids.push_back(static_cast<ItemId>(program.items.size()));
      if (statement.kind == Statement::kCompute) program.Add({});
      if (statement.kind == Statement::kWait) {
        program.Add({.kind = Item::Kind::kWait, .target = ids[statement.post]});
      }
      for (const Call& call : statement.calls) {
        constexpr Item::Kind kKinds[] = {Item::Kind::kSend, Item::Kind::kRecv,
                                         Item::Kind::kCollective};
        program.Add({.kind = kKinds[call.kind],
                     .joins_previous = &call != statement.calls.data(),
                     .batched = statement.calls.size() > 1,
                     .communicator = static_cast<uint32_t>(statement.communicator),
                     .target = static_cast<uint32_t>(call.peer)});
      }
    }
    program.EndRank();
  }
  return program;
}

// Each hop must wait for an item at or behind the place where the next hop is stuck.
void CheckIsCycle(const Program& program, const std::vector<Hop>& hops) {
  for (size_t i = 0; i < hops.size(); ++i) {
    const Hop& next = hops[(i + 1) % hops.size()];
    CHECK(program.RankOf(hops[i].awaited) == program.RankOf(next.stuck));
    CHECK(hops[i].awaited > next.stuck);
  }
}

TEST_SUITE("deadlock") {
  TEST_CASE("the wait graph agrees with the explorer, and with Z3, under each semantics") {
    const std::pair<Transport, WaitRules> models[] = {
        {Transport::kStrict, {Semantics::kStrict}},
        {Transport::kEagerStreams, {Semantics::kStreams, Mapping::kEager}},
        {Transport::kLazyStreams, {Semantics::kStreams, Mapping::kLazy}},
        {Transport::kPosted, {Semantics::kPosted}},
        {Transport::kBuffered, {Semantics::kPosted, Mapping::kEager, true}}};
    constexpr int kTrials = 3000;
    Dice dice(3);
    int hangs[std::size(models)] = {};
    for (int trial = 0; trial < kTrials; ++trial) {
      CAPTURE(trial);
      Script script = RandomScript(dice);
      if (dice.OneIn(10)) DropOnePost(dice, script);
      const Program program = Lower(script);
      // The explorer has one queue for batched and lone messages, as the eager mapping does.
      const Matching matching = Match(program, Pairing::kInOrder);
      const bool unmatched = !matching.faults.empty();
      for (const auto& [transport, rules] : models) {
        CAPTURE(static_cast<int>(transport));
        if (unmatched && rules.buffered_sends) continue;  // A stray send is then harmless.
        const std::vector<Hop> hops = FindDeadlock(program, matching, rules);
        REQUIRE(CanHang(script, transport) == (!hops.empty() || unmatched));
        CheckIsCycle(program, hops);
        if (trial % 30 == 0) REQUIRE(DeadlocksByZ3(program, matching, rules) == !hops.empty());
        hangs[static_cast<int>(transport)] += hops.empty() ? 0 : 1;
      }
    }
    // The sample tells every semantics from the next weaker one, and has plenty of either verdict.
    CHECK(std::ranges::adjacent_find(hangs, std::less_equal()) == std::end(hangs));
    CHECK(hangs[0] < kTrials * 2 / 3);
    CHECK(hangs[std::size(models) - 1] > kTrials / 50);
  }
}

}  // namespace
}  // namespace ppc::test
