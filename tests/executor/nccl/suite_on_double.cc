// The executor's tests on the NCCL transport and the double, with a process for each rank.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS
#include "executor/nccl/double/nccl_double.h"
#include "executor/ranks.h"

// LibTorch has a macro of this name too.
#undef CHECK
#include <doctest/doctest.h>

namespace ppc::test {

Outcomes RunRanks(int world, const RankBody& body) {
  return RunAsProcesses(world, [&](Rank rank) {
    rank.options.transport = nccl_double::MakeTransport;
    body(rank);
  });
}

}  // namespace ppc::test
