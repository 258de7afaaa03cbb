// Settles the stages and the compute order: from a file, by name, or by search.
#include "passes/draft.h"
#include "passes/schedule_table.h"
#include "schedules/schedules.h"
#include "search/partition.h"
#include "search/search.h"

namespace ppc {

bool ChooseOrder(Draft& draft) {
  const Job& job = *draft.job;
  const LayoutRequest& request = draft.request;
  const auto split = [&](int stages) {
    return request.layer_counts.empty() ? BalancedSplit(LayerTimes(job), stages)
                                        : request.layer_counts;
  };
  if (const std::optional<ScheduleTable>& table = draft.options.schedule) {
    draft.layout = {split(table->stages), StageRanks(*table)};
    draft.order = ComputeOrder(*table);
    return true;
  }
  const NamedSchedule* named =
      FindSchedule(v1::Schedule::Kind_Name(draft.input.model.schedule().kind()));
  if (named == nullptr) {
    std::optional<SearchResult> found =
        Search({job, draft.input.source, request, draft.options}, draft.result.diagnostics);
    if (!found) return false;
    draft.layout = std::move(found->layout);
    draft.order = std::move(found->order);
    draft.result.search = found->report;
    return true;
  }
  const Shape shape{static_cast<int>(job.sizes.pp), *request.chunks,
                    static_cast<int>(job.sizes.accumulation)};
  draft.layout = AssignRanks(split(shape.ranks * shape.chunks), shape.ranks, named->placement);
  draft.order = named->order(shape);
  return true;
}

}  // namespace ppc
