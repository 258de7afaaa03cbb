#pragma once

#include <string>

#include "ppc/compiler/simulate.h"

namespace ppc::tools {

// The simulated step in the Trace Event JSON that Perfetto opens. The simulation needs its events.
std::string PerfettoTimeline(const Simulation& simulation);

}  // namespace ppc::tools
