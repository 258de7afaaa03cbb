// What runs a job. Each shards and communicates in its own way.
#pragma once

#include <cstdint>

namespace ppc {

enum class Framework : uint8_t { kPpc, kMegatron, kDeepSpeed };

}  // namespace ppc
