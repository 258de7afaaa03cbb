// What a layer's parameters cost in training: memory, the optimizer's step and their collectives.
#pragma once

#include "estimate/training.h"

namespace ppc::estimate {

// Adds to a cost that has its times and transient bytes. ppc's own sharding is the plan's work, so
// for it the state is stated whole. Another framework's is stated as a rank holds it.
void WriteState(const Training& training, const Parameters& parameters, bool is_recomputed,
                v1::Cost& cost);

}  // namespace ppc::estimate
