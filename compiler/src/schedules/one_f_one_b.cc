// 1F1B: GPipe's step time, with at most one microbatch in flight for each rank still to come.
#include "schedules/alternating.h"

namespace ppc {

ActionLists OneForwardOneBackward(const Shape& shape) {
  return Alternate(shape, [&](int rank, int) { return Alternation{shape.ranks - 1 - rank}; });
}

}  // namespace ppc
