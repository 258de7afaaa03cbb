// The groups of ranks that one rank talks in.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "faults/watchdog.h"
#include "groups/timeline.h"
#include "ppc/executor/transport.h"
#include "ppc/verifier/verify.h"

namespace ppc::runtime {

// A communicator under the watchdog. It also takes empty tensors and a single member, which need no
// traffic.
class RankGroup : public Communicator {
 public:
  RankGroup(std::vector<int> ranks, int own_rank, Watchdog& watchdog, Timeline& timeline);

  void Connect(Transport& transport, const std::string& name, std::vector<int> peers);

  const std::vector<int>& ranks() const { return ranks_; }
  int rank() const override { return index_; }
  int size() const override { return static_cast<int>(ranks_.size()); }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors, int peer) override;
  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors, int peer) override;
  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override;
  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override;
  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override;
  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override;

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

// Groups with the same members share a communicator, since each costs device memory.
class Groups {
 public:
  Groups(const VerifiedPlan& plan, int rank, Watchdog& watchdog, Timeline& timeline);

  // Makes the communicators, in an order that is the same on every rank.
  void Connect(Transport& transport);

  RankGroup& pipeline() const { return *pipeline_; }
  RankGroup& replica() const { return *replica_; }
  RankGroup& data() const { return *data_; }
  RankGroup& gradients() const { return *gradients_; }  // the data and context axes
  RankGroup& tensor() const { return *tensor_; }
  // Null on a rank that does not hold the tie.
  RankGroup* tie(int index) const { return ties_[index]; }
  // The world, for the sums that end a call. It is never shared: their messages are all alike, so
  // ranks that make different calls get an error and not garbage.
  RankGroup& totals() const { return *totals_; }
  // Only for the groups that the plan's epilogues and collectives use.
  RankGroup& of(Group group) const;

 private:
  struct Entry {
    std::string name;
    bool shared;
    std::unique_ptr<RankGroup> group;
  };

  RankGroup* Add(const std::string& kind, std::vector<int> ranks, bool shared = true);

  int rank_;
  Watchdog& watchdog_;
  Timeline& timeline_;
  std::vector<int> peers_;
  std::vector<Entry> entries_;
  RankGroup* pipeline_ = nullptr;
  RankGroup* replica_ = nullptr;
  RankGroup* data_ = nullptr;
  RankGroup* gradients_ = nullptr;
  RankGroup* tensor_ = nullptr;
  RankGroup* totals_ = nullptr;
  RankGroup* world_ = nullptr;
  std::vector<RankGroup*> ties_;
};

}  // namespace ppc::runtime
