#include "ppc/executor/executor.h"

#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ppc/schemas/text.h"
#include "step/step.h"
#include "step/totals.h"
#include "step/worker.h"

namespace ppc {

using runtime::Call;
using runtime::Prologue;
using runtime::ProvedEvalSteps;
using runtime::Step;
using runtime::Timeline;
using runtime::Totals;
using runtime::Worker;

class Executor::Impl {
 public:
  Impl(VerifiedPlan plan, const Rendezvous& rendezvous, const LayerFactory& make_layer,
       ExecutorOptions options)
      : worker_(std::move(plan), rendezvous, make_layer, std::move(options)),
        prologue_(worker_),
        next_step_(worker_.options.first_step) {}

  Worker& worker() { return worker_; }

  StepResult TrainStep(std::span<const Microbatch> microbatches, const StepOptions& options) {
    const Call call{Call::Kind::kTrain, next_step_++, &worker_.program(Phase::kTrain),
                    &worker_.plan.plan()};
    return Run(call, [&] {
      worker_.slots->Use(Phase::kTrain);
      worker_.gradients->BeginStep();
      StepResult result =
          step_.emplace(worker_, prologue_, call, microbatches, options, NoLoss()).Run();
      worker_.gradients->EndStep();
      return result;
    });
  }

  StepResult EvalStep(std::span<const Microbatch> microbatches, const StepOptions& options) {
    const Call call{Call::Kind::kEval, ++eval_steps_,
                    worker_.job().eval ? &worker_.program(Phase::kEval) : nullptr,
                    &worker_.plan.plan()};
    return Run(call, [&] {
      CheckEvalSteps(/*at_end=*/false);
      return Evaluate(call, microbatches, options);
    });
  }

  Loss FinishEval(const MetricSource& metrics) {
    return Run({Call::Kind::kEvalEnd}, [&] {
      CheckEvalSteps(/*at_end=*/true);
      if (worker_.job().NeedsRows(Phase::kEval)) KeepOthersCompany();
      auto [sum, weight, events, metric_sums] = SumOverWorld(
          Call::Kind::kEvalEnd, {.pair = eval_terms_, .events = eval_events_, .metrics = metrics});
      eval_steps_ = 0;
      eval_terms_.reset();
      eval_events_.reset();
      if (events[Totals::kDrewRandom]) runtime::SpendRandomKey();
      return Loss{weight > 0 ? sum / weight : 0, weight, std::move(metric_sums)};
    });
  }

  GradientNorm ClipGradients(double max_norm, double loss_scale) {
    return Run({Call::Kind::kNorm}, [&] {
      if (!(max_norm > 0) || !(loss_scale > 0) || !std::isfinite(loss_scale)) {
        throw Error(
            Code::kBadInput,
            fmt::format("the largest norm is {} and the loss scale {}", max_norm, loss_scale),
            "both must be positive, and the scale finite");
      }
      const auto arguments = static_cast<uint32_t>(
          std::hash<std::string>()(fmt::format("{} {}", max_norm, loss_scale)));
      const Totals::Sums sums =
          SumOverWorld(Call::Kind::kNorm, {worker_.gradients->NormTerms(), arguments});
      const GradientNorm result{std::sqrt(sums.first) / loss_scale, sums.second > 0};
      // With the same small term as PyTorch's clip_grad_norm_, so that training curves agree.
      const double factor = std::min(1.0, max_norm / (result.norm + 1e-6)) / loss_scale;
      if (!result.overflow && factor != 1) worker_.gradients->Scale(factor);
      return result;
    });
  }

  void WriteTrace(const std::filesystem::path& path) {
    const Rendezvous& all = worker_.rendezvous;
    const std::string events = worker_.timeline.TakeEvents(all.rank, worker_.job().sizes);
    Run({Call::Kind::kTimeline}, [&] {
      if (!worker_.timeline.enabled()) {
        throw Error(Code::kBadInput, "no trace was recorded", "set ExecutorOptions::trace");
      }
      const auto store =
          WatchedStore(fmt::format("trace/{}", ++timelines_written_), all.store, worker_.watchdog);
      GatherTimelines(events, {store, all.rank, all.world}, worker_.watchdog, path);
      return true;
    });
  }

  void Communicate(const std::vector<int>& ranks, Carrier carrier,
                   const std::function<void(Communicator&)>& body) {
    Run({Call::Kind::kTrainer}, [&] {
      worker_.transport->Label(-1);
      body(worker_.groups->OfTrainer(ranks, carrier, *worker_.transport));
      worker_.Synchronize();
      return true;
    });
  }

 private:
  StepResult Evaluate(const Call& call, std::span<const Microbatch> microbatches,
                      const StepOptions& options) {
    worker_.slots->Use(Phase::kEval);
    // Out of place, since the terms may have been made under another inference mode.
    eval_terms_ = eval_terms_.defined() ? eval_terms_.clone() : NoLoss();
    StepResult result =
        step_.emplace(worker_, prologue_, call, microbatches, options, eval_terms_).Run();
    if (step_->DrewRandom()) eval_events_.set(Totals::kDrewRandom);
    worker_.gradients->EndStep();
    return result;
  }

  // Replicas with more steps still need this one's shards and experts.
  void KeepOthersCompany() {
    const StepOptions options;
    do {
      Evaluate({Call::Kind::kEvalEnd, ++eval_steps_, &worker_.program(Phase::kEval),
                &worker_.plan.plan()},
               {}, options);
    } while (!step_->FoundTheEnd());
  }

  // Whatever goes wrong in `body` stops all ranks before it reaches the trainer.
  template <typename Body>
  std::invoke_result_t<Body> Run(const Call& call, const Body& body) {
    if (busy_.exchange(true)) {
      throw Error(Code::kBadInput, "the executor was called while another of its calls was running",
                  "call it from one thread at a time, and not from a layer");
    }
    try {
      const c10::DeviceGuard on_device(worker_.options.device);
      worker_.watchdog.BeginCall(call);
      auto result = [&] {
        const Timeline::Span span(worker_.timeline, call);
        return body();
      }();
      worker_.timeline.EndCall();
      EndCall();
      return result;
    } catch (...) {
      worker_.watchdog.Report(std::current_exception());
      worker_.gradients->EndStep();
      EndCall();
      throw;
    }
  }

  void EndCall() {
    step_.reset();
    worker_.watchdog.EndCall();
    busy_ = false;
  }

  at::Tensor NoLoss() const {
    return at::zeros({2}, at::dtype(at::kDouble).device(worker_.options.device));
  }

  Totals::Sums SumOverWorld(Call::Kind kind, const Totals::Terms& terms) {
    worker_.transport->Label(-1);
    return Totals::SumNow(worker_, kind, terms);
  }

  void CheckEvalSteps(bool at_end) const {
    if (!worker_.job().eval) {
      throw Error(Code::kBadInput, "the plan has no evaluation program",
                  "add an `eval_set` to the model and compile it again");
    }
    const std::optional<int64_t> proved = ProvedEvalSteps(worker_.job(), worker_.position.dp_rank);
    if (!proved || (at_end ? eval_steps_ == *proved : eval_steps_ <= *proved)) return;
    throw Error(Code::kCollectiveMismatch,
                fmt::format("replica {} takes {} in this evaluation pass, but its collectives "
                            "were proved for {}",
                            worker_.position.dp_rank, Count(eval_steps_, "step"), *proved),
                "evaluate on the whole set, or correct eval_set.samples and compile again");
  }

  Worker worker_;
  Prologue prologue_;
  std::optional<Step> step_;
  std::atomic<bool> busy_ = false;
  int64_t next_step_;
  int64_t eval_steps_ = 0;  // in this pass
  at::Tensor eval_terms_;
  Totals::Events eval_events_;
  int timelines_written_ = 0;
};

Executor::Executor(VerifiedPlan plan, const Rendezvous& rendezvous, const LayerFactory& make_layer,
                   ExecutorOptions options)
    : impl_(std::make_unique<Impl>(std::move(plan), rendezvous, make_layer, std::move(options))) {}

Executor::~Executor() = default;
Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;

StepResult Executor::TrainStep(std::span<const Microbatch> microbatches,
                               const StepOptions& options) {
  return impl_->TrainStep(microbatches, options);
}

StepResult Executor::EvalStep(std::span<const Microbatch> microbatches,
                              const StepOptions& options) {
  return impl_->EvalStep(microbatches, options);
}

Loss Executor::FinishEval(const MetricSource& metrics) { return impl_->FinishEval(metrics); }

std::optional<int64_t> Executor::RequiredEvalSteps() const {
  return ProvedEvalSteps(plan().job(), position().dp_rank);
}

GradientNorm Executor::ClipGradients(double max_norm, double loss_scale) {
  return impl_->ClipGradients(max_norm, loss_scale);
}

void Executor::WriteTrace(const std::filesystem::path& path) { impl_->WriteTrace(path); }

void Executor::Communicate(const std::vector<int>& ranks, Carrier carrier,
                           const std::function<void(Communicator&)>& body) {
  impl_->Communicate(ranks, carrier, body);
}

const LayerGroups& Executor::layer_groups() const { return impl_->worker().layer_calls->groups(); }

void Executor::Abandon(const std::string& reason) { impl_->worker().watchdog.Report(reason); }

const VerifiedPlan& Executor::plan() const { return impl_->worker().plan; }

const Position& Executor::position() const { return impl_->worker().position; }

Tensors Executor::parameters() const { return impl_->worker().gradients->parameters(); }

int64_t Executor::receive_buffer_bytes() const { return impl_->worker().slots->arena().numel(); }

}  // namespace ppc
