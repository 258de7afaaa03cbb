// Searches for the fastest compute order of one layout that fits in memory.
#pragma once

#include <functional>
#include <optional>

#include "search/greedy.h"
#include "simulate/memory.h"

namespace ppc {

// What a job's memory limits leave for each rank's activations, before any message buffers.
Limits ActivationLimits(const Job& job, const Pipeline& pipeline);
bool Fits(const Job& job, const std::vector<RankMemory>& memory);

// One microbatch at a time: the least memory that a layout can do with.
ActionLists SerialOrder(const Pipeline& pipeline);

class OrderSearch {
 public:
  // Called after each trial, with the operations that it visited.
  using Spend = std::function<void(int64_t work)>;

  OrderSearch(Boundaries& boundaries, Layout layout, Placement placement, Spend spend);

  // Keeps the order if it fits and is the fastest so far. Returns its step time.
  int64_t Offer(const ActionLists& order);
  void TryNamedSchedules();
  // Each does about this much work, or less once it has met the lower bound.
  void TryGreedy(int64_t work, int most_runs);
  void Polish(int64_t work, int most_sweeps);

  const Layout& layout() const { return layout_; }
  Placement placement() const { return placement_; }
  const Pipeline& pipeline() const { return pipeline_; }
  const Chain& chain() const { return chain_; }
  int64_t lower_bound() const { return lower_bound_; }
  bool found() const { return !best_.empty(); }
  int64_t step_time() const { return step_time_; }  // INT64_MAX until an order is found
  const ActionLists& order() const { return best_; }

 private:
  bool Optimal() const { return step_time_ <= lower_bound_; }
  bool WithinLimits(const TaskLists& lists) const;
  bool Accept(const ActionLists& order, int64_t step_time, bool learn);
  void Remember(Candidate candidate);
  // Returns the best order that the sweeps met.
  Candidate SweepFrom(Candidate start, int64_t sweeps);

  const Job& job_;
  Layout layout_;
  Placement placement_;
  Spend spend_;
  Pipeline pipeline_;
  Chain chain_;
  // Buffers depend on the order, so these tighten whenever an order turns out not to fit.
  Limits limits_;
  int64_t lower_bound_;
  Random random_{1};
  Habits habits_;
  int64_t habits_time_ = INT64_MAX;
  std::vector<Candidate> starts_;  // the best few, fastest first
  ActionLists best_;
  int64_t step_time_ = INT64_MAX;
};

}  // namespace ppc
