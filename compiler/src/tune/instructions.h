// Says a layout in the terms of the framework that is to run it.
#pragma once

#include "tune/space.h"

namespace ppc::tune {

// Fills in the flags, the config, the options for `ppc import` and the remarks.
void WriteInstructions(const Problem& problem, const Candidate& candidate, FoundLayout& layout);

}  // namespace ppc::tune
