// ZB-H1 and ZB-H2: 1F1B with the weight gradients put off, so that they fill its final bubble.
// H2 also fills the first bubble with forwards, for twice the memory.
#include "schedules/alternating.h"

namespace ppc {

ActionLists ZeroBubbleH1(const Shape& shape) {
  return Alternate(shape, [&](int rank, int) { return Alternation{shape.ranks - 1 - rank, rank}; });
}

ActionLists ZeroBubbleH2(const Shape& shape) {
  return Alternate(
      shape, [&](int rank, int) { return Alternation{2 * (shape.ranks - 1 - rank), 2 * rank}; });
}

}  // namespace ppc
