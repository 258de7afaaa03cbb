#include "schedules/alternating.h"

#include <algorithm>

namespace ppc {

ActionLists Alternate(const Shape& shape,
                      const std::function<Alternation(int rank, int group)>& of_rank) {
  // A short last group can deadlock. So the order is built for whole groups, each at least as large
  // as the pipeline is deep, and the surplus microbatches are left out.
  const int rounds = shape.chunks == 1 ? 1 : std::max(1, shape.microbatches / shape.ranks);
  const int group = (shape.microbatches + rounds - 1) / rounds;
  const int total = group * rounds * shape.chunks;
  ActionLists order(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const auto add = [&](ActionKind kind, int position) {
      const int turn = position / group % shape.chunks;
      const int chunk = kind == ActionKind::kForward ? turn : shape.chunks - 1 - turn;
      const int microbatch = position / (group * shape.chunks) * group + position % group;
      if (position < total && microbatch < shape.microbatches) {
        order[rank].push_back({kind, chunk * shape.ranks + rank, microbatch});
      }
    };
    const auto [warm_up, lag] = of_rank(rank, group);
    for (int i = 0; i < std::min(warm_up, total); ++i) add(ActionKind::kForward, i);
    for (int i = 0; i < total + lag.value_or(0); ++i) {
      add(ActionKind::kForward, warm_up + i);
      add(lag ? ActionKind::kBackwardInput : ActionKind::kBackward, i);
      if (lag && i >= *lag) add(ActionKind::kBackwardWeight, i - *lag);
    }
  }
  return order;
}

}  // namespace ppc
