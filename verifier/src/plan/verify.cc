// The order in which the rules run, and what a plan that passes them all has been proved to do.
#include "ppc/verifier/verify.h"

#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "plan/summary.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

// What the rules of a model and its plan share, and what they have shown so far.
struct PlanProof {
  const PlanFile* file;  // null where only the model is checked
  const VerifyOptions& options;
  const ProofContext& context;
  Findings& findings;

  SizeRule sizes{context};
  AgreementRule agreement{context};
  std::vector<Tuple> types = {};
  MemoryPeak peak = {};

  bool always = true;
  bool has_plan = file != nullptr;
  bool stages_are_sound = false;
  bool assumptions_hold = false;
  bool types_are_sound = false;  // and so are the stages and the assumptions
  bool tables_are_sound = false;
};

// The same for one of the plan's programs.
struct ProgramProof {
  PlanProof& whole;
  const PlanProgram plan;

  Findings order = {};  // the faults of the lists themselves
  const StageLayout layout = LayoutOf(plan);
  ActionIndex actions{layout, [this](int rank, int32_t index) { return plan.Locate(rank, index); },
                      order.diagnostics};
  WaitIndices waits = {};
};

bool Always(const ProgramProof&) { return true; }
bool IsStep(const ProgramProof& proof) { return proof.plan.is_step(); }
// Ranks that disagree on their collectives have been told so once already.
bool CollectivesMatch(const ProgramProof& proof) {
  return !proof.order.diagnostics.Has(Code::kCollectiveMismatch);
}
bool IsWholeStep(const ProgramProof& proof) {
  const Diagnostics& faults = proof.order.diagnostics;
  return IsStep(proof) && !faults.Has(Code::kBadDataflow) && !faults.Has(Code::kUnmatchedSend) &&
         !faults.Has(Code::kUnmatchedRecv);
}

void Communication(ProgramProof& p) {
  CheckCommunication(p.plan, p.whole.context, p.whole.options, p.actions, p.order);
}
void CollectiveOrder(ProgramProof& p) {
  CheckCollectiveOrder(p.plan, p.actions, p.order.diagnostics);
}
void Dataflow(ProgramProof& p) {
  CheckDataflow(p.actions, {.backward = p.plan.role == Role::kTrain},
                {p.plan.source.file(), 0, 0, p.plan.name() + " program"}, p.order.diagnostics);
}
void Waits(ProgramProof& p) { p.waits = CheckWaits(p.plan, p.actions, p.order.diagnostics); }
void Shards(ProgramProof& p) { CheckShards(p.plan, p.order.diagnostics); }
void Report(ProgramProof& p) { p.whole.findings.Append(p.order); }
void MessageTypes(ProgramProof& p) {
  CheckMessageTypes(p.plan, p.whole.context.source, p.whole.agreement);
}
void Slots(ProgramProof& p) { CheckSlots(p.plan, p.actions, p.waits, p.whole.context); }
void Memory(ProgramProof& p) {
  const MemoryPeak peak = CheckMemory(p.plan, p.whole.context.source, p.whole.context.out);
  p.whole.peak = {std::max(p.whole.peak.activations, peak.activations),
                  std::max(p.whole.peak.total, peak.total)};
}

void Stages(PlanProof& p) {
  p.stages_are_sound =
      CheckStages(*p.file->plan, p.context.job, p.file->source, p.context.source, p.context.out);
}
void Assumptions(PlanProof& p) {
  const int64_t errors = p.context.out.error_count();
  CheckAssumptions(p.context);
  p.assumptions_hold = p.context.out.error_count() == errors;
}
void Shapes(PlanProof& p) { p.sizes.CheckModel(); }
void Limits(PlanProof& p) { CheckLayerLimits(p.context); }
void Neighbours(PlanProof& p) {
  std::map<int, int> stage_starts;
  for (int i = 1; p.stages_are_sound && i < std::ssize(p.file->plan->stages); ++i) {
    stage_starts[static_cast<int>(p.file->plan->stages[i].first_layer())] = i;
  }
  p.agreement.CheckNeighbours(stage_starts);
}
void TrainerCollectives(PlanProof& p) { CheckTrainerCollectives(p.context); }
void Types(PlanProof& p) {
  for (size_t i = 0; p.has_plan && i < p.file->plan->types.size(); ++i) {
    Location where{.file = p.file->source.file(), .label = fmt::format("type {}", i)};
    Tuple& tuple = p.types.emplace_back();
    for (const v1::Tensor& member : p.file->plan->types[i].members()) {
      if (auto type = AnalyzeTensor(member, p.context.job, where, p.context.out))
        tuple.push_back(std::move(*type));
    }
    p.sizes.Check(tuple, [&](int) { return where; });
  }
  p.types_are_sound = p.stages_are_sound && !p.context.out.Has(Code::kBadInput);
}
void LayerCollectives(PlanProof& p) { CheckLayerCollectives(p.context, *p.file->plan); }
void Tables(PlanProof& p) {
  p.tables_are_sound = CheckTables(*p.file->plan, p.context.job, p.file->source, p.context.out);
}
void Programs(PlanProof& p);

// The rules in their order, each with what must have been shown before it means anything.
constexpr std::pair<void (*)(PlanProof&), bool PlanProof::*> kPlanRules[] = {
    {Stages, &PlanProof::has_plan},     // first, so that later reports can name the stages
    {Assumptions, &PlanProof::always},  // Anything follows from a contradiction.
    {Shapes, &PlanProof::assumptions_hold},
    {Limits, &PlanProof::assumptions_hold},
    {Neighbours, &PlanProof::assumptions_hold},
    {TrainerCollectives, &PlanProof::assumptions_hold},
    {Types, &PlanProof::assumptions_hold},
    {LayerCollectives, &PlanProof::types_are_sound},
    {Tables, &PlanProof::types_are_sound},
    {Programs, &PlanProof::tables_are_sound},  // the rules below, for each program
};
constexpr std::pair<void (*)(ProgramProof&), bool (*)(const ProgramProof&)> kProgramRules[] = {
    {Communication, Always},  // It also finds where each action stands, for the rest.
    {CollectiveOrder, CollectivesMatch},
    {Dataflow, IsStep},
    {Waits, IsStep},
    {Shards, IsWholeStep},
    {Report, Always},
    {MessageTypes, Always},
    {Slots, IsWholeStep},
    {Memory, IsWholeStep},
};

void Programs(PlanProof& p) {
  for (const Role role : kRoles) {
    const PlanProgram program{*p.file->plan, p.file->source, p.context.job, p.types, role};
    if (!CheckReferences(program, p.context.out) || program.rank_count() == 0) continue;
    ProgramProof proof{p, program};
    for (const auto& [rule, applies] : kProgramRules) {
      if (applies(proof)) rule(proof);
    }
  }
}

void RunRules(PlanProof& proof) {
  for (const auto& [rule, needs] : kPlanRules) {
    if (proof.*needs) rule(proof);
  }
}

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

}  // namespace

void Findings::Append(Findings other) {
  diagnostics.Append(other.diagnostics);
  proved.insert(proved.end(), other.proved.begin(), other.proved.end());
  estimated.insert(estimated.end(), other.estimated.begin(), other.estimated.end());
  assumed.insert(assumed.end(), other.assumed.begin(), other.assumed.end());
  if (!cycle.empty()) return;
  cycle = std::move(other.cycle);
  cycle_program = std::move(other.cycle_program);
}

Verdict Verify(PlanFile file, const VerifyOptions& options) {
  Verdict verdict;
  Diagnostics& out = verdict.diagnostics;
  if (!file.plan) {
    out.Error(Code::kBadInput, "there is no plan to verify")
        .Help("look at the compiler's diagnostics");
    return verdict;
  }
  if (file.plan.use_count() > 1) file.plan = std::make_shared<Plan>(*file.plan);
  verdict.judged = file.plan;
  const SourceMap model_source = options.model_source ? *options.model_source : ModelSourceOf(file);
  std::optional<Job> job = AnalyzeModel(file.plan->model, model_source, out);
  if (!job) return verdict;
  if (options.world_size && out.ok()) {
    CheckWorldSize(job->sizes, *options.world_size, model_source, out);
  }
  Prover prover(options.solver_limit);
  const ProofContext context{*job, model_source, prover, out};
  PlanProof proof{&file, options, context, verdict};
  RunRules(proof);
  if (!out.ok()) {
    verdict.proved.clear();
    verdict.estimated.clear();
    return verdict;
  }
  const Semantics semantics = options.semantics.value_or(Semantics::kStrict);
  WarnIfNoData(*job, model_source, out);
  Summarize(*file.plan, *job, semantics, proof.peak, verdict);
  if (semantics == Semantics::kStrict) {
    verdict.plan = VerifiedPlan(std::move(file.plan), std::move(*job), std::move(proof.types));
  }
  return verdict;
}

Diagnostics VerifyDeclarations(const ModelFile& model, const VerifyOptions& options) {
  Diagnostics of_sizes;
  Findings findings;
  if (const std::optional<Job> job = AnalyzeModel(model.model, model.source, of_sizes)) {
    Prover prover(options.solver_limit);
    const ProofContext context{*job, model.source, prover, findings.diagnostics};
    PlanProof proof{nullptr, options, context, findings};
    RunRules(proof);
  }
  return findings.diagnostics;
}

VerifiedPlan LoadVerifiedPlan(const std::filesystem::path& path) {
  Verdict verdict = Verify(ReadPlan(path));
  if (!verdict.plan) throw Error(std::move(verdict.diagnostics));
  return std::move(*verdict.plan);
}

}  // namespace ppc
