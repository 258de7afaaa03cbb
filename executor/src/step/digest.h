// A 64-bit digest of a tensor's values and their order, by which ranks compare their data.
//
// It is a sum of the tensor's words, each times an odd number that follows from its place. So the
// host and a device get the same, in whatever order they add. It is not meant to resist an
// attacker.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace ppc::runtime {

// Tensors are strided, and not empty.
int64_t DigestOnHost(const at::Tensor& tensor);

// Whether DigestsOnDevice can take `next` together with `tensors`.
bool DigestsTogether(at::TensorList tensors, const at::Tensor& next);
// One digest for each tensor, on their device. The host does not wait for it.
at::Tensor DigestsOnDevice(at::TensorList tensors);

}  // namespace ppc::runtime
