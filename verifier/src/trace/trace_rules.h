// The rules for a recorded run.
#pragma once

#include <optional>

#include "trace/trace_program.h"

namespace ppc {

// A disagreement between ranks. It may be no more than the result of an earlier one.
struct TraceFault {
  std::vector<ItemId> items;  // none is supposed
  Diagnostic diagnostic;
};

// Each words the matcher's faults of its kind, and adds those that only ProcessGroupNCCL has.
void FindMessageFaults(const TraceProgram& trace, std::vector<TraceFault>& faults);
void FindCollectiveFaults(const TraceProgram& trace, std::vector<TraceFault>& faults);

// See Program::misfit.
std::optional<std::pair<ItemId, ItemId>> FindMisfit(const TraceProgram& trace,
                                                    std::span<const ItemId> meeting);

// Warns of collectives that agree in type but meet across lines which both ranks run. Returns how
// many calls do.
int64_t WarnOfCrossedLines(const TraceProgram& trace, Diagnostics& out);

// A fault that points at each of `items`, with the first one's rank and step as its witness.
TraceFault MakeFault(const TraceProgram& trace, Code code, std::string message,
                     std::vector<ItemId> items);

// Whether tensors that are sent fit those that they fill. A flat or merged view of the same
// elements does; a transposed one does not.
std::optional<Code> CompareTensors(std::span<const TracedTensor> sent,
                                   std::span<const TracedTensor> filled);

// Says why a run did not end well, where no rule does. Nothing if it ended well.
std::optional<Diagnostic> ExplainEnding(const TraceProgram& trace, bool timed_out);
// The first exception that ended a rank, if any did.
std::optional<Diagnostic> FindCrash(const TracedRun& run);
// That a rank raised an exception of its own.
Diagnostic DescribeCrash(const TracedRun& run, int rank);

}  // namespace ppc
