#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/arithmetic.h"
#include "ppc/verifier/trace_wording.h"
#include "trace/trace_rules.h"

namespace ppc {
namespace {

// The element counts at which a dimension ends. One shape is a merged view of another if its
// boundaries are among the other's.
std::set<int64_t> Boundaries(const TracedTensor& tensor) {
  std::set<int64_t> boundaries = {1};
  int64_t elements = 1;
  for (const int64_t size : tensor.shape)
    boundaries.insert(elements = SaturatingMultiply(elements, size));
  return elements == 0 ? std::set<int64_t>{0} : boundaries;
}

bool SameElements(const TracedTensor& x, const TracedTensor& y) {
  if (x.shape == y.shape) return true;
  const std::set<int64_t> of_x = Boundaries(x);
  const std::set<int64_t> of_y = Boundaries(y);
  return *of_x.rbegin() == *of_y.rbegin() &&
         (std::ranges::includes(of_x, of_y) || std::ranges::includes(of_y, of_x));
}

class MessageWording {
 public:
  explicit MessageWording(const TraceProgram& trace) : trace_(trace), program_(trace.program()) {}

  TraceFault Of(const MatchFault& fault) const {
    if (fault.kind == MatchFault::Kind::kUnmatched) return Unmatched(fault.item);
    return fault.kind == MatchFault::Kind::kCrossed ? CrossedTags(fault.item, fault.other)
                                                    : Mistyped(fault.item, fault.other);
  }

  TraceFault AnySource(ItemId id) const {
    TraceFault fault = MakeFault(
        trace_, Code::kUnmatchedRecv,
        fmt::format("rank {} receives from any source, which NCCL cannot do", Rank(id)), {id});
    fault.diagnostic.Help(program_.only_nccl
                              ? "give `src`"
                              : "give `src`; for a job that stays on Gloo, use --semantics posted");
    return fault;
  }

  TraceFault Unmatched(ItemId id) const {
    const TracedCall& call = trace_.CallOf(id);
    const std::string_view missing = call.is_send() ? "recv" : "send";
    TraceFault fault =
        MakeFault(trace_, call.is_send() ? Code::kUnmatchedSend : Code::kUnmatchedRecv,
                  fmt::format("rank {} issues {}, but rank {} exits with no {} for it", Rank(id),
                              DescribeCall(trace_.run(), call), call.peer, missing),
                  {id});
    const RankLog& peer = trace_.run().ranks[call.peer];
    if (!peer.events.empty()) {
      Location last = program_.Locate(trace_.ItemOf(call.peer, peer.events.size() - 1));
      last.label += ", its last call";
      fault.diagnostic.At(std::move(last));
    }
    fault.diagnostic.witness.emplace_back("peer", call.peer);
    fault.diagnostic.Help(fmt::format(
        "add the {} on rank {}; check that both ranks take equally many steps, in the same group",
        missing, call.peer));
    return fault;
  }

  TraceFault CrossedTags(ItemId send, ItemId recv) const {
    TraceFault fault = MakeFault(
        trace_, Code::kCrossedMessages,
        fmt::format("rank {} sends a message with tag {}, but on NCCL it fills rank {}'s recv for "
                    "tag {}",
                    Rank(send), trace_.CallOf(send).tag, Rank(recv), trace_.CallOf(recv).tag),
        {send, recv});
    fault.diagnostic.Note("Gloo matches messages by tag; NCCL ignores tags and goes by order alone")
        .Help("give the sends and the receives the same tags, in the same order");
    return fault;
  }

  TraceFault Mistyped(ItemId send, ItemId recv) const {
    const Code code = *CompareTensors(trace_.CallOf(send).in, trace_.CallOf(recv).out);
    TraceFault fault = MakeFault(trace_, code,
                                 fmt::format("rank {} sends {}, but rank {} receives {}",
                                             Rank(send), DescribeTensors(trace_.CallOf(send).in),
                                             Rank(recv), DescribeTensors(trace_.CallOf(recv).out)),
                                 {send, recv});
    fault.diagnostic.witness.emplace_back("peer", Rank(recv));
    fault.diagnostic
        .Note("no backend compares the two ends: the bytes are misread, or the job hangs or aborts")
        .Help(code == Code::kDtypeMismatch
                  ? "cast before the send, or allocate the receive buffer in the sender's dtype"
                  : "size the receive buffer from what is sent; if a short last batch is the "
                    "cause, drop or pad it");
    return fault;
  }

  TraceFault HalfBatched(ItemId send, ItemId recv) const {
    const bool batched = program_.items[send].batched;
    TraceFault fault = MakeFault(
        trace_, Code::kUnmatchedSend,
        fmt::format("rank {} sends {}, but rank {} receives {}", Rank(send),
                    batched ? "in a batch" : "alone", Rank(recv), batched ? "alone" : "in a batch"),
        {send, recv});
    fault.diagnostic
        .Note(fmt::format(
            "this {}hangs on NCCL, which gives batch_isend_irecv another communicator unless "
            "init_process_group has a `device_id`",
            program_.only_nccl ? "" : "works on Gloo, but "))
        .Help("use batch_isend_irecv at both ends, or at neither");
    return fault;
  }

 private:
  int Rank(ItemId id) const { return program_.RankOf(id); }

  const TraceProgram& trace_;
  const Program& program_;
};

}  // namespace

std::optional<Code> CompareTensors(std::span<const TracedTensor> sent,
                                   std::span<const TracedTensor> filled) {
  if (sent.size() != filled.size()) return Code::kArityMismatch;
  for (size_t i = 0; i < sent.size(); ++i) {
    if (sent[i].dtype != filled[i].dtype) return Code::kDtypeMismatch;
    if (!SameElements(sent[i], filled[i])) return Code::kShapeMismatch;
  }
  return std::nullopt;
}

TraceFault MakeFault(const TraceProgram& trace, Code code, std::string message,
                     std::vector<ItemId> items) {
  TraceFault fault{std::move(items), {.code = code, .message = std::move(message)}};
  for (const ItemId id : fault.items) trace.PointAt(id, fault.diagnostic);
  const int rank = trace.program().RankOf(fault.items[0]);
  fault.diagnostic.With({{"rank", rank}});
  if (trace.run().ranks[rank].counts_steps)
    fault.diagnostic.witness.emplace_back("step", trace.EventOf(fault.items[0]).steps_done + 1);
  return fault;
}

void FindMessageFaults(const TraceProgram& trace, std::vector<TraceFault>& faults) {
  const MessageWording wording(trace);
  const std::vector<Item>& items = trace.program().items;
  for (const MatchFault& fault : trace.matching().faults) {
    if (items[fault.item].kind != Item::Kind::kCollective) faults.push_back(wording.Of(fault));
  }
  const bool lazy = trace.Mappings().back() == Mapping::kLazy;
  std::set<int> faulty_ranks;  // Whatever such a rank does later is tainted.
  for (ItemId id = 0; id < items.size(); ++id) {
    if (trace.IsSupposed(id) || trace.EventOf(id).kind != TraceEvent::Kind::kPost) continue;
    const TracedCall& call = trace.CallOf(id);
    const ItemId other = trace.matching().partner[id];
    const bool any_source = call.any_source && trace.FollowsNccl(call.group);
    const bool half_batched = lazy && call.is_send() && other != kNoItem &&
                              !trace.IsSupposed(other) && items[id].batched != items[other].batched;
    if ((any_source || half_batched) && faulty_ranks.insert(trace.program().RankOf(id)).second) {
      faults.push_back(any_source ? wording.AnySource(id) : wording.HalfBatched(id, other));
    }
  }
}

}  // namespace ppc
