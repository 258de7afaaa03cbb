// The one form that plans, imported schedules and traces are lowered to, so that a single set of
// rules decides how their communication pairs up and whether it can deadlock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ppc/schemas/diagnostic.h"

namespace ppc {

using ItemId = uint32_t;
inline constexpr ItemId kNoItem = UINT32_MAX;

inline constexpr uint32_t kAnySignature = UINT32_MAX;

struct Item {
  // Sends, receives and collectives are *posts*.
  enum class Kind : uint8_t { kCompute, kSend, kRecv, kCollective, kWait };

  Kind kind = Kind::kCompute;
  bool joins_previous = false;  // a post in the same group as the item before it
  bool batched = false;         // posted through batch_isend_irecv, even if alone
  uint32_t communicator = 0;    // of a post
  // The peer rank of a send or receive; the post that a wait ends.
  uint32_t target = 0;
  // Numbers what the rank takes a post to be. Posts that meet must agree on it.
  uint32_t signature = 0;
  uint32_t source = 0;  // its index in the rank's list in the input

  bool is_post() const { return kind != Kind::kCompute && kind != Kind::kWait; }
};

struct Program {
  std::string name;         // such as "train"; empty where the input has only one program
  bool only_nccl = false;   // Then how it would fare on Gloo is beside the point.
  std::vector<Item> items;  // rank after rank, each in the order issued
  std::vector<ItemId> rank_ends;
  std::vector<std::vector<int>> communicators;  // the member ranks of each

  // An item in words, such as "the gradient send of stage 1, microbatch 0", and its place.
  std::function<std::string(int rank, const Item&)> describe;
  std::function<Location(int rank, const Item&)> locate;
  // Where posts have tensors: a sender and a receiver among `meeting` whose tensors do not fit. A
  // meeting is a send and its receive, or each member's post of a collective, or else kNoItem.
  std::function<std::optional<std::pair<ItemId, ItemId>>(std::span<const ItemId> meeting)> misfit;

  ItemId Add(const Item& item) {
    items.push_back(item);
    return static_cast<ItemId>(items.size() - 1);
  }
  void EndRank() { rank_ends.push_back(static_cast<ItemId>(items.size())); }

  int rank_count() const { return static_cast<int>(rank_ends.size()); }
  ItemId begin(int rank) const { return rank == 0 ? 0 : rank_ends[rank - 1]; }
  ItemId end(int rank) const { return rank_ends[rank]; }
  int RankOf(ItemId id) const {
    return static_cast<int>(std::ranges::upper_bound(rank_ends, id) - rank_ends.begin());
  }
  std::string Describe(ItemId id) const { return describe(RankOf(id), items[id]); }
  Location Locate(ItemId id) const { return locate(RankOf(id), items[id]); }
};

}  // namespace ppc
