#include "collective_check.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "pattern.h"
#include "ppc/executor/collectives.h"
#include "ppc/schemas/arithmetic.h"

namespace ppc {

at::TensorOptions CollectiveCheck::Options() const {
  return at::dtype(call_.spec.tensor ? ScalarTypeOf(call_.spec.tensor->dtype) : at::kInt)
      .device(device_);
}

at::Tensor CollectiveCheck::Of(int rank) const {
  return Pattern(shape_, Options(), {occasion_, call_.index, rank}, /*modulus=*/4);
}

at::Tensor CollectiveCheck::ResultOn(int rank) const {
  if (call_.root) return Of(*call_.root);
  Tensors parts;
  for (const int member : call_.ranks) parts.push_back(Of(member));
  at::Tensor all = at::stack(parts);
  const CollectiveKind kind = call_.spec.kind;
  if (kind == CollectiveKind::kAllGather) return all;
  if (kind == CollectiveKind::kAllReduce) return all.sum(0).to(all.dtype());
  const int64_t size = CeilDivide(parts[0].numel(), all.size(0));
  const int64_t index = std::ranges::find(call_.ranks, rank) - call_.ranks.begin();
  const at::Tensor own = at::constant_pad_nd(all.view({all.size(0), parts[0].numel()}),
                                             {0, size * all.size(0) - parts[0].numel()})
                             .narrow(1, index * size, size);
  return kind == CollectiveKind::kAllToAll ? own.flatten() : own.sum(0).to(all.dtype());
}

void CollectiveCheck::RunInLayer(Communicator& group, int rank, const std::string& what) const {
  if (call_.spec.kind == CollectiveKind::kAllToAll) return ExchangeUnevenly(group, rank, what);
  const auto root = std::ranges::find(call_.ranks, call_.root.value_or(rank)) - call_.ranks.begin();
  const at::Tensor result = RunCollective(call_.spec.kind, group, Of(rank), static_cast<int>(root));
  if (result.defined()) CheckArrival(what, result, ResultOn(rank), /*is_sum=*/true);
}

at::Tensor CollectiveCheck::RowsBetween(int from, int to, int64_t count) const {
  std::vector<int64_t> shape = shape_;
  shape[0] = count;
  return Pattern(shape, Options(), {occasion_, call_.index, from, to, count});
}

// Each member in turn gets half of what is left, and on every other occasion the first gets none.
void CollectiveCheck::ExchangeUnevenly(Communicator& group, int rank,
                                       const std::string& what) const {
  std::vector<int64_t> counts(group.size());
  int64_t left = shape_[0];
  for (int turn = 0; turn < group.size(); ++turn) {
    const int64_t count = turn + 1 == group.size()          ? left
                          : turn == 0 && occasion_ % 2 == 0 ? 0
                                                            : left / 2;
    left -= counts[(turn + occasion_ / 2) % group.size()] = count;
  }
  Tensors sent;
  for (int i = 0; i < group.size(); ++i)
    sent.push_back(RowsBetween(rank, call_.ranks[i], counts[i]));
  const ExchangedRows arrived = ExchangeRows(group, at::cat(sent), counts);
  Tensors expected;
  for (int i = 0; i < group.size(); ++i)
    expected.push_back(RowsBetween(call_.ranks[i], rank, arrived.counts[i]));
  CheckArrival(what, arrived.rows, at::cat(expected));
}

}  // namespace ppc
