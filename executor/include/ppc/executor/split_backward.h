// A stage's backward pass in two halves: the gradients of its inputs now, and those of its
// parameters later. docs/split-backward.md describes the method.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <string>
#include <vector>

namespace ppc {

// The second half. It owns what that half needs and nothing else, which may include the stage's
// inputs and output gradients: neither may be overwritten until it has run or been dropped.
class PendingWeightGradients {
 public:
  PendingWeightGradients() = default;
  PendingWeightGradients(PendingWeightGradients&&) = default;
  PendingWeightGradients& operator=(PendingWeightGradients&&) = default;

  // Makes the backward pass resume at `edge` with `gradient`, unless that is undefined.
  void Add(torch::autograd::Edge edge, at::Tensor gradient);

  // Adds to the .grad of every leaf of the graph other than the stage's inputs, just as a whole
  // backward pass would, and leaves this object empty.
  void Accumulate();

  bool empty() const { return edges_.empty(); }

 private:
  std::vector<torch::autograd::Edge> edges_;
  std::vector<at::Tensor> gradients_;
};

struct InputBackward {
  // One for each input; undefined where it requires no gradient or the outputs do not depend on it.
  std::vector<at::Tensor> input_gradients;
  PendingWeightGradients weights;
  // The name of a node that cannot be split, such as a custom function or a compiled region, or
  // empty. With one, the whole backward pass has been done and `weights` is empty.
  std::string opaque_node;
};

// Says of a custom function, by its node's name, that its backward only turns its outputs'
// gradients into its inputs', so that a pass can be split around it. One that `communicates` always
// runs in the first half, so that a layer's collectives keep one order whether or not the pass is
// split.
void DeclareSplittable(std::string node_name, bool communicates);

// The first half. It uses up the graph, and changes no .grad unless it meets an opaque node.
//
// `output_gradients` has one member for each output. An output is skipped if it requires no
// gradient or its gradient is undefined, so a loss needs an explicit one. Inputs that require a
// gradient must be leaves. The parameters need no listing: they are all the other leaves.
// Python callers must release the GIL, here and in Accumulate.
InputBackward BackwardInput(at::TensorList outputs, at::TensorList output_gradients,
                            at::TensorList inputs);

// Both halves in one pass, under the same rules. Returns the input gradients.
std::vector<at::Tensor> BackwardWhole(at::TensorList outputs, at::TensorList output_gradients,
                                      at::TensorList inputs);

}  // namespace ppc
