#include "search/exact.h"

#include <z3++.h>

#include <algorithm>
#include <numeric>

namespace ppc {
namespace {

class Encoding {
 public:
  Encoding(const Chain& chain, const Limits& limits, uint32_t work)
      : chain_(chain),
        solver_(context_, z3::solver::simple()),
        starts_(context_),
        finish_(context_.int_const("finish")),
        on_rank_(chain.ranks) {
    solver_.set("rlimit", work);
    for (const Task& task : chain.tasks) {
      unit_ = std::gcd(unit_, std::gcd(task.duration, task.delay));
    }
    unit_ = std::max<int64_t>(unit_, 1);
    for (int operation = 0; operation < chain.operations(); ++operation) {
      starts_.push_back(context_.constant(context_.int_symbol(operation), context_.int_sort()));
      on_rank_[TaskOf(operation).rank].push_back(operation);
    }
    for (int operation = 0; operation < chain.operations(); ++operation) AddDependencies(operation);
    for (int rank = 0; rank < chain.ranks; ++rank) AddRank(on_rank_[rank], limits[rank]);
  }

  z3::check_result Beat(int64_t step_time) {
    if (step_time != INT64_MAX) solver_.add(finish_ < Ticks(step_time + unit_ - 1));
    return solver_.check();
  }

  TaskLists ReadOrder() const {
    const z3::model model = solver_.get_model();
    TaskLists lists = on_rank_;
    for (std::vector<int32_t>& list : lists) {
      std::ranges::sort(
          list, [&](int x, int y) { return model.eval(starts_[x] < starts_[y], true).is_true(); });
      for (int32_t& operation : list) operation /= chain_.microbatches;
    }
    return lists;
  }

 private:
  const Task& TaskOf(int operation) const { return chain_.tasks[operation / chain_.microbatches]; }

  // Each operation takes one tick extra, so that even free ones have an order. A unit of time is
  // more ticks than there are operations, so that changes no comparison of step times.
  z3::expr Ticks(int64_t time) {
    return (context_.int_val(time / unit_) * context_.int_val(chain_.operations() + 1)).simplify();
  }
  z3::expr End(int operation) { return starts_[operation] + Ticks(TaskOf(operation).duration) + 1; }

  void AddDependencies(int operation) {
    const int task = operation / chain_.microbatches;
    const int microbatch = operation % chain_.microbatches;
    solver_.add(starts_[operation] >= 0 && End(operation) <= finish_);
    if (microbatch > 0) solver_.add(End(operation - 1) <= starts_[operation]);
    if (task == 0) return;
    const int source =
        task < chain_.length() ? task - 1 : chain_.InputGradient(TaskOf(operation).action.stage);
    solver_.add(End(source * chain_.microbatches + microbatch) + Ticks(TaskOf(operation).delay) <=
                starts_[operation]);
  }

  void AddRank(const std::vector<int32_t>& operations, int64_t limit) {
    for (const int operation : operations) {
      z3::expr held = context_.int_val(TaskOf(operation).rise);
      for (const int other : operations) {
        if (other == operation) continue;
        const z3::expr earlier = End(other) <= starts_[operation];
        if (other < operation) solver_.add(earlier || End(operation) <= starts_[other]);
        held = held + z3::ite(earlier, context_.int_val(TaskOf(other).change), context_.int_val(0));
      }
      if (limit < kNoLimit && TaskOf(operation).rise > 0) {
        solver_.add(held <= context_.int_val(limit));
      }
    }
  }

  const Chain& chain_;
  z3::context context_;
  z3::solver solver_;
  z3::expr_vector starts_;  // by task, then microbatch
  z3::expr finish_;
  TaskLists on_rank_;  // operations
  int64_t unit_ = 0;
};

}  // namespace

bool SolveExactly(const Chain& chain, const Limits& limits, int64_t to_beat, uint32_t work,
                  const std::function<int64_t(const TaskLists&)>& improved) {
  try {
    Encoding encoding(chain, limits, work);
    z3::check_result result = encoding.Beat(to_beat);
    while (result == z3::sat) result = encoding.Beat(improved(encoding.ReadOrder()));
    return result == z3::unsat;
  } catch (const z3::exception&) {
    return false;  // Z3 throws when the limit strikes outside a check.
  }
}

}  // namespace ppc
