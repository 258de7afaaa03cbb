// Lowers one of a plan's programs, for the matcher and the wait graph.
//
// Only what spans pipeline ranks is lowered. A collective among replicas alone stands at the same
// point in the list of each of its members, so it can be part of no cycle.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/deadlock_rules.h"
#include "plan/plan_rules.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"
#include "schedule/action_lowering.h"

namespace ppc {
namespace {

// The ranks' collectives share one order, as they may share one communicator.
constexpr uint32_t kAllRanks = 1;
// Signatures below this are indices into Plan::collectives.
constexpr uint32_t kFirstOfLayers = UINT16_MAX + 1;

// Under STRICT a rank stays at each post until it has ended, so compute and waits hold up no one.
enum class Detail { kPostsAlone, kWhole };

class PlanLowering {
 public:
  PlanLowering(const PlanProgram& plan, const ProofContext& context, ActionIndex& actions,
               Detail detail)
      : plan_(plan),
        detail_(detail),
        context_(context),
        actions_(actions),
        program_{.name = plan.name()},
        lowering_(actions, plan.rank_count(), program_) {
    program_.describe = [this](int rank, const Item& item) { return Words(rank, item); };
    program_.locate = [this](int rank, const Item& item) { return Locate(rank, item); };
    program_.communicators.push_back(program_.communicators[0]);
    ListCommunicators();
    ListLayerCalls();
    size_t operations = 0;
    for (int rank = 0; rank < plan.rank_count(); ++rank) operations += plan.rank(rank).ops.size();
    program_.items.reserve(operations + operations / 3);
    for (int rank = 0; rank < plan.rank_count(); ++rank) AddRank(rank);
  }

  // From then on, a post's communicator only says which stream it queues on.
  Matching MatchAndAssignStreams() {
    Matching matching = Match(program_, Pairing::kNamedInOrder);
    for (Item& item : program_.items) {
      if (item.kind != Item::Kind::kCollective) continue;
      item.communicator =
          item.signature < kFirstOfLayers ? plan_.plan.collectives[item.signature].stream() : 0;
    }
    return matching;
  }

  const Program& program() const { return program_; }

 private:
  // Into Job::layers and its collectives.
  using LayerCall = std::pair<int, int>;

  void ListCommunicators() {
    for (const Planned& call : plan_.plan.collectives) {
      const v1::RankGroup& group = plan_.plan.groups[call.group()];
      std::optional<uint32_t>& communicator = communicators_.emplace_back();
      if ((AxesOf(group) & kPipelineAxis) != 0) communicator = kAllRanks;
      if (group.pipeline_ranks().empty()) continue;
      communicator = program_.communicators.size();
      program_.communicators.emplace_back(group.pipeline_ranks().begin(),
                                          group.pipeline_ranks().end());
    }
  }

  // For each stage, the calls of its forward and its backward. A layer that communicates in its
  // backward may well be one that cannot be split, so all of those count for the first half.
  void ListLayerCalls() {
    layer_calls_.resize(plan_.plan.stages.size());
    bool gets_gradient = true;
    for (int stage = static_cast<int>(layer_calls_.size()) - 1;
         plan_.is_step() && plan_.rank_count() > 1 && stage >= 0; --stage) {
      auto& [forward, backward] = layer_calls_[stage];
      const int first = static_cast<int>(plan_.plan.stages[stage].first_layer());
      const int end = first + static_cast<int>(plan_.plan.stages[stage].layer_count());
      for (int copy = first; copy < end; ++copy) AddCalls(stage, copy, Pass::kForward, forward);
      for (int copy = end - 1; copy >= first && gets_gradient; --copy) {
        const LayerSpec& layer = plan_.job.LayerOf(copy);
        if (layer.recompute) AddCalls(stage, copy, Pass::kForward, backward);
        AddCalls(stage, copy, Pass::kBackwardInput, backward);
        AddCalls(stage, copy, Pass::kBackwardWeight, backward);
        gets_gradient = std::ranges::any_of(layer.inputs, &TensorType::requires_grad);
      }
    }
  }

  void AddCalls(int stage, int copy, Pass pass, std::vector<LayerCall>& calls) {
    const int layer = plan_.job.LayerIndexOf(copy);
    const int rank = static_cast<int>(plan_.plan.stages[stage].rank());
    const std::vector<CollectiveSpec>& all = plan_.job.layers[layer].collectives;
    for (int i = 0; i < std::ssize(all); ++i) {
      if (all[i].pass != pass || !all[i].RunsIn(plan_.phase()) ||
          (AxesOf(all[i].group) & kPipelineAxis) == 0)
        continue;
      const auto [entry, is_new] = is_made_.try_emplace({{layer, i}, rank});
      if (is_new) entry->second = MayMakeCall(context_, layer, i, rank, plan_.phase());
      if (entry->second) calls.emplace_back(layer, i);
    }
  }

  const CollectiveSpec& SpecOf(LayerCall call) const {
    return plan_.job.layers[call.first].collectives[call.second];
  }

  void AddRank(int rank) {
    std::map<uint16_t, ItemId> under_way;
    const std::vector<Op>& ops = plan_.rank(rank).ops;
    for (uint32_t index = 0; index < ops.size(); ++index) {
      const Op& op = ops[index];
      if (const std::optional<Action> action = ActionOf(op, plan_.plan)) {
        if (!actions_.Record(rank, static_cast<int32_t>(index), *action)) continue;
        if (op.is_message() || detail_ == Detail::kWhole) lowering_.Add(*action, op.peer, index);
        if (op.is_compute() && op.kind != Op::kBackwardWeight) AddLayerCalls(op, index);
      } else if (op.kind == Op::kWait) {
        if (detail_ == Detail::kWhole && actions_.layout().rank[op.stage] == rank) {
          lowering_.WaitForSend(SendEndedBy(op), index);
        }
      } else if (op.kind == Op::kCollectiveWait) {
        if (const auto post = under_way.extract(op.index)) Wait(post.mapped(), index);
      } else if (op.kind == Op::kCollective && communicators_[op.index]) {
        under_way[op.index] = Post(*communicators_[op.index], op.index, index);
      }
    }
    program_.EndRank();
  }

  void AddLayerCalls(const Op& op, uint32_t source) {
    for (const LayerCall& call : layer_calls_[op.stage][op.kind == Op::kForward ? 0 : 1]) {
      // Such calls are a fault from the first on, so the rest of a great many add nothing.
      if (std::ssize(call_of_item_) > limits::kStageMicrobatches) return;
      const ItemId post =
          Post(kAllRanks, kFirstOfLayers + static_cast<int>(SpecOf(call).kind), source);
      call_of_item_[post] = call;
      Wait(post, source);
    }
  }

  ItemId Post(uint32_t communicator, uint32_t signature, uint32_t source) {
    return program_.Add({.kind = Item::Kind::kCollective,
                         .communicator = communicator,
                         .signature = signature,
                         .source = source});
  }

  void Wait(ItemId post, uint32_t source) {
    program_.Add({.kind = Item::Kind::kWait, .target = post, .source = source});
  }

  const LayerCall* CallOf(const Item& item) const {
    const auto found = call_of_item_.find(&item - program_.items.data());
    return found == call_of_item_.end() ? nullptr : &found->second;
  }

  std::string Words(int rank, const Item& item) const {
    std::string op = Describe(plan_.rank(rank).ops[item.source], plan_.plan);
    const LayerCall* call = CallOf(item);
    if (call == nullptr) return op;
    return fmt::format("{} of layer {} over the {} group, in {}", SpecOf(*call).Title(),
                       Quoted(plan_.job.layers[call->first].name), GroupName(SpecOf(*call).group),
                       op);
  }

  Location Locate(int rank, const Item& item) const {
    const LayerCall* call = CallOf(item);
    if (call == nullptr) return plan_.Locate(rank, static_cast<int>(item.source));
    return LocateInLayer(context_.source, call->first, plan_.job.layers[call->first].name,
                         "collectives", call->second);
  }

  const PlanProgram& plan_;
  Detail detail_;
  const ProofContext& context_;
  ActionIndex& actions_;
  Program program_;
  ActionLowering lowering_;
  std::vector<std::optional<uint32_t>> communicators_;              // by planned collective
  std::vector<std::array<std::vector<LayerCall>, 2>> layer_calls_;  // by stage
  std::map<ItemId, LayerCall> call_of_item_;
  std::map<std::pair<LayerCall, int>, bool> is_made_;  // on a pipeline rank
};

bool HasLayerCallAcrossStages(const Job& job) {
  return job.sizes.pp > 1 && std::ranges::any_of(job.LayerGroups(), [](Group group) {
           return (AxesOf(group) & kPipelineAxis) != 0;
         });
}

}  // namespace

StageLayout LayoutOf(const PlanProgram& plan) {
  StageLayout layout{.microbatches =
                         plan.is_step() ? static_cast<int>(plan.job.sizes.accumulation) : 0};
  const auto any_gradient = [](const Tuple& tuple) {
    return std::ranges::any_of(tuple, &TensorType::requires_grad);
  };
  for (int stage = 0; stage < static_cast<int>(plan.plan.stages.size()); ++stage) {
    layout.rank.push_back(static_cast<int>(plan.plan.stages[stage].rank()));
    // Where the two sides disagree, that has been reported, and the message counts as there.
    layout.returns_gradient.push_back(stage > 0 &&
                                      (any_gradient(plan.FirstLayer(stage).inputs) ||
                                       any_gradient(plan.LastLayer(stage - 1).outputs)));
  }
  return layout;
}

void CheckCommunication(const PlanProgram& plan, const ProofContext& context,
                        const VerifyOptions& options, ActionIndex& actions, Findings& findings) {
  const Semantics semantics = options.semantics.value_or(Semantics::kStrict);
  if (PlanLowering posts(plan, context, actions, Detail::kPostsAlone);
      semantics == Semantics::kStrict && !options.cross_check) {
    const Matching matching = posts.MatchAndAssignStreams();
    if (matching.faults.empty() && FindDeadlock(posts.program(), matching, {}).empty()) return;
  }
  // A report says how the other semantics fare, so it needs all the items.
  Diagnostics told_already;
  ActionIndex again(actions.layout(), [](int, int32_t) { return Location(); }, told_already);
  PlanLowering lowered(plan, context, again, Detail::kWhole);
  const Matching matching = lowered.MatchAndAssignStreams();
  Findings own;
  CheckCommunication(lowered.program(), matching, semantics, options.cross_check && plan.is_step(),
                     own);
  if (HasLayerCallAcrossStages(plan.job)) {
    Diagnostics with_remedy;
    for (Diagnostic each : own.diagnostics.all()) {
      with_remedy.Add(
          std::move(each.Help("stages never work on a microbatch at the same time, so give the "
                              "layer a group within its stage: DATA, TENSOR, CONTEXT or EXPERT "
                              "(the default is WORLD)")));
    }
    own.diagnostics = std::move(with_remedy);
  }
  findings.Append(std::move(own));
}

}  // namespace ppc
