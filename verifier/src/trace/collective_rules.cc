#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/text.h"
#include "trace/trace_rules.h"
#include "trace/wording.h"

namespace ppc {
namespace {

using Tensors = std::span<const TracedTensor>;

// What one member's call has for, or expects from, the member with index `member`.
Tensors Part(const std::vector<TracedTensor>& tensors, size_t member) {
  return member < tensors.size() ? Tensors(tensors).subspan(member, 1) : Tensors();
}

// What passes from one member to another, as each of the two sees it.
std::pair<Tensors, Tensors> Transfer(const TracedCall& from, size_t from_index, bool from_root,
                                     const TracedCall& to, size_t to_index, bool to_root) {
  if (from.op == "all_gather" || (from.op == "gather" && to_root))
    return {from.in, Part(to.out, from_index)};
  if (from.op == "reduce_scatter" || (from.op == "scatter" && from_root))
    return {Part(from.in, to_index), to.out};
  if (from.op.starts_with("all_to_all")) return {Part(from.in, to_index), Part(to.out, from_index)};
  if (from.op == "gather" || from.op == "scatter") return {};
  return {from.in, to.in};
}

class GroupRules {
 public:
  // `posts` has the collectives of each member, in the order of the group's ranks.
  GroupRules(const TraceProgram& trace, const TracedGroup& group,
             std::vector<std::vector<ItemId>> posts)
      : trace_(trace), ranks_(group.ranks), posts_(std::move(posts)) {}

  std::optional<TraceFault> FirstFault() const {
    for (size_t k = 0;; ++k) {
      std::vector<size_t> present;
      for (size_t member = 0; member < posts_.size(); ++member) {
        if (k < posts_[member].size()) present.push_back(member);
      }
      if (present.empty()) return std::nullopt;
      if (auto fault = CheckKinds(k, present)) return fault;
      if (auto fault = CheckTensors(k, present)) return fault;
      if (auto fault = CheckAbsent(k, present[0])) return fault;
    }
  }

 private:
  const TracedCall& Call(size_t member, size_t k) const { return trace_.CallOf(posts_[member][k]); }

  std::optional<TraceFault> CheckKinds(size_t k, const std::vector<size_t>& present) const {
    const TracedCall& first = Call(present[0], k);
    for (const size_t member : present) {
      const TracedCall& call = Call(member, k);
      if (call.op == first.op && call.root == first.root && call.reduce == first.reduce) continue;
      return Disagreement(k, present[0], member,
                          fmt::format("rank {} enters {}, but rank {} enters {}",
                                      ranks_[present[0]], DescribeCall(trace_.run(), first),
                                      ranks_[member], DescribeCall(trace_.run(), call)),
                          "give all members of a group the same collectives, in the same order");
    }
    return std::nullopt;
  }

  std::optional<TraceFault> CheckTensors(size_t k, const std::vector<size_t>& present) const {
    const TracedCall& first = Call(present[0], k);
    // Where all pass in the same, one member stands for the rest.
    const bool alike = first.out.empty() || first.op.find("_tensor") != std::string::npos;
    for (const size_t from : std::span(present).first(alike ? 1 : present.size())) {
      const TracedCall& sender = Call(from, k);
      for (const size_t to : present) {
        const auto [sent, filled] = Transfer(sender, from, ranks_[from] == first.root, Call(to, k),
                                             to, ranks_[to] == first.root);
        if (!CompareTensors(sent, filled)) continue;
        return Disagreement(
            k, from, to,
            fmt::format("in {}, rank {} has {} where rank {} has {}", Quoted(first.op),
                        ranks_[from], DescribeTensors(sent), ranks_[to], DescribeTensors(filled)),
            "give every member the same dtype and size; share a size that differs by rank first");
      }
    }
    return std::nullopt;
  }

  std::optional<TraceFault> CheckAbsent(size_t k, size_t present) const {
    for (size_t member = 0; member < posts_.size(); ++member) {
      if (k < posts_[member].size() || !trace_.run().ranks[ranks_[member]].complete()) continue;
      TraceFault fault =
          MakeFault(trace_, Code::kCollectiveMismatch,
                    fmt::format("rank {} enters {}, but rank {} never does", ranks_[present],
                                DescribeCall(trace_.run(), Call(present, k)), ranks_[member]),
                    {posts_[present][k]});
      if (k > 0) {
        Location last = trace_.program().Locate(posts_[member].back());
        last.label += ", its last call in this group";
        fault.diagnostic.At(std::move(last));
      }
      fault.diagnostic.witness.emplace_back("other_rank", ranks_[member]);
      NoteSkip(k, present, member, fault.diagnostic);
      fault.diagnostic.Help(
          "look for a condition or a number of steps that differs by rank; every member must "
          "enter");
      return fault;
    }
    return std::nullopt;
  }

  TraceFault Disagreement(size_t k, size_t one, size_t other, std::string message,
                          std::string help) const {
    std::vector<ItemId> items = {posts_[one][k]};
    if (other != one) items.push_back(posts_[other][k]);
    TraceFault fault = MakeFault(trace_, Code::kCollectiveMismatch, std::move(message), items);
    fault.diagnostic.witness.emplace_back("other_rank", ranks_[other]);
    NoteSkip(k, one, other, fault.diagnostic);
    NoteSkip(k, other, one, fault.diagnostic);
    fault.diagnostic.Help(std::move(help));
    return fault;
  }

  std::string Callers(size_t member, size_t k) const {
    if (k >= posts_[member].size()) return "";
    const TraceEvent& event = trace_.EventOf(posts_[member][k]);
    const CallStack& stack = trace_.run().ranks[ranks_[member]].stacks[event.stack];
    std::string place;
    for (const StackFrame& frame : stack) place += fmt::format("{}:{} ", frame.file, frame.line);
    return place;
  }

  // A skipped call that looks like the next one pairs up without a fault, and shows only later.
  // The source lines tell: from there on, `behind` is one call later in the script than `ahead`.
  void NoteSkip(size_t k, size_t behind, size_t ahead, Diagnostic& diagnostic) const {
    size_t skipped = k;
    for (size_t j = k; j > 0 && Callers(behind, j) == Callers(ahead, j - 1); --j) {
      if (Callers(behind, j - 1) != Callers(ahead, j - 1)) skipped = j - 1;
    }
    if (skipped == k) return;
    Location where = trace_.program().Locate(posts_[behind][skipped]);
    where.label += fmt::format(", which rank {} seems to have skipped", ranks_[ahead]);
    diagnostic.At(std::move(where));
  }

  const TraceProgram& trace_;
  const std::vector<int>& ranks_;
  std::vector<std::vector<ItemId>> posts_;
};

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

void FindCollectiveFaults(const TraceProgram& trace, std::vector<TraceFault>& faults) {
  const TracedRun& run = trace.run();
  std::vector<std::map<int, std::vector<ItemId>>> posts(run.groups.size());  // by group and rank
  std::vector<ItemId> creations;
  for (ItemId id = 0; id < trace.program().items.size(); ++id) {
    if (trace.program().items[id].kind != Item::Kind::kCollective || trace.IsSupposed(id)) continue;
    posts[trace.CallOf(id).group][trace.program().RankOf(id)].push_back(id);
    if (trace.CallOf(id).makes_group()) creations.push_back(id);
  }
  if (auto fault = CheckGroupNames(trace, creations)) return faults.push_back(std::move(*fault));
  if (trace.Mappings().back() == Mapping::kLazy) CheckFirstBatches(trace, faults);
  for (size_t group = 0; group < run.groups.size(); ++group) {
    std::vector<std::vector<ItemId>> by_member;
    for (const int rank : run.groups[group].ranks)
      by_member.push_back(std::move(posts[group][rank]));
    if (auto fault = GroupRules(trace, run.groups[group], std::move(by_member)).FirstFault())
      faults.push_back(std::move(*fault));
  }
}

}  // namespace ppc
