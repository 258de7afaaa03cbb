// What the compiler is asked, and what its search reports.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "ppc/schemas/action.h"

namespace ppc {

// Times are end to end, in nanoseconds.
struct SearchReport {
  int64_t step_time = 0;
  // No order of these stages, on this placement and within the memory limits, is faster.
  int64_t lower_bound = 0;
  bool proved_optimal = false;  // by reaching the bound, or by Z3
  int layouts_tried = 0;

  double Gap() const {
    return lower_bound == 0
               ? 0
               : static_cast<double>(step_time - lower_bound) / static_cast<double>(lower_bound);
  }
};

struct CompileOptions {
  // A compute order to use instead of the model's schedule. It also places the stages. It must
  // have passed VerifyComputeOrder.
  std::optional<ScheduleTable> schedule;
  std::string model_path;  // from the plan's folder, for diagnostics; empty: the file's name

  // For an AUTO schedule. The work grows in proportion to `effort`; no clock is involved.
  int effort = 1;
  bool exact = false;  // have Z3 find the optimum, for small problems
  // Called now and then with the share of the work done, and the best step time so far.
  std::function<void(double done, int64_t step_time)> progress;
};

}  // namespace ppc
