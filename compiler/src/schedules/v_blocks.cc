// V-Half and V-Min: about a half and a third of 1F1B's memory, for a larger bubble than ZB-V's.
//
// Each repeats one microbatch's block of forwards and input gradients every six units of time. That
// leaves gaps at both ends of the step. So the block only gives each action its priority: the step
// is then played out in unit time, and a rank that would idle takes a later action early, or else
// a weight gradient.
#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <utility>

#include "schedules/schedules.h"

namespace ppc {
namespace {

constexpr int kPeriod = 6;
// The times in the block of a rank's two forwards, then of its two input gradients.
using Block = std::array<int, 4>;

class Player {
 public:
  Player(const Shape& shape, const std::function<Block(int rank)>& block_of, int peak)
      : shape_(shape), peak_(peak), done_(4 * shape.ranks), ranks_(shape.ranks) {
    for (int rank = 0; rank < shape.ranks; ++rank) ranks_[rank].block = block_of(rank);
  }

  ActionLists Play() {
    ActionLists order(shape_.ranks);
    for (bool moved = true; std::exchange(moved, false);) {
      const std::vector<int> before = done_;
      for (int rank = 0; rank < shape_.ranks; ++rank) {
        const std::optional<Action> action = Choose(rank, before);
        if (action) order[rank].push_back(*action);
        moved |= action.has_value();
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
    std::ranges::stable_sort(parts, {},
                             [&](int part) { return Due(rank, part, done_[StepOf(rank, part)]); });
    for (const int part : parts) {
      const int step = StepOf(rank, part);
      if (done_[step] == (step == 0 ? shape_.microbatches : before[step - 1])) continue;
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
  int peak_;               // the most forwards that a rank may hold
  std::vector<int> done_;  // microbatches, by step
  std::vector<Rank> ranks_;
};

}  // namespace

ActionLists VHalf(const Shape& shape) {
  const int p = shape.ranks;
  const int shift = p % 2 == 0 ? 3 : 0;  // keeps the four parts of a rank in different units
  const auto block = [&](int r) {
    return Block{2 * r, 3 * p - 2 - r, 3 * p + shift + 2 * r - 1, 6 * p + shift - 2 - r};
  };
  return Player(shape, block, 2 * ((p + 2) / 2)).Play();
}

ActionLists VMin(const Shape& shape) {
  const int p = shape.ranks;
  const int shift = p % 3 == 0 ? 2 : 0;
  const auto block = [&](int r) {
    return Block{r, 2 * p - 1 - r, 2 * p + shift + r, 4 * p + shift - 1 - r};
  };
  return Player(shape, block, 2 * ((p + 4) / 3)).Play();
}

}  // namespace ppc
