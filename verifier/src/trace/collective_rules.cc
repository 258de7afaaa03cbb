#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/text.h"
#include "ppc/verifier/trace_wording.h"
#include "trace/trace_rules.h"

namespace ppc {
namespace {

using Tensors = std::span<const TracedTensor>;

// What one member's call has for, or expects from, the member with index `member`.
Tensors Part(const std::vector<TracedTensor>& tensors, size_t member) {
  return member < tensors.size() ? Tensors(tensors).subspan(member, 1) : Tensors();
}

// A post, and its rank's index in the group.
struct Member {
  ItemId post;
  size_t index;
};

// What passes from one member to another, as each of the two sees it.
std::pair<Tensors, Tensors> Transfer(const TraceProgram& trace, Member sender, Member receiver) {
  const TracedCall& from = trace.CallOf(sender.post);
  const TracedCall& to = trace.CallOf(receiver.post);
  const auto is_root = [&](Member each) { return trace.program().RankOf(each.post) == from.root; };
  if (from.is_send()) return {from.in, to.out};
  if (from.op == "all_gather" || (from.op == "gather" && is_root(receiver)))
    return {from.in, Part(to.out, sender.index)};
  if (from.op == "reduce_scatter" || (from.op == "scatter" && is_root(sender)))
    return {Part(from.in, receiver.index), to.out};
  if (from.op.starts_with("all_to_all"))
    return {Part(from.in, receiver.index), Part(to.out, sender.index)};
  if (from.op == "gather" || from.op == "scatter") return {};
  return {from.in, to.in};
}

// One rank's collectives in the group of a fault.
std::vector<ItemId> PostsOf(const TraceProgram& trace, int rank, const MatchFault& fault) {
  std::vector<ItemId> posts;
  for (ItemId id = trace.program().begin(rank); id < trace.program().end(rank); ++id) {
    if (trace.program().items[id].kind == Item::Kind::kCollective && !trace.IsSupposed(id) &&
        trace.CallOf(id).group == trace.CallOf(fault.item).group)
      posts.push_back(id);
  }
  return posts;
}

// A skipped call that looks like the next one pairs up without a fault, and shows only later.
// The source lines tell: from there on, `behind` is one call later in the script than `ahead`.
void NoteSkip(const TraceProgram& trace, const MatchFault& fault, int behind, int ahead,
              Diagnostic& diagnostic) {
  const std::vector<ItemId> late = PostsOf(trace, behind, fault);
  const std::vector<ItemId> early = PostsOf(trace, ahead, fault);
  const auto callers = [&](int rank, const std::vector<ItemId>& posts, size_t k) {
    std::string lines;
    if (k >= posts.size()) return lines;
    for (const StackFrame& frame : trace.run().ranks[rank].stacks[trace.EventOf(posts[k]).stack])
      lines += fmt::format("{}:{} ", frame.file, frame.line);
    return lines;
  };
  size_t skipped = fault.position;
  for (size_t j = skipped; j > 0 && callers(behind, late, j) == callers(ahead, early, j - 1); --j) {
    if (callers(behind, late, j - 1) != callers(ahead, early, j - 1)) skipped = j - 1;
  }
  if (skipped == fault.position) return;
  Location where = trace.program().Locate(late[skipped]);
  where.label += fmt::format(", which rank {} seems to have skipped", ahead);
  diagnostic.At(std::move(where));
}

// The message and the remedy.
std::pair<std::string, std::string> Words(const TraceProgram& trace, const MatchFault& fault) {
  const int rank = trace.program().RankOf(fault.item);
  const auto call = [&](ItemId id) { return DescribeCall(trace.run(), trace.CallOf(id)); };
  if (fault.kind == MatchFault::Kind::kAbsent) {
    return {fmt::format("rank {} enters {}, but rank {} never does", rank, call(fault.item),
                        fault.other_rank),
            "look for a condition or a number of steps that differs by rank; every member must "
            "enter"};
  }
  if (fault.kind == MatchFault::Kind::kOtherCall) {
    return {fmt::format("rank {} enters {}, but rank {} enters {}", rank, call(fault.item),
                        fault.other_rank, call(fault.other)),
            "give all members of a group the same collectives, in the same order"};
  }
  const std::vector<int>& ranks = trace.run().groups[trace.CallOf(fault.item).group].ranks;
  const auto index = [&](int of) -> size_t { return std::ranges::find(ranks, of) - ranks.begin(); };
  const auto [sent, filled] =
      Transfer(trace, {fault.item, index(rank)}, {fault.other, index(fault.other_rank)});
  return {
      fmt::format("in {}, rank {} has {} where rank {} has {}", Quoted(trace.CallOf(fault.item).op),
                  rank, DescribeTensors(sent), fault.other_rank, DescribeTensors(filled)),
      "give every member the same dtype and size; share a size that differs by rank first"};
}

TraceFault Word(const TraceProgram& trace, const MatchFault& fault) {
  auto [message, help] = Words(trace, fault);
  std::vector<ItemId> items = {fault.item};
  if (fault.other != kNoItem && fault.other != fault.item) items.push_back(fault.other);
  TraceFault worded = MakeFault(trace, Code::kCollectiveMismatch, std::move(message), items);
  Diagnostic& diagnostic = worded.diagnostic.Help(std::move(help));
  diagnostic.witness.emplace_back("other_rank", fault.other_rank);
  if (fault.other == kNoItem && fault.position > 0) {
    diagnostic.At(trace.program().Locate(PostsOf(trace, fault.other_rank, fault).back()));
    diagnostic.locations.back().label += ", its last call in this group";
  }
  const int rank = trace.program().RankOf(fault.item);
  NoteSkip(trace, fault, rank, fault.other_rank, diagnostic);
  if (fault.other != kNoItem) NoteSkip(trace, fault, fault.other_rank, rank, diagnostic);
  return worded;
}

// PyTorch names a group by counting the calls of new_group, and members meet under that name.
std::optional<TraceFault> CheckGroupNames(const TraceProgram& trace,
                                          const std::vector<ItemId>& creations) {
  const auto group_of = [&](ItemId id) { return &trace.run().groups[trace.CallOf(id).group]; };
  std::map<std::string, ItemId> first_named;
  for (const ItemId id : creations) {
    const std::string& name = group_of(id)->name;
    if (name.size() > 9 || name.find_first_not_of("0123456789") != std::string::npos) continue;
    const ItemId first = first_named.try_emplace(name, id).first->second;
    if (group_of(first) == group_of(id)) continue;
    TraceFault fault = MakeFault(
        trace, Code::kCollectiveMismatch,
        fmt::format("on rank {}, call {} of new_group is for {}, but on rank {} it is for {}",
                    trace.program().RankOf(first), name, DescribeRanks(group_of(first)->ranks),
                    trace.program().RankOf(id), DescribeRanks(group_of(id)->ranks)),
        {first, id});
    fault.diagnostic.Help(
        "call new_group for every group on every rank, members or not, in the same order");
    return fault;
  }
  return std::nullopt;
}

// A group's communicator is made at its first batch or collective, which waits for every member.
void CheckFirstBatches(const TraceProgram& trace, std::vector<TraceFault>& faults) {
  std::map<int, ItemId> first_batch;     // by group
  std::set<std::pair<int, int>> joined;  // group and rank
  for (ItemId id = 0; id < trace.program().items.size(); ++id) {
    const Item& item = trace.program().items[id];
    if (!item.is_post() || trace.IsSupposed(id) || trace.CallOf(id).makes_group()) continue;
    if (item.batched) first_batch.try_emplace(trace.CallOf(id).group, id);
    if (item.batched || item.kind == Item::Kind::kCollective)
      joined.emplace(trace.CallOf(id).group, trace.program().RankOf(id));
  }
  for (const auto& [group, id] : first_batch) {
    // If it is the batch's own peer that is absent, the rules for messages say more.
    const ItemId partner = trace.matching().partner[id];
    if (partner == kNoItem || !trace.program().items[partner].batched) continue;
    for (const int rank : trace.run().groups[group].ranks) {
      if (joined.contains({group, rank}) || !trace.run().ranks[rank].complete()) continue;
      faults.push_back(MakeFault(
          trace, Code::kCollectiveMismatch,
          fmt::format(
              "on NCCL, a group's first batch_isend_irecv needs every member, but rank {} has none",
              rank),
          {id}));
      faults.back().diagnostic.Help(
          "call a barrier on the group first, or give init_process_group a `device_id`");
      break;
    }
  }
}

}  // namespace

std::optional<std::pair<ItemId, ItemId>> FindMisfit(const TraceProgram& trace,
                                                    std::span<const ItemId> meeting) {
  const auto was_made = [&](size_t i) {
    return meeting[i] != kNoItem && !trace.IsSupposed(meeting[i]);
  };
  for (size_t from = 0; from < meeting.size(); ++from) {
    if (!was_made(from) || trace.CallOf(meeting[from]).is_recv()) continue;
    const TracedCall& call = trace.CallOf(meeting[from]);
    for (size_t to = call.is_send() ? 1 : 0; to < meeting.size(); ++to) {
      if (!was_made(to)) continue;
      const auto [sent, filled] = Transfer(trace, {meeting[from], from}, {meeting[to], to});
      if (CompareTensors(sent, filled)) return {{meeting[from], meeting[to]}};
    }
    // Where all pass in the same, one member stands for the rest.
    if (call.out.empty() || call.op.find("_tensor") != std::string::npos) break;
  }
  return std::nullopt;
}

void FindCollectiveFaults(const TraceProgram& trace, std::vector<TraceFault>& faults) {
  const std::vector<Item>& items = trace.program().items;
  std::vector<ItemId> creations;
  for (ItemId id = 0; id < items.size(); ++id) {
    if (items[id].is_post() && !trace.IsSupposed(id) && trace.CallOf(id).makes_group())
      creations.push_back(id);
  }
  if (auto fault = CheckGroupNames(trace, creations)) return faults.push_back(std::move(*fault));
  if (trace.Mappings().back() == Mapping::kLazy) CheckFirstBatches(trace, faults);
  for (const MatchFault& fault : trace.matching().faults) {
    if (items[fault.item].kind == Item::Kind::kCollective) faults.push_back(Word(trace, fault));
  }
}

}  // namespace ppc
