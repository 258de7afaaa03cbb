// The scheduling problem, free of tensors and files: stages with costs, on ranks.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "ppc/schemas/action.h"
#include "ppc/schemas/job.h"
#include "ppc/schemas/stage_memory.h"

namespace ppc {

enum class Placement { kLooped, kVee };

int RankOf(int stage, int ranks, Placement placement);

// Which layers each stage has, and where it runs.
struct Layout {
  std::vector<int> layer_counts;
  std::vector<int> ranks;

  bool operator==(const Layout&) const = default;
};
Layout AssignRanks(std::vector<int> layer_counts, int ranks, Placement placement);

struct PipelineStage {
  int rank = 0;
  Work work;
  StageMemory memory;
  // Of the messages to the next and the previous stage; 0 where that is on the same rank.
  int64_t activation_delay = 0;
  int64_t gradient_delay = 0;
  bool returns_gradient = true;
  // Activations first, then gradients: what it sends to another rank, and the slot for what it
  // receives from one.
  int64_t sent_bytes[2] = {};
  int64_t slot_bytes[2] = {};
  ShardMemory shards = {};
  // Whether they stay whole from one microbatch to the next, which saves traffic and takes memory.
  bool keeps_weights = true;
  bool keeps_gradients = true;
  Overhead overhead = {};
  int layers = 1;
};

// The sum of a tied parameter's gradient over the ranks that hold it.
struct TieSum {
  std::vector<int> ranks;
  int64_t time = 0;
};

// What a rank holds whatever it does.
struct Resident {
  int64_t parameters = 0;
  int64_t data = 0;
};

struct Pipeline {
  int ranks = 1;
  int microbatches = 1;
  std::vector<PipelineStage> stages;
  std::vector<Resident> resident = std::vector<Resident>(ranks);
  int64_t zero = 0;  // as in Sizes
  std::vector<TieSum> ties = {};
  int64_t trainer_time = 0;  // as in Job

  int stage_count() const { return static_cast<int>(stages.size()); }
  int64_t Duration(const Action& compute) const;
  // The change in a rank's activations over a compute action, and their rise while it runs.
  int64_t HeldChange(const Action& compute) const;
  int64_t HeldRise(const Action& compute) const;
  // The send that follows a compute action, if its result goes to another rank.
  std::optional<Action> SendAfter(const Action& compute) const {
    const bool is_forward = compute.kind == ActionKind::kForward;
    const Action send{is_forward ? ActionKind::kSendActivation : ActionKind::kSendGradient,
                      compute.stage, compute.microbatch};
    const int other = send.other_stage();
    const bool crosses = compute.kind != ActionKind::kBackwardWeight && other >= 0 &&
                         other < stage_count() &&
                         stages[other].rank != stages[compute.stage].rank &&
                         (is_forward || stages[compute.stage].returns_gradient);
    return crosses ? std::optional(send) : std::nullopt;
  }
  int64_t Delay(const Action& send) const;
  // The compute time of a step on each rank.
  std::vector<int64_t> BusyTimes() const;
};

// Every compute part takes one unit of time, and each forward holds one byte until its last part.
Pipeline UnitPipeline(const std::vector<int>& stage_ranks, int ranks, int microbatches);

// What crosses each boundary of a job's layers. Each answer is worked out once.
class Boundaries {
 public:
  Boundaries(const Job& job, Phase phase)
      : job_(job), phase_(phase), known_(2 * job.layers.size()) {}

  // In evaluation, a stage's activations last only for its forward, and scale with the rows.
  Pipeline PipelineOf(const Layout& layout);
  const Job& job() const { return job_; }

 private:
  struct Crossing {
    bool returns_gradient = false;
    // Activations first, then gradients.
    int64_t payload_bytes[2] = {};
    int64_t slot_bytes[2] = {};
  };
  // The boundary just before this layer, counting repeats.
  const Crossing& Before(int copy);
  StageMemory MemoryAt(const StageSpan& place);
  void AddTiesAndData(const Layout& layout, Pipeline& pipeline);
  void AddTieSums(const Layout& layout, Pipeline& pipeline) const;

  const Job& job_;
  Phase phase_;
  std::vector<std::optional<Crossing>> known_;  // before each layer, and between its copies
  std::map<StageSpan, StageMemory> memory_;
  std::vector<int64_t> data_bytes_;  // of each field, in one step
};

}  // namespace ppc
