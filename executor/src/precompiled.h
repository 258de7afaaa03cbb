// LibTorch's headers take most of the compile time, so the executor's sources share one parse.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/variable.h>

#include <filesystem>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "ppc/schemas/plan.h"
