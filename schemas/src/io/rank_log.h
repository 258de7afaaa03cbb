// Reads the log of one rank into the run that it is part of.
#pragma once

#include <map>

#include "ppc/schemas/trace.h"

namespace ppc {

// Gives equal groups and calls of different ranks one index.
struct RunIndex {
  std::map<std::pair<std::string, std::vector<int>>, int> groups;
  std::map<TracedCall, uint32_t> calls;
  int64_t events = 0;
};

void ReadRankLog(const std::filesystem::path& path, int rank, TracedRun& run, RunIndex& index);

// Adds what one `ppc record` said of its command's end.
void ReadOutcome(const std::filesystem::path& path, Trace& trace);

}  // namespace ppc
