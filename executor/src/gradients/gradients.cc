#include "gradients/gradients.h"

#include <ATen/ops/linalg_vector_norm.h>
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

at::Tensor Norm(const at::Tensor& gradient) {
  const at::Tensor values = gradient.is_sparse() ? gradient.coalesce()._values() : gradient;
  // Sixteen bits cannot hold the squares.
  const auto dtype = values.element_size() < 4 ? std::optional(at::kFloat) : std::nullopt;
  return at::linalg_vector_norm(values, 2, std::nullopt, /*keepdim=*/false, dtype).to(at::kDouble);
}

}  // namespace

Gradients::Gradients(const Job& job, const std::map<int, Stage>& stages, const Groups& groups,
                     int rank, at::Device device)
    : position_(job.sizes.PositionOf(rank)), device_(device) {
  for (const auto& [index, stage] : stages) {
    stages_.try_emplace(index, fmt::format("stage {}", index),
                        groups.For(Planned::GRADIENTS, index));
    for (const Stage::LocalLayer& layer : stage.layers()) {
      for (const Parameter& parameter : layer.code.parameters) {
        Add(job, index, layer, parameter, groups);
      }
      CheckTiesAreMarked(job, layer);
    }
  }
}

void Gradients::Add(const Job& job, int stage, const Stage::LocalLayer& layer,
                    const Parameter& parameter, const Groups& groups) {
  std::string owner = fmt::format("parameter {} of {}", Quoted(parameter.name), Stage::Name(layer));
  CheckParameter(job, layer, parameter, owner, device_);
  const at::Tensor& tensor = parameter.tensor;
  const auto [found, is_new] = entry_of_.try_emplace(tensor.unsafeGetTensorImpl(), entries_.size());
  if (!is_new) {
    const Entry& first = entries_[found->second];
    if (first.parameter.tie == parameter.tie &&
        (parameter.tie || first.stage == stage || !tensor.requires_grad())) {
      if (first.stage != stage) of_stage_[stage].push_back(first.accumulator.get());
      return;
    }
    RefuseParameter(owner, fmt::format("is also {}, but no one tie covers both", first.owner),
                    "declare the two layers in the model's `ties`, and set Parameter::tie on both");
  }
  RankGroup& group = parameter.tie ? groups.For(Planned::TIE, *parameter.tie)
                                   : groups.For(Planned::GRADIENTS, stage);
  if (parameter.tie &&
      !ties_.try_emplace(*parameter.tie, fmt::format("tie {}", *parameter.tie), group).second) {
    RefuseParameter(owner,
                    fmt::format("is a second tensor for tie {} on this rank", *parameter.tie),
                    "tied layers on one rank must share one tensor");
  }
  auto accumulator = std::make_unique<Accumulator>(tensor);
  (parameter.tie ? ties_.at(*parameter.tie) : stages_.at(stage))
      .Add(*accumulator, parameter.sharded);
  of_stage_[stage].push_back(accumulator.get());
  const int64_t name =
      parameter.tie ? -1 - *parameter.tie
                    : (int64_t{layer.index} << 32) + (&parameter - layer.code.parameters.data());
  // All members of the group end up with the same gradient, so only the first counts it.
  const bool counts = group.rank() == 0 && (parameter.sharded || position_.tp_rank == 0);
  entries_.push_back({parameter, std::move(owner), stage, tensor.requires_grad(), counts, name,
                      std::move(accumulator)});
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
  for (const Entry& entry : entries_) tensors.push_back(entry.parameter.tensor);
  return tensors;
}

std::vector<GradientReduction*> Gradients::reductions() {
  std::vector<GradientReduction*> all;
  all.reserve(stages_.size() + ties_.size());
  for (auto& [stage, reduction] : stages_) all.push_back(&reduction);
  for (auto& [tie, reduction] : ties_) all.push_back(&reduction);
  return all;
}

void Gradients::BeginStep() {
  for (const Entry& entry : entries_) {
    if (entry.parameter.tensor.requires_grad() && !entry.trainable) {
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
}

void Gradients::BeforeBackward(int stage) {
  for (Accumulator* accumulator : of_stage_[stage]) accumulator->SetHooksAside();
}

void Gradients::NoteArrivals(int stage, Reach& reach) {
  for (Accumulator* accumulator : of_stage_[stage]) {
    reach.NoteArrivals(accumulator->parameter(), accumulator->TakeArrivals());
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
  Tensors norms{at::zeros({}, at::dtype(at::kDouble).device(device_))};
  for (const Entry& entry : entries_) {
    if (entry.accumulator->used()) norms.push_back(Norm(entry.accumulator->sum()));
  }
  return at::stack(norms).isnan().any().item<bool>();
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
  for (GradientReduction* reduction : reductions()) reduction->EndStep();
  for (const Entry& entry : entries_) entry.accumulator->EndStep();
}

at::Tensor Gradients::NormTerms() const {
  const at::NoGradGuard no_grad;
  const at::Tensor zero = at::zeros({}, at::dtype(at::kDouble).device(device_));
  Tensors all{zero};
  Tensors counted{zero};
  for (const Entry& entry : entries_) {
    if (!entry.parameter.tensor.grad().defined()) continue;
    all.push_back(Norm(entry.parameter.tensor.grad()));
    if (entry.counts_in_norm) counted.push_back(all.back());
  }
  const at::Tensor overflow = at::stack(all).isfinite().all().logical_not();
  return at::stack({at::stack(counted).square().sum(), overflow.to(at::kDouble)});
}

void Gradients::Scale(double factor) {
  const at::NoGradGuard no_grad;
  for (const Entry& entry : entries_) {
    if (entry.parameter.tensor.grad().defined()) entry.parameter.tensor.grad().mul_(factor);
  }
}

}  // namespace ppc::runtime
