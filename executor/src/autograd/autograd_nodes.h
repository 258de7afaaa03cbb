// What the executor knows about the kinds of node in LibTorch's autograd graphs.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

namespace ppc {

// Nodes are held by std::shared_ptr in PyTorch 2.11, and by c10::intrusive_ptr in 2.13.
template <typename Kind>
auto MakeNode() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Kind>) {
    return c10::make_intrusive<Kind>();
  } else {
    return std::make_shared<Kind>();
  }
}

// Autograd forbids writing to a leaf. The alias shares its memory and its version counter, so a
// write that spoils a saved tensor is still caught.
at::Tensor WritableAlias(const at::Tensor& leaf);

// It has the tensor's type and history but no memory, so it can only start a backward pass.
at::Tensor HistoryOf(const at::Tensor& tensor);

// An opaque node runs code that LibTorch did not write, and no one has declared splittable. It may
// hide further gradients.
enum class NodeKind { kPlain, kCommunicates, kOpaque };
NodeKind KindOf(const torch::autograd::Node& node);

// The edges to the two factors of a matrix product or a convolution; none for any other node.
// These are the nodes that spend real time on a weight gradient, and can compute it by itself.
std::span<const size_t> FactorEdges(const torch::autograd::Node& node);

// Frees each saved factor of a product that only an edge that has been cut would read.
void ReleaseUnreadFactors(torch::autograd::Node& product);

// Points an edge elsewhere, or cuts it when `target` is empty. Returns what it was.
torch::autograd::Edge ReplaceEdge(torch::autograd::Node& node, size_t index,
                                  torch::autograd::Edge target);

}  // namespace ppc
