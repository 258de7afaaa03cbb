#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace ppc {

// Along which ZeRO cuts a parameter: the first that needs little padding, or else the one that
// needs least. A scalar has none.
std::optional<int64_t> LeastPaddedDimension(std::span<const int64_t> shape, int64_t shards);

}  // namespace ppc
