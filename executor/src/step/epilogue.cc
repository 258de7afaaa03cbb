#include "step/epilogue.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>

#include "layers/tensor_check.h"
#include "ppc/executor/collectives.h"
#include "ppc/schemas/text.h"

namespace ppc::runtime {

Epilogue::Epilogue(Worker& worker, Phase phase, const AgreedStep& step, const StepOptions& options)
    : worker_(worker),
      job_(worker.job()),
      phase_(phase),
      step_(step),
      options_(options),
      rules_(SymbolRules::ForCollectives(job_, phase)) {
  if (job_.NeedsEpilogue(phase)) return;
  CheckAssumptions(rules_, ValuesOn(worker.rendezvous.rank),
                   [&] { return fmt::format("on rank {}", worker.rendezvous.rank); });
}

SharedValues Epilogue::OwnSymbols() const {
  SharedValues offers(std::ssize(job_.symbols));
  const Symbols late = options_.late_symbols ? options_.late_symbols() : Symbols();
  for (const Symbols* symbols : {&step_.symbols, &options_.symbols, &late}) {
    for (const auto& [name, value] : *symbols) {
      const int symbol = SymbolIndex(job_, name);
      offers.Offer(symbol, value);
      if (offers.Get(symbol) == value) continue;
      throw Error(Code::kBadInput,
                  fmt::format("{} was {} at the start of the step, and is {} at its end",
                              Quoted(name), *offers.Get(symbol), value),
                  "give each symbol one value in a step");
    }
  }
  return offers;
}

// Each rank checks all the others too, so that none enters a collective that another refuses.
void Epilogue::ShareSymbols(const Planned& call) {
  RankGroup& group = job_.EpilogueSpansWorld(phase_, step_.number)
                         ? worker_.groups->Of(call)
                         : worker_.groups->For(Planned::PROLOGUE);
  const at::Tensor gathered = worker_.AllGatherNow(group, OwnSymbols().words());
  ranks_ = group.ranks();
  shared_.emplace(gathered);
  for (const int index : rules_.needed) {
    const SymbolSpec& symbol = job_.symbols[index];
    if (symbol.varies != Varies::kByStep) continue;
    const auto value = Unanimous(gathered, index, ranks_, [&] { return Quoted(symbol.name); });
    by_step_[symbol.name] = CheckedValue(symbol, value, [] { return "in this step"; });
  }
  for (const int rank : ranks_) {
    const Lookup values = ValuesOn(rank);
    const Where where = [&] { return fmt::format("on rank {}", rank); };
    for (const int index : rules_.needed) {
      CheckedValue(job_.symbols[index], values(job_.symbols[index].name, std::nullopt), where);
    }
    CheckAssumptions(rules_, values, where);
  }
}

Lookup Epilogue::ValuesOn(int rank) const {
  return
      [this, rank](const std::string& name, std::optional<int64_t> on) -> std::optional<int64_t> {
        if (name == "step") return step_.number;
        const SymbolSpec* symbol = job_.FindSymbol(name);
        if (symbol == nullptr) return job_.sizes.PositionValue(name, rank);
        if (symbol->varies != Varies::kByRank) return LookupIn(by_step_)(name, std::nullopt);
        const auto found = std::ranges::lower_bound(ranks_, on.value_or(rank));
        if (found == ranks_.end() || *found != on.value_or(rank)) return std::nullopt;
        return shared_->Get((found - ranks_.begin()) * std::ssize(job_.symbols) +
                            (symbol - job_.symbols.data()));
      };
}

int64_t Epilogue::ValueOf(const Expr& expr, const CollectiveSpec& spec) const {
  if (const auto value = Evaluate(expr, ValuesOn(worker_.rendezvous.rank))) return *value;
  throw Error(Code::kBadInput,
              fmt::format("{}, of the collective {}, has no value in this step",
                          Quoted(expr.ToString()), Quoted(spec.name)),
              "it may use only the symbols of ranks that take the step");
}

at::Tensor Epilogue::Run(const Planned& planned) {
  const int index = static_cast<int>(planned.index());
  const CollectiveSpec& spec = job_.collectives[index];
  if (ValueOf(spec.when, spec) == 0) return {};
  RankGroup& group = worker_.groups->Of(planned);
  std::vector<int64_t> shape;
  if (spec.tensor) {
    for (const Expr& size : spec.tensor->shape) shape.push_back(ValueOf(size, spec));
  }
  const CollectiveCall call{
      index, spec, group.ranks(),
      spec.root ? std::optional<int>(ValueOf(*spec.root, spec)) : std::nullopt, shape};
  at::Tensor result =
      RunCollective(spec.kind, group, Contribution(call),
                    call.root ? std::ranges::find(call.ranks, *call.root) - call.ranks.begin() : 0);
  if (options_.collected && result.defined()) options_.collected(call, result);
  return result;
}

at::Tensor Epilogue::Contribution(const CollectiveCall& call) const {
  const at::TensorOptions on_device = at::device(worker_.options.device);
  if (!call.spec.tensor) return at::zeros({1}, on_device.dtype(at::kInt));
  const TensorType& type = *call.spec.tensor;
  at::Tensor own =
      at::empty({call.shape.data(), call.shape.size()}, on_device.dtype(ScalarTypeOf(type.dtype)));
  if (call.root && call.root != worker_.rendezvous.rank) return own;
  const std::string what = fmt::format("the tensor for the collective {}", Quoted(call.spec.name));
  if (!options_.contribute) {
    throw Error(Code::kBadInput, what + " was not given", "set StepOptions::contribute");
  }
  const at::Tensor given = options_.contribute(call);
  const Lookup values = ValuesOn(worker_.rendezvous.rank);
  if (!Matches(given, type, values)) RefuseTensor(what, given, type, values);
  return own.copy_(given.detach());
}

std::optional<int64_t> ProvedEvalSteps(const Job& job, int64_t dp_rank) {
  if (!job.eval || job.eval->samples == 0 || job.sizes.dp == 1) return std::nullopt;
  const bool crosses_replicas =
      job.LayersSpanReplicas(Phase::kEval) ||
      (job.NeedsEpilogue(Phase::kEval) && job.EpilogueSpansWorld(Phase::kEval, 1)) ||
      std::ranges::any_of(job.collectives, [&](const CollectiveSpec& collective) {
        return collective.phase == Phase::kEval &&
               job.sizes.ReplicasAlong(AxesOf(collective.group)) > 1;
      });
  return crosses_replicas ? std::optional(job.eval->Steps(dp_rank)) : std::nullopt;
}

}  // namespace ppc::runtime
