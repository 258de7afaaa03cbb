// Estimates are worked out in doubles, so that no input can overflow them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ppc/schemas/arithmetic.h"

namespace ppc::estimate {

inline int64_t Whole(double count) {
  return static_cast<int64_t>(std::ceil(std::clamp(count, 0.0, 4e18)));
}

}  // namespace ppc::estimate
