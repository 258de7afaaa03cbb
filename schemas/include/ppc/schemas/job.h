// A model after its checks: sizes resolved, names looked up and expressions parsed.
// The compiler, the verifier and the executor each derive it from the model for themselves.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/expression.h"
#include "ppc/schemas/network.h"
#include "ppc/schemas/sizes.h"
#include "ppc/schemas/source_map.h"
#include "ppc/schemas/tensor_type.h"

namespace ppc {

namespace v1 {
class Model;
class Tensor;
}  // namespace v1

// The enums here are numbered as in model.proto.
enum class Varies { kByStep, kByMicrobatch, kByRank };
enum class Group { kWorld, kData, kTensor, kPipeline, kContext, kExpert };
enum class Pass { kForward, kBackwardInput, kBackwardWeight };

Axes AxesOf(Group group);
std::string GroupName(Group group);  // "TENSOR"

struct SymbolSpec {
  std::string name;
  Interval range;
  Varies varies = Varies::kByStep;
  std::optional<int64_t> typical = {};  // With one, the symbol is *open*; see model.proto.

  // The values that costs and receive buffers allow for.
  Interval CostedRange() const { return {range.min, typical.value_or(range.max)}; }
};

struct Assumption {
  std::string text;
  Expr condition;
  // Which proofs rely on it, and so when the executor checks it. One that uses only BY_STEP
  // symbols serves both.
  bool for_layers = false;
  bool for_collectives = false;
};

// Of one copy of a layer, or of a stage. Times are in nanoseconds.
struct Work {
  int64_t forward = 0;
  int64_t backward_input = 0;
  int64_t backward_weight = 0;
  int64_t activation_bytes = 0;   // held from the forward to the input gradient
  int64_t weight_grad_bytes = 0;  // held from then until the weight gradient
  int64_t parameter_bytes = 0;    // held throughout; of what is sharded, one shard
  // Held besides, only while the stage computes: what a recomputed layer makes and drops again.
  int64_t transient_bytes = 0;
};

// What a copy of a layer, or a stage, spends on other things than its own compute, in nanoseconds.
struct Overhead {
  // Parts of Work's times: what is waited for collectives, by Pass and Group, and recomputation.
  std::array<std::array<int64_t, 6>, 3> waits = {};
  int64_t recomputation = 0;
  // Of each of the plan's gathers and scatters, under Cluster.zero.
  int64_t gather = 0;
  int64_t scatter = 0;
  // Once a step, in this order; see Traffic.When. A cover is compute that runs beside the calls.
  int64_t reduction = 0;
  int64_t reduction_cover = 0;
  int64_t closing = 0;
  int64_t optimizer = 0;
  int64_t update = 0;
  int64_t update_cover = 0;

  void Add(const Overhead& other, int64_t copies);
  int64_t WaitIn(Pass pass) const;
};

struct CollectiveSpec {
  std::string name;
  CollectiveKind kind = CollectiveKind::kAllReduce;
  Group group = Group::kWorld;
  Phase phase = Phase::kTrain;       // of the trainer's
  std::optional<TensorType> tensor;  // none for a barrier
  std::optional<Expr> root;          // for a broadcast
  Expr when = 1;
  Pass pass = Pass::kForward;  // of a layer's
  bool training_only = false;

  // Of a layer's.
  bool RunsIn(Phase of) const {
    return of == Phase::kTrain || (pass == Pass::kForward && !training_only);
  }
  std::vector<Expr> Expressions() const;
  std::string KindTitle() const;  // "the all-reduce"
  std::string Title() const;      // "the all-reduce `sum`"
};

struct LimitSpec {
  Expr condition;
  std::string reason;
};

// What a layer's sharded parameters take while they are whole.
struct WholeBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t gradient_shards = 0;  // The parameter bytes count these.
};

struct LayerMemory;  // see stage_memory.h

struct LayerSpec {
  std::string name;
  Tuple inputs;
  Tuple outputs;
  std::vector<int> reads;  // into Job::data
  int first_copy = 0;      // its place among all layers, counting repeats
  int repeat = 1;
  bool recompute = false;
  Work work;                                       // of one copy, with recomputation allowed for
  std::shared_ptr<const LayerMemory> memory = {};  // null unless some layer declares a Memory
  std::vector<LimitSpec> limits = {};
  std::vector<CollectiveSpec> collectives = {};
  WholeBytes whole = {};
  Overhead overhead = {};
};

struct TieSpec {
  std::vector<int> layers;  // into Job::layers; every copy of each shares the parameter
  TensorType parameter;
  int64_t parameter_bytes = 0;  // its part of each of those layers' parameter bytes
};

// The sizes (world, pp, dp, tp, cp, ep) are already folded into every expression.
struct Job {
  Sizes sizes;
  std::vector<SymbolSpec> symbols;
  std::vector<Assumption> assumptions;
  Tuple data;
  std::vector<LayerSpec> layers;
  std::vector<TieSpec> ties;
  std::vector<CollectiveSpec> collectives;
  Feed train;
  std::optional<Feed> eval;
  int64_t memory_bytes = 0;            // 0 where there is no limit
  int64_t activation_limit_bytes = 0;  // likewise
  Network network;
  int64_t message_parts = 1;  // A rank sends one of these; see Estimate.scatters_messages.
  int64_t trainer_time = 0;   // of the trainer's collectives after a training step, in nanoseconds
  bool has_experts = false;   // in a layer, and an expert axis to spread them over
  bool is_captured = false;   // Its layers then list all their collectives.

  const Feed& feed(Phase phase) const { return phase == Phase::kTrain ? train : *eval; }
  std::vector<Phase> phases() const;
  const SymbolSpec* FindSymbol(const std::string& name) const;
  bool HasOpenSymbols() const;

  // A *copy* is one layer, counting repeats: what a Stage's first_layer and layer_count count.
  int copy_count() const { return layers.back().first_copy + layers.back().repeat; }
  int LayerIndexOf(int copy) const;
  const LayerSpec& LayerOf(int copy) const { return layers[LayerIndexOf(copy)]; }
  Work WorkOf(int first_copy, int count) const;
  Overhead OverheadOf(int first_copy, int count) const;
  // Whether any of these copies shares the tie's parameter.
  bool Holds(const TieSpec& tie, int first_copy, int count) const;

  // The costed ranges of the declared symbols, and that of `b` within `rows`.
  Box CostedRanges(Interval rows) const;
  // An upper bound over those, nearly always exact, on an expression that layers may use.
  int64_t Largest(const Expr& expr, Phase phase) const;
  int64_t PayloadBytes(const Tuple& tuple, Phase phase) const;  // at its largest
  // Of a message between two pipeline ranks, in nanoseconds.
  int64_t TransferTime(int64_t payload_bytes, int from, int to) const;

  // The groups that layers are given: the tensor group, and those of their collectives.
  std::set<Group> LayerGroups() const;
  // False for a layer's call that no rank of a proved plan makes: its `when` is never true, or its
  // group reaches into other stages, which is a fault wherever it can be made.
  bool MayRunInLayer(const CollectiveSpec& call) const;
  bool SpansReplicasInLayer(const CollectiveSpec& call) const {
    return MayRunInLayer(call) && sizes.ReplicasAlong(AxesOf(call.group)) > 1;
  }
  // Whether a layer's collective in this phase has members in other replicas.
  bool LayersSpanReplicas(Phase phase) const;
  // Whether a replica with no data can make all those calls, and leave the others' results alone.
  bool AllowsFillers(Phase phase) const;
  // Whether the executor refuses a layer's call in this group unless the layer lists it.
  bool ChecksCallsIn(Group group) const;
  // See PlannedCollective.ROWS in plan.proto.
  bool NeedsRows(Phase phase) const {
    return LayersSpanReplicas(phase) || (phase == Phase::kEval && sizes.zero > 0);
  }

  // See PlannedCollective.EPILOGUE in plan.proto.
  bool NeedsEpilogue(Phase phase) const;
  bool EpilogueSpansWorld(Phase phase, int64_t step) const;
};

// Rounded, and kept within the limit of one cost.
int64_t Nanoseconds(double microseconds);

// Reports every fault that the model shows without a solver. It gives a job if the rest can still
// be checked, so also after a `batch-mismatch`: look at `out` to know whether the model is sound.
std::optional<Job> AnalyzeModel(const v1::Model& model, const SourceMap& source, Diagnostics& out);

// Parses a tensor under the rules for layers. `where` is its place.
std::optional<TensorType> AnalyzeTensor(const v1::Tensor& tensor, const Job& job,
                                        const Location& where, Diagnostics& out);

// Reports it if a job of these sizes is started on `world` ranks, which is another number.
void CheckWorldSize(const Sizes& sizes, int64_t world, const SourceMap& source, Diagnostics& out);

}  // namespace ppc
