// The executor's tests on the CPU, with a process for each rank.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS
#include <doctest/doctest.h>

#include "ranks.h"

namespace ppc::test {

Outcomes RunRanks(int world, const RankBody& body) { return RunAsProcesses(world, body); }

}  // namespace ppc::test
