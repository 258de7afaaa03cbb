#include "core/wait_graph.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <utility>

namespace ppc {
namespace {

// Item i starts at node 2i and ends at node 2i + 1. A group has only its first item's nodes.
// Later nodes are meetings: each happens once all of its groups have started.
using Node = uint32_t;
Node Start(ItemId id) { return 2 * id; }
Node End(ItemId id) { return 2 * id + 1; }

constexpr Node kNoEdge = UINT32_MAX - 1;
constexpr Node kLastEdge = UINT32_MAX;

// Edges are worked out when they are followed, since storing them would double a large plan's size.
class WaitGraph {
 public:
  WaitGraph(const Program& program, const Matching& matching, const WaitRules& rules)
      : program_(program),
        matching_(matching),
        rules_(rules),
        meeting_of_(program.items.size(), kNoItem),
        after_(program.items.size(), kNoItem) {
    FindLeaders();
    rules.semantics == Semantics::kStrict && !leader_.empty() ? FindExchanges() : FindCalls();
    if (rules.semantics == Semantics::kStreams) behind_ = after_;
    for (int rank = 0; rank < program.rank_count(); ++rank) OrderRank(rank);
  }

  // Depth first, with each node's edge to its own rank first, so that the cycle passes through the
  // earliest item at which each rank is stuck.
  std::vector<Node> FindCycle() const {
    enum State : uint8_t { kNew, kOpen, kHappens };
    std::vector<State> state(Start(ItemCount()) + meetings_.size(), kNew);
    std::vector<std::pair<Node, uint32_t>> path;  // with the next edge to follow
    const auto open = [&](Node node) {
      state[node] = kOpen;
      path.emplace_back(node, 0);
    };
    for (Node root = 0; root < state.size(); ++root) {
      if (state[root] == kNew) open(root);
      while (!path.empty()) {
        auto& [node, edge] = path.back();
        Node next = Awaited(node, edge++);
        while (next == kNoEdge || (next != kLastEdge && state[next] == kHappens))
          next = Awaited(node, edge++);
        if (next == kLastEdge) {
          state[node] = kHappens;
          path.pop_back();
        } else if (state[next] == kNew) {
          open(next);
        } else {
          std::vector<Node> cycle;
          for (auto at = std::ranges::find(path, next, &std::pair<Node, uint32_t>::first);
               at != path.end(); ++at) {
            cycle.push_back(at->first);
          }
          return cycle;
        }
      }
    }
    return {};
  }

  // Keeps the edges that lead from the end of one group to the start of another.
  std::vector<Hop> HopsOf(std::vector<Node> cycle) const {
    std::erase_if(cycle, [&](Node node) { return node >= Start(ItemCount()); });
    if (cycle.empty()) return {};
    const std::vector<ItemId> call_of = CallOfEachItem();
    std::vector<Hop> hops;
    for (size_t i = 0; i < cycle.size(); ++i) {
      const Node from = cycle[i];
      const Node to = cycle[(i + 1) % cycle.size()];
      if (from % 2 == 1 && to % 2 == 0 && from / 2 != to / 2) {
        hops.push_back(Connect(from / 2, to / 2, call_of));
      }
    }
    std::ranges::rotate(hops, std::ranges::min_element(hops, {}, &Hop::stuck));
    return hops;
  }

 private:
  ItemId ItemCount() const { return static_cast<ItemId>(program_.items.size()); }
  ItemId Leader(ItemId id) const { return leader_.empty() ? id : leader_[id]; }
  bool InGroup(ItemId id, ItemId group) const { return id < ItemCount() && Leader(id) == group; }

  std::vector<ItemId> CallOfEachItem() const {
    std::vector<ItemId> call_of(ItemCount(), kNoItem);
    for (ItemId call = 0; call < matching_.collectives.size(); ++call) {
      for (const ItemId id : matching_.collectives[call]) call_of[id] = call;
    }
    return call_of;
  }

  // The shortest chain of messages and collectives from one group to another, breadth first.
  Hop Connect(ItemId stuck, ItemId awaited, const std::vector<ItemId>& call_of) const {
    std::map<ItemId, std::pair<ItemId, ItemId>> reached_by = {{stuck, {}}};  // two posts that meet
    std::set<ItemId> calls_seen;
    std::vector<ItemId> groups = {stuck};
    for (size_t next = 0; !reached_by.contains(awaited); ++next) {
      for (ItemId id = groups.at(next); InGroup(id, groups[next]); ++id) {
        std::span<const ItemId> others(&matching_.partner[id], 1);
        if (call_of[id] != kNoItem && calls_seen.insert(call_of[id]).second)
          others = matching_.collectives[call_of[id]];
        for (const ItemId other : others) {
          if (other != kNoItem && reached_by.try_emplace(Leader(other), id, other).second)
            groups.push_back(Leader(other));
        }
      }
    }
    Hop hop{reached_by[awaited].first, reached_by[awaited].second};
    while (Leader(hop.stuck) != stuck) {
      const auto [before, met] = reached_by[Leader(hop.stuck)];
      hop.through.push_back({met, hop.stuck});
      hop.stuck = before;
    }
    std::ranges::reverse(hop.through);
    return hop;
  }

  void FindLeaders() {
    if (std::ranges::none_of(program_.items, &Item::joins_previous)) return;
    leader_.resize(ItemCount());
    for (ItemId id = 0; id < ItemCount(); ++id) {
      leader_[id] = program_.items[id].joins_previous ? leader_[id - 1] : id;
    }
  }

  void FindCalls() {
    for (const std::vector<ItemId>& call : matching_.collectives) {
      std::vector<ItemId>& groups = meetings_.emplace_back();
      for (const ItemId id : call) {
        meeting_of_[id] = static_cast<ItemId>(meetings_.size() - 1);
        groups.push_back(Leader(id));
      }
    }
  }

  // Under STRICT, all groups that messages or collectives link fire as one exchange. Two lone
  // posts, by far the commonest case, need no node of their own.
  void FindExchanges() {
    std::vector<ItemId> parent = leader_;
    const auto root = [&](ItemId id) {
      while (parent[id] != id) id = parent[id] = parent[parent[id]];
      return id;
    };
    std::vector<bool> linked(ItemCount());
    const auto link = [&](ItemId x, ItemId y) {
      parent[root(x)] = root(y);
      linked[Leader(x)] = linked[Leader(y)] = true;
    };
    for (ItemId id = 0; id < ItemCount(); ++id) {
      const bool alone = Leader(id) == id && !InGroup(id + 1, id);
      if (!alone && matching_.partner[id] != kNoItem) link(id, matching_.partner[id]);
    }
    for (const std::vector<ItemId>& call : matching_.collectives) {
      for (const ItemId id : call) link(id, call[0]);
    }
    std::map<ItemId, ItemId> meeting_of_root;
    for (ItemId id = 0; id < ItemCount(); ++id) {
      if (!linked[id]) continue;
      const auto [entry, is_new] = meeting_of_root.try_emplace(root(id), meetings_.size());
      if (is_new) meetings_.emplace_back();
      meetings_[meeting_of_[id] = entry->second].push_back(id);
    }
  }

  void OrderRank(int rank) {
    ItemId last_blocking = kNoItem;
    std::map<std::pair<uint32_t, uint32_t>, ItemId> last_on_stream;
    for (ItemId id = program_.begin(rank); id < program_.end(rank); ++id) {
      const Item& item = program_.items[id];
      if (item.joins_previous) continue;
      after_[id] = last_blocking;
      if (item.is_post() && rules_.semantics == Semantics::kStreams) {
        const bool own_stream = rules_.mapping == Mapping::kLazy && !item.batched &&
                                item.kind != Item::Kind::kCollective;
        const auto last =
            last_on_stream
                .try_emplace({item.communicator, own_stream ? item.target : kNoItem}, kNoItem)
                .first;
        behind_[id] = std::exchange(last->second, id);
      }
      if (!item.is_post() || rules_.semantics == Semantics::kStrict) last_blocking = id;
    }
  }

  // What `node` waits for along its edge of this number: a node, kNoEdge, or past the end
  // kLastEdge.
  Node Awaited(Node node, uint32_t edge) const {
    if (node >= Start(ItemCount())) {
      const std::vector<ItemId>& groups = meetings_[node - Start(ItemCount())];
      return edge < groups.size() ? Start(groups[edge]) : kLastEdge;
    }
    if (node % 2 == 1) return AwaitedByEnd(node / 2, edge);
    if (edge > (behind_.empty() ? 0 : 1)) return kLastEdge;
    const ItemId earlier = (edge == 0 ? after_ : behind_)[node / 2];
    return earlier == kNoItem ? kNoEdge : End(earlier);
  }

  // Its own start; then the post of a wait, or the partner and the meeting of each of its posts.
  Node AwaitedByEnd(ItemId group, uint32_t edge) const {
    if (edge == 0) return Start(group);
    const Item& first = program_.items[group];
    if (first.kind == Item::Kind::kWait && edge == 1) return End(Leader(first.target));
    const ItemId id = group + (edge - 1) / 2;
    if (!first.is_post() || !InGroup(id, group)) return kLastEdge;
    if (edge % 2 == 0)
      return meeting_of_[id] == kNoItem ? kNoEdge : Start(ItemCount()) + meeting_of_[id];
    const bool buffered = rules_.buffered_sends && program_.items[id].kind == Item::Kind::kSend;
    return matching_.partner[id] == kNoItem || buffered ? kNoEdge
                                                        : Start(Leader(matching_.partner[id]));
  }

  const Program& program_;
  const Matching& matching_;
  WaitRules rules_;
  std::vector<ItemId> leader_;  // the first item of each item's group; empty if each is alone
  std::vector<ItemId> meeting_of_;
  std::vector<std::vector<ItemId>> meetings_;
  // By item: what must end before it starts, on its rank's host and on its stream.
  std::vector<ItemId> after_;
  std::vector<ItemId> behind_;
};

// Runs the ranks under STRICT, each as far as it can go. For a program without batches that is
// several times faster than the graph, which is then needed only to find the cycle.
bool RunsToItsEnd(const Program& program, const Matching& matching) {
  std::map<ItemId, size_t> call_of;
  for (size_t call = 0; call < matching.collectives.size(); ++call) {
    for (const ItemId id : matching.collectives[call]) call_of[id] = call;
  }
  std::vector<size_t> present(matching.collectives.size());  // members known to have arrived
  std::vector<ItemId> at;
  std::vector<int> awake;
  for (int rank = 0; rank < program.rank_count(); ++rank) {
    at.push_back(program.begin(rank));
    awake.push_back(rank);
  }
  const auto all_arrived = [&](size_t call) {
    const std::vector<ItemId>& posts = matching.collectives[call];
    size_t& count = present[call];
    if (count == posts.size()) return true;
    while (count < posts.size() && at[program.RankOf(posts[count])] >= posts[count]) ++count;
    if (count < posts.size()) return false;
    for (const ItemId id : posts) awake.push_back(program.RankOf(id));
    return true;
  };
  while (!awake.empty()) {
    const int rank = awake.back();
    awake.pop_back();
    for (ItemId& id = at[rank]; id < program.end(rank); ++id) {
      const Item& item = program.items[id];
      if (item.joins_previous) return false;
      if (item.kind == Item::Kind::kWait) {
        if (item.target < program.begin(rank) || item.target >= id) return false;
      } else if (item.kind == Item::Kind::kCollective) {
        if (call_of.contains(id) && !all_arrived(call_of[id])) break;
      } else if (item.is_post() && matching.partner[id] != kNoItem) {
        if (at[item.target] < matching.partner[id]) break;
        if (at[item.target] == matching.partner[id]) awake.push_back(static_cast<int>(item.target));
      }
    }
  }
  return at == program.rank_ends;
}

}  // namespace

std::vector<Hop> FindDeadlock(const Program& program, const Matching& matching,
                              const WaitRules& rules) {
  if (rules.semantics == Semantics::kStrict && RunsToItsEnd(program, matching)) return {};
  const WaitGraph graph(program, matching, rules);
  return graph.HopsOf(graph.FindCycle());
}

}  // namespace ppc
