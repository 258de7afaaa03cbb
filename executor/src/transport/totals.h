// The communicator that ends each call, by summing a few words from all ranks.
#pragma once

#include "ppc/executor/transport.h"

namespace ppc {

inline constexpr const char* kTotalsName = "totals";

// A transport need not give it the buffers that bandwidth takes.
inline bool IsForTotals(const CommunicatorSpec& spec) { return spec.name.starts_with(kTotalsName); }

}  // namespace ppc
