// The parts of a trace in words.
#pragma once

#include <span>
#include <string>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/trace.h"

namespace ppc {

// "f32[4, 8]", or "(f32[4], i64[])" for several.
std::string DescribeTensors(std::span<const TracedTensor> tensors);
// "rank 2", "ranks 0, 1 and 3", or a count and the first few.
std::string DescribeRanks(std::span<const int> ranks);
// "a send of f32[4, 8] to rank 1"
std::string DescribeCall(const TracedRun& run, const TracedCall& call);

// A path from the working folder, if the file is within it.
std::string FromHere(const std::string& file);
// The innermost line of the user's own code, or failing that of a library.
Location LocateStack(const CallStack& stack, std::string label);
// The same, but the log stands in for an empty stack.
Location LocateStack(const RankLog& log, const CallStack& stack, std::string label);
// "train.py:12"
std::string BriefLocation(const CallStack& stack);
// The chain of calls; empty where the location says it all.
std::string DescribeCallers(int rank, const CallStack& stack);
// ", in step 4"; empty for a rank that never stepped an optimizer.
std::string InStep(const RankLog& log, int steps_done);
// What a verdict on a run that was cut short assumes. `steps` is 0 if they are not known.
std::string DescribeCoverage(int steps);

}  // namespace ppc
