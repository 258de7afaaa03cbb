// Makes up the rows and symbols of a rehearsal. All ranks pick the same, without talking.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ppc/schemas/job.h"

namespace ppc {

// The values meet the model's assumptions. The first microbatch of step 1 takes the largest, and
// the others go through every row count that the dataset can produce.
class ValuePicker {
 public:
  using Values = std::map<std::string, int64_t>;

  // Throws ppc::Error if it finds none.
  ValuePicker(const Job& job, Phase phase, int64_t step);

  // The BY_STEP and BY_RANK symbols.
  Values OnRank(int64_t rank) const;
  // `b` and the BY_MICROBATCH symbols.
  Values InMicrobatch(int64_t replica, int64_t microbatch) const;

 private:
  std::vector<Expr> LayerConditions() const;
  std::vector<Expr> CollectiveConditions() const;

  const Job& job_;
  std::vector<Interval> rows_;
  bool rows_are_shared_;  // by all replicas, whose layers talk to each other
  int64_t step_;
  Box point_;  // a solution for the step and one full microbatch; `n@3` is `n` on rank 3
};

}  // namespace ppc
