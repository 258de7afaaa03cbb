// Lower bounds on a layout's time and memory, from the cheapest to the dearest. Each must never
// exceed what the simulator finds, or the search would miss a layout.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "tune/space.h"

namespace ppc::tune {

struct Bound {
  int64_t time = 0;
  int64_t bytes = 0;
};

// From a setting alone: the passes and the parameters, spread evenly.
Bound BoundOfSetting(const Problem& problem, const Setting& setting);

// For each rank, the start of a backward pass at which it holds many microbatches.
struct Crowding {
  struct Rank {
    int stage = 0;  // whose pass it is
    // By then each of its stages has begun a backward pass, and none has ended its last.
    bool is_steady = false;
  };
  std::vector<Rank> ranks;
  // By stage: the microbatches that await their input gradient, and only their weight gradient.
  std::vector<int> held;
  std::vector<int> deferred;
  // How many microbatches must pass through the whole pipeline one after the other.
  int round_trips = 1;
};
Crowding CrowdingOf(const ActionLists& order, const Shape& shape);

// A setting's layers, priced once for each kind.
class PricedLayers {
 public:
  // Nothing if the costs are past a model's limits.
  static std::optional<PricedLayers> Of(const Problem& problem, const Setting& setting);

  std::vector<int64_t> Times() const;  // of each layer, with nothing recomputed
  // These take a few operations for each layer. The time never falls as more is recomputed.
  int64_t TimeBound(const Staging& staging, int recomputed) const;
  // The time here is that of the round trips, and of the shards that cannot stay whole.
  Bound CrowdedBound(const Staging& staging, int recomputed, const Crowding& crowding) const;
  // As the compiler would make it of the candidate's model.
  Pipeline PipelineOf(const Staging& staging, int recomputed) const;

 private:
  // Calls `visit(stage, layer)` for each layer in order.
  template <typename Visit>
  void ForEach(const Staging& staging, int recomputed, Visit visit) const;

  struct StageSums;
  std::vector<StageSums> Sum(const Staging& staging, int recomputed) const;

  Job job_;  // It has one layer for each kind.
  // For each layer, its kind as it is, and when it is recomputed.
  std::vector<std::array<int, 2>> kinds_;
};

// From the order's own timing and activations.
Bound BoundOfOrder(const Pipeline& pipeline, const ActionLists& order, int64_t limit);

}  // namespace ppc::tune
