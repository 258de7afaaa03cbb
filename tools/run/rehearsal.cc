#include "rehearsal.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <set>

#include "collective_check.h"
#include "pattern.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"
#include "stand_in.h"
#include "value_picker.h"

namespace ppc {
namespace {

class Rehearsal {
 public:
  Rehearsal(const VerifiedPlan& plan, const Rendezvous& rendezvous, const ExecutorOptions& options)
      : job_(plan.job()),
        rank_(rendezvous.rank),
        device_(options.device),
        stand_ins_(job_, rank_, device_),
        executor_(
            plan, rendezvous,
            [&](int index, const LayerSpec& spec) {
              fields_.insert(spec.reads.begin(), spec.reads.end());
              return stand_ins_.Make(index);
            },
            options) {}

  Executor& executor() { return executor_; }

  void Train(int64_t step) {
    CheckLoss(Step(Phase::kTrain, step).loss);
    stand_ins_.CheckGradients(executor_.parameters());
    executor_.ClipGradients();
  }

  int64_t Evaluate(int64_t most_steps) {
    const Feed& feed = *job_.eval;
    if (feed.samples > 0)
      most_steps = std::min(most_steps, feed.Steps(executor_.position().dp_rank));
    const int64_t steps = executor_.RequiredEvalSteps().value_or(most_steps);
    for (int64_t step = 1; step <= steps; ++step) Step(Phase::kEval, step);
    const Loss loss = executor_.FinishEval();
    if (loss.weight > 0) CheckLoss(loss.loss);
    return steps;
  }

 private:
  static void CheckLoss(double loss) {
    if (std::abs(loss - StandIns::kLoss) < 1e-9) return;
    throw Error(Code::kRunFailed, fmt::format("the loss is {}, and not {}", loss, StandIns::kLoss));
  }

  std::vector<Microbatch> Microbatches(const ValuePicker& picker) const {
    std::vector<Microbatch> microbatches(job_.sizes.accumulation);
    for (int i = 0; i < std::ssize(microbatches); ++i) {
      Symbols symbols = microbatches[i].symbols =
          picker.InMicrobatch(executor_.position().dp_rank, i);
      symbols.merge(picker.OnRank(rank_));
      for (const int field : fields_) {
        const TensorType& type = job_.data[field];
        microbatches[i].data[type.name] =
            at::zeros({}, at::dtype(ScalarTypeOf(type.dtype)).device(device_))
                .expand(ShapeOf(type, symbols));
      }
    }
    return microbatches;
  }

  StepResult Step(Phase phase, int64_t step) {
    const ValuePicker picker(job_, phase, step);
    StepOptions options{.symbols = picker.OnRank(rank_)};
    options.contribute = [&](const CollectiveCall& call) {
      return CollectiveCheck(call, step, device_).Of(rank_);
    };
    options.collected = [&](const CollectiveCall& call, const at::Tensor& result) {
      CheckArrival("the result of the collective " + Quoted(call.spec.name), result,
                   CollectiveCheck(call, step, device_).ResultOn(rank_), /*is_sum=*/true);
    };
    return phase == Phase::kTrain ? executor_.TrainStep(Microbatches(picker), options)
                                  : executor_.EvalStep(Microbatches(picker), options);
  }

  const Job& job_;
  int rank_;
  at::Device device_;
  std::set<int> fields_;  // that this rank's layers read
  StandIns stand_ins_;
  Executor executor_;
};

}  // namespace

RehearsalResult Rehearse(const VerifiedPlan& plan, const Rendezvous& rendezvous,
                         ExecutorOptions options, int64_t steps,
                         const std::optional<std::string>& trace_file) {
  options.rehearsal = true;
  options.trace = trace_file.has_value();
  // A stand-in's backward cannot be split, which says nothing of the real layers'.
  options.warn = [](const std::string&) {};
  Rehearsal rehearsal(plan, rendezvous, options);
  RehearsalResult result;
  try {
    if (trace_file && rendezvous.rank == 0) RequireWritable(*trace_file);
    for (int64_t step = 1; step <= steps; ++step) {
      const auto start = std::chrono::steady_clock::now();
      rehearsal.Train(step);
      const std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      result.step_milliseconds.push_back(time.count());
    }
    if (plan.job().eval) result.eval_steps = rehearsal.Evaluate(steps);
    if (trace_file) rehearsal.executor().WriteTrace(*trace_file);
  } catch (const Error& error) {
    rehearsal.executor().Abandon(error.diagnostics().all().front().message);
    throw;
  }
  return result;
}

}  // namespace ppc
