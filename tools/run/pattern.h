// Values that a receiver can work out for itself, and so check.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <string>

namespace ppc {

// Whole numbers below `modulus`, in an order that depends on `key`.
at::Tensor Pattern(at::IntArrayRef shape, const at::TensorOptions& options,
                   std::initializer_list<int64_t> key, int64_t modulus = 251);

// Throws ppc::Error unless the two are equal, as far as a sum in their dtype can be.
void CheckArrival(const std::string& what, const at::Tensor& actual, const at::Tensor& expected,
                  bool is_sum = false);

}  // namespace ppc
