#include "groups/groups.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "transport/totals.h"

namespace ppc::runtime {
namespace {

// These end a call, and get a communicator to themselves. Their messages are all alike, so ranks
// that make different calls get an error and not garbage.
bool IsTotal(const Planned& call) {
  return call.purpose() == Planned::LOSS || call.purpose() == Planned::NORM;
}

// None if `rank` is no member.
std::vector<int> Members(const v1::RankGroup& group, const Sizes& sizes, int rank) {
  const auto is_left_out = [&](int other) {
    const Position at = sizes.PositionOf(other);
    return !ReplicasOf(group, sizes).Joins(sizes.PositionOf(rank).dp_rank, at.dp_rank) ||
           (!group.pipeline_ranks().empty() &&
            std::ranges::count(group.pipeline_ranks(), at.pp_rank) == 0);
  };
  if (is_left_out(rank)) return {};
  std::vector<int> ranks = sizes.RanksAlong(AxesOf(group), rank);
  std::erase_if(ranks, is_left_out);
  return ranks;
}

size_t IndexOf(Group wanted, const Plan& plan) { return plan.FindGroup(wanted).value(); }

// The groups that need a shared communicator, each with whether it has an all-to-all.
std::map<size_t, bool> GroupsInUse(const Plan& plan, const Job& job) {
  std::map<size_t, bool> used = {{IndexOf(Group::kPipeline, plan), false},
                                 {IndexOf(Group::kTensor, plan), false}};
  for (const Planned& call : plan.collectives) {
    if (!IsTotal(call)) used[call.group()] |= call.kind() == v1::Collective::ALL_TO_ALL;
    if (call.has_expert_group()) used.try_emplace(call.expert_group());
  }
  for (const LayerSpec& layer : job.layers) {
    for (const CollectiveSpec& each : layer.collectives)
      used[IndexOf(each.group, plan)] |= each.kind == CollectiveKind::kAllToAll;
  }
  return used;
}

std::vector<int> MessagePeers(const Plan& plan, int64_t pp_rank) {
  std::set<int> peers;
  for (const std::vector<RankProgram>& program : plan.programs) {
    if (program.empty()) continue;
    for (const Op& op : program[pp_rank].ops) {
      if (op.is_message()) peers.insert(op.peer);
    }
  }
  return {peers.begin(), peers.end()};
}

}  // namespace

Groups::Groups(const VerifiedPlan& verified, int rank, Watchdog& watchdog, Timeline& timeline)
    : rank_(rank),
      watchdog_(watchdog),
      timeline_(timeline),
      listed_(verified.plan().groups.size()) {
  const Plan& plan = verified.plan();
  const Job& job = verified.job();
  const auto add = [&](const std::string& name, const std::vector<int>& ranks) {
    entries_.push_back({{fmt::format("{}-{}", name, ranks.front()), ranks},
                        std::make_unique<RankGroup>(ranks, rank, watchdog, timeline)});
    return entries_.end() - 1;
  };
  for (const auto& [index, all_to_all] : GroupsInUse(plan, job)) {
    const std::vector<int> ranks = Members(plan.groups[index], job.sizes, rank);
    if (ranks.empty()) continue;
    auto entry =
        std::ranges::find(entries_, ranks, [](const Entry& each) { return each.spec.ranks; });
    if (entry == entries_.end()) entry = add(fmt::format("group{}", index), ranks);
    entry->spec.all_to_all |= all_to_all;
    listed_[index] = entry->group.get();
    if (index != IndexOf(Group::kPipeline, plan)) continue;
    entry->spec.peers = MessagePeers(plan, job.sizes.PositionOf(rank).pp_rank);
    pipeline_ = listed_[index];
  }
  RankGroup* totals = add(kTotalsName, job.sizes.RanksAlong(kAllAxes, rank))->group.get();
  for (const Planned& call : plan.collectives) {
    by_purpose_[{call.purpose(), call.index()}] = IsTotal(call) ? totals : listed_[call.group()];
    if (call.has_expert_group()) {
      of_experts_[{call.purpose(), call.index()}] = listed_[call.expert_group()];
    }
  }
  for (const Group group : job.LayerGroups()) for_layers_[group] = listed_[IndexOf(group, plan)];
}

void Groups::Connect(Transport& transport) {
  for (const Entry& entry : entries_) entry.group->Connect(transport, entry.spec);
}

RankGroup& Groups::OfTrainer(const std::vector<int>& ranks, Carrier carrier, Transport& transport) {
  if (std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end() ||
      !std::ranges::binary_search(ranks, rank_)) {
    throw Error(Code::kBadInput,
                fmt::format("rank {} cannot communicate among ranks {}", rank_, ranks),
                "list the members in ascending order, with this rank among them");
  }
  for (const Entry& entry : entries_) {
    if (carrier == Carrier::kOfPlan && entry.spec.ranks == ranks) return *entry.group;
  }
  const bool has_all_to_all = carrier == Carrier::kOwnWithAllToAll;
  const std::string name =
      fmt::format("trainer{}-{}", has_all_to_all ? "-all-to-all" : "", fmt::join(ranks, "-"));
  const auto [entry, is_new] = of_trainer_.try_emplace(name, ranks, rank_, watchdog_, timeline_);
  if (is_new) entry->second.Connect(transport, {.name = name, .all_to_all = has_all_to_all});
  return entry->second;
}

}  // namespace ppc::runtime
