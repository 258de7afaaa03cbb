#include "core/matching.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "ppc/verifier/explanations.h"

namespace ppc {
namespace {

using enum MatchFault::Kind;

// One direction between two ranks on one communicator: a FIFO queue.
struct Channel {
  std::vector<ItemId> sends;
  std::vector<ItemId> recvs;
};

class Matcher {
 public:
  Matcher(const Program& program, Pairing pairing) : program_(program), pairing_(pairing) {
    matching_.partner.assign(program.items.size(), kNoItem);
  }

  Matching Run() {
    std::map<std::tuple<uint32_t, uint32_t, uint32_t>, Channel> channels;
    std::map<uint32_t, std::map<int, std::vector<ItemId>>> calls;  // by communicator and rank
    for (int rank = 0; rank < program_.rank_count(); ++rank) {
      const auto self = static_cast<uint32_t>(rank);
      // This rank's ends of its channels. Most ranks have few, which are then quick to find.
      std::unordered_map<uint64_t, std::vector<ItemId>*> ends[2];
      for (ItemId id = program_.begin(rank); id < program_.end(rank); ++id) {
        const Item& item = program_.items[id];
        if (item.kind == Item::Kind::kCollective) calls[item.communicator][rank].push_back(id);
        const bool sends = item.kind == Item::Kind::kSend;
        if (!sends && item.kind != Item::Kind::kRecv) continue;
        auto& end = ends[sends ? 1 : 0][uint64_t{item.communicator} << 32 | item.target];
        if (end == nullptr) {
          end = sends ? &channels[{item.communicator, self, item.target}].sends
                      : &channels[{item.communicator, item.target, self}].recvs;
        }
        end->push_back(id);
      }
    }
    for (auto& [key, channel] : channels) MatchChannel(channel);
    for (auto& [communicator, by_rank] : calls) {
      MatchCalls(program_.communicators[communicator], by_rank);
    }
    return std::move(matching_);
  }

 private:
  uint32_t Signature(ItemId id) const { return program_.items[id].signature; }
  bool Agree(ItemId x, ItemId y) const {
    return Signature(x) == Signature(y) || std::max(Signature(x), Signature(y)) == kAnySignature;
  }

  MatchFault Fault(MatchFault::Kind kind, ItemId item, ItemId other, size_t position) const {
    const int target = static_cast<int>(program_.items[item].target);
    return {kind, item, other, other == kNoItem ? target : program_.RankOf(other), position};
  }

  std::optional<MatchFault> Misfit(std::span<const ItemId> meeting, size_t position) const {
    const auto pair = program_.misfit ? program_.misfit(meeting) : std::nullopt;
    if (!pair) return std::nullopt;
    return Fault(kOtherTensors, pair->first, pair->second, position);
  }

  void MatchChannel(Channel& channel) {
    auto& [sends, recvs] = channel;
    const auto signature = [&](ItemId id) { return Signature(id); };
    if (pairing_ == Pairing::kByName) {
      for (auto* posts : {&sends, &recvs}) std::ranges::sort(*posts, {}, signature);
    }
    if (pairing_ != Pairing::kInOrder &&
        !std::ranges::equal(sends, recvs, {}, signature, signature)) {
      SetAside(sends, recvs);
      SetAside(recvs, sends);
    }
    std::optional<MatchFault> fault;
    const size_t pairs = std::min(sends.size(), recvs.size());
    for (size_t k = 0; k < pairs; ++k) {
      matching_.partner[sends[k]] = recvs[k];
      matching_.partner[recvs[k]] = sends[k];
      if (fault) continue;
      fault = Agree(sends[k], recvs[k]) ? Misfit(std::array{sends[k], recvs[k]}, k)
                                        : Fault(kCrossed, sends[k], recvs[k], k);
    }
    if (const auto& longer = sends.size() > pairs ? sends : recvs;
        !fault && longer.size() > pairs) {
      fault = Fault(kUnmatched, longer[pairs], kNoItem, pairs);
    }
    if (fault) matching_.faults.push_back(*fault);
  }

  // Takes out the posts whose signature none of `others` has.
  void SetAside(std::vector<ItemId>& posts, const std::vector<ItemId>& others) {
    std::unordered_set<uint32_t> available;
    for (const ItemId id : others) available.insert(Signature(id));
    std::erase_if(posts, [&](ItemId id) {
      if (available.erase(Signature(id)) > 0) return false;
      matching_.faults.push_back(Fault(kUnmatched, id, kNoItem, 0));
      return true;
    });
  }

  std::optional<MatchFault> CheckCall(const std::vector<int>& members,
                                      const std::vector<ItemId>& call, size_t position) const {
    const ItemId first = *std::ranges::find_if(
        call, [&](ItemId id) { return id != kNoItem && Signature(id) != kAnySignature; });
    for (const ItemId id : call) {
      if (id != kNoItem && !Agree(first, id)) return Fault(kOtherCall, first, id, position);
    }
    if (const std::optional<MatchFault> fault = Misfit(call, position)) return fault;
    const auto absent = std::ranges::find(call, kNoItem);
    if (absent == call.end()) return std::nullopt;
    return MatchFault{kAbsent, first, kNoItem, members[absent - call.begin()], position};
  }

  void MatchCalls(const std::vector<int>& members, std::map<int, std::vector<ItemId>>& by_rank) {
    std::optional<MatchFault> fault;
    for (size_t k = 0;; ++k) {
      std::vector<ItemId> call;
      call.reserve(members.size());
      for (const int rank : members) {
        call.push_back(k < by_rank[rank].size() ? by_rank[rank][k] : kNoItem);
      }
      if (!fault && std::ranges::min(call) != kNoItem) fault = CheckCall(members, call, k);
      if (std::ranges::max(call) == kNoItem || (fault && pairing_ != Pairing::kInOrder)) break;
      matching_.collectives.push_back(std::move(call));
    }
    if (fault) matching_.faults.push_back(*fault);
  }

  const Program& program_;
  Pairing pairing_;
  Matching matching_;
};

void ReportUnmatched(const Program& program, const MatchFault& fault, Diagnostics& out) {
  const bool is_send = program.items[fault.item].kind == Item::Kind::kSend;
  const Code code = is_send ? Code::kUnmatchedSend : Code::kUnmatchedRecv;
  if (out.Flooded(code)) return;
  const int rank = program.RankOf(fault.item);
  const std::string_view missing = is_send ? "receive" : "send";
  out.Error(code, fmt::format("rank {} issues {}, but rank {} has no {} for it", rank,
                              program.Describe(fault.item), fault.other_rank, missing))
      .At(program.Locate(fault.item))
      .With({{"rank", rank}, {"peer", fault.other_rank}})
      .Help(fmt::format("add the {} on rank {}, or remove this operation", missing,
                        fault.other_rank));
}

void ReportCrossed(const Program& program, const MatchFault& fault, Diagnostics& out) {
  const int sender = program.RankOf(fault.item);
  out.Error(Code::kCrossedMessages,
            fmt::format("rank {} sends messages in another order than rank {} receives them",
                        sender, fault.other_rank))
      .At(program.Locate(fault.other))
      .At(program.Locate(fault.item))
      .Note(fmt::format("{} fills {}", program.Describe(fault.item), program.Describe(fault.other)))
      .Note("messages pair up by order alone, so tensors of one size are swapped without any error")
      .With({{"rank", sender}, {"peer", fault.other_rank}, {"message", fault.position}})
      .Help("list the sends and the receives between these ranks in the same order");
}

void ReportCall(const Program& program, const MatchFault& fault, Diagnostics& out) {
  const int rank = program.RankOf(fault.item);
  Diagnostic& error =
      out.Error(Code::kCollectiveMismatch,
                fmt::format("rank {} enters {}, but rank {} {}", rank, program.Describe(fault.item),
                            fault.other_rank,
                            fault.kind == kAbsent ? "never does"
                                                  : "enters " + program.Describe(fault.other)))
          .At(program.Locate(fault.item))
          .With({{"rank", rank}, {"other_rank", fault.other_rank}})
          .Help("give all members of a group the same collectives, in the same order");
  if (fault.kind != kAbsent) error.At(program.Locate(fault.other));
}

}  // namespace

Matching Match(const Program& program, Pairing pairing) { return Matcher(program, pairing).Run(); }

void ReportMatchFaults(const Program& program, const Matching& matching, Diagnostics& out) {
  for (const MatchFault& fault : matching.faults) {
    (fault.kind == kUnmatched ? ReportUnmatched
     : fault.kind == kCrossed ? ReportCrossed
                              : ReportCall)(program, fault, out);
  }
}

constexpr Explanation about::kUnmatchedSend = {
    "A send has no receive",
    "The sender blocks for ever, or its message is taken by a receive that was meant for another. "
    "The examples are schedules, with one row for each rank.",
    R"(0F0,0SEND_F0,0RECV_B0,0B0,0REDUCE_GRAD
1F0,1B0,1SEND_B0,1REDUCE_GRAD)",
    R"(0F0,0SEND_F0,0RECV_B0,0B0,0REDUCE_GRAD
1RECV_F0,1F0,1B0,1SEND_B0,1REDUCE_GRAD)"};

constexpr Explanation about::kUnmatchedRecv = {
    "A receive has no send",
    "The receiver blocks for ever, or takes a message that was meant for another receive. The "
    "examples are schedules, with one row for each rank.",
    R"(0F0,0SEND_F0,0RECV_B0,0B0,0REDUCE_GRAD
1RECV_F0,1F0,1B0,1REDUCE_GRAD)",
    R"(0F0,0SEND_F0,0RECV_B0,0B0,0REDUCE_GRAD
1RECV_F0,1F0,1B0,1SEND_B0,1REDUCE_GRAD)"};

constexpr Explanation about::kCrossedMessages = {
    "Two ranks list their messages in different orders",
    "NCCL has no tags: the k-th send from one rank to another fills the k-th receive. Crossed "
    "messages of one size swap their tensors, and training goes on with wrong gradients.",
    R"(0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1,0REDUCE_GRAD
1RECV_F1,1RECV_F0,1F0,1F1,1B0,1SEND_B0,1B1,1SEND_B1,1REDUCE_GRAD)",
    R"(0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1,0REDUCE_GRAD
1RECV_F0,1RECV_F1,1F0,1F1,1B0,1SEND_B0,1B1,1SEND_B1,1REDUCE_GRAD)"};

}  // namespace ppc
