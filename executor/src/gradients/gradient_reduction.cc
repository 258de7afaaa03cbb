#include "gradients/gradient_reduction.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>

#include "layers/tensor_check.h"

namespace ppc::runtime {

void GradientReduction::Prepare(int64_t bucket_bytes, Handshake& handshake) {
  for (const Member& member : members_) {
    if (member.accumulator->parameter().requires_grad() &&
        (group_->size() > 1 || shards_ != nullptr)) {
      reduced_.push_back(member.accumulator);
    }
  }
  if (!reduced_.empty()) {
    used_ = at::empty({std::ssize(reduced_)}, reduced_.front()->SumOptions().dtype(at::kInt));
  }
  if (group_->size() == 1) return;
  std::vector<std::string> layout;
  for (const auto& [accumulator, sharded] : members_) {
    const at::Tensor& tensor = accumulator->parameter();
    layout.push_back(
        fmt::format("{}{} {}", sharded ? "sharded " : "", DescribeTensor(tensor),
                    tensor.requires_grad()
                        ? fmt::format("in bucket {}", AddToBucket(*accumulator, bucket_bytes))
                        : "frozen"));
  }
  handshake.CompareLayout(name_, group_->ranks(), layout);
}

// Sharing saves latency, but a bucket takes all its memory at its first gradient. So a large
// parameter goes alone.
size_t GradientReduction::AddToBucket(Accumulator& accumulator, int64_t bucket_bytes) {
  const at::TensorOptions options = accumulator.SumOptions();
  const int64_t most = bucket_bytes / static_cast<int64_t>(options.dtype().itemsize());
  const int64_t elements = accumulator.parameter().numel();
  const bool shares = elements < most / 4;
  const auto found = std::ranges::find_if(shared_buckets_, [&](size_t index) {
    return shares && buckets_[index].options.dtype() == options.dtype() &&
           buckets_[index].elements + elements <= most;
  });
  const size_t index = found == shared_buckets_.end() ? buckets_.size() : *found;
  if (index == buckets_.size()) {
    buckets_.push_back({options});
    if (shares) shared_buckets_.push_back(index);
  }
  accumulator.JoinBucket(buckets_[index]);
  return index;
}

void GradientReduction::BroadcastParameters() {
  if (group_->size() == 1) return;
  for (const Member& member : members_) {
    const at::Tensor values = member.accumulator->parameter().detach();
    const at::Tensor dense = values.contiguous();
    group_->Broadcast(dense, 0)->Wait();
    if (!dense.is_same(values)) values.copy_(dense);
  }
}

void GradientReduction::Start() {
  for (Accumulator* accumulator : reduced_) {
    accumulator->Collect();
    accumulator->ZeroIfEmpty();
  }
  StartFlags();
  for (const Bucket& bucket : buckets_) {
    transfers_.push_back(group_->AllReduce(bucket.buffer, Reduction::kSum));
  }
}

void GradientReduction::StartFlags() {
  if (reduced_.empty()) return;
  used_.fill_(1);
  for (int64_t i = 0; i < std::ssize(reduced_); ++i) {
    if (!reduced_[i]->used()) used_[i].zero_();
  }
  if (shards_ != nullptr) shards_->AllReduce(used_, Reduction::kMax)->Wait();
  transfers_.push_back(group_->AllReduce(used_, Reduction::kMax));
}

void GradientReduction::Wait() {
  for (const auto& transfer : transfers_) transfer->Wait();
  transfers_.clear();
}

void GradientReduction::Finish() {
  if (reduced_.empty()) return;
  const at::Tensor flags = used_.cpu();
  const int32_t* used = flags.const_data_ptr<int32_t>();
  for (Accumulator* accumulator : reduced_) accumulator->set_used(*used++ != 0);
  EndStep();  // From here on, a bucket lives only as long as the sums in it.
}

void GradientReduction::EndStep() {
  transfers_.clear();
  for (Bucket& bucket : buckets_) bucket.buffer.reset();
}

}  // namespace ppc::runtime
