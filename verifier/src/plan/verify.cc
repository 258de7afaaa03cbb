// The order in which the rules run, and what a plan that passes them all has been proved to do.
#include "ppc/verifier/verify.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/deadlock_rules.h"
#include "plan/plan_rules.h"
#include "plan/summary.h"
#include "ppc/schemas/plan_ops.h"
#include "ppc/schemas/text.h"
#include "schedule/action_lowering.h"

namespace ppc {
namespace {

using Op = v1::Op;

// Returns false if the assumptions are unusable, since then no query about shapes means anything.
bool CheckDeclarations(const ProofContext& context, SizeRule& sizes, AgreementRule& agreement,
                       const std::map<int, int>& stage_starts) {
  const int64_t errors = context.out.error_count();
  CheckAssumptions(context);
  if (context.out.error_count() > errors) return false;
  sizes.CheckModel();
  agreement.CheckNeighbours(stage_starts);
  CheckTrainerCollectives(context);
  return true;
}

// The communicator of a collective that spans pipeline ranks. One among replicas alone stands at
// the same place in the list of each of its members, so it can be part of no cycle.
std::optional<uint32_t> CommunicatorOf(const Op& op, const Job& job) {
  if (op.kind() == Op::REDUCE_TIE) return 2 + op.index();
  if (op.kind() == Op::SUM_WEIGHTS) return std::nullopt;
  const Group group =
      op.kind() == Op::COLLECTIVE ? job.collectives[op.index()].group : Group::kWorld;
  return group == Group::kWorld || group == Group::kPipeline ? std::optional(1U) : std::nullopt;
}

Program Lower(const PlanProgram& plan, ActionIndex& actions) {
  Program program{.name = plan.name()};
  program.describe = [&plan](int rank, const Item& item) {
    return Describe(plan.rank(rank).ops(static_cast<int>(item.source)), plan.plan.model());
  };
  program.locate = [&plan](int rank, const Item& item) {
    return plan.Locate(rank, static_cast<int>(item.source));
  };
  ActionLowering lowering(actions, plan.rank_count(), program);
  program.communicators.push_back(program.communicators[0]);
  for (const TieSpec& tie : plan.job.ties) program.communicators.push_back(plan.Holders(tie));
  size_t operations = 0;
  for (const v1::RankProgram& list : plan.program().ranks()) operations += list.ops_size();
  program.items.reserve(operations + operations / 4);

  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    for (int index = 0; index < plan.rank(rank).ops_size(); ++index) {
      const Op& op = plan.rank(rank).ops(index);
      const auto source = static_cast<uint32_t>(index);
      if (const std::optional<Action> action = ActionOf(op)) {
        if (actions.Record(rank, index, *action)) {
          lowering.Add(*action, static_cast<int>(op.peer()), source);
        }
      } else if (op.kind() == Op::WAIT) {
        if (actions.layout().rank[op.stage()] == rank) {
          lowering.WaitForSend(SendEndedBy(op), source);
        }
      } else if (const std::optional<uint32_t> communicator = CommunicatorOf(op, plan.job)) {
        const ItemId post = program.Add({.kind = Item::Kind::kCollective,
                                         .communicator = *communicator,
                                         .signature = op.index() * Op::Kind_ARRAYSIZE + op.kind(),
                                         .source = source});
        program.Add({.kind = Item::Kind::kWait, .target = post, .source = source});
      }
    }
    program.EndRank();
  }
  return program;
}

StageLayout LayoutOf(const PlanProgram& plan) {
  StageLayout layout{.microbatches =
                         plan.is_step() ? static_cast<int>(plan.job.sizes.accumulation) : 0};
  const auto any_gradient = [](const Tuple& tuple) {
    return std::ranges::any_of(tuple, &TensorType::requires_grad);
  };
  for (int stage = 0; stage < plan.plan.stages_size(); ++stage) {
    layout.rank.push_back(static_cast<int>(plan.plan.stages(stage).rank()));
    // Where the two sides disagree, that has been reported, and the message counts as there.
    layout.returns_gradient.push_back(stage > 0 &&
                                      (any_gradient(plan.FirstLayer(stage).inputs) ||
                                       any_gradient(plan.LastLayer(stage - 1).outputs)));
  }
  return layout;
}

class PlanCheck {
 public:
  PlanCheck(const PlanFile& file, const Job& job, const SourceMap& model_source,
            const VerifyOptions& options, Findings& findings)
      : file_(file),
        options_(options),
        findings_(findings),
        out_(findings.diagnostics),
        prover_(options.solver_limit),
        context_{job, model_source, prover_, out_},
        sizes_(context_),
        agreement_(context_) {}

  void Run() {
    const v1::Plan& plan = *file_.plan;
    const bool stages_sound = CheckStages(plan, context_.job, file_.source, context_.source, out_);
    std::map<int, int> stage_starts;
    for (int i = 1; stages_sound && i < plan.stages_size(); ++i) {
      stage_starts[static_cast<int>(plan.stages(i).first_layer())] = i;
    }
    if (!CheckDeclarations(context_, sizes_, agreement_, stage_starts)) return;
    ReadTypes();
    if (!stages_sound || out_.Has(Code::kBadInput)) return;
    for (const Role role : {Role::kTrain, Role::kNorm, Role::kEval, Role::kEvalEnd}) {
      const PlanProgram program{plan, file_.source, context_.job, types_, role};
      if (CheckReferences(program, out_) && program.rank_count() > 0) CheckProgram(program);
    }
  }

  std::vector<Tuple> TakeTypes() { return std::move(types_); }
  const MemoryPeak& peak() const { return peak_; }

 private:
  void ReadTypes() {
    for (int i = 0; i < file_.plan->types_size(); ++i) {
      Location where{.file = file_.source.file(), .label = fmt::format("type {}", i)};
      Tuple& tuple = types_.emplace_back();
      for (const v1::Tensor& member : file_.plan->types(i).members()) {
        if (auto type = AnalyzeTensor(member, context_.job, where, out_)) {
          tuple.push_back(std::move(*type));
        }
      }
      sizes_.Check(tuple, [&](int) { return where; });
    }
  }

  void CheckProgram(const PlanProgram& plan) {
    const StageLayout layout = LayoutOf(plan);
    Findings order;
    ActionIndex actions(
        layout, [&plan](int rank, int32_t index) { return plan.Locate(rank, index); },
        order.diagnostics);
    {
      const Program program = Lower(plan, actions);
      CheckCommunication(program, Match(program, Pairing::kNamedInOrder),
                         options_.semantics.value_or(Semantics::kStrict),
                         options_.cross_check && plan.is_step(), order);
    }
    // Ranks that disagree on their collectives have been told so once already.
    if (!order.diagnostics.Has(Code::kCollectiveMismatch)) {
      CheckCollectiveOrder(plan, actions, order.diagnostics);
    }
    WaitIndices waits;
    if (plan.is_step()) {
      CheckDataflow(actions, {.backward = plan.role == Role::kTrain},
                    {file_.source.file(), 0, 0, plan.name() + " program"}, order.diagnostics);
      waits = CheckWaits(plan, actions, order.diagnostics);
    }
    const bool complete = !order.diagnostics.Has(Code::kBadDataflow) &&
                          !order.diagnostics.Has(Code::kUnmatchedSend) &&
                          !order.diagnostics.Has(Code::kUnmatchedRecv);
    findings_.Append(std::move(order));
    CheckMessageTypes(plan, context_.source, agreement_);
    if (!plan.is_step() || !complete) return;
    CheckSlots(plan, actions, waits, context_);
    const MemoryPeak peak = CheckMemory(plan, context_.source, out_);
    peak_ = {std::max(peak_.activations, peak.activations), std::max(peak_.total, peak.total)};
  }

  const PlanFile& file_;
  const VerifyOptions& options_;
  Findings& findings_;
  Diagnostics& out_;
  Prover prover_;
  ProofContext context_;
  SizeRule sizes_;
  AgreementRule agreement_;
  std::vector<Tuple> types_;
  MemoryPeak peak_;
};

void WarnIfNoData(const Job& job, const SourceMap& source, Diagnostics& out) {
  for (const Phase phase : job.phases()) {
    const Feed& feed = job.feed(phase);
    if (feed.samples == 0 || feed.Microbatches(0) > 0) continue;
    const std::string field = phase == Phase::kTrain ? "train_set" : "eval_set";
    out.Warning(Code::kBatchMismatch,
                fmt::format("{} gives no microbatch: a replica's {} are all dropped", field,
                            Count(feed.Share(0), "sample")))
        .At(source.Find(field, field))
        .Help("use a smaller microbatch, or set last_batch to KEEP or PAD");
  }
}

// For a plan that was built in memory; a file has passed this on being read.
bool CheckHeader(const PlanFile& file, Diagnostics& out) {
  const v1::Plan* plan = file.plan.get();
  if (plan != nullptr && plan->format() == kPlanFormat && plan->version() >= 1 &&
      plan->complete() && std::max(plan->version(), plan->model().version()) <= kFormatVersion) {
    return true;
  }
  out.Error(
         Code::kBadInput,
         fmt::format("this is not a whole ppc plan of a format version up to {}", kFormatVersion))
      .At({file.source.file()})
      .Help("compile the model again");
  return false;
}

}  // namespace

void Findings::Append(Findings other) {
  diagnostics.Append(other.diagnostics);
  proved.insert(proved.end(), other.proved.begin(), other.proved.end());
  assumed.insert(assumed.end(), other.assumed.begin(), other.assumed.end());
  if (!cycle.empty()) return;
  cycle = std::move(other.cycle);
  cycle_program = std::move(other.cycle_program);
}

Verdict Verify(PlanFile file, const VerifyOptions& options) {
  Verdict verdict;
  Diagnostics& out = verdict.diagnostics;
  if (!CheckHeader(file, out)) return verdict;
  if (file.plan.use_count() > 1) {
    const std::shared_ptr<v1::Plan> shared = std::exchange(file.plan, NewPlan());
    *file.plan = *shared;
  }
  verdict.judged = file.plan;
  const SourceMap model_source = options.model_source ? *options.model_source : ModelSourceOf(file);
  std::optional<Job> job = AnalyzeModel(file.plan->model(), model_source, out);
  if (!job) return verdict;
  if (options.world_size && out.ok()) {
    CheckWorldSize(job->sizes, *options.world_size, model_source, out);
  }
  PlanCheck check(file, *job, model_source, options, verdict);
  check.Run();
  if (!out.ok()) {
    verdict.proved.clear();
    return verdict;
  }
  const Semantics semantics = options.semantics.value_or(Semantics::kStrict);
  WarnIfNoData(*job, model_source, out);
  Summarize(*file.plan, *job, semantics, check.peak(), verdict);
  if (semantics == Semantics::kStrict) {
    verdict.plan = VerifiedPlan(std::move(file.plan), std::move(*job), check.TakeTypes());
  }
  return verdict;
}

Diagnostics VerifyDeclarations(const ModelFile& model, const VerifyOptions& options) {
  Diagnostics of_sizes;
  Diagnostics out;
  if (const std::optional<Job> job = AnalyzeModel(model.model, model.source, of_sizes)) {
    Prover prover(options.solver_limit);
    const ProofContext context{*job, model.source, prover, out};
    SizeRule sizes(context);
    AgreementRule agreement(context);
    CheckDeclarations(context, sizes, agreement, {});
  }
  return out;
}

VerifiedPlan LoadVerifiedPlan(const std::filesystem::path& path) {
  Verdict verdict = Verify(ReadPlan(path));
  if (!verdict.plan) throw Error(std::move(verdict.diagnostics));
  return std::move(*verdict.plan);
}

}  // namespace ppc
