// The way of one parameter's gradient through a step: it is summed over the microbatches, reduced,
// shown to the parameter's hooks, and only then added to .grad.
//
// The sum has at least 32 bits. It holds this step's gradient alone, so only the new part is
// reduced, and a step that fails can leave everything as it was.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace ppc::runtime {

// The memory of several sums that are reduced together. Each step has its own.
struct Bucket {
  at::TensorOptions options;
  int64_t elements = 0;
  at::Tensor buffer;
};

class Accumulator {
 public:
  explicit Accumulator(at::Tensor parameter) : parameter_(std::move(parameter)) {}
  Accumulator(const Accumulator&) = delete;
  Accumulator& operator=(const Accumulator&) = delete;

  const at::Tensor& parameter() const { return parameter_; }
  at::TensorOptions SumOptions() const;
  // Makes the sum the next part of `bucket`.
  void JoinBucket(Bucket& bucket);
  bool FitsBucket() const { return bucket_ == nullptr || elements_ == parameter_.numel(); }

  // From here to EndStep, autograd's gradients go to the sum, and the hooks see none of them.
  void BeginStep();
  // For hooks that a layer has registered since.
  void SetHooksAside();
  bool has_hooks() const;
  // A shard's gradient comes by way of its ShardSet, in these two parts.
  void NoteArrival();
  void AddToSum(const at::Tensor& gradient);
  // How many gradients autograd has brought since the last call.
  int TakeArrivals() { return std::exchange(arrivals_, 0); }

  // After the last backward: takes in what a layer wrote to .grad by itself.
  void Collect();
  // Whether there is a gradient. Without one, the sum may still hold zeros.
  bool used() const { return used_; }
  void set_used(bool used) { used_ = used; }
  bool written_directly() const { return written_directly_; }
  void set_written_directly() { written_directly_ = true; }
  void ZeroIfEmpty();
  const at::Tensor& sum() const { return sum_; }

  // After the reduction: runs the hooks that may change the gradient, and makes it the .grad.
  void Publish();
  // Puts the earlier .grad back.
  void Withdraw();
  // Adds what was published to that, and runs the hooks that follow.
  void Commit();
  // It may come at any point.
  void EndStep();

 private:
  class Tap;
  using PreHooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;
  struct Hooks {
    PreHooks of_tensor;
    PreHooks before_node;
    std::unique_ptr<torch::autograd::PostAccumulateGradHook> after_accumulation;
    std::vector<std::unique_ptr<torch::autograd::FunctionPostHook>> after_node;
  };
  // What rounding took from a 16-bit .grad that several calls add to.
  struct Remainder {
    at::Tensor values;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> of;
    int64_t version;
  };

  at::ScalarType GradientType() const;
  at::Tensor NewSum();
  void RunNode(const at::Tensor& gradient) const;
  void RemoveTap();
  void RestoreHooksBefore();
  void RestoreHooksAfter();
  void KeepRemainder(const at::Tensor& exact, const at::Tensor& rounded);
  void AddToEarlier(const at::Tensor& added);

  at::Tensor parameter_;
  Bucket* bucket_ = nullptr;
  int64_t offset_ = 0;
  int64_t elements_ = 0;
  std::optional<Remainder> remainder_;

  decltype(torch::autograd::Edge::function) node_;  // autograd's own accumulator
  const Tap* tap_ = nullptr;
  Hooks hooks_;
  std::optional<at::Tensor> earlier_;  // set while .grad is the step's
  at::Tensor sum_;
  at::Tensor published_;
  int arrivals_ = 0;
  bool used_ = false;
  bool written_directly_ = false;
};

}  // namespace ppc::runtime
