// Layers that compute nothing. They check that what arrives is what their neighbour made.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "ppc/executor/executor.h"

namespace ppc {

class StandIns {
 public:
  static constexpr double kLoss = 1.5;

  StandIns(const Job& job, int rank, at::Device device);

  Layer Make(int index);
  // Checks the sums that a training step left in the parameters, and clears them.
  // `updated` is what Executor::parameters gives.
  void CheckGradients(const Tensors& updated) const;

 private:
  Parameter NewParameter(int index, std::optional<int> tie);

  const Job& job_;
  int rank_;
  at::Device device_;
  int first_trained_ = 0;  // no gradient reaches the layers before it
  std::vector<std::pair<Parameter, double>> expected_gradients_;
};

}  // namespace ppc
