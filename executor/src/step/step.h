// One training or evaluation step: issues this rank's operations, in the plan's order.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "autograd/random_streams.h"
#include "layers/missing_gradients.h"
#include "step/epilogue.h"
#include "step/prologue.h"
#include "step/totals.h"
#include "step/worker.h"

namespace ppc::runtime {

// After a failure it must live until the transport has been aborted: it holds the transfers.
class Step {
 public:
  // `loss_terms` is {weighted loss, weight}, as doubles on the device. The step adds to it.
  Step(Worker& worker, Prologue& prologue, const Call& call, std::span<const Microbatch> given,
       const StepOptions& options, const at::Tensor& loss_terms);

  ~Step();
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  StepResult Run();
  // On this rank.
  bool DrewRandom() { return streams_->Drew(); }
  // Whether every replica's evaluation pass has ended, so that this step had nothing to do.
  bool FoundTheEnd() const { return agreed_.has_ended; }

 private:
  // The traffic of one stage and microbatch in one direction.
  struct Channel {
    Tensors arrived;  // from a receive, or handed over by a stage on this rank
    std::unique_ptr<Transfer> receive;
    Tensors leaving;
    int64_t leaving_versions = 0;
    std::unique_ptr<Transfer> send;
  };
  struct Flight {
    Channel channels[2];  // by Op::Direction
    Tape tape;
  };

  void Issue(const Op& op);
  void Compute(const Op& op);
  void StartGather(const Op& op, const Planned& call);
  void Start(const Op& op, const Planned& call);
  void Wait(const Planned& call);
  void Begin();
  void MakeRoomToReceive();
  void SumWeights();
  bool Skips(const Op& op) const;
  Flight& FlightOf(int stage, int microbatch) { return flights_.at(stage)[microbatch]; }
  Channel& ChannelOf(const Op& op);
  StageCall CallFor(const Op& op) const;

  void Forward(const Op& op);
  void Backward(const Op& op, bool split);
  void BackwardWeight(const Op& op);
  Tensors TakeArrived(Channel& channel);
  Tensors OutputGradients(const Op& op);
  void PassGradients(const Op& op, Tensors gradients);
  at::Tensor GradientToSend(const at::Tensor& gradient, const TensorType& type,
                            const Symbols& symbols);
  Reach* ReachOf(const Op& op);
  void Leave(Channel& channel, Tensors tensors);
  void WarnIfOpaque(int stage);

  void Send(const Op& op);
  void Receive(const Op& op);
  void EndSend(const Op& op);

  Totals::Events OwnEvents();
  void StartTotals(const Op& op);
  void ShareEvents();
  // The one wait of the host for the step's compute and reductions.
  void Settle();
  void DropUnreachedGradients();
  void Commit();
  uint64_t HookKey() const { return DeriveSeed(agreed_.random_key, {-1}); }
  Epilogue& epilogue();
  double Divisor() const { return agreed_.total_weight.value_or(agreed_.weight); }

  Worker& worker_;
  Prologue& prologue_;
  const Call call_;
  const Phase phase_;
  const int last_stage_;
  std::span<const Microbatch> given_;
  const StepOptions& options_;
  at::Tensor loss_terms_;
  at::Tensor loss_sum_;  // its first element

  AgreedStep agreed_;
  std::map<int, std::vector<Flight>> flights_;  // by stage and microbatch
  std::shared_ptr<RandomStreams> streams_;
  Reaches reaches_;  // only where the host cannot read a message
  bool sent_zeros_ = false;
  std::optional<Totals> totals_;
  Totals::Events events_;  // of all ranks
  std::optional<Epilogue> epilogue_;
  bool settled_ = false;
  StepResult result_;
};

}  // namespace ppc::runtime
