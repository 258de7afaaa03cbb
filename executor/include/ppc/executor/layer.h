// What a trainer supplies for each layer that its rank holds.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ppc/executor/transport.h"
#include "ppc/schemas/job.h"

namespace ppc {

using Tensors = std::vector<at::Tensor>;
using Symbols = std::map<std::string, int64_t>;
using LayerGroups = std::map<Group, Communicator*>;

// The inputs may lie in a receive buffer that a later microbatch reuses: clone what you keep.
struct LayerCall {
  const Tensors& inputs;
  const Tensors& data;     // in the order of the layer's `reads`
  const Symbols& symbols;  // with `b`
  int64_t real_rows;       // `b`, less the rows that are padding
  Phase phase;
  int64_t step;  // from 1
  int microbatch;
  bool replay;  // the second run of a recomputed layer
  // The ranks that differ only in tp_rank. Wait for each transfer before the pass that issued it
  // ends. Once any layer lists a collective in a group, a call there that is not listed throws.
  Communicator& tensor_group;
  // The default generators have been seeded with this. It differs for each step, replica,
  // microbatch and layer, and is the same in a replay and across the tensor group.
  uint64_t seed = 0;
  const LayerGroups* groups = nullptr;
  // This replica has no such microbatch, but the others need its part in the layers' collectives.
  // The data is a copy of another replica's, and weighs nothing.
  bool filler = false;

  // A group in which the model's layers list a collective. It lives as long as the executor.
  Communicator& group(Group which) const;
};

struct Parameter {
  std::string name;
  at::Tensor tensor;
  std::optional<int> tie;  // into Model.ties
  bool sharded = false;    // each rank of the tensor group holds a different part
  bool expert = false;     // so does each rank of the expert group; see Cost.expert_state
};

struct Layer {
  // Returns the declared outputs. The last layer's is the loss: a mean over the microbatch.
  std::function<Tensors(const LayerCall&)> forward;
  std::vector<Parameter> parameters;
  // For a loss layer that cannot be given fewer rows: it leaves out those from `real_rows` on.
  bool handles_padding = false;
  // State that is not trained, such as a fixed random projection. Every replica starts from the
  // first one's values.
  Tensors buffers;
  // It is then given copies of whatever the batch or a recomputation still needs.
  bool writes_input = false;
};

// Called once for each layer on this rank, in order. `index` is its place among all the model's
// layers, counting repeats.
using LayerFactory = std::function<Layer(int index, const LayerSpec& spec)>;

// The dimension along which Cluster.zero cuts a parameter, as at::chunk would; none for a scalar,
// which every member then holds. It is the first one that wastes little on padding.
std::optional<int64_t> ShardedDimension(at::IntArrayRef shape, int64_t shards);

// The tensors whose .grad a backward pass from `outputs` would add to, other than `known`.
Tensors StrayLeaves(const Tensors& outputs, const Tensors& known);

at::ScalarType ScalarTypeOf(Dtype dtype);

// Throws ppc::Error where a size has no value.
std::vector<int64_t> ShapeOf(const TensorType& type, const Symbols& symbols);

}  // namespace ppc
