#include "groups/rank_group.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace ppc::runtime {
namespace {

class WatchedTransfer : public Transfer {
 public:
  WatchedTransfer(std::unique_ptr<Transfer> inner, std::span<const int> awaited, Watchdog& watchdog,
                  Timeline& timeline)
      : inner_(std::move(inner)), awaited_(awaited), watchdog_(watchdog), timeline_(timeline) {
    if (inner_) watchdog_.NoteTransfer(awaited_);
  }

  void Wait() override {
    if (!inner_) return;
    const Timeline::Span span(timeline_);
    watchdog_.Await(awaited_, [&] { inner_->Wait(); });
    inner_.reset();
  }

 private:
  std::unique_ptr<Transfer> inner_;
  std::span<const int> awaited_;
  Watchdog& watchdog_;
  Timeline& timeline_;
};

}  // namespace

RankGroup::RankGroup(std::vector<int> ranks, int own_rank, Watchdog& watchdog, Timeline& timeline)
    : ranks_(std::move(ranks)),
      others_(ranks_),
      index_(std::ranges::find(ranks_, own_rank) - ranks_.begin()),
      watchdog_(watchdog),
      timeline_(timeline) {
  std::erase(others_, own_rank);
}

void RankGroup::Connect(Transport& transport, CommunicatorSpec spec) {
  if (others_.empty()) return;
  spec.ranks = ranks_;
  watchdog_.Await(others_, [&] { inner_ = &transport.Connect(spec); });
}

template <typename Issue>
std::unique_ptr<Transfer> RankGroup::Start(bool has_traffic, std::span<const int> awaited,
                                           const Issue& issue) {
  return std::make_unique<WatchedTransfer>(has_traffic ? watchdog_.Await(awaited, issue) : nullptr,
                                           awaited, watchdog_, timeline_);
}

// Layers call this class too, and Gloo would reduce the wrong elements of a strided tensor.
bool RankGroup::Moves(const at::Tensor& tensor) const {
  if (!tensor.is_contiguous()) {
    throw Error(Code::kBadInput, "a tensor for a collective or a message is not contiguous",
                "call contiguous() on it first");
  }
  return inner_ != nullptr && tensor.numel() > 0;
}

std::unique_ptr<Transfer> RankGroup::Post(bool send, std::span<const at::Tensor> tensors,
                                          int peer) {
  if (peer < 0 || peer >= size() || peer == index_) {
    throw Error(Code::kBadInput,
                fmt::format("{} is not another member of a group of {}", peer, size()));
  }
  std::vector<at::Tensor> moved;
  std::ranges::copy_if(tensors, std::back_inserter(moved),
                       [&](const at::Tensor& tensor) { return Moves(tensor); });
  return Start(!moved.empty(), {&ranks_[peer], 1},
               [&] { return send ? inner_->Send(moved, peer) : inner_->Receive(moved, peer); });
}

std::unique_ptr<Transfer> RankGroup::Send(std::span<const at::Tensor> tensors, int peer) {
  return Post(/*send=*/true, tensors, peer);
}

std::unique_ptr<Transfer> RankGroup::Receive(std::span<const at::Tensor> tensors, int peer) {
  return Post(/*send=*/false, tensors, peer);
}

std::unique_ptr<Transfer> RankGroup::AllReduce(const at::Tensor& tensor, Reduction reduction) {
  return Start(Moves(tensor), others_, [&] { return inner_->AllReduce(tensor, reduction); });
}

std::unique_ptr<Transfer> RankGroup::Broadcast(const at::Tensor& tensor, int root) {
  return Start(Moves(tensor), others_, [&] { return inner_->Broadcast(tensor, root); });
}

std::unique_ptr<Transfer> RankGroup::AllGather(const at::Tensor& whole, const at::Tensor& part) {
  if (inner_ == nullptr) whole.copy_(part);
  return Start(Moves(whole) && Moves(part), others_,
               [&] { return inner_->AllGather(whole, part); });
}

std::unique_ptr<Transfer> RankGroup::ReduceScatter(const at::Tensor& part,
                                                   const at::Tensor& whole) {
  if (inner_ == nullptr) part.copy_(whole);
  return Start(Moves(whole) && Moves(part), others_,
               [&] { return inner_->ReduceScatter(part, whole); });
}

std::unique_ptr<Transfer> RankGroup::AllToAll(const at::Tensor& received,
                                              at::IntArrayRef received_counts,
                                              const at::Tensor& sent, at::IntArrayRef sent_counts) {
  const auto fits = [&](const at::Tensor& tensor, at::IntArrayRef counts) {
    return tensor.dim() == 1 && tensor.is_contiguous() && std::ssize(counts) == size() &&
           std::ranges::min(counts) >= 0 &&
           std::reduce(counts.begin(), counts.end()) == tensor.numel();
  };
  if (!fits(received, received_counts) || !fits(sent, sent_counts) ||
      received.dtype() != sent.dtype() || received_counts[index_] != sent_counts[index_]) {
    throw Error(Code::kBadInput, "the counts of an all-to-all do not fit its tensors",
                "give flat tensors of one dtype, and for each a count for every member");
  }
  if (inner_ == nullptr) received.copy_(sent);
  // A member that moves nothing still takes part.
  return Start(inner_ != nullptr, others_,
               [&] { return inner_->AllToAll(received, received_counts, sent, sent_counts); });
}

}  // namespace ppc::runtime
