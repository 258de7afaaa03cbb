// Integer helpers for sizes that come from a user's file.
#pragma once

#include <cstdint>
#include <limits>

namespace ppc {

inline constexpr int64_t kMaxInt = std::numeric_limits<int64_t>::max();
inline constexpr int64_t kMinInt = std::numeric_limits<int64_t>::min();

// Holds any sum or product of two 64-bit integers.
__extension__ using WideInt = __int128;

constexpr int64_t Saturate(WideInt value) {
  return value > kMaxInt ? kMaxInt : value < kMinInt ? kMinInt : static_cast<int64_t>(value);
}
constexpr int64_t SaturatingAdd(int64_t x, int64_t y) { return Saturate(WideInt{x} + y); }
constexpr int64_t SaturatingMultiply(int64_t x, int64_t y) { return Saturate(WideInt{x} * y); }

constexpr double Real(int64_t count) { return static_cast<double>(count); }

constexpr WideInt FloorDivide(WideInt x, WideInt y) {
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}
constexpr int64_t CeilDivide(int64_t x, int64_t y) {
  return Saturate(-FloorDivide(-WideInt{x}, y));
}

}  // namespace ppc
