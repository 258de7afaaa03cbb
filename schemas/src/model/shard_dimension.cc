#include "ppc/schemas/shard_dimension.h"

#include <algorithm>

#include "ppc/schemas/arithmetic.h"

namespace ppc {

std::optional<int64_t> LeastPaddedDimension(std::span<const int64_t> shape, int64_t shards) {
  constexpr double kLittle = 1.03;
  const auto padding = [&](int64_t size) {
    const auto padded = static_cast<double>(CeilDivide(size, shards) * shards);
    return std::max(kLittle, padded / static_cast<double>(std::max<int64_t>(size, 1)));
  };
  if (shape.empty()) return std::nullopt;
  return std::ranges::min_element(shape, {}, padding) - shape.begin();
}

}  // namespace ppc
