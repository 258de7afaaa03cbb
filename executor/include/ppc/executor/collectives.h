// The collectives that a model can declare, on any of the executor's groups.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "ppc/executor/transport.h"
#include "ppc/schemas/job.h"

namespace ppc {

// Starts one and waits for it. `own` is contiguous, and may be overwritten; a barrier takes any
// small tensor. `root` counts within the group. An all-gather adds a first dimension. A
// reduce-scatter and an all-to-all cut `own` into equal parts, padded with zeros, and are flat.
at::Tensor RunCollective(CollectiveKind kind, Communicator& group, const at::Tensor& own,
                         int root = 0);

struct ExchangedRows {
  at::Tensor rows;              // from each member in turn
  std::vector<int64_t> counts;  // how many came from each
};

// A layer's ALL_TO_ALL: each member in turn gets `counts` of `rows`. The members first tell each
// other their counts, so the host waits for the device.
ExchangedRows ExchangeRows(Communicator& group, const at::Tensor& rows, at::IntArrayRef counts);

}  // namespace ppc
