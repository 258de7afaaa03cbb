#pragma once

#include <memory>
#include <vector>

#include "faults/watchdog.h"
#include "groups/timeline.h"
#include "ppc/executor/transport.h"

namespace ppc::runtime {

// A communicator under the watchdog. It also takes empty tensors and a single member, which need no
// traffic.
class RankGroup : public Communicator {
 public:
  RankGroup(std::vector<int> ranks, int own_rank, Watchdog& watchdog, Timeline& timeline);

  // It fills in the ranks.
  void Connect(Transport& transport, CommunicatorSpec spec);

  const std::vector<int>& ranks() const { return ranks_; }
  int rank() const override { return index_; }
  int size() const override { return static_cast<int>(ranks_.size()); }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors, int peer) override;
  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors, int peer) override;
  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override;
  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override;
  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override;
  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override;
  std::unique_ptr<Transfer> AllToAll(const at::Tensor& received, at::IntArrayRef received_counts,
                                     const at::Tensor& sent, at::IntArrayRef sent_counts) override;

 private:
  template <typename Issue>
  std::unique_ptr<Transfer> Start(bool has_traffic, std::span<const int> awaited,
                                  const Issue& issue);
  std::unique_ptr<Transfer> Post(bool send, std::span<const at::Tensor> tensors, int peer);
  bool Moves(const at::Tensor& tensor) const;

  std::vector<int> ranks_;
  std::vector<int> others_;
  int index_;
  Watchdog& watchdog_;
  Timeline& timeline_;
  Communicator* inner_ = nullptr;
};

}  // namespace ppc::runtime
