// GPipe, and with several stages on a rank, looped BFS: all forwards, then all backwards.
#include "schedules/schedules.h"

namespace ppc {

ActionLists BreadthFirst(const Shape& shape) {
  ActionLists order(shape.ranks);
  const int stages = shape.ranks * shape.chunks;
  for (int stage = 0; stage < stages; ++stage) {
    for (int microbatch = 0; microbatch < shape.microbatches; ++microbatch) {
      order[stage % shape.ranks].push_back({ActionKind::kForward, stage, microbatch});
    }
  }
  for (int stage = stages - 1; stage >= 0; --stage) {
    for (int microbatch = 0; microbatch < shape.microbatches; ++microbatch) {
      order[stage % shape.ranks].push_back({ActionKind::kBackward, stage, microbatch});
    }
  }
  return order;
}

}  // namespace ppc
