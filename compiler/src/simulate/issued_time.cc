#include "simulate/issued_time.h"

#include <algorithm>
#include <numeric>

namespace ppc {
namespace {

// Lists that pass STRICT can be played one transfer at a time, with both ends at their heads.
class Player {
 public:
  Player(const Pipeline& pipeline, const std::vector<std::vector<Issued>>& lists)
      : pipeline_(pipeline),
        lists_(lists),
        ranks_(lists.size()),
        runnable_(lists.size()),
        arrivals_(size_t{2} * pipeline.stage_count() * pipeline.microbatches) {
    std::iota(runnable_.begin(), runnable_.end(), 0);
  }

  int64_t Run() {
    while (!runnable_.empty()) {
      const int rank = runnable_.back();
      runnable_.pop_back();
      while (Head(rank) != nullptr && Play(rank)) ++ranks_[rank].next;
    }
    int64_t time = 0;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (Head(rank) != nullptr) return 0;
      time = std::max(time, ranks_[rank].compute_free);
    }
    return time;
  }

 private:
  struct Rank {
    size_t next = 0;
    int64_t compute_free = 0;
    int64_t stream_free = 0;
  };

  const Issued* Head(int rank) const {
    return ranks_[rank].next < lists_[rank].size() ? &lists_[rank][ranks_[rank].next] : nullptr;
  }

  // Of the message that feeds this stage; 0 if none does.
  int64_t& Arrival(bool gradient, int stage, int microbatch) {
    return arrivals_[2 * (static_cast<size_t>(stage) * pipeline_.microbatches + microbatch) +
                     (gradient ? 1 : 0)];
  }

  // Returns false if the rank must wait for its peer.
  bool Play(int index) {
    Rank& rank = ranks_[index];
    const auto& [action, is_wait, move] = *Head(index);
    if (move != ShardMove::kNone) return true;
    if (is_wait) {
      rank.compute_free =
          std::max(rank.compute_free,
                   Arrival(action.carries_gradient(), action.other_stage(), action.microbatch));
    } else if (action.is_compute()) {
      const int64_t input =
          Arrival(action.kind != ActionKind::kForward, action.stage, action.microbatch);
      rank.compute_free = std::max(rank.compute_free, input) + pipeline_.Duration(action);
    } else if (action.is_message()) {
      return Transfer(rank, action);
    }
    return true;
  }

  bool Transfer(Rank& rank, const Action& message) {
    const int peer_index = pipeline_.stages[message.other_stage()].rank;
    const Issued* other = Head(peer_index);
    if (other == nullptr || other->is_wait || !other->action.is_message() ||
        other->action.is_send() == message.is_send() ||
        other->action.other_stage() != message.stage ||
        other->action.stage != message.other_stage()) {
      return false;
    }
    Rank& peer = ranks_[peer_index];
    const Action& send = message.is_send() ? message : other->action;
    const int64_t start =
        std::max({rank.compute_free, rank.stream_free, peer.compute_free, peer.stream_free});
    rank.stream_free = peer.stream_free = Arrival(send.carries_gradient(), send.other_stage(),
                                                  send.microbatch) = start + pipeline_.Delay(send);
    ++peer.next;
    runnable_.push_back(peer_index);
    return true;
  }

  const Pipeline& pipeline_;
  const std::vector<std::vector<Issued>>& lists_;
  std::vector<Rank> ranks_;
  std::vector<int> runnable_;
  std::vector<int64_t> arrivals_;
};

}  // namespace

int64_t IssuedTime(const Pipeline& pipeline, const std::vector<std::vector<Issued>>& lists) {
  return Player(pipeline, lists).Run();
}

}  // namespace ppc
