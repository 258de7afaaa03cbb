#include "simulate/issue_order.h"

#include <algorithm>

#include "simulate/shard_moves.h"

namespace ppc {
namespace {

struct Incoming {
  Timing::Slot key;
  Action receive;
};

std::vector<std::vector<Incoming>> CollectReceives(const Pipeline& pipeline,
                                                   const ActionLists& order, const Timing& timing) {
  std::vector<std::vector<Incoming>> incoming(order.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    for (size_t i = 0; i < order[rank].size(); ++i) {
      const std::optional<Action> send = pipeline.SendAfter(order[rank][i]);
      if (!send) continue;
      const Action receive{
          send->carries_gradient() ? ActionKind::kRecvGradient : ActionKind::kRecvActivation,
          send->other_stage(), send->microbatch};
      incoming[pipeline.stages[receive.stage].rank].push_back({timing.slots[rank][i], receive});
    }
  }
  for (std::vector<Incoming>& list : incoming) std::ranges::stable_sort(list, {}, &Incoming::key);
  return incoming;
}

// The sends that have not been waited for. A wait frees the tensors, but stalls the rank if it
// comes too soon: so it comes once the message should have arrived, with a compute in between.
class OpenSends {
 public:
  void Add(const Action& send, size_t producer, int64_t arrival) {
    open_.push_back({send, producer, arrival});
  }

  void WaitBefore(size_t compute, int64_t start, std::vector<Issued>& list) {
    std::erase_if(open_, [&](const Open& each) {
      const bool due = compute > each.producer + 1 && each.arrival <= start;
      if (due) list.push_back({each.send, true});
      return due;
    });
    // Very slow links would otherwise make this list, and the scan of it, grow with the step.
    constexpr size_t kMostOpen = 64;
    if (open_.size() < kMostOpen) return;
    list.push_back({open_.front().send, true});
    open_.erase(open_.begin());
  }

  void WaitForAll(std::vector<Issued>& list) const {
    for (const Open& each : open_) list.push_back({each.send, true});
  }

 private:
  struct Open {
    Action send;
    size_t producer;
    int64_t arrival;
  };
  std::vector<Open> open_;
};

}  // namespace

std::vector<std::vector<Issued>> OrderIssue(const Pipeline& pipeline, const ActionLists& order,
                                            Phase phase) {
  const std::optional<Timing> timed = Time(pipeline, order, phase);
  if (!timed) throw std::logic_error("the compute order deadlocks");
  const Timing& timing = *timed;
  const std::vector<std::vector<Incoming>> incoming = CollectReceives(pipeline, order, timing);
  std::vector<int> gradients_left(pipeline.stage_count(), pipeline.microbatches);
  std::vector<std::vector<Issued>> lists(order.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    std::vector<Issued>& list = lists[rank];
    list.reserve(order[rank].size() + 3 * incoming[rank].size() + 16);
    auto next = incoming[rank].begin();
    OpenSends sends;
    for (size_t i = 0; i < order[rank].size(); ++i) {
      const Action& compute = order[rank][i];
      const Timing::Slot key = timing.slots[rank][i];
      for (; next != incoming[rank].end() && next->key < key; ++next) {
        list.push_back({next->receive});
      }
      sends.WaitBefore(i, key.end - pipeline.Duration(compute), list);
      list.push_back({compute});
      if (const std::optional<Action> send = pipeline.SendAfter(compute)) {
        list.push_back({*send});
        sends.Add(*send, i, key.end + pipeline.Delay(*send));
      }
      const bool ends_gradient =
          compute.kind == ActionKind::kBackward || compute.kind == ActionKind::kBackwardWeight;
      if (ends_gradient && --gradients_left[compute.stage] == 0) {
        list.push_back({{ActionKind::kReduceGradients, compute.stage, 0}});
      }
    }
    sends.WaitForAll(list);
    if (pipeline.zero > 0) list = WithShardMoves(pipeline, list);
  }
  return lists;
}

}  // namespace ppc
