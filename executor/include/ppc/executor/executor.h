// Runs a verified plan on one rank. docs/executor.md is the guide.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ppc/executor/batch.h"
#include "ppc/executor/launch.h"
#include "ppc/executor/layer.h"
#include "ppc/executor/run_error.h"
#include "ppc/executor/transport.h"
#include "ppc/verifier/verify.h"

namespace ppc {

struct ExecutorOptions {
  at::Device device = at::kCPU;
  TransportFactory transport = MakeDefaultTransport;
  // A call throws no later than this after it last made progress.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  // The same for the constructor, which waits for all ranks to start and to build their layers.
  std::chrono::milliseconds startup_timeout = std::chrono::minutes(10);
  // Start every copy of a parameter or buffer, in other replicas or tied, from the first copy's
  // value.
  bool broadcast_parameters = true;
  int64_t bucket_bytes = int64_t{25} << 20;  // of one gradient reduction
  int64_t first_step = 1;                    // the value of `step` in the first training call
  bool trace = false;                        // record a timeline for WriteTrace
  // Lets a plan run that has a context axis, or an expert axis and no layer with experts. Real
  // layers' losses and gradients would be summed wrongly along those, so only stand-ins may.
  bool rehearsal = false;
  // Polled from another thread during calls. True stops the job on all ranks.
  std::function<bool()> interrupted;
  // Unset: warnings go to standard error.
  std::function<void(const std::string&)> warn;
  int64_t count_size = 0;   // of StepOptions::counts; the same in every replica
  int64_t metric_size = 0;  // of what a MetricSource returns; the same on every rank
  // Takes on the CPU the paths of a GPU, whose memory the host may not read in mid-step. It is for
  // testing those paths, and must be the same on every rank.
  bool treat_as_gpu = false;
  // Something else sees all ranks, and ends the job when one fails, as `ppc dry-run` does. The
  // ranks then do not watch each other.
  bool supervised = false;
};

// Gives this rank's terms of the metrics, after its last forward: `metric_size` doubles on the
// executor's device, or an undefined tensor for none. Only those of the last stage count, and of
// its tensor group only the first rank's.
using MetricSource = std::function<at::Tensor()>;

// One of Model.collectives that this rank takes part in.
struct CollectiveCall {
  int index;
  const CollectiveSpec& spec;
  std::span<const int> ranks;      // the members, as global ranks
  std::optional<int> root;         // global, for a broadcast
  std::span<const int64_t> shape;  // what the plan declares for this rank, in this step
};

struct StepOptions {
  // The loss is divided by this. Unset: the weights of this call, over all replicas. Give the total
  // of several calls to accumulate one mean over them.
  std::optional<double> total_weight;
  double loss_scale = 1;      // multiplies the gradients, and not the loss that is returned
  Symbols symbols;            // BY_STEP and BY_RANK
  bool keep_outputs = false;  // in evaluation; see StepResult::outputs

  // These run after the step's compute and reductions.
  // Further symbols, which only the trainer's collectives use.
  std::function<Symbols()> late_symbols;
  // This rank's tensor. It is not changed. A broadcast asks only its root, and a barrier no one.
  std::function<at::Tensor(const CollectiveCall&)> contribute;
  // Sees each result before the next collective starts, which may then depend on it.
  std::function<void(const CollectiveCall&, const at::Tensor& result)> collected;

  // These are for training. The `count_size` counts are summed over the ranks that hold these
  // layers in each replica, and `on_totals` gets the sums before the first forward.
  std::vector<double> counts;
  std::function<void(const std::vector<double>& totals)> on_totals;
  MetricSource metrics;
};

struct Loss {
  double loss = 0;    // the weighted mean, the same on every rank
  double weight = 0;  // the sum of the weights, over all replicas
  // The sums of the MetricSource's terms over all replicas, the same on every rank.
  std::vector<double> metrics;
};

struct StepResult : Loss {  // an evaluation step leaves the loss to FinishEval
  // By index into Model.collectives; undefined for a barrier or one that this rank sat out. An
  // all-gather adds a first dimension, and a reduce-scatter and an all-to-all give flat parts.
  Tensors collectives;
  // On the ranks of the last stage, for each microbatch: the inputs of the last layer.
  std::vector<Tensors> outputs;
};

struct GradientNorm {
  double norm = 0;        // before clipping, with the loss scale taken out
  bool overflow = false;  // some gradient on some rank is not finite
};

// Every rank makes the same calls in the same order, from one thread at a time; replicas may differ
// only in their number of evaluation steps.
//
// When a call fails, the rank at fault throws its own exception unchanged and all others throw
// RunError. Parameters and their gradients stay as they were, and every later call throws.
class Executor {
 public:
  // Compares the plan with all other ranks, builds this rank's layers, and connects.
  Executor(VerifiedPlan plan, const Rendezvous& rendezvous, const LayerFactory& make_layer,
           ExecutorOptions options = {});
  // Destroy it before the process exits, or ranks still in their last call take that for a crash.
  ~Executor();
  Executor(Executor&&) noexcept;
  Executor& operator=(Executor&&) noexcept;

  // Takes this replica's microbatches, at most Batch.accumulation of them, and adds the gradient of
  // the loss over all replicas to each .grad. A rank that reads no data may pass none, and ranks of
  // one replica that pass the same field must pass the same values.
  StepResult TrainStep(std::span<const Microbatch> microbatches, const StepOptions& options = {});

  StepResult EvalStep(std::span<const Microbatch> microbatches, const StepOptions& options = {});
  // Ends a pass of evaluation steps.
  Loss FinishEval(const MetricSource& metrics = nullptr);
  // How many steps this replica's pass must have, where the plan's collectives depend on that.
  std::optional<int64_t> RequiredEvalSteps() const;

  // Takes the norm over the whole model. Unless it overflows, divides the gradients by `loss_scale`
  // and scales them down to at most `max_norm`.
  GradientNorm ClipGradients(double max_norm = std::numeric_limits<double>::infinity(),
                             double loss_scale = 1);

  // Rank 0 writes all ranks' timelines, since the start or the last such call, for Perfetto.
  void WriteTrace(const std::filesystem::path& path);

  // Between steps: runs the trainer's own collectives among these global ranks, ascending, which
  // all make this call. No proof covers them, but the deadline does.
  void Communicate(const std::vector<int>& ranks, Carrier carrier,
                   const std::function<void(Communicator&)>& body);
  // As in LayerCall, for the passes of a step.
  const LayerGroups& layer_groups() const;

  // Stops the job for an error of the trainer's own, so that the other ranks learn the reason.
  void Abandon(const std::string& reason);

  const VerifiedPlan& plan() const;
  const Position& position() const;
  // This rank's, each once: what the optimizer updates. Under Cluster.zero these are the shards.
  // The layers' own tensors then get no gradient, and are right only while a layer computes.
  Tensors parameters() const;
  int64_t receive_buffer_bytes() const;  // for the phase that ran last

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ppc
