#include "trial.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "precompiled.h"

namespace ppc::test {
namespace {

// The reference has no tensor parallelism.
class NoGroup : public Communicator {
  using Result = std::unique_ptr<Transfer>;
  static Result Unused() { throw std::logic_error("the reference has no tensor group"); }

  int rank() const override { return 0; }
  int size() const override { return 1; }
  Result Send(std::span<const at::Tensor>, int) override { return Unused(); }
  Result Receive(std::span<const at::Tensor>, int) override { return Unused(); }
  Result AllReduce(const at::Tensor&, Reduction) override { return Unused(); }
  Result Broadcast(const at::Tensor&, int) override { return Unused(); }
  Result AllGather(const at::Tensor&, const at::Tensor&) override { return Unused(); }
  Result ReduceScatter(const at::Tensor&, const at::Tensor&) override { return Unused(); }
};

at::Tensor RandomTokens(int64_t rows, int64_t length, uint64_t seed) {
  return (Random({rows, length}, seed).abs() * 1000).to(at::kLong) % kVocabulary;
}

}  // namespace

Microbatch RandomMicrobatch(int64_t rows, int64_t length, uint64_t seed) {
  return {{{"tokens", RandomTokens(rows, length, 2 * seed)},
           {"labels", RandomTokens(rows, length, 2 * seed + 1)}}};
}

Batches RandomBatches(const std::vector<std::vector<int64_t>>& rows, uint64_t seed) {
  Batches batches;
  seed *= 1000;
  for (const std::vector<int64_t>& replica : rows) {
    batches.emplace_back();
    for (const int64_t count : replica)
      batches.back().push_back(RandomMicrobatch(count, 5, ++seed));
  }
  return batches;
}

Batches FullBatches(const Design& design, uint64_t seed) {
  const std::vector<int64_t> rows(design.accumulation, design.micro);
  return RandomBatches(std::vector(design.dp, rows), seed);
}

Microbatch Joined(const Batches& batches) {
  Microbatch whole;
  for (const char* field : {"tokens", "labels"}) {
    Tensors parts;
    for (const std::vector<Microbatch>& replica : batches) {
      for (const Microbatch& microbatch : replica) {
        const at::Tensor& tensor = microbatch.data.at(field);
        parts.push_back(tensor.narrow(0, 0, tensor.size(0) - microbatch.padding_rows).flatten());
      }
    }
    whole.data[field] = at::cat(parts).unsqueeze(0);
  }
  return whole;
}

Trial::Trial(const Rank& rank, const Design& design, const VerifiedPlan& plan)
    : rank_(rank.rendezvous.rank),
      device_(rank.options.device),
      model_(design, device_, design.tp, rank_ % design.tp, design.ep,
             rank_ / design.tp % design.ep) {
  executor_.emplace(
      plan, rank.rendezvous,
      [&](int index, const LayerSpec&) { return layers_[index] = model_.Make(index); },
      rank.options);
  SmallModel whole(design, device_, 1, 0);
  for (int index = 0; index < kLayerCount; ++index) reference_.push_back(whole.Make(index));
}

std::vector<Microbatch> Trial::Share(const Batches& batches) const {
  if (!Holds(0) && !Holds(kLayerCount - 1)) return {};
  std::vector<Microbatch> share = batches[executor_->position().dp_rank];
  for (Microbatch& microbatch : share) {
    if (!Holds(0)) microbatch.data.erase("tokens");
    if (Holds(kLayerCount - 1)) continue;
    microbatch.data.erase("labels");
    microbatch.weight.reset();
  }
  return share;
}

StepResult Trial::Train(const Batches& batches, const StepOptions& options) {
  return executor_->TrainStep(Share(batches), options);
}

Tensors Trial::Reference(const Microbatch& microbatch, int layers, int index) const {
  NoGroup group;
  const Symbols symbols;
  Tensors values;
  for (int layer = 0; layer < layers; ++layer) {
    const Tensors data{microbatch.data.at(layer == 0 ? "tokens" : "labels").to(device_)};
    values = reference_[layer].forward(
        {values, data, symbols, data[0].size(0), Phase::kTrain, /*step=*/0, index, false, group});
  }
  return values;
}

double Trial::ReferenceStep(const Batches& batches, double scale) {
  const at::Tensor loss = Reference(Joined(batches))[0];
  (loss * scale).backward();
  return loss.item<double>();
}

double Trial::ReferenceStepByMicrobatch(const Batches& batches) {
  at::Tensor sum = at::zeros({}, device_);
  int64_t rows = 0;
  for (const std::vector<Microbatch>& replica : batches) {
    for (int index = 0; index < std::ssize(replica); ++index) {
      const int64_t count = replica[index].data.at("tokens").size(0);
      sum = sum + Reference(replica[index], kLayerCount, index)[0] * count;
      rows += count;
    }
  }
  const at::Tensor loss = sum / rows;
  loss.backward();
  return loss.item<double>();
}

Tensors Trial::ReferenceParameters() const {
  Tensors tensors;
  for (const Layer& layer : reference_) {
    for (const Parameter& parameter : layer.parameters) {
      const auto same = [&](const at::Tensor& other) { return other.is_same(parameter.tensor); };
      if (std::ranges::none_of(tensors, same)) tensors.push_back(parameter.tensor);
    }
  }
  return tensors;
}

void Trial::ForEachPair(
    const std::function<void(const at::Tensor&, const at::Tensor&,
                             const std::function<at::Tensor(const at::Tensor&)>&,
                             const std::string&)>& check) const {
  const Tensors updated = executor_->parameters();
  std::map<const void*, size_t> places;
  for (const auto& [index, layer] : layers_) {
    for (size_t i = 0; i < layer.parameters.size(); ++i) {
      const Parameter& own = layer.parameters[i];
      const at::Tensor& shard = updated.at(
          places.try_emplace(own.tensor.unsafeGetTensorImpl(), places.size()).first->second);
      const auto part_of = [&](const at::Tensor& whole) {
        at::Tensor local = model_.Shard(own.name, whole);
        if (!local.defined() || shard.is_same(own.tensor) || local.dim() == 0) return local;
        const Replicas over = executor_->plan().job().sizes.ShardedOver(own.expert);
        const int64_t dimension = ShardedDimension(local.sizes(), over.count).value_or(0);
        const int64_t chunk = (local.size(dimension) + over.count - 1) / over.count;
        const int64_t start = executor_->position().dp_rank / over.stride % over.count * chunk;
        return local.slice(dimension, start, start + chunk);
      };
      check(shard, reference_[index].parameters[i].tensor, part_of,
            fmt::format("`{}` in layer {}", own.name, index));
    }
  }
}

void Trial::ExpectReferenceGradients(double tolerance) const {
  ForEachPair([&](const auto& own, const auto& whole, const auto& part_of, const auto& name) {
    ExpectClose(own.grad(), part_of(whole.grad()), tolerance, "the gradient of " + name);
  });
}

void Trial::ExpectUpdateMatches(double tolerance) {
  const at::NoGradGuard no_grad;
  ++updates_;
  for (const Tensors& tensors : {executor_->parameters(), ReferenceParameters()}) {
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor gradient = std::exchange(tensor.mutable_grad(), {});
      if (!gradient.defined()) continue;
      auto& [mean, square] = moments_
                                 .try_emplace(tensor.unsafeGetTensorImpl(), at::zeros_like(tensor),
                                              at::zeros_like(tensor))
                                 .first->second;
      mean.lerp_(gradient, 0.1);
      square.lerp_(gradient.square(), 0.001);
      const at::Tensor scale = (square / (1 - std::pow(0.999, updates_))).sqrt() + 1e-6;
      tensor.mul_(1 - 1e-4).sub_(mean / (1 - std::pow(0.9, updates_)) / scale, 1e-2);
    }
  }
  ForEachPair([&](const auto& own, const auto& whole, const auto& part_of, const auto& name) {
    ExpectClose(own, part_of(whole), tolerance, name);
  });
}

void Trial::ExpectStepMatches(const Batches& batches, double tolerance) {
  const double loss = Train(batches).loss;
  ExpectClose(loss, ReferenceStep(batches), tolerance, "the loss");
  ExpectReferenceGradients(tolerance);
}

void Trial::ExpectStepMatchesByMicrobatch(const Batches& batches) {
  const double loss = Train(batches).loss;
  ExpectClose(loss, ReferenceStepByMicrobatch(batches), 1e-5, "the loss");
  ExpectReferenceGradients();
}

void OnAllRanks(const Design& design, const std::function<void(Trial&)>& body,
                const std::function<void(ExecutorOptions&)>& configure) {
  const VerifiedPlan plan = PlanFor(design);
  CheckAllPassed(RunRanks(design.world(), [&](Rank rank) {
    if (configure) configure(rank.options);
    Trial trial(rank, design, plan);
    body(trial);
  }));
}

}  // namespace ppc::test
