// ZB-V: almost no bubble at 1F1B's memory, when the three parts of a stage take equally long.
#include <algorithm>

#include "schedules/vee_rank.h"

namespace ppc {
namespace {

std::vector<Action> ListOf(const Shape& shape, int rank) {
  VeeRank list(shape, rank);
  const int below = shape.ranks - rank;
  const auto finish = [&](int chunk) {
    list.InputGradient(chunk);
    list.WeightGradient(chunk);
  };
  for (int i = 0; i < 2 * below - 1; ++i) list.Forward(0);
  for (int i = 0; i < rank; ++i) {
    list.Forward(1);
    list.Forward(0);
  }
  for (int i = 0; i < below; ++i) {
    list.Forward(1);
    finish(1);
  }
  for (int i = shape.ranks; i < std::max(shape.microbatches, 2 * shape.ranks - 1); ++i) {
    list.Forward(0);
    finish(0);
    list.Forward(1);
    finish(1);
  }
  for (int i = 0; i < rank; ++i) {
    list.InputGradient(0);
    list.InputGradient(1);
  }
  for (int i = 0; i < below; ++i) finish(0);
  for (int i = 0; i < 2 * rank; ++i) list.WeightGradient(i < rank ? 1 : 0);
  return list.Take();
}

}  // namespace

ActionLists ZeroBubbleV(const Shape& shape) {
  ActionLists order;
  for (int rank = 0; rank < shape.ranks; ++rank) order.push_back(ListOf(shape, rank));
  return order;
}

}  // namespace ppc
