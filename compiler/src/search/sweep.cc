#include "search/sweep.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "search/agenda.h"

namespace ppc {

class Sweeper::Pass {
 public:
  explicit Pass(Sweeper& owner)
      : owner_(owner),
        nodes_(owner.views_[owner.reversed_].nodes),
        ends_(owner.views_[owner.reversed_].ends),
        tails_(owner.views_[!owner.reversed_].ends),
        microbatches_(owner.chain_.microbatches),
        done_(nodes_.size()),
        ranks_(owner.chain_.ranks),
        agenda_(owner.chain_.ranks) {}

  // Only brings the times up to date, so the ranks need not take turns by the clock.
  void Replay() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        for (; CanRun(rank); moved = true) Execute(rank);
      }
    }
    if (std::ranges::min(done_) < microbatches_) {
      throw std::logic_error("a sweep was given an order that deadlocks");
    }
  }

  int64_t Improve() {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) Announce(rank);
    while (!agenda_.empty()) {
      const int rank = agenda_.next();
      PullBest(rank);
      const int fed = Execute(rank).output.task;
      Announce(rank);
      if (fed >= 0 && agenda_.TimeOf(nodes_[fed].rank) == Agenda::kNever) {
        Announce(nodes_[fed].rank);
      }
    }
    return std::ranges::max(ranks_, {}, &Rank::free_at).free_at;
  }

 private:
  static constexpr int kReach = 6;

  struct Rank {
    size_t next = 0;
    int64_t free_at = 0;
    int64_t held = 0;
  };

  // One task of the window, with its links to other ranks.
  struct Entry {
    int task;
    int64_t ready;   // for an input that has not been replayed yet, as the last sweep had it
    int64_t onward;  // the longest path from its end through another rank
    int64_t tail;    // the longest path from its start
  };

  size_t Cell(int task, int microbatch) const {
    return static_cast<size_t>(task) * microbatches_ + microbatch;
  }
  int64_t Tail(int task, int microbatch) const {
    return tails_[Cell(task, microbatches_ - 1 - microbatch)];
  }

  int64_t ReadyTime(int task, int microbatch) const {
    const View::Link& input = nodes_[task].input;
    return input.task < 0 ? 0 : ends_[Cell(input.task, microbatch)] + input.delay;
  }

  bool HasInputs(int task) const {
    const View::Node& node = nodes_[task];
    const auto has = [&](int source) { return source < 0 || done_[source] > done_[task]; };
    return has(node.input.task) && has(node.local[0]) && has(node.local[1]);
  }

  bool CanRun(int index) const {
    const std::vector<int32_t>& list = owner_.lists_[index];
    return ranks_[index].next < list.size() && HasInputs(list[ranks_[index].next]);
  }

  void Announce(int index) {
    if (!CanRun(index)) {
      if (agenda_.TimeOf(index) != Agenda::kNever) agenda_.Set(index, Agenda::kNever);
      return;
    }
    const int task = owner_.lists_[index][ranks_[index].next];
    agenda_.Set(index, std::max(ranks_[index].free_at, ReadyTime(task, done_[task])));
  }

  const View::Node& Execute(int index) {
    Rank& rank = ranks_[index];
    const int task = owner_.lists_[index][rank.next++];
    const View::Node& node = nodes_[task];
    rank.free_at = std::max(rank.free_at, ReadyTime(task, done_[task])) + node.duration;
    rank.held += node.change;
    ends_[Cell(task, done_[task]++)] = rank.free_at;
    return node;
  }

  // Returns the window's length. It has one entry more than can move, for the path beyond.
  int ReadWindow(int index) {
    const std::vector<int32_t>& list = owner_.lists_[index];
    const int length =
        static_cast<int>(std::min<size_t>(kReach + 2, list.size() - ranks_[index].next));
    for (int i = 0; i < length; ++i) {
      const int task = list[ranks_[index].next + i];
      const int microbatch = done_[task]++;
      const View::Link& output = nodes_[task].output;
      window_[i] = {task, ReadyTime(task, microbatch),
                    output.task < 0 ? 0 : output.delay + Tail(output.task, microbatch),
                    Tail(task, microbatch)};
    }
    for (int i = 0; i < length; ++i) --done_[window_[i].task];
    return length;
  }

  // The longest path through the window's first `pulled` + 1 tasks, with the last of them first.
  int64_t PathIfPulled(int index, int pulled, int64_t beyond) const {
    int64_t time = ranks_[index].free_at;
    int64_t held = ranks_[index].held;
    int64_t longest = 0;
    for (int i = -1; i < pulled; ++i) {
      const Entry& entry = window_[i < 0 ? pulled : i];
      const View::Node& node = nodes_[entry.task];
      if (held + node.rise > owner_.limits_[index]) return INT64_MAX;
      held += node.change;
      time = std::max(time, entry.ready) + node.duration;
      longest = std::max(longest, time + entry.onward);
    }
    return std::max(longest, time + beyond);
  }

  void PullBest(int index) {
    const int length = ReadWindow(index);
    int best = 0;
    int64_t best_gain = 0;
    int64_t time = ranks_[index].free_at;
    int64_t longest = 0;
    for (int i = 0; i < std::min(length, kReach + 1); ++i) {
      const int task = window_[i].task;
      time = std::max(time, window_[i].ready) + nodes_[task].duration;
      longest = std::max(longest, time + window_[i].onward);
      if (i == 0 || !HasInputs(task) ||
          std::any_of(&window_[0], &window_[i],
                      [&](const Entry& each) { return each.task == task; })) {
        continue;
      }
      const int64_t beyond = i + 1 < length ? window_[i + 1].tail : 0;
      const int64_t pulled = PathIfPulled(index, i, beyond);
      const int64_t gain = pulled == INT64_MAX ? -1 : std::max(longest, time + beyond) - pulled;
      if (gain > best_gain || (gain == best_gain && owner_.random_.Flip())) {
        std::tie(best, best_gain) = std::pair(i, gain);
      }
    }
    const auto first = owner_.lists_[index].begin() + static_cast<ptrdiff_t>(ranks_[index].next);
    std::rotate(first, first + best, first + best + 1);
  }

  Sweeper& owner_;
  const std::vector<View::Node>& nodes_;
  std::vector<int64_t>& ends_;
  const std::vector<int64_t>& tails_;
  int microbatches_;
  std::vector<int> done_;
  std::vector<Rank> ranks_;
  Agenda agenda_;
  std::array<Entry, kReach + 2> window_{};
};

Sweeper::Sweeper(const Chain& chain, const Limits& limits, TaskLists lists, uint64_t seed)
    : chain_(chain), limits_(limits), random_(seed), lists_(std::move(lists)) {
  for (const Task& task : chain.tasks) {
    views_[0].nodes.push_back({task.rank, task.duration, task.change, task.rise});
    views_[1].nodes.push_back({task.rank, task.duration, -task.change, task.rise - task.change});
  }
  const auto connect = [](View& view, int from, int to, int64_t delay) {
    View::Node& target = view.nodes[to];
    if (view.nodes[from].rank == target.rank) {
      target.local[target.local[0] < 0 ? 0 : 1] = from;
    } else {
      target.input = {from, delay};
      view.nodes[from].output = {to, delay};
    }
  };
  for (int task = 1; task < std::ssize(chain.tasks); ++task) {
    const int source =
        task < chain.length() ? task - 1 : chain.InputGradient(chain.tasks[task].action.stage);
    connect(views_[0], source, task, chain.tasks[task].delay);
    connect(views_[1], task, source, chain.tasks[task].delay);
  }
  for (View& view : views_) view.ends.resize(chain.operations());
  Pass(*this).Replay();
}

int64_t Sweeper::Sweep() {
  for (std::vector<int32_t>& list : lists_) std::ranges::reverse(list);
  reversed_ = !reversed_;
  Pass(*this).Replay();
  return Pass(*this).Improve();
}

TaskLists Sweeper::lists() const {
  TaskLists lists = lists_;
  for (std::vector<int32_t>& list : lists) {
    if (reversed_) std::ranges::reverse(list);
  }
  return lists;
}

}  // namespace ppc
