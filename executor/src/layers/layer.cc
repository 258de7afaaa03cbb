#include "ppc/executor/layer.h"

#include <fmt/format.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <unordered_set>

#include "layers/tensor_check.h"
#include "ppc/schemas/shard_dimension.h"
#include "ppc/schemas/text.h"

namespace ppc {

Communicator& LayerCall::group(Group which) const {
  if (groups != nullptr && groups->contains(which)) return *groups->at(which);
  throw Error(Code::kBadInput,
              fmt::format("the plan gives its layers no {} group", GroupName(which)),
              "list the layer's collectives in the model, and compile it again");
}

std::optional<int64_t> ShardedDimension(at::IntArrayRef shape, int64_t shards) {
  return LeastPaddedDimension(shape, shards);
}

Tensors StrayLeaves(const Tensors& outputs, const Tensors& known) {
  namespace autograd = torch::autograd;
  std::unordered_set<const autograd::Node*> seen{nullptr};
  std::vector<const autograd::Node*> open;
  const auto visit = [&](const autograd::Node* node) {
    if (seen.insert(node).second) open.push_back(node);
  };
  Tensors leaves;
  for (const at::Tensor& output : outputs) {
    if (output.requires_grad() && output.is_leaf()) leaves.push_back(output);
    visit(output.grad_fn().get());
  }
  while (!open.empty()) {
    const autograd::Node* node = open.back();
    open.pop_back();
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(node)) {
      leaves.push_back(leaf->variable);
    }
    for (const autograd::Edge& edge : node->next_edges()) visit(edge.function.get());
  }
  std::unordered_set<const void*> owned;
  for (const at::Tensor& tensor : known) owned.insert(tensor.unsafeGetTensorImpl());
  std::erase_if(leaves,
                [&](const auto& leaf) { return owned.contains(leaf.unsafeGetTensorImpl()); });
  return leaves;
}

at::ScalarType ScalarTypeOf(Dtype dtype) {
  static constexpr at::ScalarType kTypes[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble,
                                              at::kLong,  at::kInt,  at::kByte,     at::kBool};
  return kTypes[static_cast<int>(dtype) - static_cast<int>(Dtype::kF32)];
}

std::vector<int64_t> ShapeOf(const TensorType& type, const Symbols& symbols) {
  const Lookup values = LookupIn(symbols);
  std::vector<int64_t> shape;
  shape.reserve(type.shape.size());
  for (const Expr& size : type.shape) {
    const std::optional<int64_t> value = Evaluate(size, values);
    if (!value || *value < 0) {
      throw Error(
          Code::kBadInput,
          fmt::format("the size {} in {} has no value", Quoted(size.ToString()), type.ToString()),
          "give every symbol that it uses a value within its declared range");
    }
    shape.push_back(*value);
  }
  return shape;
}

}  // namespace ppc
