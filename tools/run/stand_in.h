// Layers that compute nothing. They check that what arrives is what their neighbour made.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "ppc/executor/executor.h"

namespace ppc {

// Whole numbers below `modulus`, in an order that depends on `key`.
at::Tensor Pattern(at::IntArrayRef shape, const at::TensorOptions& options,
                   std::initializer_list<int64_t> key, int64_t modulus = 251);

// Throws ppc::Error unless the two are equal, as far as a sum in their dtype can be.
void CheckArrival(const std::string& what, const at::Tensor& actual, const at::Tensor& expected,
                  bool is_sum = false);

class StandIns {
 public:
  static constexpr double kLoss = 1.5;

  StandIns(const Job& job, int rank, at::Device device);

  Layer Make(int index);
  // Checks the sums that a training step left in the parameters, and clears them.
  void CheckGradients() const;

 private:
  Parameter NewParameter(int index, std::optional<int> tie);

  const Job& job_;
  int64_t lane_;  // tells this pipeline from those beside it
  at::Device device_;
  int first_trained_ = 0;  // no gradient reaches the layers before it
  std::vector<std::pair<Parameter, double>> expected_gradients_;
};

}  // namespace ppc
