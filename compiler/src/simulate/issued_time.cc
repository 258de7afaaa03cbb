#include "simulate/issued_time.h"

#include <algorithm>
#include <numeric>

namespace ppc {
namespace {

using Kind = Simulation::Chore::Kind;

Overhead OverheadOfRank(const Pipeline& pipeline, int rank) {
  Overhead total;
  for (const PipelineStage& stage : pipeline.stages) {
    if (stage.rank == rank) total.Add(stage.overhead, 1);
  }
  return total;
}

int64_t ExposedUpdate(const Overhead& overhead) {
  return std::max<int64_t>(0, overhead.update - overhead.update_cover);
}

// Lists that pass STRICT can be played one transfer at a time, with both ends at their heads.
class Player {
 public:
  Player(const Pipeline& pipeline, const std::vector<std::vector<Issued>>& lists,
         std::vector<Simulation::Rank>* log)
      : pipeline_(pipeline),
        lists_(lists),
        log_(log),
        ranks_(lists.size()),
        runnable_(lists.size()),
        arrivals_(size_t{2} * pipeline.stage_count() * pipeline.microbatches) {
    std::iota(runnable_.begin(), runnable_.end(), 0);
  }

  IssuedStep Run() {
    while (!runnable_.empty()) {
      const int rank = runnable_.back();
      runnable_.pop_back();
      while (Head(rank) != nullptr && Play(rank)) ++ranks_[rank].next;
    }
    for (int rank = 0; rank < pipeline_.ranks; ++rank) {
      if (Head(rank) != nullptr) return {};
    }
    return Close();
  }

 private:
  struct Rank {
    size_t next = 0;
    int64_t compute_free = 0;
    int64_t stream_free = 0;
    int64_t shards_free = 0;
    int64_t reductions_free = 0;
    int64_t stalled = 0;  // by gathers and scatters
    // What accompanies the next compute.
    bool gathers = false;
    bool scatters = false;
  };

  const Issued* Head(int rank) const {
    return ranks_[rank].next < lists_[rank].size() ? &lists_[rank][ranks_[rank].next] : nullptr;
  }

  // Of the message that feeds this stage; 0 if none does.
  int64_t& Arrival(bool gradient, int stage, int microbatch) {
    return arrivals_[2 * (static_cast<size_t>(stage) * pipeline_.microbatches + microbatch) +
                     (gradient ? 1 : 0)];
  }

  // Returns its end.
  int64_t Chore(int rank, Kind kind, int stage, int64_t start, int64_t time) {
    if (log_ != nullptr && time > 0)
      (*log_)[rank].chores.push_back({kind, stage, start, start + time});
    return start + time;
  }

  // Returns false if the rank must wait for its peer.
  bool Play(int index) {
    Rank& rank = ranks_[index];
    const auto& [action, is_wait, move] = *Head(index);
    if (move == ShardMove::kScatter && is_wait) {
      rank.stalled += std::max<int64_t>(0, rank.shards_free - rank.compute_free);
      rank.compute_free = std::max(rank.compute_free, rank.shards_free);
    } else if (move != ShardMove::kNone) {
      if (!is_wait && move != ShardMove::kRelease)
        (move == ShardMove::kScatter ? rank.scatters : rank.gathers) = true;
    } else if (is_wait) {
      rank.compute_free =
          std::max(rank.compute_free,
                   Arrival(action.carries_gradient(), action.other_stage(), action.microbatch));
    } else if (action.is_compute()) {
      Compute(index, action);
    } else if (action.is_message()) {
      return Transfer(index, action);
    } else {
      const Overhead& overhead = pipeline_.stages[action.stage].overhead;
      const int64_t start =
          std::max(rank.reductions_free,
                   rank.compute_free - std::min(overhead.reduction_cover, overhead.reduction));
      rank.reductions_free =
          Chore(index, Kind::kReduction, action.stage, start, overhead.reduction);
    }
    return true;
  }

  // Shards move one layer at a time. So only the first layer's gather has no compute beside it, and
  // only the last layer's scatter outlasts the compute.
  void Compute(int index, const Action& action) {
    Rank& rank = ranks_[index];
    const PipelineStage& stage = pipeline_.stages[action.stage];
    const int64_t ready = std::max(rank.compute_free, Arrival(action.kind != ActionKind::kForward,
                                                              action.stage, action.microbatch));
    const int64_t duration = pipeline_.Duration(action);
    int64_t start = ready;
    int64_t end = ready + duration;
    const int64_t gather = std::exchange(rank.gathers, false) ? stage.overhead.gather : 0;
    const int64_t scatter = std::exchange(rank.scatters, false) ? stage.overhead.scatter : 0;
    if (gather + scatter > 0) {
      const int64_t begun = std::max(rank.compute_free, rank.shards_free);
      const int64_t gathered = Chore(index, Kind::kGather, action.stage, begun, gather);
      const int64_t tail = scatter / stage.layers;
      if (gather > 0) start = std::max(ready, begun + gather / stage.layers);
      end = std::max({start + duration, gather > 0 ? gathered + duration / stage.layers : 0,
                      std::max(gathered, start) + scatter - tail});
      rank.shards_free = Chore(index, Kind::kScatter, action.stage, end + tail - scatter, scatter);
      rank.stalled += end - ready - duration;
    }
    rank.compute_free = end;
    if (log_ != nullptr) (*log_)[index].compute.push_back({action, start, end});
  }

  bool Transfer(int index, const Action& message) {
    const int peer_index = pipeline_.stages[message.other_stage()].rank;
    const Issued* other = Head(peer_index);
    if (other == nullptr || other->is_wait || !other->action.is_message() ||
        other->action.is_send() == message.is_send() ||
        other->action.other_stage() != message.stage ||
        other->action.stage != message.other_stage()) {
      return false;
    }
    Rank& rank = ranks_[index];
    Rank& peer = ranks_[peer_index];
    const Action& send = message.is_send() ? message : other->action;
    const int64_t start =
        std::max({rank.compute_free, rank.stream_free, peer.compute_free, peer.stream_free});
    rank.stream_free = peer.stream_free = Arrival(send.carries_gradient(), send.other_stage(),
                                                  send.microbatch) = start + pipeline_.Delay(send);
    if (log_ != nullptr)
      (*log_)[message.is_send() ? index : peer_index].sends.push_back(
          {send, start, rank.stream_free});
    ++peer.next;
    runnable_.push_back(peer_index);
    return true;
  }

  IssuedStep Close() {
    std::vector<Overhead> overheads;
    std::vector<int64_t> ends;
    int64_t computed = 0;
    for (int index = 0; index < pipeline_.ranks; ++index) {
      const Rank& rank = ranks_[index];
      computed = std::max(computed, rank.compute_free);
      ends.push_back(Chore(index, Kind::kReduction, -1,
                           std::max(rank.compute_free, rank.reductions_free),
                           overheads.emplace_back(OverheadOfRank(pipeline_, index)).closing));
    }
    for (const TieSum& tie : pipeline_.ties) {
      int64_t start = 0;
      for (const int rank : tie.ranks) start = std::max(start, ends[rank]);
      for (const int rank : tie.ranks) ends[rank] = Chore(rank, Kind::kTie, -1, start, tie.time);
    }
    const int64_t reduced = std::ranges::max(ends);
    IssuedStep step;
    for (int rank = 0; rank < pipeline_.ranks; ++rank) {
      int64_t now = Chore(rank, Kind::kTrainer, -1, reduced, pipeline_.trainer_time);
      now = Chore(rank, Kind::kOptimizer, -1, now, overheads[rank].optimizer);
      now = Chore(rank, Kind::kGather, -1, now, ExposedUpdate(overheads[rank]));
      step.time = std::max(step.time, now);
    }
    const std::vector<int64_t> busy = pipeline_.BusyTimes();
    const auto busiest = std::ranges::max_element(busy) - busy.begin();
    step.shares = Share(overheads[busiest], busy[busiest]);
    step.shares.bubble = computed - busy[busiest] - ranks_[busiest].stalled;
    step.shares.data += step.time - computed - step.shares.optimizer + ranks_[busiest].stalled;
    return step;
  }

  Simulation::Shares Share(const Overhead& overhead, int64_t busy) const {
    Simulation::Shares shares{.recomputation = overhead.recomputation * pipeline_.microbatches,
                              .optimizer = overhead.optimizer};
    for (const auto& by_group : overhead.waits) {
      for (int index = 0; index < std::ssize(by_group); ++index) {
        const auto group = static_cast<Group>(index);
        (group == Group::kTensor    ? shares.tensor
         : group == Group::kContext ? shares.context
         : group == Group::kExpert  ? shares.expert
                                    : shares.data) += by_group[index] * pipeline_.microbatches;
      }
    }
    shares.compute =
        busy - shares.recomputation - shares.tensor - shares.context - shares.expert - shares.data;
    return shares;
  }

  const Pipeline& pipeline_;
  const std::vector<std::vector<Issued>>& lists_;
  std::vector<Simulation::Rank>* log_;
  std::vector<Rank> ranks_;
  std::vector<int> runnable_;
  std::vector<int64_t> arrivals_;
};

}  // namespace

IssuedStep PlayStep(const Pipeline& pipeline, const std::vector<std::vector<Issued>>& lists,
                    std::vector<Simulation::Rank>* ranks) {
  return Player(pipeline, lists, ranks).Run();
}

int64_t UpdateTime(const Pipeline& pipeline, int rank) {
  const Overhead overhead = OverheadOfRank(pipeline, rank);
  return overhead.optimizer + ExposedUpdate(overhead);
}

}  // namespace ppc
