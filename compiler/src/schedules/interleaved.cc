// Interleaved 1F1B and its zero-bubble form: several smaller stages on a rank shrink the bubble.
#include "schedules/alternating.h"

namespace ppc {

ActionLists Interleaved(const Shape& shape) {
  return Alternate(shape, [&](int rank, int group) {
    return Alternation{(shape.chunks - 1) * group + 2 * (shape.ranks - 1 - rank)};
  });
}

ActionLists InterleavedZeroBubble(const Shape& shape) {
  return Alternate(shape, [&](int rank, int group) {
    return Alternation{(shape.chunks - 1) * group + shape.ranks - 1 - rank, rank};
  });
}

}  // namespace ppc
