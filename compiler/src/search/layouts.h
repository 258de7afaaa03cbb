// The layouts that AUTO considers, given what the model leaves unset.
#pragma once

#include <optional>
#include <vector>

#include "search/chain.h"

namespace ppc {

// What a model and the options fix about its stages. AUTO chooses the rest.
struct LayoutRequest {
  std::optional<int> chunks;
  std::optional<Placement> placement;
  std::vector<int> layer_counts;  // empty where they are not given
};

struct Arrangement {
  Placement placement;
  int chunks;
};

// Every placement and number of stages on a rank that is allowed, up to `most_chunks`.
std::vector<Arrangement> Arrangements(const Job& job, const LayoutRequest& request,
                                      int most_chunks);

// A few promising splits. The first is the one that a named schedule would get.
std::vector<Layout> PromisingLayouts(Boundaries& boundaries, const LayoutRequest& request,
                                     Arrangement arrangement, int effort);

// The split that needs the least memory: of all, or of those that a climb meets if there are many.
Layout LeanestLayout(Boundaries& train, Boundaries& eval, const LayoutRequest& request,
                     Arrangement arrangement, int effort);

// Every split; nothing if there are more than `most`.
std::optional<std::vector<Layout>> AllLayouts(const Job& job, const LayoutRequest& request,
                                              Arrangement arrangement, size_t most);

// Takes layers from one stage and gives as many to another; those in between shift along.
Layout MoveLayers(Layout layout, int from, int to, int count = 1);

}  // namespace ppc
