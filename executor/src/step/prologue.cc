#include "step/prologue.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "autograd/random_streams.h"
#include "layers/tensor_check.h"
#include "ppc/schemas/text.h"
#include "step/digest.h"

namespace ppc::runtime {
namespace {

double CheckedWeight(double weight, std::string_view what) {
  if (std::isfinite(weight) && weight >= 0) return weight;
  throw Error(Code::kBadInput, fmt::format("{} is {}", what, weight),
              "it must be finite, and not negative");
}

void CheckRows(const Feed& feed, int index, int64_t rows, int64_t padding) {
  if (!feed.AllowsRows(rows)) {
    std::vector<std::string> allowed;
    for (const Interval& range : feed.Rows()) {
      allowed.push_back(range.min == range.max ? fmt::to_string(range.min)
                                               : fmt::format("{} to {}", range.min, range.max));
    }
    throw Error(Code::kBadInput,
                fmt::format("microbatch {} has {}, but the plan was proved only for {}", index,
                            Count(rows, "row"), JoinWords(allowed, "or")),
                "cut the batch as the model says, or correct its batch sizes and dataset and "
                "compile again");
  }
  if (padding < 0 || padding > rows) {
    throw Error(Code::kBadInput,
                fmt::format("microbatch {} has {}, of which {} are said to be padding", index,
                            Count(rows, "row"), padding));
  }
}

// Capture counts a layer's bytes on contiguous data.
bool ProvesCapturedPeak(const v1::Model& model) {
  const auto is_counted = [](const v1::Layer& layer) { return layer.cost().has_memory(); };
  return model.has_capture() && !model.has_estimate() && model.cluster().memory_bytes() > 0 &&
         std::ranges::all_of(model.layers(), is_counted);
}

}  // namespace

Prologue::Prologue(Worker& worker)
    : worker_(worker),
      job_(worker.job()),
      rules_(SymbolRules::ForLayers(job_)),
      readers_(job_.data.size()) {
  for (const auto& [index, stage] : worker.stages) {
    for (const Stage::LocalLayer& layer : stage.layers()) {
      for (const int field : layer.spec->reads) readers_[field] = &layer;
    }
  }
}

int64_t Prologue::Block(int64_t microbatch) const {
  const int64_t symbols = std::ssize(job_.symbols);
  return kStepFields + symbols + microbatch * (kMicrobatchFields + symbols);
}

int64_t Prologue::SymbolField(int symbol, int64_t microbatch) const {
  const bool by_step = job_.symbols[symbol].varies == Varies::kByStep;
  return (by_step ? int64_t{kStepFields} : Block(microbatch) + kMicrobatchFields) + symbol;
}

int64_t Prologue::DigestField(int64_t data, int64_t microbatch) const {
  return Block(job_.sizes.accumulation) + data * job_.sizes.accumulation + microbatch;
}

std::string Prologue::FieldName(int64_t field) const {
  static constexpr const char* kOfStep[] = {"whether to train (1), evaluate (0) or end a pass (2)",
                                            "the step",
                                            "the number of microbatches",
                                            "the total weight",
                                            "the loss scale",
                                            "the random key"};
  static constexpr const char* kOfMicrobatch[] = {"the rows", "the padding", "the weight"};
  if (field < kStepFields) return kOfStep[field];
  if (field < Block(0)) return Quoted(job_.symbols[field - kStepFields].name);
  const int64_t microbatch = (field - Block(0)) / (Block(1) - Block(0));
  const int64_t part = field - Block(microbatch);
  return fmt::format("{} of microbatch {}",
                     part < kMicrobatchFields ? kOfMicrobatch[part]
                                              : Quoted(job_.symbols[part - kMicrobatchFields].name),
                     microbatch);
}

bool Prologue::IsReal(int64_t field) const {
  if (field < Block(0)) return field == kTotalWeight || field == kLossScale;
  return (field - Block(0)) % (Block(1) - Block(0)) == kWeight;
}

AgreedStep Prologue::Agree(const Call& call, std::span<const Microbatch> given,
                           const StepOptions& options) {
  const Phase phase = call.kind == Call::Kind::kTrain ? Phase::kTrain : Phase::kEval;
  SharedValues own(DigestField(std::ssize(job_.data), 0));
  OfferStep(call, std::ssize(given), options, own);
  for (int i = 0; i < std::ssize(given); ++i) OfferMicrobatch(i, given[i], own);
  const at::Tensor words = WithDigests(given, own);
  const SharedValues merged(
      worker_.AllReduceNow(worker_.groups->For(Planned::PROLOGUE), words, Reduction::kMax));
  Settle(words, merged, /*real=*/false);

  AgreedStep step{.number = call.step,
                  .count = merged.Get(kCount).value_or(0),
                  .total_weight = merged.GetReal(kTotalWeight),
                  .loss_scale = *merged.GetReal(kLossScale),
                  .random_key = static_cast<uint64_t>(*merged.Get(kRandomKey)),
                  .has_ended = call.kind == Call::Kind::kEvalEnd};
  for (int i = 0; i < std::ssize(job_.symbols); ++i) {
    if (const auto value = merged.Get(kStepFields + i)) step.symbols[job_.symbols[i].name] = *value;
  }
  const Fields nothing;
  for (int i = 0; i < job_.sizes.accumulation; ++i) {
    AgreedMicrobatch& microbatch = step.microbatches.emplace_back(Read(i, phase, merged));
    if (microbatch.rows > 0) TakeData(given.empty() ? nothing : given[i].data, microbatch);
    step.weight += microbatch.weight;
  }
  // Causes before their effects: a wrong type spoils the digest, and other data the weights.
  CompareData(words, merged);
  Settle(words, merged, /*real=*/true);
  return step;
}

void Prologue::OfferStep(const Call& call, int64_t count, const StepOptions& options,
                         SharedValues& offers) const {
  if (count > job_.sizes.accumulation) {
    throw Error(Code::kBatchMismatch,
                fmt::format("the step was given {} microbatches, but the plan has {}", count,
                            job_.sizes.accumulation),
                "pass at most micro x accumulation rows, as pipe.loader does; or raise "
                "batch.accumulation and compile again");
  }
  if (!std::isfinite(options.loss_scale) || options.loss_scale <= 0) {
    throw Error(Code::kBadInput, fmt::format("the loss scale is {}", options.loss_scale),
                "it must be finite and positive");
  }
  offers.Offer(kIsTraining, call.kind == Call::Kind::kEvalEnd ? 2
                            : call.kind == Call::Kind::kTrain ? 1
                                                              : 0);
  offers.Offer(kStep, call.step);
  if (count > 0) offers.Offer(kCount, count);
  // One key, so that a tensor group draws the same numbers however its ranks were seeded.
  if (worker_.groups->For(Planned::PROLOGUE).rank() == 0) {
    offers.Offer(kRandomKey, static_cast<int64_t>(PeekRandomKey()));
  }
  offers.OfferReal(kLossScale, options.loss_scale);
  if (options.total_weight) {
    offers.OfferReal(kTotalWeight, CheckedWeight(*options.total_weight, "the total weight"));
  }
  for (const auto& [name, value] : options.symbols) {
    const int symbol = SymbolIndex(job_, name);
    if (job_.symbols[symbol].varies == Varies::kByRank) continue;
    for (int i = 0; i < std::max<int64_t>(count, 1); ++i)
      offers.Offer(SymbolField(symbol, i), value);
  }
}

void Prologue::OfferMicrobatch(int index, const Microbatch& microbatch,
                               SharedValues& offers) const {
  for (const auto& [name, value] : microbatch.symbols) {
    const int64_t field =
        name == "b" ? Block(index) + kRows : SymbolField(SymbolIndex(job_, name), index);
    offers.Offer(field, value);
    if (offers.Get(field) != value) {
      throw Error(Code::kBadInput,
                  fmt::format("microbatch {} states that {} is {}, but in this step it is {}",
                              index, Quoted(name), value, *offers.Get(field)),
                  "declare the symbol BY_MICROBATCH, and state it only in the microbatches");
    }
  }
  for (const auto& [name, tensor] : microbatch.data) OfferSizes(index, name, tensor, offers);
  if (microbatch.padding_rows != 0 || !microbatch.data.empty()) {
    offers.Offer(Block(index) + kPadding, microbatch.padding_rows);
  }
  if (microbatch.weight) {
    offers.OfferReal(Block(index) + kWeight,
                     CheckedWeight(*microbatch.weight, FieldName(Block(index) + kWeight)));
  }
}

void Prologue::OfferSizes(int index, const std::string& name, const at::Tensor& tensor,
                          SharedValues& offers) const {
  const TensorType& type = job_.data[DataIndex(job_, name)];
  if (!tensor.defined() || tensor.dim() != std::ssize(type.shape)) {
    const Symbols none;
    RefuseTensor(fmt::format("the field {} of microbatch {}", Quoted(name), index), tensor, type,
                 LookupIn(none));
  }
  if (const int rows = RowDimension(type); rows >= 0) {
    offers.Offer(Block(index) + kRows, tensor.size(rows));
    if (tensor.size(rows) == 0) return;  // Its other sizes mean nothing.
  }
  for (int i = 0; i < tensor.dim(); ++i) {
    const Expr& size = type.shape[i];
    if (size.kind() != Expr::Kind::kName || size.name() == "b") continue;
    offers.Offer(SymbolField(SymbolIndex(job_, size.name()), index), tensor.size(i));
  }
}

// Returns the offers as words. Data on a device is digested there, and so the words go there too.
at::Tensor Prologue::WithDigests(std::span<const Microbatch> given, SharedValues& offers) const {
  if (worker_.groups->For(Planned::PROLOGUE).size() == 1) return offers.words();
  std::vector<std::pair<int64_t, Tensors>> runs;  // of neighbouring fields, from that one
  for (int64_t data = 0; data < std::ssize(job_.data); ++data) {
    for (int64_t i = 0; i < std::ssize(given); ++i) {
      const auto found = given[i].data.find(job_.data[data].name);
      if (found == given[i].data.end()) continue;
      const at::Tensor& tensor = found->second;
      if (tensor.layout() != at::kStrided || tensor.is_meta() || tensor.numel() == 0) continue;
      const int64_t field = DigestField(data, i);
      if (tensor.is_cpu() && !worker_.options.treat_as_gpu) {
        offers.Offer(field, DigestOnHost(tensor));
      } else if (!runs.empty() && runs.back().first + std::ssize(runs.back().second) == field &&
                 DigestsTogether(runs.back().second, tensor)) {
        runs.back().second.push_back(tensor);
      } else {
        runs.emplace_back(field, Tensors{tensor});
      }
    }
  }
  if (runs.empty()) return offers.words();
  at::Tensor words = offers.words().to(worker_.options.device);
  for (const auto& [first, tensors] : runs)
    SharedValues::OfferAll(words, first, DigestsOnDevice(tensors));
  return words;
}

// All ranks of the replica see the same dispute, so they can trade notes on it before they stop.
void Prologue::Settle(const at::Tensor& own, const SharedValues& merged, bool real) const {
  RankGroup& replica = worker_.groups->For(Planned::PROLOGUE);
  for (int64_t field = 0; field < DigestField(0, 0); ++field) {
    if (!merged.Disputed(field) || IsReal(field) != real) continue;
    Unanimous(
        worker_.AllGatherNow(replica, own.narrow(0, 2 * field, 2)), 0, replica.ranks(),
        [&] { return FieldName(field); }, real);
  }
}

void Prologue::CompareData(const at::Tensor& own, const SharedValues& merged) const {
  RankGroup& replica = worker_.groups->For(Planned::PROLOGUE);
  for (int64_t field = DigestField(0, 0); field < merged.size(); ++field) {
    if (!merged.Disputed(field)) continue;
    const SharedValues all(worker_.AllGatherNow(replica, own.narrow(0, 2 * field, 2)));
    int first = 0;
    while (!all.Get(first)) ++first;
    int other = first;
    while (!all.Get(other) || all.Get(other) == all.Get(first)) ++other;
    const int64_t place = field - DigestField(0, 0);
    throw Error(
        Code::kBadInput,
        fmt::format("ranks {} and {} belong to one replica, but were given different values for "
                    "the field {} of microbatch {}",
                    replica.ranks()[first], replica.ranks()[other],
                    Quoted(job_.data[place / job_.sizes.accumulation].name),
                    place % job_.sizes.accumulation),
        "the usual causes are a DistributedSampler that shards by global rank, and shuffling or "
        "augmenting with generators that differ by rank. Load with `pipe.loader(dataset)`, or "
        "shard and seed (PyTorch, NumPy and `random`) by the replica's number alone. If the "
        "samples are the same, and a rank "
        "only has a stand-in for a field that it does not read, pass None for that field");
  }
}

AgreedMicrobatch Prologue::Read(int index, Phase phase, const SharedValues& offers) const {
  const Feed& feed = job_.feed(phase);
  const int64_t block = Block(index);
  const int64_t rows =
      index < offers.Get(kCount).value_or(0) ? offers.Get(block + kRows).value_or(feed.micro) : 0;
  if (rows == 0) return {.index = index};
  const int64_t padding = offers.Get(block + kPadding).value_or(0);
  CheckRows(feed, index, rows, padding);
  if (padding == rows) return {.index = index};

  AgreedMicrobatch microbatch{index, rows, rows - padding};
  microbatch.weight =
      offers.GetReal(block + kWeight).value_or(static_cast<double>(microbatch.real_rows));
  microbatch.symbols["b"] = rows;
  const Where where = [&] { return fmt::format("in microbatch {}", index); };
  for (int i = 0; i < std::ssize(job_.symbols); ++i) {
    const std::optional<int64_t> value = offers.Get(SymbolField(i, index));
    if (!value && !std::ranges::binary_search(rules_.needed, i)) continue;
    microbatch.symbols[job_.symbols[i].name] = CheckedValue(job_.symbols[i], value, where);
  }
  CheckAssumptions(rules_, LookupIn(microbatch.symbols), where);
  CheckNoOverflow(rules_, LookupIn(microbatch.symbols), where);
  return microbatch;
}

// The data goes to the device here, since a copy from the host may block it.
void Prologue::TakeData(const Fields& given, AgreedMicrobatch& microbatch) const {
  const Lookup values = LookupIn(microbatch.symbols);
  microbatch.data.resize(job_.data.size());
  for (size_t i = 0; i < job_.data.size(); ++i) {
    const TensorType& type = job_.data[i];
    const auto what = [&] {
      return fmt::format("the field {} of microbatch {}", Quoted(type.name), microbatch.index);
    };
    const auto found = given.find(type.name);
    if (found == given.end()) {
      if (readers_[i] == nullptr) continue;
      throw Error(Code::kBadInput,
                  fmt::format("{} is missing, but {} reads it", what(), Stage::Name(*readers_[i])),
                  "give each rank the fields that its layers read");
    }
    const at::Tensor& tensor = found->second;
    if (!Matches(tensor, type, values)) RefuseTensor(what(), tensor, type, values);
    if (readers_[i] == nullptr) continue;
    microbatch.data[i] = tensor.requires_grad() ? tensor.detach() : tensor;
    if (tensor.device() != worker_.options.device) {
      microbatch.data[i] = microbatch.data[i].to(worker_.options.device);
    }
    if (!microbatch.data[i].is_contiguous()) TakeStrided(static_cast<int>(i), microbatch);
  }
}

void Prologue::TakeStrided(int field, AgreedMicrobatch& microbatch) const {
  const v1::Model& model = worker_.plan.plan().model;
  if (!ProvesCapturedPeak(model)) return;
  const std::string& name = job_.data[field].name;
  if (std::ranges::count(model.capture().strided_data(), name) == 0) {
    throw Error(Code::kBadInput,
                fmt::format("the field {} is not contiguous, and the proved peak has no room for "
                            "the copy that a layer may make of it",
                            Quoted(name)),
                "call contiguous() on it, or capture an example that is not contiguous either");
  }
  // Channels last is chosen for speed, and convolutions take it as it is.
  const at::Tensor& tensor = microbatch.data[field];
  if (!tensor.is_contiguous(tensor.suggest_memory_format())) microbatch.copied.push_back(field);
}

std::vector<double> Prologue::SumWeights(AgreedStep& step, const std::vector<double>& counts) {
  if (std::ssize(counts) != worker_.options.count_size) {
    throw Error(Code::kBadInput,
                fmt::format("the step was given {}, but count_size is {}",
                            Count(std::ssize(counts), "count"), worker_.options.count_size),
                "give that many in every step, with zeros where there is nothing to count");
  }
  RankGroup& replicas = worker_.groups->For(Planned::WEIGHTS);
  if (replicas.size() == 1) return counts;
  const int64_t weight_field = Block(0);
  const int64_t first_count = weight_field + 1;
  SharedValues own(first_count + std::ssize(counts));
  for (int64_t i = 0; i < std::ssize(counts); ++i) own.OfferReal(first_count + i, counts[i]);
  own.Offer(kStep, step.number);
  if (replicas.rank() == 0) own.Offer(kRandomKey, static_cast<int64_t>(step.random_key));
  own.OfferReal(weight_field, step.weight);
  own.OfferReal(kLossScale, step.loss_scale);
  if (step.total_weight) own.OfferReal(kTotalWeight, *step.total_weight);
  for (const auto& [name, value] : step.symbols)
    own.Offer(kStepFields + SymbolIndex(job_, name), value);
  const at::Tensor gathered = worker_.AllGatherNow(replicas, own.words());

  SharedValues agreed(weight_field);
  for (int64_t field = 0; field < weight_field; ++field) {
    const auto value = Unanimous(
        gathered, field, replicas.ranks(), [&] { return FieldName(field); }, IsReal(field));
    if (value) agreed.Offer(field, *value);
  }
  step.total_weight = agreed.GetReal(kTotalWeight);
  step.random_key = static_cast<uint64_t>(*agreed.Get(kRandomKey));
  const SharedValues all(gathered);
  const auto total = [&](int64_t field) {
    double sum = 0;
    for (int i = 0; i < replicas.size(); ++i) sum += *all.GetReal(i * own.size() + field);
    return sum;
  };
  step.weight = total(weight_field);
  std::vector<double> totals;
  for (int64_t field = first_count; field < own.size(); ++field) totals.push_back(total(field));
  return totals;
}

}  // namespace ppc::runtime
