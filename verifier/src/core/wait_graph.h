// Decides deadlock for all timings at once.
//
// A program names every peer, so which posts meet does not depend on timing. Each item then has two
// events, its start and its end, and each event happens once a fixed set of other events has. No
// event ever prevents another, so every timing reaches the same events: all of them, unless some
// wait for each other in a cycle. A semantics only supplies the edges. The cost is linear.
#pragma once

#include <optional>
#include <vector>

#include "core/matching.h"
#include "ppc/verifier/options.h"

namespace ppc {

// ProcessGroupNCCL's two ways to give posts a stream. When lazy, unbatched sends and receives get
// their own for each pair of ranks; when eager, all use the group's.
enum class Mapping { kEager, kLazy };

struct WaitRules {
  Semantics semantics = Semantics::kStrict;
  Mapping mapping = Mapping::kEager;  // for kStreams
  bool buffered_sends = false;        // a send ends without its receive; not for kStrict
};

// `stuck` cannot end before `awaited` starts, which is behind the next hop's `stuck`.
struct Hop {
  // A batch whose post `met` meets the post before it on the way, and ends only with its `held`.
  struct Batch {
    ItemId met;
    ItemId held;
  };

  ItemId stuck;
  ItemId awaited;
  std::vector<Batch> through;  // what links the two, if they do not meet; only under kStrict
};

// Empty if there is no deadlock.
std::vector<Hop> FindDeadlock(const Program& program, const Matching& matching,
                              const WaitRules& rules);

// The same verdict by other means: Z3 looks for a time for every event. It is far slower, so it
// gives nothing for a large program, or if it runs out of work.
inline constexpr size_t kMostItemsForZ3 = 2000;
std::optional<bool> DeadlocksByZ3(const Program& program, const Matching& matching,
                                  const WaitRules& rules);

}  // namespace ppc
