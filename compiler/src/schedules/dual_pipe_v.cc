// DualPipeV. The forward and backward that DeepSeek fuses run here one after the other.
#include <algorithm>

#include "schedules/vee_rank.h"

namespace ppc {
namespace {

std::vector<Action> ListOf(const Shape& shape, int rank) {
  VeeRank list(shape, rank);
  const int below = shape.ranks - rank - 1;
  for (int i = 0; i < 2 * below; ++i) list.Forward(0);
  for (int i = 0; i <= rank; ++i) {
    list.Forward(0);
    list.Forward(1);
  }
  for (int i = 0; i < below; ++i) {
    list.InputGradient(1);
    list.WeightGradient();
    list.Forward(1);
  }
  const int steady = std::max(shape.microbatches, 2 * shape.ranks) - 2 * shape.ranks + rank + 1;
  for (int i = 0; i < steady + below; ++i) {
    if (i < steady) list.Forward(0);
    list.Backward(1);
    list.Forward(1);
    list.Backward(0);
  }
  for (int i = 0; i < 2 * (rank + 1); ++i) {
    const int chunk = 1 - i % 2;
    i <= rank ? list.Backward(chunk) : list.InputGradient(chunk);
  }
  for (int i = 0; i < below; ++i) {
    list.WeightGradient();
    list.InputGradient(0);
  }
  for (int i = 0; i <= rank; ++i) list.WeightGradient();
  return list.Take();
}

}  // namespace

ActionLists DualPipeV(const Shape& shape) {
  ActionLists order;
  for (int rank = 0; rank < shape.ranks; ++rank) order.push_back(ListOf(shape, rank));
  return order;
}

}  // namespace ppc
