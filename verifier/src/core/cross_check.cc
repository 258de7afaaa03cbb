// The second opinion on deadlock. It shares nothing with the wait graph: it states each semantics
// as constraints on the times at which items start and end, and asks Z3 for such times.
#include <z3++.h>

#include <map>

#include "core/wait_graph.h"

namespace ppc {
namespace {

class Timetable {
 public:
  Timetable(const Program& program, const WaitRules& rules)
      : program_(program), rules_(rules), solver_(context_, z3::solver::simple()) {
    solver_.set("rlimit", 1'000'000'000U);
    solver_.set("arith.solver", 1U);  // Every constraint is a difference of two times.
  }

  std::optional<bool> Deadlocks(const Matching& matching) {
    for (int rank = 0; rank < program_.rank_count(); ++rank) OrderRank(rank);
    for (ItemId id = 0; id < program_.items.size(); ++id) {
      const bool buffered = rules_.buffered_sends && program_.items[id].kind == Item::Kind::kSend;
      if (matching.partner[id] != kNoItem && !buffered) Meet(id, matching.partner[id]);
    }
    for (const std::vector<ItemId>& call : matching.collectives) {
      for (const ItemId id : call) {
        for (const ItemId other : call) Meet(id, other);
      }
    }
    const z3::check_result result = solver_.check();
    return result == z3::unknown ? std::nullopt : std::optional(result == z3::unsat);
  }

 private:
  z3::expr Time(ItemId id, int which) {
    while (program_.items[id].joins_previous) --id;
    return context_.constant(context_.int_symbol(static_cast<int>(2 * id) + which),
                             context_.int_sort());
  }
  z3::expr Start(ItemId id) { return Time(id, 0); }
  z3::expr End(ItemId id) { return Time(id, 1); }

  void OrderRank(int rank) {
    std::optional<ItemId> blocking;
    std::map<std::pair<uint32_t, int64_t>, ItemId> streams;
    for (ItemId id = program_.begin(rank); id < program_.end(rank); ++id) {
      const Item& item = program_.items[id];
      if (item.joins_previous) continue;
      solver_.add(Start(id) < End(id));
      if (blocking) solver_.add(End(*blocking) <= Start(id));
      if (item.kind == Item::Kind::kWait) solver_.add(End(item.target) <= End(id));
      if (rules_.semantics == Semantics::kStrict || !item.is_post()) blocking = id;
      if (rules_.semantics != Semantics::kStreams || !item.is_post()) continue;
      const bool on_group_stream =
          rules_.mapping == Mapping::kEager || item.batched || item.kind == Item::Kind::kCollective;
      const std::pair stream(item.communicator, on_group_stream ? -1 : int64_t{item.target});
      if (streams.contains(stream)) solver_.add(End(streams[stream]) <= Start(id));
      streams[stream] = id;
    }
  }

  void Meet(ItemId id, ItemId other) {
    solver_.add(rules_.semantics == Semantics::kStrict ? End(id) == End(other)
                                                       : Start(other) < End(id));
  }

  const Program& program_;
  WaitRules rules_;
  z3::context context_;
  z3::solver solver_;
};

}  // namespace

std::optional<bool> DeadlocksByZ3(const Program& program, const Matching& matching,
                                  const WaitRules& rules) {
  if (program.items.size() > kMostItemsForZ3) return std::nullopt;
  return Timetable(program, rules).Deadlocks(matching);
}

}  // namespace ppc
