#include "layers/stage.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "autograd/autograd_nodes.h"
#include "layers/tensor_check.h"
#include "ppc/schemas/text.h"

namespace ppc::runtime {
namespace {

// The same values with no history.
Tensors Cut(const Tensors& tensors) {
  Tensors leaves;
  leaves.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    leaves.push_back(tensor.requires_grad() ? tensor.detach().set_requires_grad(true) : tensor);
  }
  return leaves;
}

// Whether every tensor that the layer takes says where its rows are, and it works with these
// symbols. Its collectives were proved only for whole microbatches.
bool CanBeCut(const Job& job, const LayerSpec& spec, const Symbols& symbols) {
  const auto holds = [&](const LimitSpec& limit) {
    return Evaluate(limit.condition, LookupIn(symbols)).value_or(0) != 0;
  };
  if (!spec.collectives.empty() || !std::ranges::all_of(spec.limits, holds)) return false;
  const auto has_rows = [](const TensorType& type) { return RowDimension(type) >= 0; };
  return std::ranges::all_of(spec.inputs, has_rows) &&
         std::ranges::all_of(spec.reads, [&](int field) { return has_rows(job.data[field]); });
}

// Microbatches are views of one batch, and a replay needs its input as it was.
void CopyWhatMustLast(Tensors& tensors, bool recomputes) {
  for (at::Tensor& tensor : tensors) {
    if (recomputes || !tensor.requires_grad()) tensor = tensor.clone();
  }
}

// The weights may be freed before the output is read.
void CopyViewsOfWeights(const Layer& layer, Tensors& outputs) {
  for (at::Tensor& output : outputs) {
    const auto is_viewed = [&](const Parameter& each) { return output.is_alias_of(each.tensor); };
    if (std::ranges::any_of(layer.parameters, is_viewed)) output = output.clone();
  }
}

at::Tensor FirstRows(const at::Tensor& tensor, const TensorType& type, int64_t rows) {
  return RowDimension(type) < 0 ? tensor : tensor.narrow(RowDimension(type), 0, rows);
}

// An output's memory can then go as soon as it has been sent, unless a layer has saved it.
Tensors Histories(Tensors outputs) {
  for (at::Tensor& output : outputs) output = HistoryOf(output);
  return outputs;
}

template <typename Body>
void TakeTurn(const StageCall& call, size_t layer, const Body& body) {
  if (call.turns != nullptr) call.turns->Enter(layer);
  body();
  if (call.turns != nullptr) call.turns->Leave(layer);
}

}  // namespace

Stage::Stage(const Job& job, const v1::Stage& stage, const LayerFactory& make_layer,
             at::Device device)
    : job_(&job),
      device_(device),
      job_recomputes_(std::ranges::any_of(job.layers, &LayerSpec::recompute)) {
  for (const LayerSpec& layer : std::span(job.layers).first(job.layers.size() - 1)) {
    if (GradientMembers(layer.outputs).empty())
      first_with_gradient_ = layer.first_copy + layer.repeat;
  }
  for (uint32_t i = 0; i < stage.layer_count(); ++i) {
    const int index = stage.first_layer() + i;
    const LayerSpec& spec = job.LayerOf(index);
    layers_.push_back({index, &spec, make_layer(index, spec)});
    if (!layers_.back().code.forward) {
      throw Error(Code::kBadInput, fmt::format("{} was given no forward", Name(layers_.back())),
                  "the layer factory must handle every layer of the model");
    }
  }
  for (const LocalLayer& layer : layers_) {
    if (segments_.empty() || segments_.back().recompute || layer.spec->recompute ||
        job.sizes.zero > 0) {
      segments_.push_back({{&layer, 1}, layer.spec->recompute});
    } else {
      segments_.back().layers = {segments_.back().layers.data(), &layer + 1};
    }
  }
}

std::string Stage::Name(const LocalLayer& layer) {
  return fmt::format("layer {} (number {})", Quoted(layer.spec->name), layer.index);
}

Tensors Stage::Forward(const Tensors& inputs, const StageCall& call, Tape& tape) {
  Tensors values = inputs;
  tape.segments.resize(segments_.size());
  for (size_t i = 0; i < segments_.size(); ++i) {
    Tape::Segment& record = tape.segments[i];
    record.leaves = Cut(values);
    TakeTurn(call, i, [&] {
      if (segments_[i].recompute) {
        values = RunAndForget(segments_[i], call, record);
      } else {
        values = RunSegment(segments_[i], record.leaves, call, /*replay=*/false);
        record.outputs = Histories(values);
      }
    });
  }
  leaves_checked_ = true;
  return values;
}

Tensors Stage::Evaluate(Tensors inputs, const StageCall& call, Tensors* last_inputs) const {
  for (const LocalLayer& layer : layers_) {
    for (size_t i = 0; last_inputs != nullptr && IsLoss(layer) && i < inputs.size(); ++i) {
      last_inputs->push_back(
          FirstRows(inputs[i], layer.spec->inputs[i], call.microbatch.real_rows).clone());
    }
    TakeTurn(call, &layer - layers_.data(),
             [&] { inputs = RunLayer(layer, std::move(inputs), call, /*replay=*/false); });
  }
  return inputs;
}

Tensors Stage::Backward(Tape& tape, Tensors gradients, const StageCall& call, bool split,
                        Reach* reach) {
  if (split) tape.second_halves.resize(segments_.size());
  for (; !tape.segments.empty(); tape.segments.pop_back()) {
    const size_t index = tape.segments.size() - 1;
    const Segment& segment = segments_[index];
    Tape::Segment& record = tape.segments.back();
    TakeTurn(call, index, [&] {
      if (std::ranges::none_of(gradients, &at::Tensor::defined)) {
        CheckOwesNoCalls(segment);
        gradients.assign(record.leaves.size(), {});
        return;
      }
      if (segment.recompute) record.outputs = Histories(Replay(segment, call, record));
      if (reach != nullptr) reach->BeforeSegment(record.outputs, gradients);
      gradients = Differentiate(segment, record, gradients, call,
                                split ? &tape.second_halves[index] : nullptr);
    });
    if (reach != nullptr) reach->AfterSegment(record.leaves, gradients);
  }
  return gradients;
}

// With `rest`, it splits the pass.
Tensors Stage::Differentiate(const Segment& segment, const Tape::Segment& record,
                             const Tensors& gradients, const StageCall& call,
                             Tape::SecondHalf* rest) {
  const AgreedMicrobatch& microbatch = call.microbatch;
  ListedCalls calls;
  for (const LocalLayer& layer : std::views::reverse(segment.layers)) {
    if (layer.index < first_with_gradient_) break;
    call.calls.List(*layer.spec, call.phase, Pass::kBackwardInput, microbatch.symbols, false,
                    calls);
    call.calls.List(*layer.spec, call.phase, Pass::kBackwardWeight, microbatch.symbols,
                    rest != nullptr, calls);
  }
  const RandomStreams::BackwardPass pass(call.streams);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  InputBackward done;
  calls = call.calls.During(std::move(calls), Pass::kBackwardInput, microbatch.filler, [&] {
    done = rest != nullptr ? BackwardInput(record.outputs, gradients, record.leaves)
                           : InputBackward{BackwardWhole(record.outputs, gradients, record.leaves)};
  });
  if (!done.opaque_node.empty()) opaque_node_ = std::move(done.opaque_node);
  if (rest != nullptr) *rest = {std::move(done.weights), std::move(calls)};
  return std::move(done.input_gradients);
}

void Stage::BackwardWeight(Tape& tape, const StageCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const RandomStreams::BackwardPass pass(call.streams);
  for (; !tape.second_halves.empty(); tape.second_halves.pop_back()) {
    Tape::SecondHalf& half = tape.second_halves.back();
    TakeTurn(call, tape.second_halves.size() - 1, [&] {
      call.calls.During(std::move(half.calls), Pass::kBackwardWeight, call.microbatch.filler,
                        [&] { half.weights.Accumulate(); });
    });
  }
}

// Whether a gradient is missing depends on a replica's data, so the others may run this backward.
void Stage::CheckOwesNoCalls(const Segment& skipped) const {
  const auto is_owed = [&](const CollectiveSpec& call) {
    return (skipped.recompute || call.pass != Pass::kForward) && job_->SpansReplicasInLayer(call);
  };
  const auto cuts_gradient = [](const LayerSpec& spec) {
    return GradientMembers(spec.outputs).empty();
  };
  for (const LocalLayer& layer : skipped.layers) {
    if (std::ranges::none_of(layer.spec->collectives, is_owed) ||
        std::any_of(layer.spec, &job_->layers.back(), cuts_gradient)) {
      continue;
    }
    throw Error(
        Code::kCollectiveMismatch,
        fmt::format("{} got no gradient, so it would miss the calls that its backward makes "
                    "with other replicas",
                    Name(layer)),
        "make the loss depend on its output in every microbatch, if only by a factor of 0");
  }
}

Tensors Stage::RunLayer(const LocalLayer& layer, Tensors inputs, const StageCall& call,
                        bool replay) const {
  const AgreedMicrobatch& microbatch = call.microbatch;
  const LayerSpec& spec = *layer.spec;
  Tensors data;
  for (const int field : spec.reads) {
    const at::Tensor& given = microbatch.data[field];
    data.push_back(std::ranges::count(microbatch.copied, field) > 0 ? given.contiguous() : given);
  }
  const LayerGroups& groups = call.calls.groups();
  const auto run = [&](const Symbols& symbols) {
    if (layer.code.writes_input) {
      CopyWhatMustLast(inputs, job_recomputes_);
      CopyWhatMustLast(data, job_recomputes_);
    }
    return CallLayer(layer,
                     {inputs, data, symbols, microbatch.real_rows, call.phase, call.step,
                      microbatch.index, replay, *groups.at(Group::kTensor),
                      DeriveSeed(call.seed, {layer.index}), &groups, microbatch.filler},
                     call);
  };
  if (microbatch.real_rows == microbatch.rows || !IsLoss(layer)) return run(microbatch.symbols);
  Symbols symbols = microbatch.symbols;
  symbols["b"] = microbatch.real_rows;
  if (!CanBeCut(*job_, spec, symbols)) {
    if (layer.code.handles_padding) return run(microbatch.symbols);
    throw Error(Code::kBadInput,
                fmt::format("the padding of microbatch {} would enter the loss, since {} has "
                            "limits or collectives, or takes a tensor with no size `b` to cut",
                            microbatch.index, Name(layer)),
                "leave out the rows from call.real_rows on and set Layer::handles_padding, or set "
                "last_batch to DROP");
  }
  // Padding must stay out of the mean.
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = FirstRows(inputs[i], spec.inputs[i], microbatch.real_rows);
  }
  for (size_t i = 0; i < data.size(); ++i) {
    data[i] = FirstRows(data[i], job_->data[spec.reads[i]], microbatch.real_rows);
  }
  return run(symbols);
}

Tensors Stage::CallLayer(const LocalLayer& layer, const LayerCall& call,
                         const StageCall& of_stage) const {
  RandomStreams& streams = of_stage.streams;
  const uint64_t first_node = at::sequence_number::peek();
  streams.Seed(call.seed);
  ListedCalls calls;
  of_stage.calls.List(*layer.spec, call.phase, Pass::kForward, call.symbols, /*may_wait=*/false,
                      calls);
  Tensors outputs;
  of_stage.calls.During(std::move(calls), Pass::kForward, call.filler,
                        [&] { outputs = layer.code.forward(call); });
  CheckOutputs(layer, outputs, call.symbols);
  if (job_->sizes.zero == 3) CopyViewsOfWeights(layer.code, outputs);
  for (const at::Tensor& output : outputs) {
    if (!output.grad_fn() || output.grad_fn()->sequence_nr() < first_node) continue;
    streams.SeedOnWayBack(output, layer.index, DeriveSeed(call.seed, {0}));
  }
  return outputs;
}

Tensors Stage::RunSegment(const Segment& segment, const Tensors& leaves, const StageCall& call,
                          bool replay) const {
  // A layer cannot know that a stage starts just before it, and may write to its inputs.
  Tensors values(leaves.size());
  std::ranges::transform(leaves, values.begin(), WritableAlias);
  for (const LocalLayer& layer : segment.layers) {
    values = RunLayer(layer, std::move(values), call, replay);
  }
  if (!leaves_checked_) CheckLeaves(segment, leaves, values);
  return values;
}

// The graph is built and dropped, and not left out, so that both runs take the same kernels.
Tensors Stage::RunAndForget(const Segment& segment, const StageCall& call,
                            Tape::Segment& tape) const {
  tape.input_versions = SumOfVersions(tape.leaves);
  return Cut(RunSegment(segment, tape.leaves, call, /*replay=*/false));
}

Tensors Stage::Replay(const Segment& segment, const StageCall& call,
                      const Tape::Segment& tape) const {
  if (SumOfVersions(tape.leaves) != tape.input_versions) {
    throw Error(Code::kBadInput,
                fmt::format("an input of {} was written to, so the layer cannot be recomputed",
                            Name(segment.layers.front())),
                "make that operation out of place, or set Layer::writes_input");
  }
  return RunSegment(segment, tape.leaves, call, /*replay=*/true);
}

void Stage::CheckOutputs(const LocalLayer& layer, const Tensors& outputs,
                         const Symbols& symbols) const {
  const Tuple& types = layer.spec->outputs;
  if (outputs.size() != types.size()) {
    throw Error(Code::kArityMismatch,
                fmt::format("{} returned {}, but the plan declares {}", Name(layer),
                            Count(std::ssize(outputs), "tensor"), types.size()),
                "correct the layer, or correct the model and compile it again");
  }
  const Lookup values = LookupIn(symbols);
  for (size_t i = 0; i < types.size(); ++i) {
    const auto what = [&] { return fmt::format("output {} of {}", i, Name(layer)); };
    if (!Matches(outputs[i], types[i], values)) RefuseTensor(what(), outputs[i], types[i], values);
    if (outputs[i].device() != device_) {
      throw Error(Code::kBadInput,
                  fmt::format("{} is on {}, but the executor runs on {}", what(),
                              outputs[i].device().str(), device_.str()),
                  "make every output on the executor's device");
    }
    if (outputs[i].requires_grad() && !types[i].requires_grad && !IsLoss(layer) &&
        at::GradMode::is_enabled()) {
      throw Error(Code::kGradientMismatch,
                  fmt::format("{} requires a gradient, but the plan sends none back", what()),
                  "declare it with requires_grad and compile again, or detach it");
    }
  }
}

// A parameter that the executor does not know of would go unreduced, and the replicas would drift.
void Stage::CheckLeaves(const Segment& segment, const Tensors& leaves,
                        const Tensors& outputs) const {
  Tensors known = leaves;
  for (const LocalLayer& layer : layers_) {
    for (const Parameter& parameter : layer.code.parameters) known.push_back(parameter.tensor);
  }
  if (const Tensors stray = StrayLeaves(outputs, known); !stray.empty()) {
    throw Error(Code::kBadInput,
                fmt::format("{}{} uses a trainable {} that is not among its stage's parameters",
                            Name(segment.layers.back()),
                            segment.layers.size() > 1 ? ", or one before it," : "",
                            DescribeTensor(stray[0])),
                "list it in Layer::parameters, or make it require no gradient");
  }
}

}  // namespace ppc::runtime
