#include "gradients/shard_set.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "layers/tensor_check.h"
#include "ppc/executor/layer.h"
#include "ppc/schemas/arithmetic.h"

namespace ppc::runtime {
namespace {

namespace autograd = torch::autograd;

constexpr int64_t kRowAlignment = 8;  // elements; NCCL is slower on rows that are not aligned

bool HasValues(const at::Tensor& tensor) { return tensor.storage().nbytes() > 0; }

// Views that autograd has saved share the storage, so they lose and regain their memory with it.
void Free(const at::Tensor& memory) {
  c10::StorageImpl& storage = *memory.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({nullptr, memory.device()});
  storage.set_nbytes(0);
  memory.resize_({0});
}

}  // namespace

class ShardSet::Tap : public autograd::FunctionPreHook {
 public:
  Tap(ShardSet& set, Member& member) : set_(set), member_(member) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (gradients[0].defined()) set_.AddGradient(member_, gradients[0]);
    return autograd::variable_list(1);
  }

 private:
  ShardSet& set_;
  Member& member_;
};

std::unique_ptr<Accumulator> ShardSet::Add(const at::Tensor& whole, std::string owner) {
  if (whole.layout() != at::kStrided || !whole.is_non_overlapping_and_dense()) {
    throw Error(Code::kBadInput, owner + " is sparse or has gaps, so it cannot be sharded",
                "make it contiguous, or train without ZeRO");
  }
  trains_ = whole.requires_grad();
  Member& member = members_.emplace_back(
      Member{std::move(owner), whole, ShardedDimension(whole.sizes(), group_.size())});
  const int64_t length = member.dimension ? whole.size(*member.dimension) : 1;
  member.chunk = CeilDivide(length, group_.size());
  member.offset =
      std::exchange(row_elements_, row_elements_ + whole.numel() / length * member.chunk);
  // Weights that stay whole hold their own shard, where an optimizer can take it as it lies.
  const at::Tensor part =
      OwnPartOf(frees_weights_ ? at::empty_like(whole, at::kMeta) : whole.variable_data(), member);
  const bool is_view = !frees_weights_ && part.is_non_overlapping_and_dense();
  const at::Tensor shard = is_view ? part.variable_data() : at::empty_like(part, whole.device());
  auto accumulator = std::make_unique<Accumulator>(shard.set_requires_grad(trains_));
  member.accumulator = accumulator.get();
  return accumulator;
}

void ShardSet::CompareLayout(Handshake& handshake) const {
  std::vector<std::string> layout;
  layout.reserve(members_.size());
  for (const Member& member : members_) layout.push_back(DescribeTensor(member.whole));
  handshake.CompareLayout(name_, group_.ranks(), layout);
}

void ShardSet::Cut(bool from_first) {
  for (Member& member : members_) {
    const at::Tensor whole = member.whole.variable_data();
    if (HasValues(whole)) {
      const at::Tensor dense = whole.contiguous();
      if (from_first) group_.Broadcast(dense, 0)->Wait();
      member.accumulator->parameter().variable_data().copy_(OwnPartOf(dense, member));
    }
    if (!frees_weights_) continue;
    // The storage that it came with may be another tensor's too.
    const at::Tensor own = at::empty_like(whole);
    member.whole.set_data(own);
    member.memory = at::empty({0}, own.options().dtype(at::kByte)).set_(own.storage());
    Free(member.memory);
  }
}

at::Tensor ShardSet::NewBuffer(at::ScalarType type) const {
  return at::empty({group_.size(), CeilDivide(row_elements_, kRowAlignment) * kRowAlignment},
                   at::dtype(type).device(members_.front().whole.device()));
}

at::Tensor ShardSet::ShardsIn(const at::Tensor& buffer, const Member& member) {
  std::vector<int64_t> shape = member.whole.sizes().vec();
  if (member.dimension) shape[*member.dimension] = member.chunk;
  const at::Tensor columns = buffer.narrow(1, member.offset, c10::multiply_integers(shape));
  shape.insert(shape.begin(), buffer.size(0));
  return columns.view(shape);
}

at::Tensor ShardSet::OwnShardIn(const at::Tensor& buffer, const Member& member) const {
  at::Tensor padded = ShardsIn(buffer, member)[group_.rank()];
  if (!member.dimension) return padded;
  const int64_t dimension = *member.dimension;
  return padded.narrow(dimension, 0, member.accumulator->parameter().size(dimension));
}

at::Tensor ShardSet::OwnPartOf(const at::Tensor& whole, const Member& member) const {
  if (!member.dimension) return whole;
  const int64_t start = group_.rank() * member.chunk;
  return whole.slice(*member.dimension, start, start + member.chunk);
}

template <typename Act>
void ShardSet::ForEachPiece(const at::Tensor& whole, const at::Tensor& buffer, const Member& member,
                            const Act& act) {
  const at::Tensor shards = ShardsIn(buffer, member);
  if (!member.dimension) {
    for (const at::Tensor& copy : shards.unbind()) act(whole, copy);
    return;
  }
  const int64_t dimension = *member.dimension;
  const int64_t full = whole.size(dimension) / member.chunk;
  const int64_t rest = whole.size(dimension) % member.chunk;
  act(whole.narrow(dimension, 0, full * member.chunk)
          .unflatten(dimension, {full, member.chunk})
          .movedim(dimension, 0),
      shards.narrow(0, 0, full));
  if (rest == 0) return;
  act(whole.narrow(dimension, full * member.chunk, rest), shards[full].narrow(dimension, 0, rest));
}

void ShardSet::BeginTraining() {
  for (Member& member : members_) {
    member.whole.set_requires_grad(member.accumulator->parameter().requires_grad());
    member.node = autograd::impl::grad_accumulator(member.whole);
    if (!member.node) continue;
    if (!member.node->tensor_pre_hooks().empty() || member.node->tensor_post_acc_grad_hooks()) {
      throw Error(Code::kBadInput,
                  member.owner + " has a hook, but no rank ever has its whole gradient",
                  "register the hook on its shard, which Executor::parameters gives");
    }
    auto tap = std::make_unique<Tap>(*this, member);
    member.tap = tap.get();
    member.node->add_pre_hook(std::move(tap));
  }
}

void ShardSet::EndStep() {
  gather_.reset();
  scatter_.reset();
  arriving_ = sums_ = leaving_ = at::Tensor();
  keepers_ = 0;
  is_whole_ = false;
  for (Member& member : members_) {
    if (frees_weights_ && HasValues(member.whole)) Free(member.memory);
    if (!member.node) continue;
    std::erase_if(member.node->pre_hooks(),
                  [&](const auto& hook) { return hook.get() == member.tap; });
    member.node.reset();
  }
}

void ShardSet::StartGather() {
  if (is_whole_ || gather_) return;
  const at::NoGradGuard no_grad;
  arriving_ = NewBuffer(members_.front().whole.scalar_type());
  for (const Member& member : members_) {
    OwnShardIn(arriving_, member).copy_(member.accumulator->parameter());
  }
  gather_ = group_.AllGather(arriving_.view({-1}), arriving_[group_.rank()]);
}

// It writes through another tensor, so that autograd takes the weights for those that it saved.
void ShardSet::FinishGather() {
  if (!gather_) return;
  std::exchange(gather_, nullptr)->Wait();
  const at::Tensor arrived = std::exchange(arriving_, {});
  for (Member& member : members_) {
    if (frees_weights_) member.memory.resize_({static_cast<int64_t>(member.whole.nbytes())});
    ForEachPiece(member.whole.variable_data(), arrived, member,
                 [](const at::Tensor& piece, const at::Tensor& place) { piece.copy_(place); });
    member.version = member.whole._version();
  }
  is_whole_ = true;
}

void ShardSet::Release() {
  if (!is_whole_) return;
  CheckUnwritten();
  if (keepers_ > 0 || !frees_weights_) return;
  for (const Member& member : members_) Free(member.memory);
  is_whole_ = false;
}

void ShardSet::CheckUnwritten() const {
  for (const Member& member : members_) {
    if (member.whole._version() == member.version) continue;
    throw Error(Code::kBadInput,
                member.owner + " was written to in a pass, which its shards would not keep",
                "change weights only between steps, or train without ZeRO");
  }
}

void ShardSet::AddGradient(Member& member, const at::Tensor& gradient) {
  const at::NoGradGuard no_grad;
  if (!sums_.defined()) {
    sums_ = NewBuffer(member.accumulator->SumOptions().dtype().toScalarType()).zero_();
  }
  ForEachPiece(gradient.to_dense(), sums_, member,
               [](const at::Tensor& piece, const at::Tensor& place) { place.add_(piece); });
  member.accumulator->NoteArrival();
}

void ShardSet::StartScatter() {
  if (!trains_) return;
  FinishScatter();
  for (Member& member : members_) {
    const at::Tensor written = std::exchange(member.whole.mutable_grad(), {});
    if (!written.defined()) continue;
    AddGradient(member, written);
    member.accumulator->set_written_directly();
  }
  leaving_ = std::exchange(sums_, {});
  if (!leaving_.defined()) {
    leaving_ = NewBuffer(members_.front().accumulator->SumOptions().dtype().toScalarType()).zero_();
  }
  scatter_ = group_.ReduceScatter(leaving_[group_.rank()], leaving_.view({-1}));
}

void ShardSet::FinishScatter() {
  if (!scatter_) return;
  std::exchange(scatter_, nullptr)->Wait();
  const at::Tensor summed = std::exchange(leaving_, {});
  for (const Member& member : members_) member.accumulator->AddToSum(OwnShardIn(summed, member));
}

}  // namespace ppc::runtime
