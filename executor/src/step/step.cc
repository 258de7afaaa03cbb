#include "step/step.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "layers/tensor_check.h"

namespace ppc::runtime {
namespace {

bool IsEmpty(const std::vector<int64_t>& shape) { return std::ranges::count(shape, 0) > 0; }

}  // namespace

Step::Step(Worker& worker, Prologue& prologue, const Call& call, std::span<const Microbatch> given,
           const StepOptions& options, const at::Tensor& loss_terms)
    : worker_(worker),
      prologue_(prologue),
      call_(call),
      phase_(call.kind == Call::Kind::kTrain ? Phase::kTrain : Phase::kEval),
      last_stage_(static_cast<int>(worker.plan.plan().stages.size()) - 1),
      given_(given),
      options_(options),
      loss_terms_(loss_terms),
      loss_sum_(loss_terms[0]),
      streams_(std::make_shared<RandomStreams>(worker.options.device)) {
  for (const auto& [index, stage] : worker.stages) {
    flights_[index].resize(worker.job().sizes.accumulation);
    if (phase_ == Phase::kTrain && !worker.HostReads() && worker.job().sizes.pp > 1) {
      reaches_[index].resize(worker.job().sizes.accumulation);
    }
  }
  result_.collectives.resize(worker.job().collectives.size());
}

Step::~Step() { streams_->GiveBack(); }

StepResult Step::Run() {
  const at::AutoGradMode grad_mode(phase_ == Phase::kTrain);
  const auto& ops = call_.program->ops;
  for (int index = 0; index < std::ssize(ops); ++index) {
    if (Skips(ops[index]) && !(ops[index].is_compute() && worker_.job().sizes.zero > 0)) continue;
    worker_.watchdog.BeginOp(index);
    worker_.transport->Label(index);
    const Timeline::Span span(worker_.timeline, ops[index]);
    Issue(ops[index]);
    const Planned* call = worker_.plan.plan().CollectiveOf(ops[index]);
    if (call != nullptr && call->purpose() == Planned::ROWS && FoundTheEnd()) break;
  }
  settled_ ? worker_.Synchronize() : Settle();
  if (phase_ == Phase::kTrain) Commit();
  return std::move(result_);
}

bool Step::Skips(const Op& op) const {
  if (op.kind <= Op::kWait) return agreed_.microbatches[op.microbatch].IsSkipped(phase_);
  // A replica whose pass has ended only keeps the others company.
  const Planned* call = worker_.plan.plan().CollectiveOf(op);
  return call_.kind == Call::Kind::kEvalEnd && call != nullptr &&
         (call->purpose() == Planned::EPILOGUE || call->purpose() == Planned::TRAINER);
}

void Step::Issue(const Op& op) {
  if (op.is_compute()) return Compute(op);
  switch (op.kind) {
    case Op::kRelease:
      return worker_.gradients->shards(op.stage)->Release();
    case Op::kSend:
      return Send(op);
    case Op::kRecv:
      return Receive(op);
    case Op::kWait:
      return EndSend(op);
    case Op::kCollective:
      return Start(op, *worker_.plan.plan().CollectiveOf(op));
    case Op::kCollectiveWait:
      return Wait(*worker_.plan.plan().CollectiveOf(op));
    default:
      throw Error(Code::kInternalError, fmt::format("a step cannot run {}", KindName(op.kind)));
  }
}

void Step::Compute(const Op& op) {
  StageShards* shards = worker_.gradients->shards(op.stage);
  if (shards != nullptr) shards->BeginPass(/*backward=*/op.kind != Op::kForward);
  if (shards != nullptr && Skips(op)) {
    shards->TakeAllTurns();
  } else if (op.kind == Op::kForward) {
    Forward(op);
  } else if (op.kind == Op::kBackwardWeight) {
    BackwardWeight(op);
  } else {
    Backward(op, op.kind == Op::kBackwardInput);
  }
  if (shards != nullptr) shards->EndPass();
}

void Step::StartGather(const Op& op, const Planned& call) {
  const Op* compute = &op;
  while (!compute->is_compute() || compute->stage != call.index()) ++compute;
  const bool keeps = call.purpose() == Planned::GATHER;
  if (!keeps && agreed_.microbatches[compute->microbatch].idle_everywhere) return;
  worker_.gradients->shards(compute->stage)->StartGather(keeps, compute->kind != Op::kForward);
}

void Step::Start(const Op& op, const Planned& call) {
  switch (call.purpose()) {
    case Planned::PROLOGUE:
      return Begin();
    case Planned::WEIGHTS:
      return SumWeights();
    case Planned::ROWS:
      prologue_.CompareRows(agreed_, phase_);
      return MakeRoomToReceive();  // for its fillers
    case Planned::GRADIENTS:
      for (GradientReduction& each : worker_.gradients->of_stage(call.index())) each.Start();
      return;
    case Planned::GATHER:
    case Planned::BRIEF_GATHER:
      return StartGather(op, call);
    case Planned::SCATTER:
      return worker_.gradients->shards(call.index())->StartScatter();
    case Planned::TIE:
      return worker_.gradients->of_tie(call.index()).Start();
    case Planned::LOSS:
      return StartTotals(op);
    case Planned::EPILOGUE:
      return epilogue().ShareSymbols(call);
    case Planned::TRAINER:
      result_.collectives[call.index()] = epilogue().Run(call);
      return;
    default:
      throw Error(Code::kInternalError, "a step cannot run " + Describe(op, worker_.plan.plan()));
  }
}

// The others have ended by now, since the host or a compute needed their results.
void Step::Wait(const Planned& call) {
  if (call.purpose() == Planned::GRADIENTS) {
    for (GradientReduction& each : worker_.gradients->of_stage(call.index())) each.Wait();
  }
  if (call.purpose() == Planned::SCATTER) worker_.gradients->shards(call.index())->FinishScatter();
  if (call.purpose() == Planned::TIE) worker_.gradients->of_tie(call.index()).Wait();
  if (call.purpose() == Planned::LOSS) totals_->Wait();
}

void Step::Begin() {
  agreed_ = prologue_.Agree(call_, given_, options_);
  MakeRoomToReceive();
  if (!worker_.stages.contains(last_stage_)) return;
  if (worker_.ReportsLoss()) loss_terms_[1].add_(agreed_.weight);
  if (phase_ == Phase::kEval && options_.keep_outputs) result_.outputs.resize(agreed_.count);
}

// All sizes of the step are known by now. No slot is in use: this step has not received yet, and
// the one before ended with the device idle.
void Step::MakeRoomToReceive() {
  if (!worker_.job().HasOpenSymbols()) return;
  std::vector<int64_t> needed(call_.program->slot_bytes.size());
  std::map<int, Expr> bytes_by_type;
  for (const Op& op : call_.program->ops) {
    if (op.kind != Op::kRecv || Skips(op)) continue;
    const auto [bytes, is_new] = bytes_by_type.try_emplace(op.type);
    if (is_new) bytes->second = SlotBytes(worker_.plan.types()[op.type]);
    const Lookup values = LookupIn(agreed_.microbatches[op.microbatch].symbols);
    needed[op.slot] = std::max(needed[op.slot], Evaluate(bytes->second, values).value());
  }
  worker_.slots->Enlarge(phase_, needed);
}

void Step::SumWeights() {
  const std::vector<double> totals = prologue_.SumWeights(agreed_, options_.counts);
  // The slack is for weights that the trainer summed in another order, or as floats.
  if (Divisor() < agreed_.weight * (1 - 1e-5)) {
    throw Error(Code::kBadInput,
                fmt::format("the total weight is {}, but this call alone weighs {}", Divisor(),
                            agreed_.weight),
                "give the sum over all replicas and all calls, or leave it unset");
  }
  if (options_.on_totals) options_.on_totals(totals);
}

Step::Channel& Step::ChannelOf(const Op& op) {
  return FlightOf(op.stage, op.microbatch).channels[op.direction];
}

StageCall Step::CallFor(const Op& op) const {
  // A training step has a key of its own, so its number, which a resumed job may not know, stays
  // out. The steps of an evaluation pass share one, since replicas may take different numbers.
  const int64_t step = phase_ == Phase::kEval ? call_.step : 0;
  return {agreed_.microbatches[op.microbatch],
          phase_,
          call_.step,
          *worker_.layer_calls,
          worker_.gradients->shards(op.stage),
          *streams_,
          DeriveSeed(agreed_.random_key, {step, worker_.position.dp_rank, op.microbatch})};
}

Tensors Step::TakeArrived(Channel& channel) {
  if (channel.receive) std::exchange(channel.receive, nullptr)->Wait();
  return std::exchange(channel.arrived, {});
}

void Step::Forward(const Op& op) {
  const int index = op.stage;
  Stage& stage = worker_.stages.at(index);
  Flight& flight = FlightOf(index, op.microbatch);
  const StageCall call = CallFor(op);
  Tensors values = TakeArrived(flight.channels[Op::kActivation]);
  if (phase_ == Phase::kTrain) {
    values = stage.Forward(values, call, flight.tape);
  } else {
    Tensors* kept = result_.outputs.empty() || call.microbatch.filler
                        ? nullptr
                        : &result_.outputs[op.microbatch];
    values = stage.Evaluate(std::move(values), call, kept);
  }
  if (index == last_stage_) {
    const double weight = call.microbatch.weight;
    const at::AutoDispatchBelowADInplaceOrView untracked;
    if (worker_.ReportsLoss() && weight > 0) loss_sum_.add_(values[0], weight);
  } else if (worker_.stages.contains(index + 1)) {
    FlightOf(index + 1, op.microbatch).channels[Op::kActivation].arrived = std::move(values);
  } else {
    Leave(flight.channels[Op::kActivation], std::move(values));
  }
}

void Step::Backward(const Op& op, bool split) {
  const int index = op.stage;
  Tape& tape = FlightOf(index, op.microbatch).tape;
  Reach* reach = ReachOf(op);
  worker_.gradients->BeforeBackward(index);
  PassGradients(
      op, worker_.stages.at(index).Backward(tape, OutputGradients(op), CallFor(op), split, reach));
  if (reach != nullptr) worker_.gradients->NoteArrivals(index, *reach);
  if (split) WarnIfOpaque(index);
}

void Step::BackwardWeight(const Op& op) {
  Stage::BackwardWeight(FlightOf(op.stage, op.microbatch).tape, CallFor(op));
  if (Reach* reach = ReachOf(op)) worker_.gradients->NoteArrivals(op.stage, *reach);
}

Reach* Step::ReachOf(const Op& op) {
  return reaches_.empty() ? nullptr : &reaches_.at(op.stage)[op.microbatch];
}

Tensors Step::OutputGradients(const Op& op) {
  const int index = op.stage;
  const Tuple& types = worker_.stages.at(index).output_types();
  if (index == last_stage_) {
    const double share = agreed_.microbatches[op.microbatch].weight / Divisor();
    // By way of a double, so that a share beyond the dtype's range is an overflow and no error.
    return {at::scalar_tensor(share * agreed_.loss_scale, loss_sum_.options())
                .to(ScalarTypeOf(types[0].dtype))};
  }
  Tensors arrived = TakeArrived(FlightOf(index, op.microbatch).channels[Op::kGradient]);
  if (worker_.stages.contains(index + 1)) return arrived;
  Tensors gradients(types.size());
  auto next = arrived.begin();
  for (size_t i = 0; i < types.size(); ++i) {
    if (!types[i].requires_grad) continue;
    gradients[i] = std::move(*next++);
    if (!worker_.HostReads()) continue;
    if (IsMarkedAsMissing(gradients[i])) {
      gradients[i].reset();
    } else if (gradients[i].numel() == 1) {  // It may stand for an empty one.
      const auto shape = ShapeOf(types[i], agreed_.microbatches[op.microbatch].symbols);
      if (IsEmpty(shape)) gradients[i] = at::zeros(shape, gradients[i].options());
    }
  }
  return gradients;
}

void Step::PassGradients(const Op& op, Tensors gradients) {
  const int index = op.stage;
  if (worker_.stages.contains(index - 1)) {
    FlightOf(index - 1, op.microbatch).channels[Op::kGradient].arrived = std::move(gradients);
    return;
  }
  const Tuple& types = worker_.stages.at(index).input_types();
  const Symbols& symbols = agreed_.microbatches[op.microbatch].symbols;
  Tensors message;
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i].requires_grad) message.push_back(GradientToSend(gradients[i], types[i], symbols));
  }
  Leave(FlightOf(index, op.microbatch).channels[Op::kGradient], std::move(message));
}

// An empty gradient gives the earlier parameters zeros, and a missing one leaves theirs unset. So
// where a mark tells the two apart, an empty one travels as one element, which can bear it.
at::Tensor Step::GradientToSend(const at::Tensor& gradient, const TensorType& type,
                                const Symbols& symbols) {
  if (gradient.defined() && (gradient.numel() > 0 || !worker_.HostReads())) {
    return gradient.to_dense();
  }
  std::vector<int64_t> shape = ShapeOf(type, symbols);
  if (worker_.HostReads() && IsEmpty(shape)) shape = {1};
  at::Tensor filler = at::zeros(shape, loss_sum_.options().dtype(ScalarTypeOf(type.dtype)));
  if (gradient.defined()) return filler;
  if (worker_.HostReads()) {
    MarkAsMissing(filler);
  } else {
    sent_zeros_ = true;
  }
  return filler;
}

void Step::Leave(Channel& channel, Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.requires_grad()) tensor = tensor.detach();
    tensor = tensor.resolve_neg().contiguous();
  }
  channel.leaving_versions = SumOfVersions(tensors);
  channel.leaving = std::move(tensors);
}

void Step::WarnIfOpaque(int stage) {
  const std::string& node = worker_.stages.at(stage).opaque_node();
  if (node.empty() || !worker_.stages_warned_of.insert(stage).second) return;
  worker_.Warn(
      fmt::format("the backward of stage {} cannot be split at `{}`, so all of it runs as "
                  "the input gradient; the result is right, but the schedule has more bubble",
                  stage, node));
}

void Step::Send(const Op& op) {
  Channel& channel = ChannelOf(op);
  channel.send = worker_.groups->pipeline().Send(channel.leaving, op.peer);
}

void Step::Receive(const Op& op) {
  Channel& channel = ChannelOf(op);
  const Tuple& types = worker_.plan.types()[op.type];
  channel.arrived =
      worker_.slots->View(phase_, op.slot, types, agreed_.microbatches[op.microbatch].symbols);
  if (op.direction == Op::kGradient && worker_.HostReads()) {
    for (at::Tensor& gradient : channel.arrived) {
      if (gradient.numel() == 0) gradient = gradient.new_empty({1});  // See GradientToSend.
    }
  }
  channel.receive = worker_.groups->pipeline().Receive(channel.arrived, op.peer);
  if (phase_ == Phase::kEval || op.direction == Op::kGradient) return;
  const Tuple& inputs = worker_.stages.at(op.stage).input_types();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].requires_grad) channel.arrived[i].set_requires_grad(true);
  }
}

void Step::EndSend(const Op& op) {
  Channel& channel = ChannelOf(op);
  std::exchange(channel.send, nullptr)->Wait();
  if (SumOfVersions(std::exchange(channel.leaving, {})) != channel.leaving_versions) {
    throw Error(Code::kBadInput,
                fmt::format("a result of stage {} for microbatch {} was written to before it had "
                            "been sent",
                            op.stage, op.microbatch),
                "return a new tensor from each forward, and not a buffer that the layer reuses");
  }
}

Totals::Events Step::OwnEvents() {
  return Totals::Events()
      .set(Totals::kDrewRandom, streams_->Drew())
      .set(Totals::kSentZeros, sent_zeros_)
      .set(Totals::kHasHooks, worker_.gradients->HasHooks());
}

void Step::StartTotals(const Op& op) {
  Totals::Events events = OwnEvents();
  // The compiler puts it last, but a plan need not.
  for (auto later = call_.program->ops.rbegin(); &*later != &op; ++later) {
    if (later->is_compute()) events.set(Totals::kComputesOn);
  }
  totals_.emplace(
      worker_, call_.kind,
      Totals::Terms{.pair = loss_terms_, .events = events, .metrics = options_.metrics});
}

void Step::ShareEvents() {
  events_ |= Totals::SumNow(worker_, call_.kind, {.events = OwnEvents()}).events;
}

// The collectives here are not in the plan. They are safe, since the totals tell all ranks alike to
// make them, and nothing else is under way.
void Step::Settle() {
  settled_ = true;
  if (phase_ == Phase::kEval) {
    streams_->GiveBack();
    return worker_.Synchronize();
  }
  const std::vector<GradientReduction*> reductions = worker_.gradients->reductions();
  worker_.Synchronize();
  Totals::Sums sums = totals_->Read();
  result_.loss = Divisor() > 0 ? sums.first / Divisor() : 0;
  result_.weight = agreed_.weight;
  result_.metrics = std::move(sums.metrics);
  events_ = sums.events;
  if (events_[Totals::kComputesOn]) ShareEvents();
  worker_.gradients->Collect();
  if (events_[Totals::kSentZeros]) DropUnreachedGradients();
  for (GradientReduction* reduction : reductions) reduction->Finish();
  worker_.gradients->Publish(*streams_, HookKey());
  streams_->GiveBack();
  // So that no rank commits its gradients when a hook on another has failed.
  if (events_[Totals::kHasHooks]) ShareEvents();
}

void Step::DropUnreachedGradients() {
  const at::Tensor table = worker_.AllReduceNow(
      worker_.groups->pipeline(), TableOfInputs(reaches_, worker_.job(), last_stage_ + 1),
      Reduction::kSum);
  const Reached reached = FollowLoss(reaches_, table);
  worker_.gradients->KeepOnly(reached.parameters);
  // Zero times infinity. Under a loss scale the step is skipped, and the scale falls until it is 1.
  if (reached.ran_on_zeros && std::isfinite(result_.loss) && agreed_.loss_scale <= 1 &&
      worker_.gradients->HasNan()) {
    throw Error(Code::kGradientMismatch,
                fmt::format("a gradient is NaN, which may have come back from output {} of stage "
                            "{}: the loss did not depend on it, so its backward ran on zeros",
                            reached.ran_on_zeros->index, reached.ran_on_zeros->stage),
                "detach that output where it goes unused, or do not return it");
  }
  for (GradientReduction* reduction : worker_.gradients->reductions()) {
    reduction->StartFlags();
    reduction->Wait();
  }
  ShareEvents();  // This waits for the device, and for any rank that refuses.
}

// A model that draws nothing leaves the trainer's generator alone, as it would in one process.
void Step::Commit() {
  worker_.gradients->Commit(*streams_, HookKey());
  streams_->GiveBack();
  if (events_[Totals::kHasHooks]) ShareEvents();  // They may have drawn.
  if (events_[Totals::kDrewRandom]) SpendRandomKey();
}

Epilogue& Step::epilogue() {
  if (!epilogue_) {
    Settle();
    epilogue_.emplace(worker_, phase_, agreed_, options_);
  }
  return *epilogue_;
}

}  // namespace ppc::runtime
