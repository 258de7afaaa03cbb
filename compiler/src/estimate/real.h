// Estimates are worked out in doubles, so that no input can overflow them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace ppc::estimate {

inline double Real(int64_t count) { return static_cast<double>(count); }
inline int64_t Whole(double count) {
  return static_cast<int64_t>(std::ceil(std::clamp(count, 0.0, 4e18)));
}

}  // namespace ppc::estimate
