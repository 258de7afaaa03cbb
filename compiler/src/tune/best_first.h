// Finds the fastest layouts that fit. Each is taken up in the order of a lower bound on its time,
// which is made sharper in steps, and only those that could still win are simulated.
#pragma once

#include <vector>

#include "tune/space.h"

namespace ppc::tune {

struct Timed {
  Candidate candidate;
  int64_t time = 0;
  int64_t peak_bytes = 0;
};

struct Outcome {
  std::vector<Timed> best;   // the fastest first, and one for each set of axes
  bool has_layouts = false;  // whether there are any, in memory or not
  int64_t simulated = 0;
};

Outcome SearchBestFirst(const Problem& problem, int count);
// The same result with no bounds, and with each candidate's own model.
Outcome SearchAll(const Problem& problem, int count);
// Whether the leanest layouts fit.
bool AnyFits(Problem problem);

}  // namespace ppc::tune
