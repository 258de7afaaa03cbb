// An event-driven list scheduler. Its habits are parameters, which the search varies.
#pragma once

#include <optional>

#include "search/chain.h"

namespace ppc {

struct Habits {
  enum Preference { kForwardFirst, kBackwardFirst, kAlternate, kOldestFirst };

  Preference preference = kAlternate;
  bool deepest_gradient_first = false;
  // These are in thousandths.
  int patience = 0;    // how long to wait for a preferred task, as a share of the other's duration
  int gap = 1000;      // the shortest gap that a weight gradient fills, as a share of its duration
  int in_flight = 0;   // a stage's cap on microbatches, as a share of what memory allows; 0: none
  int slack = 0;       // added to each cap, as a share of a microbatch
  int stretch = 1000;  // for kOldestFirst: how much a task's place in the chain counts

  static Habits Draw(Random& random);
  // Differs in one habit.
  Habits Vary(Random& random) const;
};

// Nothing if the limits leave no room for one microbatch.
std::optional<Candidate> RunGreedy(const Chain& chain, const Limits& limits, const Habits& habits);

}  // namespace ppc
