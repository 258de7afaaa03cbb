// Compares real tensors with what the plan declares.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "ppc/executor/layer.h"

namespace ppc::runtime {

// "f32[4, 16]".
std::string DescribeTensor(const at::Tensor& tensor);

bool Matches(const at::Tensor& tensor, const TensorType& type, const Lookup& values);

// `what` names the tensor, as in "output 0 of layer `block`".
[[noreturn]] void RefuseTensor(const std::string& what, const at::Tensor& tensor,
                               const TensorType& type, const Lookup& values);

// It changes whenever one of the tensors is written to.
int64_t SumOfVersions(const Tensors& tensors);

// Into Job::data. Throws ppc::Error for a name that the model lacks.
int DataIndex(const Job& job, const std::string& name);

// The dimension whose size is just `b`, or -1.
int RowDimension(const TensorType& type);

}  // namespace ppc::runtime
