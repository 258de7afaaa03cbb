// V-Half and V-Min: about a half and a third of 1F1B's memory, for a larger bubble than ZB-V's.
//
// Each repeats one microbatch's block of forwards and input gradients every six units of time, and
// weight gradients fill the free units. That leaves gaps at both ends of the step, which a rank can
// close by taking later actions early. Doing so can also upset the steady state, so the step is
// played out both ways in unit time, and the shorter is kept.
#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <utility>

#include "schedules/schedules.h"
#include "simulate/timing.h"

namespace ppc {
namespace {

constexpr int kPeriod = 6;
// The times in the block of a rank's two forwards, then of its two input gradients.
using Block = std::array<int, 4>;

class Player {
 public:
  Player(const Shape& shape, const std::function<Block(int rank)>& block_of, int peak, bool hurry)
      : shape_(shape), peak_(peak), hurry_(hurry), done_(4 * shape.ranks), ranks_(shape.ranks) {
    for (int rank = 0; rank < shape.ranks; ++rank) ranks_[rank].block = block_of(rank);
  }

  ActionLists Play() {
    ActionLists order(shape_.ranks);
    for (int64_t left = int64_t{6} * shape_.ranks * shape_.microbatches; left > 0; ++now_) {
      const std::vector<int> before = done_;
      for (int rank = 0; rank < shape_.ranks; ++rank) {
        const std::optional<Action> action = Choose(rank, before);
        if (action) order[rank].push_back(*action);
        left -= action ? 1 : 0;
      }
    }
    return order;
  }

 private:
  struct Rank {
    Block block{};
    std::deque<Action> owed;  // weight gradients
  };

  // A microbatch passes through 4 x ranks steps: down and up in forwards, then again in gradients.
  int StepOf(int rank, int part) const {
    return part * shape_.ranks + (part % 2 == 0 ? rank : shape_.ranks - 1 - rank);
  }
  int Due(int rank, int part, int microbatch) const {
    return ranks_[rank].block[part] + kPeriod * microbatch;
  }

  // The microbatches that would await their input gradient at `time`, were all that is due done.
  int LiveAt(int rank, int time) const {
    int live = 0;
    for (int part = 0; part < 4; ++part) {
      const int first = Due(rank, part, 0);
      const int due =
          time < first ? 0 : std::min(shape_.microbatches, (time - first) / kPeriod + 1);
      live += (part < 2 ? 1 : -1) * std::max(due, done_[StepOf(rank, part)]);
    }
    return live;
  }

  // A forward may jump the queue only if the forwards that it passes still fit.
  bool LeavesRoom(int rank, int part) const {
    const int own = Due(rank, part, done_[StepOf(rank, part)]);
    for (int passed = done_[StepOf(rank, 1 - part)];
         passed < shape_.microbatches && Due(rank, 1 - part, passed) < own; ++passed) {
      if (LiveAt(rank, Due(rank, 1 - part, passed)) >= peak_) return false;
    }
    return true;
  }

  std::optional<Action> Choose(int rank, const std::vector<int>& before) {
    std::deque<Action>& owed = ranks_[rank].owed;
    const int live = LiveAt(rank, -1);
    std::array<int, 4> parts = {0, 1, 2, 3};
    std::ranges::sort(parts, {},
                      [&](int part) { return Due(rank, part, done_[StepOf(rank, part)]); });
    for (const int part : parts) {
      const int step = StepOf(rank, part);
      if (done_[step] == (step == 0 ? shape_.microbatches : before[step - 1])) continue;
      if (!hurry_ && Due(rank, part, done_[step]) > now_) break;
      if (part < 2 && (live >= peak_ || !LeavesRoom(rank, part))) continue;
      if (part < 2 && live + std::ssize(owed) >= peak_) break;
      const int stage = part < 2 ? step : 4 * shape_.ranks - 1 - step;
      if (part >= 2) owed.push_back({ActionKind::kBackwardWeight, stage, done_[step]});
      return Action{part < 2 ? ActionKind::kForward : ActionKind::kBackwardInput, stage,
                    done_[step]++};
    }
    if (owed.empty()) return std::nullopt;
    const Action oldest = owed.front();
    owed.pop_front();
    return oldest;
  }

  Shape shape_;
  int peak_;    // the most forwards that a rank may hold
  bool hurry_;  // whether actions may run before they are due
  int now_ = 0;
  std::vector<int> done_;  // microbatches, by step
  std::vector<Rank> ranks_;
};

ActionLists PlayBest(const Shape& shape, const std::function<Block(int rank)>& block_of, int peak) {
  const Layout layout =
      AssignRanks(std::vector(size_t{2} * shape.ranks, 1), shape.ranks, Placement::kVee);
  const Pipeline unit = UnitPipeline(layout.ranks, shape.ranks, shape.microbatches);
  ActionLists on_time = Player(shape, block_of, peak, false).Play();
  ActionLists hurried = Player(shape, block_of, peak, true).Play();
  return std::move(Time(unit, hurried)->step_time < Time(unit, on_time)->step_time ? hurried
                                                                                   : on_time);
}

}  // namespace

ActionLists VHalf(const Shape& shape) {
  const int p = shape.ranks;
  const int shift = p % 2 == 0 ? 3 : 0;  // keeps the four parts of a rank in different units
  const auto block = [&](int r) {
    return Block{2 * r, 3 * p - 2 - r, 3 * p + shift + 2 * r - 1, 6 * p + shift - 2 - r};
  };
  return PlayBest(shape, block, 2 * ((p + 2) / 2));
}

ActionLists VMin(const Shape& shape) {
  const int p = shape.ranks;
  const int shift = p % 3 == 0 ? 2 : 0;
  const auto block = [&](int r) {
    return Block{r, 2 * p - 1 - r, 2 * p + shift + r, 4 * p + shift - 1 - r};
  };
  return PlayBest(shape, block, 2 * ((p + 4) / 3));
}

}  // namespace ppc
