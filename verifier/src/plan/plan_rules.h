// The rules about a plan's own parts: its stages, its types and its lists of operations.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/declaration_rules.h"
#include "ppc/schemas/files.h"
#include "ppc/verifier/options.h"
#include "schedule/action_index.h"

namespace ppc {

// One of the plan's programs, with all that the rules need beside it.
struct PlanProgram {
  const Plan& plan;
  const SourceMap& source;  // of the plan
  const Job& job;
  const std::vector<Tuple>& types;
  Role role;

  std::string name() const { return RoleName(role); }
  const RankProgram& rank(int index) const { return plan.program(role)[index]; }
  int rank_count() const { return static_cast<int>(plan.program(role).size()); }
  // Whether it runs microbatches, rather than one reduction.
  bool is_step() const { return role == Role::kTrain || role == Role::kEval; }
  Phase phase() const { return PhaseOf(role); }

  const LayerSpec& FirstLayer(int stage) const;
  const LayerSpec& LastLayer(int stage) const;

  Location Locate(int rank_index, int op_index) const;
  Location LocateRank(int rank_index) const;
};

// Every layer is in one stage, and every rank has a stage. Returns whether that is so.
bool CheckStages(const Plan& plan, const Job& job, const SourceMap& source,
                 const SourceMap& model_source, Diagnostics& out);

// The plan lists the groups that it needs, and each collective has the kind, group and type of its
// purpose. Returns whether that is so.
bool CheckTables(const Plan& plan, const Job& job, const SourceMap& source, Diagnostics& out);

// The peers of each layer make the same calls in each pass. A call that reaches other pipeline
// ranks is left to CheckCommunication.
void CheckLayerCollectives(const ProofContext& context, const Plan& plan);
// Whether a member of this pipeline rank makes the layer's call for any microbatch.
bool MayMakeCall(const ProofContext& context, int layer, int call, int pp_rank, Phase phase);

// There is a list for each rank, and every index in it refers to something. The rules below rely
// on that. Returns whether it is so.
bool CheckReferences(const PlanProgram& plan, Diagnostics& out);

// Fills `actions`, and pairs the program's posts and looks for a deadlock among them.
void CheckCommunication(const PlanProgram& plan, const ProofContext& context,
                        const VerifyOptions& options, ActionIndex& actions, Findings& findings);
StageLayout LayoutOf(const PlanProgram& plan);

// Each end of a message carries what its stage declares.
void CheckMessageTypes(const PlanProgram& plan, const SourceMap& model_source,
                       AgreementRule& agreement);

// Each collective that the program needs is there once, at a point where its inputs are final,
// and has one wait in time.
void CheckCollectiveOrder(const PlanProgram& plan, const ActionIndex& actions, Diagnostics& out);

// Under Cluster.zero, each compute has whole weights, and each gradient reaches its shard in time.
void CheckShards(const PlanProgram& plan, Diagnostics& out);

// The place of each send's wait in its rank's list, by the message's signature.
using WaitIndices = std::vector<int32_t>;
// Each send has one wait, after it.
WaitIndices CheckWaits(const PlanProgram& plan, const ActionIndex& actions, Diagnostics& out);

// These two need a program whose dataflow is sound.
// Each receive fits its slot, and no slot is refilled while anything may alias it.
void CheckSlots(const PlanProgram& plan, const ActionIndex& actions, const WaitIndices& waits,
                const ProofContext& context);

struct MemoryPeak {
  int64_t activations = 0;
  int64_t total = 0;
};
// Each rank's peak is within the limits. Returns the highest peaks.
MemoryPeak CheckMemory(const PlanProgram& plan, const SourceMap& model_source, Diagnostics& out);

}  // namespace ppc
