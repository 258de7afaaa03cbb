// The page that shows what each rank does.
#pragma once

#include <string>
#include <string_view>

#include "ppc/compiler/simulate.h"
#include "ppc/verifier/options.h"

namespace ppc::tools {

// The simulated step, with memory curves. The simulation needs its events.
std::string TimelinePage(const std::string& title, std::string_view schedule, const Plan& plan,
                         const Simulation& simulation, const Findings& findings);

// These have no times, so they show each rank's list in order, with the deadlock if there is one.
std::string FaultyPlanPage(const std::string& title, const Plan& plan, const Findings& findings);
std::string SchedulePage(const std::string& title, const ScheduleTable& table,
                         const Findings& findings);

}  // namespace ppc::tools
