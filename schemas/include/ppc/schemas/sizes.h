// The sizes of a job: its axes, its batch, and how a dataset falls into microbatches.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ppc/schemas/interval.h"

namespace ppc {

enum class Phase { kTrain, kEval };

// A set of axes. The expert axis is the inner part of the data axis.
using Axes = unsigned;
inline constexpr Axes kPipelineAxis = 1;
inline constexpr Axes kExpertAxis = 2;
inline constexpr Axes kDataAxis = 4 | kExpertAxis;
inline constexpr Axes kContextAxis = 8;
inline constexpr Axes kTensorAxis = 16;
inline constexpr Axes kReplicaAxes = kPipelineAxis | kContextAxis | kTensorAxis;
inline constexpr Axes kAllAxes = kReplicaAxes | kDataAxis;

struct Position {
  int64_t pp_rank = 0;
  int64_t dp_rank = 0;
  int64_t cp_rank = 0;
  int64_t tp_rank = 0;
};

// Some replicas of the data axis: `count` of them, whose numbers lie `stride` apart.
struct Replicas {
  int64_t stride = 1;
  int64_t count = 1;

  bool Joins(int64_t dp_rank, int64_t other) const {
    return dp_rank % stride == other % stride &&
           dp_rank / (stride * count) == other / (stride * count);
  }
  bool operator==(const Replicas&) const = default;
};

struct Sizes {
  int64_t nodes = 1;
  int64_t devices_per_node = 1;
  int64_t pp = 1;
  int64_t dp = 1;
  int64_t cp = 1;
  int64_t tp = 1;
  int64_t micro = 1;
  int64_t eval_micro = 1;
  int64_t accumulation = 1;  // microbatches in a step
  int64_t ep = 1;            // it divides dp
  int64_t zero = 0;          // Cluster.zero, or 0 where there is no replica to share with
  int64_t shard = 1;         // the neighbouring replicas that share out one copy

  int64_t world() const { return nodes * devices_per_node; }
  int64_t global_batch() const { return micro * accumulation * dp; }
  int64_t RankOf(const Position& at) const {
    return ((at.pp_rank * dp + at.dp_rank) * cp + at.cp_rank) * tp + at.tp_rank;
  }
  Position PositionOf(int64_t rank) const {
    return {rank / (tp * cp * dp), rank / (tp * cp) % dp, rank / tp % cp, rank % tp};
  }
  // How many neighbouring replicas a group along these axes spans.
  int64_t ReplicasAlong(Axes axes) const {
    return (axes & kDataAxis) == kDataAxis ? dp : (axes & kExpertAxis) != 0 ? ep : 1;
  }
  // Those that hold the shards of one copy of a parameter, and those that hold the same shard.
  Replicas ShardedOver(bool expert) const {
    return expert ? Replicas{ep, std::max(shard, ep) / ep} : Replicas{1, shard};
  }
  Replicas CopiedOver(bool expert) const {
    const int64_t stride = expert ? std::max(shard, ep) : shard;
    return {stride, dp / stride};
  }
  // The ranks that differ from `rank` only along `axes`, ascending.
  std::vector<int> RanksAlong(Axes axes, int64_t rank) const;
  // The value on `rank` of a position name such as `local_rank`; nothing for any other name.
  std::optional<int64_t> PositionValue(const std::string& name, int64_t rank) const;
};

// How one phase's samples fall into each replica's microbatches.
struct Feed {
  enum class LastBatch { kKeep, kDrop, kPad };

  int64_t samples = 0;  // 0 where the count is not given
  LastBatch last_batch = LastBatch::kKeep;
  bool exact_shares = false;
  int64_t replicas = 1;
  int64_t micro = 1;
  int64_t accumulation = 1;

  // These need a sample count. They never rise with `dp_rank`.
  int64_t Share(int64_t dp_rank) const;
  int64_t Microbatches(int64_t dp_rank) const;  // in one pass
  int64_t Steps(int64_t dp_rank) const;         // in one pass

  // The values of `b`, as disjoint ranges: the full size first, then in the order they are met.
  std::vector<Interval> Rows() const;
  bool AllowsRows(int64_t rows) const;

  struct Occurrence {
    int64_t step = 1;        // from 1
    int64_t microbatch = 0;  // from 0
    int64_t dp_rank = 0;     // the first replica that has it
  };
  // The first microbatch with this many rows, where the sample count fixes it.
  std::optional<Occurrence> FirstWith(int64_t rows) const;

  // Whether every replica is certain to take this step of a pass.
  bool AllReplicasTake(int64_t step) const;
  // Whether all replicas are certain to have as many samples, and so the same rows at each point.
  bool SharesAreEqual() const {
    return !exact_shares || replicas == 1 || (samples > 0 && samples % replicas == 0);
  }
};

}  // namespace ppc
