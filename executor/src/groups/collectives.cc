#include "ppc/executor/collectives.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>

#include <numeric>

#include "ppc/schemas/arithmetic.h"

namespace ppc {
namespace {

// The sum of bools is their `or`, as in PyTorch.
at::Tensor Summable(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBool ? tensor.to(at::kInt) : tensor;
}

at::Tensor InEqualParts(const at::Tensor& tensor, int parts) {
  return at::constant_pad_nd(tensor.view({-1}),
                             {0, CeilDivide(tensor.numel(), parts) * parts - tensor.numel()});
}

}  // namespace

at::Tensor RunCollective(CollectiveKind kind, Communicator& group, const at::Tensor& own,
                         int root) {
  switch (kind) {
    case CollectiveKind::kAllReduce: {
      const at::Tensor sum = Summable(own);
      group.AllReduce(sum, Reduction::kSum)->Wait();
      return sum.to(own.scalar_type());
    }
    case CollectiveKind::kAllGather: {
      std::vector<int64_t> shape = own.sizes().vec();
      shape.insert(shape.begin(), group.size());
      at::Tensor whole = own.new_empty(shape);
      group.AllGather(whole.view({-1}), own.view({-1}))->Wait();
      return whole;
    }
    case CollectiveKind::kBroadcast:
      group.Broadcast(own, root)->Wait();
      return own;
    case CollectiveKind::kReduceScatter: {
      const at::Tensor whole = InEqualParts(Summable(own), group.size());
      const at::Tensor part = whole.new_empty({whole.numel() / group.size()});
      group.ReduceScatter(part, whole)->Wait();
      return part.to(own.scalar_type());
    }
    case CollectiveKind::kAllToAll: {
      const at::Tensor sent = InEqualParts(own, group.size());
      const std::vector<int64_t> counts(group.size(), sent.numel() / group.size());
      at::Tensor received = sent.new_empty(sent.sizes());
      group.AllToAll(received, counts, sent, counts)->Wait();
      return received;
    }
    case CollectiveKind::kBarrier:
      group.AllReduce(own, Reduction::kSum)->Wait();
      break;
  }
  return {};
}

ExchangedRows ExchangeRows(Communicator& group, const at::Tensor& rows, at::IntArrayRef counts) {
  if (rows.dim() == 0 || std::ssize(counts) != group.size() || std::ranges::min(counts) < 0 ||
      std::reduce(counts.begin(), counts.end()) != rows.size(0)) {
    throw Error(
        Code::kBadInput, "the counts of an all-to-all do not fit its rows",
        fmt::format("give a count for each of the {} members, so that they add up to the rows",
                    group.size()));
  }
  const at::Tensor own = at::tensor(counts).to(rows.device());
  // An aborted transfer writes nothing, and only the next call throws.
  at::Tensor told = own.new_zeros(own.sizes());
  const std::vector<int64_t> ones(counts.size(), 1);
  group.ForCounts().AllToAll(told, ones, own, ones)->Wait();
  // A copy even on the CPU, since a wait need only hold back later tensor operations.
  told = told.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true);
  const at::IntArrayRef arriving(told.const_data_ptr<int64_t>(), counts.size());
  const auto in_elements = [&](at::IntArrayRef of_rows) {
    std::vector<int64_t> elements = of_rows.vec();
    for (int64_t& each : elements) each *= c10::multiply_integers(rows.sizes().slice(1));
    return elements;
  };
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = std::reduce(arriving.begin(), arriving.end());
  const at::Tensor received = rows.new_empty(shape);
  group
      .AllToAll(received.view({-1}), in_elements(arriving), rows.detach().contiguous().view({-1}),
                in_elements(counts))
      ->Wait();
  return {received, arriving.vec()};
}

}  // namespace ppc
