#pragma once

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "ppc/executor/executor.h"

// LibTorch's logging macro of this name would hide doctest's.
#undef CHECK
#include <doctest/doctest.h>
