// From a compute order to all that a rank issues: sends, receives, waits and reductions.
//
// Each compute action is keyed by its simulated end, and each message just after its producer.
// Every rank lists its items by that key, so all ranks follow one global order, and that order
// cannot deadlock even if every operation blocks. A receive thereby comes just before the compute
// that is running when its message leaves, and overlaps it.
#pragma once

#include <vector>

#include "simulate/pipeline.h"
#include "simulate/timing.h"

namespace ppc {

// What moves a stage's shards. The collectives are numbered as their purposes in plan.proto.
enum class ShardMove : uint8_t { kNone, kRelease, kGather = 10, kBriefGather, kScatter };

struct Issued {
  Action action;
  bool is_wait = false;  // for the send `action`, or for the move
  // With one, `action` is the stage's reduction, and only names the stage.
  ShardMove move = ShardMove::kNone;
};

// The order must not deadlock.
std::vector<std::vector<Issued>> OrderIssue(const Pipeline& pipeline, const ActionLists& order,
                                            Phase phase = Phase::kTrain);

struct SlotAssignment {
  std::vector<int64_t> slot_bytes;
  std::vector<int> slot_of_receive;  // in the order of the list
};

// Gives each receive of one rank's list a slot, and reuses a slot once nothing can alias it.
SlotAssignment AssignSlots(const Pipeline& pipeline, const std::vector<Issued>& list);

}  // namespace ppc
