#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "core/program.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

// One direction between two ranks on one communicator: a FIFO queue.
struct ChannelKey {
  uint32_t communicator;
  bool batched;
  uint32_t source;
  uint32_t destination;
  auto operator<=>(const ChannelKey&) const = default;
};

struct Channel {
  std::vector<ItemId> sends;
  std::vector<ItemId> recvs;
};

class Matcher {
 public:
  Matcher(const Program& program, Diagnostics& out) : program_(program), out_(out) {
    matching_.partner.assign(program.items.size(), kNoItem);
  }

  Matching Run(Mapping mapping) {
    std::map<ChannelKey, Channel> channels;
    std::map<uint32_t, std::map<int, std::vector<ItemId>>> calls;  // by communicator and rank
    for (int rank = 0; rank < program_.rank_count(); ++rank) {
      const auto self = static_cast<uint32_t>(rank);
      for (ItemId id = program_.begin(rank); id < program_.end(rank); ++id) {
        const Item& item = program_.items[id];
        const bool apart = mapping == Mapping::kLazy && item.batched;
        if (item.kind == Item::Kind::kSend) {
          channels[{item.communicator, apart, self, item.target}].sends.push_back(id);
        }
        if (item.kind == Item::Kind::kRecv) {
          channels[{item.communicator, apart, item.target, self}].recvs.push_back(id);
        }
        if (item.kind == Item::Kind::kCollective) calls[item.communicator][rank].push_back(id);
      }
    }
    for (auto& [key, channel] : channels) MatchChannel(channel);
    for (auto& [communicator, by_rank] : calls) {
      MatchCalls(program_.communicators[communicator], by_rank);
    }
    return std::move(matching_);
  }

 private:
  uint32_t Label(ItemId id) const { return program_.items[id].label; }

  void MatchChannel(Channel& channel) {
    const auto label = [&](ItemId id) { return Label(id); };
    if (!std::ranges::equal(channel.sends, channel.recvs, {}, label, label)) {
      // One missing post shifts all later ones. Setting it aside leaves the faults of order.
      const std::vector<ItemId> sends = WithoutSurplus(channel.sends, channel.recvs);
      channel.recvs = WithoutSurplus(channel.recvs, channel.sends);
      channel.sends = sends;
      const auto [send, recv] =
          std::ranges::mismatch(channel.sends, channel.recvs, {}, label, label);
      if (send != channel.sends.end()) ReportCrossed(*send, *recv, send - channel.sends.begin());
    }
    for (size_t k = 0; k < channel.sends.size(); ++k) {
      matching_.partner[channel.sends[k]] = channel.recvs[k];
      matching_.partner[channel.recvs[k]] = channel.sends[k];
    }
  }

  // Reports and drops the posts for which the other end has no post of that label left.
  std::vector<ItemId> WithoutSurplus(const std::vector<ItemId>& posts,
                                     const std::vector<ItemId>& others) {
    std::unordered_map<uint32_t, int> available;
    for (const ItemId id : others) ++available[Label(id)];
    std::vector<ItemId> kept;
    for (const ItemId id : posts) {
      if (available[Label(id)]-- > 0) {
        kept.push_back(id);
      } else {
        ReportUnmatched(id);
      }
    }
    return kept;
  }

  void ReportUnmatched(ItemId id) {
    const Item& item = program_.items[id];
    const bool is_send = item.kind == Item::Kind::kSend;
    const Code code = is_send ? Code::kUnmatchedSend : Code::kUnmatchedRecv;
    if (out_.Flooded(code)) return;
    const std::string_view missing = is_send ? "receive" : "send";
    out_.Error(code, fmt::format("rank {} issues {}, but rank {} has no {} for it",
                                 program_.RankOf(id), program_.Describe(id), item.target, missing))
        .At(program_.Locate(id))
        .With({{"rank", program_.RankOf(id)}, {"peer", item.target}})
        .Help(fmt::format("add the {} on rank {}, or remove this operation", missing, item.target));
  }

  void ReportCrossed(ItemId send, ItemId recv, int64_t position) {
    const int sender = program_.RankOf(send);
    const int receiver = program_.RankOf(recv);
    out_.Error(Code::kCrossedMessages,
               fmt::format("rank {} sends messages in another order than rank {} receives them",
                           sender, receiver))
        .At(program_.Locate(recv))
        .At(program_.Locate(send))
        .Note(fmt::format("{} fills {}", program_.Describe(send), program_.Describe(recv)))
        .Note(
            "messages pair up by order alone, so tensors of one size are swapped without any error")
        .With({{"rank", sender}, {"peer", receiver}, {"message", position}})
        .Help("list the sends and the receives between these ranks in the same order");
  }

  // After the first disagreement nothing on the communicator can be trusted, so it stops there.
  void MatchCalls(const std::vector<int>& members, std::map<int, std::vector<ItemId>>& by_rank) {
    for (size_t k = 0;; ++k) {
      std::vector<ItemId> call;
      call.reserve(members.size());
      for (const int rank : members) {
        call.push_back(k < by_rank[rank].size() ? by_rank[rank][k] : kNoItem);
      }
      const ItemId first = std::ranges::min(call);
      if (first == kNoItem) return;
      const auto odd = std::ranges::find_if(
          call, [&](ItemId id) { return id == kNoItem || Label(id) != Label(first); });
      if (odd != call.end()) return ReportCall(first, members[odd - call.begin()], *odd);
      matching_.collectives.push_back(std::move(call));
    }
  }

  void ReportCall(ItemId id, int other_rank, ItemId other) {
    Diagnostic& error =
        out_.Error(
                Code::kCollectiveMismatch,
                fmt::format("rank {} enters {}, but rank {} {}", program_.RankOf(id),
                            program_.Describe(id), other_rank,
                            other == kNoItem ? "never does" : "enters " + program_.Describe(other)))
            .At(program_.Locate(id))
            .With({{"rank", program_.RankOf(id)}, {"other_rank", other_rank}})
            .Help("give all members of a group the same collectives, in the same order");
    if (other != kNoItem) error.At(program_.Locate(other));
  }

  const Program& program_;
  Diagnostics& out_;
  Matching matching_;
};

}  // namespace

int Program::RankOf(ItemId id) const {
  return static_cast<int>(std::ranges::upper_bound(rank_ends, id) - rank_ends.begin());
}

Matching Match(const Program& program, Mapping mapping, Diagnostics& out) {
  return Matcher(program, out).Run(mapping);
}

}  // namespace ppc
