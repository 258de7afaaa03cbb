// What a model's costs say that one microbatch holds on one stage. How many of those a rank holds
// at once, and what else it holds, the compiler and the verifier each work out for themselves.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ppc/schemas/job.h"

namespace ppc {

// A layer's Memory (see model.proto), with every default filled in.
struct LayerMemory {
  struct Pass {
    int64_t bytes = 0;
    int64_t with_outputs = 0;
    int64_t with_gradients = 0;
    int64_t waiting = 0;
    int64_t finishing = 0;
  };
  enum class Until { kWeightGradient, kInputGradient, kForward };  // as in model.proto
  struct Member {
    int64_t type_bytes = 0;
    int64_t gradient_bytes = 0;
    Until needed = Until::kWeightGradient;
    bool strided = false;
    // Of an input:
    bool copied = false;
    // Of an output:
    int64_t storage_bytes = 0;
    std::optional<int> view_of_input;
    std::optional<int> view_of_output;
    bool frees_gradient = false;
  };

  int64_t own_activation_bytes = 0;
  int64_t own_weight_grad_bytes = 0;
  Pass forward;
  Pass backward;
  Pass backward_input;
  Pass backward_weight;
  std::optional<int64_t> eval_bytes;
  std::vector<Member> inputs;
  std::vector<Member> outputs;
  bool opaque = false;
  int64_t replay_bytes = 0;
  int64_t packed_gradients = 0;
  int64_t packed_bytes = 0;
};

// What the stage is given for an action is not counted here: it lies in a receive slot, or is a
// result of its neighbour on the same rank.
struct StageMemory {
  int64_t held = 0;      // from the forward to the input gradient
  int64_t deferred = 0;  // from then until the weight gradient
  // The most during each action, with `held` or `deferred`.
  int64_t forward_peak = 0;
  int64_t backward_peak = 0;
  int64_t input_peak = 0;
  int64_t weight_peak = 0;

  // Whether the layers declare their Memory. If not, the fields below are 0, the peaks leave out
  // the results, and a result counts as its message's size from the start of its action.
  bool itemized = false;
  // Activations first, then gradients: what an action leaves behind besides `held`, until its send
  // has ended or the neighbour on the same rank has used it.
  int64_t result[2] = {};
  // The rest of the outputs, which an unfinished send keeps beyond the backward.
  int64_t held_result = 0;
  int64_t closing = 0;  // needed at the end of the step, when no microbatch is left
};

struct StageSpan {
  int first_copy = 0;
  int count = 0;
  bool after_local = false;  // whether the stage before it is on the same rank
  bool before_local = false;

  auto operator<=>(const StageSpan&) const = default;
};

StageMemory MemoryOfStage(const Job& job, const StageSpan& place, Phase phase);

// What a stage's sharded parameters take beyond its parameter bytes; see PlannedCollective.GATHER.
struct ShardMemory {
  int64_t kept_weights = 0;  // from a GATHER to its RELEASE
  // From the start of each kind of gather to its wait.
  int64_t gather = 0;
  int64_t brief_gather = 0;
  // If only the last backward pass has a SCATTER: from the first gradient to that one's wait.
  int64_t kept_gradients = 0;
  // If each has: during it, and from then to its wait.
  int64_t scatter = 0;
  int64_t scatter_tail = 0;
  // Also then, from the first split backward to the last wait: gradients that the first half makes.
  int64_t early_gradients = 0;
};

ShardMemory ShardMemoryOfStage(const Job& job, const StageSpan& place);

}  // namespace ppc
