#include "ppc/schemas/sizes.h"

#include <algorithm>

#include "ppc/schemas/arithmetic.h"

namespace ppc {
namespace {

// The first replica of each size of share; the smaller share runs out first.
std::vector<int64_t> DistinctReplicas(const Feed& feed) {
  const int64_t larger_shares = feed.exact_shares ? feed.samples % feed.replicas : 0;
  return larger_shares == 0 ? std::vector<int64_t>{0} : std::vector<int64_t>{larger_shares, 0};
}

}  // namespace

std::optional<int64_t> Sizes::PositionValue(const std::string& name, int64_t rank) const {
  if (name == "rank") return rank;
  if (name == "node") return rank / devices_per_node;
  if (name == "local_rank") return rank % devices_per_node;
  const Position at = PositionOf(rank);
  if (name == "pp_rank") return at.pp_rank;
  if (name == "dp_rank") return at.dp_rank;
  if (name == "cp_rank") return at.cp_rank;
  if (name == "tp_rank") return at.tp_rank;
  return std::nullopt;
}

std::vector<int> Sizes::RanksAlong(Axes axes, int64_t rank) const {
  const int64_t replicas = ReplicasAlong(axes);
  const auto fixed_part = [&](int64_t of) {
    const Position at = PositionOf(of);
    return RankOf({(axes & kPipelineAxis) != 0 ? 0 : at.pp_rank, at.dp_rank / replicas,
                   (axes & kContextAxis) != 0 ? 0 : at.cp_rank,
                   (axes & kTensorAxis) != 0 ? 0 : at.tp_rank});
  };
  const int64_t own = fixed_part(rank);
  std::vector<int> ranks;
  for (int other = 0; other < world(); ++other) {
    if (fixed_part(other) == own) ranks.push_back(other);
  }
  return ranks;
}

int64_t Feed::Share(int64_t dp_rank) const {
  if (!exact_shares) return CeilDivide(samples, replicas);
  return samples / replicas + (dp_rank < samples % replicas ? 1 : 0);
}

int64_t Feed::Microbatches(int64_t dp_rank) const {
  const int64_t share = Share(dp_rank);
  return last_batch == LastBatch::kDrop ? share / micro : CeilDivide(share, micro);
}

int64_t Feed::Steps(int64_t dp_rank) const {
  return CeilDivide(Microbatches(dp_rank), accumulation);
}

std::vector<Interval> Feed::Rows() const {
  std::vector<Interval> rows = {{micro, micro}};
  if (last_batch != LastBatch::kKeep) return rows;
  if (samples == 0) {
    if (micro > 1) rows.push_back({1, micro - 1});
    return rows;
  }
  for (const int64_t dp_rank : DistinctReplicas(*this)) {
    if (const int64_t remainder = Share(dp_rank) % micro) rows.push_back({remainder, remainder});
  }
  return rows;
}

bool Feed::AllowsRows(int64_t rows) const {
  return std::ranges::any_of(
      Rows(), [&](Interval range) { return range.min <= rows && rows <= range.max; });
}

std::optional<Feed::Occurrence> Feed::FirstWith(int64_t rows) const {
  if (samples == 0) return std::nullopt;
  if (rows == micro) {
    if (Share(0) < micro && last_batch != LastBatch::kPad) return std::nullopt;
    return Occurrence{};
  }
  for (const int64_t dp_rank : DistinctReplicas(*this)) {
    if (last_batch != LastBatch::kKeep || Share(dp_rank) % micro != rows) continue;
    const int64_t before = Share(dp_rank) / micro;
    return Occurrence{before / accumulation + 1, before % accumulation, dp_rank};
  }
  return std::nullopt;
}

bool Feed::AllReplicasTake(int64_t step) const {
  if (!exact_shares || replicas == 1) return true;
  return samples > 0 && (step <= Steps(replicas - 1) || Steps(0) == Steps(replicas - 1));
}

}  // namespace ppc
