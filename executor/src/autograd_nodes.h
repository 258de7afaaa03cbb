// What the split backward pass knows about the kinds of node in LibTorch's autograd graphs.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstddef>
#include <span>

namespace ppc {

// Whether the node runs code that LibTorch did not write, which may hide further gradients.
bool IsOpaque(const torch::autograd::Node& node);

// The edges to the two factors of a matrix product or a convolution; none for any other node.
// These are the nodes that spend real time on a weight gradient, and can compute it by itself.
std::span<const size_t> FactorEdges(const torch::autograd::Node& node);

// Frees each saved factor of a product that only an edge that has been cut would read.
void ReleaseUnreadFactors(torch::autograd::Node& product);

// Points an edge elsewhere, or cuts it when `target` is empty. Returns what it was.
torch::autograd::Edge ReplaceEdge(torch::autograd::Node& node, size_t index,
                                  torch::autograd::Edge target);

}  // namespace ppc
