// Improves an order by sweeps that alternate between forward and reversed time.
//
// A sweep replays the step. Before each task it looks a few places ahead in the rank's list, and
// pulls a task forward if its inputs are there, memory allows it, and the longest path through that
// window gets shorter. The rest of that path is known from the sweep before, which ran the other
// way. Equal moves are taken on a coin flip, to cross plateaus. A sweep costs linear time.
#pragma once

#include "search/chain.h"

namespace ppc {

class Sweeper {
 public:
  Sweeper(const Chain& chain, const Limits& limits, TaskLists lists, uint64_t seed);

  // Returns the step time of the new order, which now and then is worse.
  int64_t Sweep();
  TaskLists lists() const;

 private:
  // The tasks as one direction of time sees them. Reversed, microbatches count from the last.
  struct View {
    struct Link {
      int task = -1;
      int64_t delay = 0;
    };
    struct Node {
      int rank = 0;
      int64_t duration = 0;
      int64_t change = 0;
      int64_t rise = 0;
      Link input;               // from another rank
      Link output;              // to another rank
      int local[2] = {-1, -1};  // inputs from this rank
    };
    std::vector<Node> nodes;
    std::vector<int64_t> ends;  // by task and microbatch, from the last sweep this way
  };
  class Pass;

  const Chain& chain_;
  const Limits& limits_;
  Random random_;
  View views_[2];
  bool reversed_ = false;  // whether lists_ stands in reversed time
  TaskLists lists_;
};

}  // namespace ppc
