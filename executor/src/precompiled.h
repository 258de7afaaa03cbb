// LibTorch's headers take most of the compile time, so the executor's sources share one parse.
#pragma once

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/variable.h>

#include <torch/csrc/distributed/c10d/Store.hpp>
