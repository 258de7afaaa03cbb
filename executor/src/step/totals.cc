#include "step/totals.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "layers/tensor_check.h"

namespace ppc::runtime {
namespace {

// After the pair come a count of callers for each kind of call, and then these.
constexpr int64_t kCallers = 2;
constexpr int64_t kArguments = kCallers + static_cast<int>(Call::Kind::kTimeline) + 1;
constexpr int64_t kEvents = kArguments + 1;
constexpr int64_t kMetrics = kEvents + Totals::kEventCount;

void CheckMetrics(const at::Tensor& metrics, const ExecutorOptions& options) {
  if (metrics.layout() == at::kStrided && metrics.scalar_type() == at::kDouble &&
      metrics.dim() == 1 && metrics.numel() == options.metric_size &&
      metrics.device() == options.device) {
    return;
  }
  throw Error(
      Code::kBadInput,
      fmt::format("the metrics are {} on {}, and not f64[{}] on {}", DescribeTensor(metrics),
                  metrics.device().str(), options.metric_size, options.device.str()),
      "return as many doubles as metric_size says, on the executor's device");
}

}  // namespace

Totals::Totals(Worker& worker, Call::Kind kind, const Terms& terms)
    : kind_(kind),
      arguments_(terms.arguments),
      world_(worker.rendezvous.world),
      values_(at::zeros({kMetrics + worker.options.metric_size},
                        at::dtype(at::kDouble).device(worker.options.device))) {
  if (terms.pair.defined()) values_.narrow(0, 0, 2).copy_(terms.pair);
  values_[kCallers + static_cast<int>(kind)].fill_(1);
  if (arguments_ != 0) values_[kArguments].fill_(static_cast<double>(arguments_));
  for (int event = 0; event < kEventCount; ++event) {
    if (terms.events[event]) values_[kEvents + event].fill_(1);
  }
  if (const at::Tensor metrics = terms.metrics ? terms.metrics() : at::Tensor();
      metrics.defined()) {
    CheckMetrics(metrics, worker.options);
    if (worker.ReportsLoss()) values_.slice(0, kMetrics).copy_(metrics.detach());
  }
  transfer_ = worker.groups->For(Planned::LOSS).AllReduce(values_, Reduction::kSum);
}

Totals::Sums Totals::Read() const {
  const at::Tensor values = values_.cpu();
  const double* sums = values.const_data_ptr<double>();
  const auto callers = static_cast<int>(sums[kCallers + static_cast<int>(kind_)]);
  if (callers != world_) {
    throw Error(
        Code::kCollectiveMismatch,
        fmt::format("only {} of {} ranks made this call; the others made another", callers, world_),
        "call TrainStep, ClipGradients and FinishEval in the same order on every rank");
  }
  if (sums[kArguments] != static_cast<double>(arguments_) * callers) {
    throw Error(Code::kCollectiveMismatch, "the ranks made this call with different arguments",
                "give every rank the same largest norm and loss scale");
  }
  Events events;
  for (int event = 0; event < kEventCount; ++event) events[event] = sums[kEvents + event] > 0;
  return {sums[0], sums[1], events, {sums + kMetrics, sums + values.numel()}};
}

Totals::Sums Totals::SumNow(Worker& worker, Call::Kind kind, const Terms& terms) {
  Totals totals(worker, kind, terms);
  totals.Wait();
  worker.Synchronize();
  return totals.Read();
}

}  // namespace ppc::runtime
