#include "gradients/accumulator.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <iterator>

namespace ppc::runtime {
namespace {

namespace autograd = torch::autograd;

// Moves all of `from` to the front of `to`.
template <typename List>
void Prepend(List& from, List& to) {
  to.insert(to.begin(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
  from.clear();
}

}  // namespace

// The last hook before autograd would add to .grad. It leaves autograd nothing to add.
class Accumulator::Tap : public autograd::FunctionPreHook {
 public:
  explicit Tap(Accumulator& owner) : owner_(owner) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (gradients[0].defined()) {
      owner_.AddToSum(gradients[0]);
      owner_.NoteArrival();
    }
    return autograd::variable_list(1);
  }

 private:
  Accumulator& owner_;
};

at::ScalarType Accumulator::GradientType() const {
  return parameter_.grad_dtype().value_or(parameter_.scalar_type());
}

at::TensorOptions Accumulator::SumOptions() const {
  const at::ScalarType type = GradientType();
  return at::device(parameter_.device()).dtype(c10::elementSize(type) < 4 ? at::kFloat : type);
}

void Accumulator::JoinBucket(Bucket& bucket) {
  bucket_ = &bucket;
  elements_ = parameter_.numel();
  offset_ = std::exchange(bucket.elements, bucket.elements + elements_);
}

void Accumulator::BeginStep() {
  const at::Tensor& earlier = earlier_.emplace(std::exchange(parameter_.mutable_grad(), {}));
  if (remainder_ && earlier.defined() &&
      remainder_->of._unsafe_get_target() == earlier.unsafeGetTensorImpl() &&
      remainder_->version == earlier._version()) {
    remainder_->values.masked_fill_(earlier.eq(0), 0);  // `.data.zero_()` leaves the version.
  } else {
    remainder_.reset();
  }
  arrivals_ = 0;
  used_ = written_directly_ = false;
  node_ = autograd::impl::grad_accumulator(parameter_);
  if (!node_) return;  // It is frozen.
  SetHooksAside();
  Prepend(node_->pre_hooks(), hooks_.before_node);
  Prepend(node_->post_hooks(), hooks_.after_node);
  auto tap = std::make_unique<Tap>(*this);
  tap_ = tap.get();
  node_->add_pre_hook(std::move(tap));
}

void Accumulator::SetHooksAside() {
  if (!node_) return;
  PreHooks& of_tensor = node_->tensor_pre_hooks();
  std::ranges::move(of_tensor, std::back_inserter(hooks_.of_tensor));
  of_tensor.clear();
  if (auto& hook = node_->tensor_post_acc_grad_hooks()) hooks_.after_accumulation = std::move(hook);
}

bool Accumulator::has_hooks() const {
  return !hooks_.of_tensor.empty() || !hooks_.before_node.empty() || hooks_.after_accumulation ||
         !hooks_.after_node.empty();
}

// It is no view of the bucket, so that as a .grad it counts its own writes.
at::Tensor Accumulator::NewSum() {
  if (bucket_ == nullptr) return at::empty_like(parameter_, SumOptions());
  if (!bucket_->buffer.defined())
    bucket_->buffer = at::empty({bucket_->elements}, bucket_->options);
  return at::empty({0}, bucket_->options)
      .set_(bucket_->buffer.storage(), offset_, parameter_.sizes());
}

void Accumulator::NoteArrival() {
  used_ = true;
  ++arrivals_;
}

// The first gradient is copied, since it may lie in a message's buffer.
void Accumulator::AddToSum(const at::Tensor& gradient) {
  const at::NoGradGuard no_grad;
  if (gradient.layout() == at::kStrided) {
    if (!sum_.defined()) {
      sum_ = NewSum().copy_(gradient);
    } else if (sum_.layout() == at::kStrided) {
      const at::AutoDispatchBelowADInplaceOrView untracked;  // No graph has saved the sum.
      sum_.add_(gradient);
    } else {
      sum_ = NewSum().copy_(gradient).add_(sum_);
    }
    return;
  }
  const at::Tensor sparse = gradient.to(SumOptions().dtype(), false, /*copy=*/!sum_.defined());
  if (!sum_.defined() && bucket_ == nullptr) {
    sum_ = sparse;
    return;
  }
  ZeroIfEmpty();
  sum_.add_(sparse);
}

void Accumulator::Collect() {
  const at::Tensor written = std::exchange(parameter_.mutable_grad(), {});
  if (!written.defined()) return;
  AddToSum(written);
  used_ = written_directly_ = true;
}

void Accumulator::ZeroIfEmpty() {
  if (!sum_.defined()) sum_ = NewSum().zero_();
}

// Through the engine, so that the hooks run as they do in any backward pass.
void Accumulator::RunNode(const at::Tensor& gradient) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  autograd::Engine::get_default_engine().execute({autograd::Edge(node_, 0)}, {gradient},
                                                 /*keep_graph=*/false, /*create_graph=*/false,
                                                 /*accumulate_grad=*/true);
}

void Accumulator::Publish() {
  const at::NoGradGuard no_grad;
  if (!used_) return sum_.reset();
  if (!hooks_.of_tensor.empty() || !hooks_.before_node.empty()) {
    const at::Tensor whole = sum_.to(GradientType(), false, /*copy=*/true);
    sum_.zero_();
    RestoreHooksBefore();
    RunNode(whole);
    SetHooksAside();
    auto& hooks = node_->pre_hooks();
    const auto tap = std::ranges::find(hooks, tap_, &PreHooks::value_type::get);
    std::move(hooks.begin(), tap, std::back_inserter(hooks_.before_node));
    hooks.erase(hooks.begin(), tap);
  }
  const at::Tensor sum = std::exchange(sum_, {});
  at::Tensor& gradient = parameter_.mutable_grad();
  if (sum.layout() != at::kStrided) {
    gradient = (sum.is_sparse() && sum.scalar_type() != GradientType() ? sum.coalesce() : sum)
                   .to(GradientType());
  } else if (sum.scalar_type() == GradientType() &&
             (bucket_ == nullptr || parameter_.is_contiguous())) {
    gradient = sum;
  } else {  // Optimizers expect the parameter's strides.
    gradient = at::empty_like(parameter_, GradientType()).copy_(sum);
    if (sum.scalar_type() != GradientType() && earlier_->defined() &&
        earlier_->layout() == at::kStrided) {
      KeepRemainder(sum, gradient);
    }
  }
}

// It overwrites `exact`. Sixteen more bits are enough, and bf16 does not underflow.
void Accumulator::KeepRemainder(const at::Tensor& exact, const at::Tensor& rounded) {
  exact.sub_(rounded);
  if (remainder_) exact.add_(remainder_->values);
  remainder_ =
      Remainder{exact.to(at::kBFloat16), decltype(Remainder::of)(earlier_->getIntrusivePtr()), 0};
}

void Accumulator::Withdraw() {
  if (!earlier_) return;
  published_ = std::exchange(parameter_.mutable_grad(), std::move(*earlier_));
  earlier_.reset();
}

// In place where it can be: .grad may be a view of the optimizer's own buffer.
void Accumulator::AddToEarlier(const at::Tensor& added) {
  at::Tensor& gradient = parameter_.mutable_grad();
  if (!gradient.defined()) {
    gradient = added;
  } else if (gradient.is_sparse() && !added.is_sparse()) {
    gradient = added.add(gradient);
  } else if (!remainder_ || added.is_sparse()) {
    gradient.add_(added);
  } else {
    const at::Tensor exact = gradient.to(at::kFloat).add_(added).add_(remainder_->values);
    gradient.copy_(exact);
    remainder_->values.copy_(exact.sub_(gradient));
    remainder_->version = gradient._version();
  }
}

void Accumulator::Commit() {
  const at::NoGradGuard no_grad;
  if (!published_.defined()) return;
  AddToEarlier(std::exchange(published_, {}));
  if (!hooks_.after_accumulation && hooks_.after_node.empty()) return;
  // Autograd runs these hooks only when it has added something.
  RemoveTap();
  RestoreHooksAfter();
  const at::Tensor gradient = parameter_.grad();
  RunNode(gradient.is_sparse() ? at::zeros_like(gradient)
                               : at::zeros({}, gradient.options()).expand(gradient.sizes()));
  if (remainder_) ++remainder_->version;
}

void Accumulator::RemoveTap() {
  std::erase_if(node_->pre_hooks(), [&](const auto& hook) { return hook.get() == tap_; });
  tap_ = nullptr;
}

void Accumulator::RestoreHooksBefore() {
  Prepend(hooks_.of_tensor, node_->tensor_pre_hooks());
  Prepend(hooks_.before_node, node_->pre_hooks());
}

void Accumulator::RestoreHooksAfter() {
  auto& present = node_->tensor_post_acc_grad_hooks();
  if (!present) present = std::move(hooks_.after_accumulation);
  hooks_.after_accumulation.reset();
  Prepend(hooks_.after_node, node_->post_hooks());
}

void Accumulator::EndStep() {
  Withdraw();
  sum_.reset();
  published_.reset();
  if (!node_) return;
  RemoveTap();
  RestoreHooksBefore();
  RestoreHooksAfter();
  node_.reset();
}

}  // namespace ppc::runtime
