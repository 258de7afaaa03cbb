#include "gradients/gradients.h"

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "layers/tensor_check.h"
#include "ppc/schemas/text.h"

namespace ppc::runtime {
namespace {

[[noreturn]] void RefuseParameter(const std::string& owner, const std::string& fault,
                                  std::string help) {
  throw Error(Code::kBadInput, owner + " " + fault, std::move(help));
}

void CheckParameter(const Job& job, const Stage::LocalLayer& layer, const Parameter& parameter,
                    const std::string& owner, at::Device device) {
  const at::Tensor& tensor = parameter.tensor;
  if (!tensor.defined() || !tensor.is_leaf()) {
    RefuseParameter(owner, "is undefined, or was computed from another tensor",
                    "list the tensor that the optimizer updates");
  }
  if (tensor.device() != device) {
    RefuseParameter(
        owner,
        fmt::format("is on {}, but the executor runs on {}", tensor.device().str(), device.str()),
        "move the layer in the layer factory, or set the executor's device");
  }
  if (parameter.expert && job.sizes.ep > 1 && (parameter.tie || !job.has_experts)) {
    RefuseParameter(owner, "is marked as an expert's, but is tied, or the model has no experts",
                    "give its layer an expert_state, and no tie");
  }
  if (!parameter.tie) return;
  const int tie = *parameter.tie;
  if (tie < 0 || tie >= std::ssize(job.ties) || !job.Holds(job.ties[tie], layer.index, 1)) {
    RefuseParameter(owner, fmt::format("is marked as tie {}, which does not name that layer", tie),
                    "add the layer to the model's `ties`, or leave Parameter::tie unset");
  }
  const Symbols none;
  if (!Matches(tensor, job.ties[tie].parameter, LookupIn(none))) {
    RefuseTensor(owner, tensor, job.ties[tie].parameter, LookupIn(none));
  }
}

// A GPU takes a whole list in a few kernels, if all its tensors have one type.
using TensorsByType = std::map<at::ScalarType, Tensors>;

void AddValues(const at::Tensor& gradient, TensorsByType& lists) {
  lists[gradient.scalar_type()].push_back(gradient.is_sparse() ? gradient.coalesce()._values()
                                                               : gradient);
}

at::Tensor SumOfSquares(const TensorsByType& lists, at::Device device) {
  at::Tensor sum = at::zeros({}, at::dtype(at::kDouble).device(device));
  for (const auto& [type, tensors] : lists) {
    // Sixteen bits cannot hold the squares.
    const auto dtype = at::elementSize(type) < 4 ? std::optional(at::kFloat) : std::nullopt;
    sum.add_(at::stack(at::_foreach_norm(tensors, 2, dtype)).to(at::kDouble).square().sum());
  }
  return sum;
}

// The group that holds the other shards; null if there is none.
RankGroup* ShardGroup(const Job& job, const Groups& groups, int stage, bool expert) {
  if (job.sizes.ShardedOver(expert).count == 1) return nullptr;
  return &groups.ForParameters(Planned::SCATTER, stage, expert);
}

}  // namespace

Gradients::Gradients(const Job& job, const std::map<int, Stage>& stages, const Groups& groups,
                     int rank, at::Device device)
    : position_(job.sizes.PositionOf(rank)), device_(device) {
  for (const auto& [index, stage] : stages) {
    for (const bool expert : {false, true}) {
      if (expert && !job.has_experts) break;
      stages_[index].emplace_back(fmt::format("{}stage {}", expert ? "the experts of " : "", index),
                                  groups.ForParameters(Planned::GRADIENTS, index, expert),
                                  ShardGroup(job, groups, index, expert));
    }
    if (job.sizes.zero > 0) shards_.try_emplace(index, stage.layers().size());
    for (const Stage::LocalLayer& layer : stage.layers()) {
      for (const Parameter& parameter : layer.code.parameters) {
        const Entry& entry = Add(job, index, layer, parameter, groups);
        of_stage_[index].insert(&entry - entries_.data());
        if (entry.set != nullptr) shards_.at(index).Add(&layer - stage.layers().data(), *entry.set);
      }
      CheckTiesAreMarked(job, layer);
    }
  }
}

const Gradients::Entry& Gradients::Add(const Job& job, int stage, const Stage::LocalLayer& layer,
                                       const Parameter& parameter, const Groups& groups) {
  std::string owner = fmt::format("parameter {} of {}", Quoted(parameter.name), Stage::Name(layer));
  CheckParameter(job, layer, parameter, owner, device_);
  const at::Tensor& tensor = parameter.tensor;
  const auto [found, is_new] = entry_of_.try_emplace(tensor.unsafeGetTensorImpl(), entries_.size());
  if (!is_new) {
    const Entry& first = entries_[found->second];
    if (first.parameter.tie == parameter.tie &&
        (parameter.tie || first.stage == stage || !tensor.requires_grad())) {
      return first;
    }
    RefuseParameter(owner, fmt::format("is also {}, but no one tie covers both", first.owner),
                    "declare the two layers in the model's `ties`, and set Parameter::tie on both");
  }
  const bool expert = parameter.expert && job.has_experts;
  RankGroup& group = parameter.tie ? groups.For(Planned::TIE, *parameter.tie)
                                   : groups.ForParameters(Planned::GRADIENTS, stage, expert);
  RankGroup* shards = ShardGroup(job, groups, stage, expert);
  if (parameter.tie &&
      !ties_.try_emplace(*parameter.tie, fmt::format("tie {}", *parameter.tie), group, shards)
           .second) {
    RefuseParameter(owner,
                    fmt::format("is a second tensor for tie {} on this rank", *parameter.tie),
                    "tied layers on one rank must share one tensor");
  }
  ShardSet* set = SetFor(job, layer, parameter, shards);
  auto accumulator =
      set != nullptr ? set->Add(tensor, owner) : std::make_unique<Accumulator>(tensor);
  (parameter.tie ? ties_.at(*parameter.tie) : stages_.at(stage)[expert ? 1 : 0])
      .Add(*accumulator, parameter.sharded);
  const int64_t name =
      parameter.tie ? -1 - *parameter.tie
                    : (int64_t{layer.index} << 32) + (&parameter - layer.code.parameters.data());
  // All members of the group end up with the same gradient, so only the first counts it.
  const bool counts = group.rank() == 0 && (parameter.sharded || position_.tp_rank == 0) &&
                      (set == nullptr || tensor.dim() > 0 || shards->rank() == 0);
  return entries_.emplace_back(Entry{parameter, std::move(owner), stage, tensor.requires_grad(),
                                     counts, name, std::move(accumulator), set});
}

// Below stage 3, a frozen parameter has nothing to shard.
ShardSet* Gradients::SetFor(const Job& job, const Stage::LocalLayer& layer,
                            const Parameter& parameter, RankGroup* group) {
  const at::Tensor& tensor = parameter.tensor;
  const bool frees_weights = job.sizes.zero == 3;
  if (group == nullptr || tensor.numel() == 0 || !(tensor.requires_grad() || frees_weights)) {
    return nullptr;
  }
  const std::string name =
      fmt::format("the {} {} {} of {}", tensor.requires_grad() ? "trained" : "frozen",
                  c10::toString(tensor.scalar_type()), parameter.expert ? "experts" : "parameters",
                  parameter.tie ? fmt::format("tie {}, from {}", *parameter.tie, Stage::Name(layer))
                                : Stage::Name(layer));
  return &sets_.try_emplace(name, name, *group, frees_weights).first->second;
}

StageShards* Gradients::shards(int stage) { return shards_.empty() ? nullptr : &shards_.at(stage); }

void Gradients::Prepare(int64_t bucket_bytes, Handshake& handshake) {
  for (const auto& [name, set] : sets_) set.CompareLayout(handshake);
  for (GradientReduction* reduction : reductions()) reduction->Prepare(bucket_bytes, handshake);
}

void Gradients::StartFromFirstCopy(bool broadcast) {
  for (auto& [name, set] : sets_) set.Cut(broadcast);
  if (!broadcast) return;
  for (GradientReduction* reduction : reductions()) reduction->BroadcastParameters();
}

void Gradients::CheckTiesAreMarked(const Job& job, const Stage::LocalLayer& layer) const {
  for (int tie = 0; tie < std::ssize(job.ties); ++tie) {
    if (job.Holds(job.ties[tie], layer.index, 1) &&
        std::ranges::count(layer.code.parameters, std::optional(tie), &Parameter::tie) == 0) {
      RefuseParameter(Stage::Name(layer),
                      fmt::format("is in tie {}, but has no parameter marked so", tie),
                      "set Parameter::tie on the shared parameter");
    }
  }
}

Tensors Gradients::parameters() const {
  Tensors tensors;
  for (const Entry& entry : entries_) tensors.push_back(entry.updated());
  return tensors;
}

std::vector<GradientReduction*> Gradients::reductions() {
  std::vector<GradientReduction*> all;
  for (auto& [stage, of_stage] : stages_) {
    for (GradientReduction& reduction : of_stage) all.push_back(&reduction);
  }
  for (auto& [tie, reduction] : ties_) all.push_back(&reduction);
  return all;
}

void Gradients::BeginStep() {
  for (const Entry& entry : entries_) {
    if (entry.updated().requires_grad() && !entry.trainable) {
      RefuseParameter(entry.owner, "was frozen when the executor was made, and is not now",
                      "make a new executor (in Python, capture again and make a new Pipeline), so "
                      "that the ranks agree on what they reduce");
    }
    if (!entry.accumulator->FitsBucket()) {
      RefuseParameter(entry.owner, "has changed its size since the executor was made",
                      "resize it before that (in Python, before ppc.capture)");
    }
  }
  for (const Entry& entry : entries_) entry.accumulator->BeginStep();
  for (auto& [name, set] : sets_) set.BeginTraining();
}

void Gradients::BeforeBackward(int stage) {
  for (const size_t entry : of_stage_[stage]) entries_[entry].accumulator->SetHooksAside();
}

void Gradients::NoteArrivals(int stage, Reach& reach) {
  for (const size_t index : of_stage_[stage]) {
    const Entry& entry = entries_[index];
    reach.NoteArrivals(entry.parameter.tensor, entry.accumulator->TakeArrivals());
  }
}

bool Gradients::HasHooks() const {
  return std::ranges::any_of(entries_,
                             [](const Entry& entry) { return entry.accumulator->has_hooks(); });
}

void Gradients::Collect() {
  for (const Entry& entry : entries_) entry.accumulator->Collect();
}

void Gradients::KeepOnly(const TensorSet& reached) {
  for (const Entry& entry : entries_) {
    entry.accumulator->set_used(entry.accumulator->written_directly() ||
                                reached.contains(entry.parameter.tensor.unsafeGetTensorImpl()));
  }
}

bool Gradients::HasNan() const {
  TensorsByType sums;
  for (const Entry& entry : entries_) {
    if (entry.accumulator->used()) AddValues(entry.accumulator->sum(), sums);
  }
  return SumOfSquares(sums, device_).isnan().item<bool>();
}

// All copies of a parameter get one stream, so that a hook which adds noise keeps them equal.
void Gradients::Publish(RandomStreams& streams, uint64_t key) {
  for (const Entry& entry : entries_) {
    if (entry.accumulator->has_hooks()) streams.Seed(DeriveSeed(key, {entry.name, 0}));
    entry.accumulator->Publish();
  }
}

// From the last parameter, as a backward pass would run their hooks.
void Gradients::Commit(RandomStreams& streams, uint64_t key) {
  for (const Entry& entry : entries_) entry.accumulator->Withdraw();
  for (const Entry& entry : std::views::reverse(entries_)) {
    if (entry.accumulator->has_hooks()) streams.Seed(DeriveSeed(key, {entry.name, 1}));
    entry.accumulator->Commit();
  }
}

void Gradients::EndStep() {
  for (auto& [name, set] : sets_) set.EndStep();
  for (GradientReduction* reduction : reductions()) reduction->EndStep();
  for (const Entry& entry : entries_) entry.accumulator->EndStep();
}

at::Tensor Gradients::NormTerms() const {
  const at::NoGradGuard no_grad;
  TensorsByType counted;
  TensorsByType others;
  for (const Entry& entry : entries_) {
    const at::Tensor gradient = entry.updated().grad();
    if (gradient.defined()) AddValues(gradient, entry.counts_in_norm ? counted : others);
  }
  const at::Tensor squares = SumOfSquares(counted, device_);
  const at::Tensor overflow = SumOfSquares(others, device_).add_(squares).isfinite().logical_not();
  return at::stack({squares, overflow.to(at::kDouble)});
}

void Gradients::Scale(double factor) {
  const at::NoGradGuard no_grad;
  TensorsByType lists;
  for (const Entry& entry : entries_) {
    const at::Tensor gradient = entry.updated().grad();
    if (gradient.defined()) lists[gradient.scalar_type()].push_back(gradient);
  }
  for (const auto& [type, gradients] : lists) at::_foreach_mul_(gradients, factor);
}

}  // namespace ppc::runtime
