#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "gradients.h"
#include "tensor_check.h"

namespace ppc::runtime {

void GradientReduction::Prepare(int64_t bucket_bytes, Handshake& handshake) {
  if (group_->size() == 1) return;
  std::vector<std::string> layout;
  int64_t trainable = 0;
  for (const Parameter& parameter : parameters_) {
    const at::Tensor& tensor = parameter.tensor;
    layout.push_back(fmt::format(
        "{}{} {}", parameter.sharded ? "sharded " : "", DescribeTensor(tensor),
        tensor.requires_grad() ? fmt::format("in bucket {}", Place(tensor, bucket_bytes))
                               : "frozen"));
    trainable += tensor.requires_grad() ? 1 : 0;
  }
  handshake.CompareLayout(name_, group_->ranks(), layout);
  for (Bucket& bucket : buckets_) {
    const at::Tensor first = bucket.parameters.front().detach();
    if (bucket.parameters.size() > 1) bucket.buffer = first.new_empty({bucket.elements});
    if (!used_.defined()) used_ = first.new_empty({trainable}, at::kInt);
  }
}

// Packing saves latency but costs a copy and memory, so a large parameter goes alone.
size_t GradientReduction::Place(const at::Tensor& parameter, int64_t bucket_bytes) {
  const auto is_small = [&](const at::Tensor& tensor) {
    return tensor.numel() * tensor.element_size() < bucket_bytes / 4;
  };
  const auto has_room = [&](const Bucket& bucket) {
    const at::Tensor& first = bucket.parameters.front();
    return is_small(first) && is_small(parameter) && first.dtype() == parameter.dtype() &&
           (bucket.elements + parameter.numel()) * parameter.element_size() <= bucket_bytes;
  };
  const size_t index = std::ranges::find_if(buckets_, has_room) - buckets_.begin();
  if (index == buckets_.size()) buckets_.emplace_back();
  buckets_[index].parameters.push_back(parameter);
  buckets_[index].elements += parameter.numel();
  return index;
}

void GradientReduction::BroadcastParameters() {
  if (group_->size() == 1) return;
  for (const Parameter& parameter : parameters_) {
    const at::Tensor values = parameter.tensor.detach();
    const at::Tensor dense = values.contiguous();
    group_->Broadcast(dense, 0)->Wait();
    if (!dense.is_same(values)) values.copy_(dense);
  }
}

void GradientReduction::Pack(Bucket& bucket) {
  if (bucket.parameters.size() == 1) {
    const at::Tensor& parameter = bucket.parameters.front();
    bucket.buffer = parameter.grad().defined() ? parameter.grad().to_dense().contiguous()
                                               : at::zeros(parameter.sizes(), parameter.options());
    return;
  }
  int64_t offset = 0;
  for (const at::Tensor& parameter : bucket.parameters) {
    const at::Tensor part = bucket.buffer.narrow(0, offset, parameter.numel());
    parameter.grad().defined() ? part.view(parameter.sizes()).copy_(parameter.grad().to_dense())
                               : part.zero_();
    offset += parameter.numel();
  }
}

void GradientReduction::Start() {
  if (buckets_.empty()) return;
  const at::NoGradGuard no_grad;
  used_.fill_(1);
  int64_t next = 0;
  for (const Bucket& bucket : buckets_) {
    for (const at::Tensor& parameter : bucket.parameters) {
      if (!parameter.grad().defined()) used_[next].zero_();
      ++next;
    }
  }
  for (Bucket& bucket : buckets_) {
    Pack(bucket);
    transfers_.push_back(group_->AllReduce(bucket.buffer, Reduction::kSum));
  }
  transfers_.push_back(group_->AllReduce(used_, Reduction::kMax));
}

void GradientReduction::Wait() {
  for (const auto& transfer : transfers_) transfer->Wait();
  transfers_.clear();
}

void GradientReduction::Finish() {
  if (buckets_.empty()) return;
  const at::NoGradGuard no_grad;
  const at::Tensor flags = used_.cpu();
  const int32_t* used = flags.const_data_ptr<int32_t>();
  for (Bucket& bucket : buckets_) {
    const at::Tensor sums = bucket.buffer.view({-1});
    int64_t offset = 0;
    for (const at::Tensor& parameter : bucket.parameters) {
      at::Tensor& gradient = parameter.mutable_grad();
      if (*used++ != 0 && !gradient.is_same(bucket.buffer)) {
        if (!gradient.defined() || gradient.is_sparse()) gradient = at::empty_like(parameter);
        gradient.copy_(sums.narrow(0, offset, parameter.numel()).view(parameter.sizes()));
      }
      offset += parameter.numel();
    }
    if (bucket.parameters.size() == 1) bucket.buffer.reset();
  }
}

}  // namespace ppc::runtime
