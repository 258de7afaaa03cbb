#include "simulate/shard_moves.h"

#include <optional>
#include <utility>

#include "simulate/memory.h"

namespace ppc {
namespace {

bool EndsBackward(const Action& action) {
  return action.kind == ActionKind::kBackward || action.kind == ActionKind::kBackwardWeight;
}

}  // namespace

// A gather starts before the compute waits for its message. A scatter's last call overlaps all that
// comes before the rank's next one.
std::vector<Issued> WithShardMoves(const Pipeline& pipeline, const std::vector<Issued>& list) {
  // Each stage's first and last.
  std::vector<std::pair<const Issued*, const Issued*>> computes(pipeline.stage_count());
  for (const Issued& each : list) {
    if (!each.action.is_compute()) continue;
    auto& [first, last] = computes[each.action.stage];
    if (first == nullptr) first = &each;
    last = &each;
  }
  std::vector<Issued> moved;
  moved.reserve(2 * list.size());
  const auto add = [&](ShardMove move, int stage, bool is_wait = false) {
    moved.push_back({{ActionKind::kReduceGradients, stage, 0}, is_wait, move});
  };
  std::optional<int> scattering;
  const auto end_scatter = [&] {
    if (scattering) add(ShardMove::kScatter, *scattering, /*is_wait=*/true);
    scattering.reset();
  };
  for (const Issued& each : list) {
    const int index = each.action.stage;
    if (!each.action.is_compute()) {
      if (each.action.kind == ActionKind::kReduceGradients) end_scatter();
      moved.push_back(each);
      continue;
    }
    const PipelineStage& stage = pipeline.stages[index];
    const auto [first, last] = computes[index];
    const bool gathers = !stage.keeps_weights || &each == first;
    const ShardMove gather = stage.keeps_weights ? ShardMove::kGather : ShardMove::kBriefGather;
    if (gathers) add(gather, index);
    if (EndsBackward(each.action) && (!stage.keeps_gradients || &each == last)) {
      end_scatter();
      add(ShardMove::kScatter, scattering.emplace(index));
    }
    moved.push_back(each);
    if (gathers) add(gather, index, /*is_wait=*/true);
    if (stage.keeps_weights && pipeline.zero == 3 && &each == last) add(ShardMove::kRelease, index);
  }
  return moved;
}

// Weights come first: for each byte that they take, they save the most traffic.
void KeepWhatFits(Pipeline& pipeline, const ActionLists& order, Phase phase, int64_t limit) {
  if (pipeline.zero < 2 || limit == 0) return;
  std::vector<std::vector<Issued>> lists = OrderIssue(pipeline, order, phase);
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    std::vector<Issued>& list = lists[rank];
    std::erase_if(list, [](const Issued& each) { return each.move != ShardMove::kNone; });
    const std::vector<int64_t> slot_bytes = AssignSlots(pipeline, list).slot_bytes;
    const auto fits = [&](const Pipeline& tried) {
      return MeasureRank(tried, rank, WithShardMoves(tried, list), slot_bytes).peak <= limit;
    };
    Pipeline keeping = pipeline;
    for (PipelineStage& stage : keeping.stages) {
      if (stage.rank == rank) stage.keeps_weights = stage.keeps_gradients = true;
    }
    if (fits(keeping)) {
      pipeline = std::move(keeping);
      continue;
    }
    for (const auto keeps : {&PipelineStage::keeps_weights, &PipelineStage::keeps_gradients}) {
      for (PipelineStage& stage : pipeline.stages) {
        if (stage.rank != rank || std::exchange(stage.*keeps, true)) continue;
        stage.*keeps = fits(pipeline);
      }
    }
  }
}

}  // namespace ppc
