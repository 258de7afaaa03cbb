// What a rank holds while it issues its list. The verifier works this out for itself.
#pragma once

#include <cstdint>
#include <vector>

#include "simulate/issue_order.h"

namespace ppc {

struct RankMemory {
  int64_t parameters = 0;
  int64_t peak_activations = 0;
  int64_t peak = 0;  // of those two, data, slots and results that are still in use
};

// `levels`, if given, gets the peak of each compute action.
RankMemory MeasureRank(const Pipeline& pipeline, int rank, const std::vector<Issued>& list,
                       const std::vector<int64_t>& slot_bytes,
                       std::vector<int64_t>* levels = nullptr);

// For the lists and slots that the compiler would make of this order.
std::vector<RankMemory> MeasureOrder(const Pipeline& pipeline, const ActionLists& order,
                                     Phase phase = Phase::kTrain);

}  // namespace ppc
