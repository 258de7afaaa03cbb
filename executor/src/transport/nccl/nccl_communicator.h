// The executor's operations on one NCCL communicator.
#pragma once

#include <memory>
#include <span>

#include "ppc/executor/transport.h"
#include "transport/nccl/comm_stream.h"

namespace ppc::nccl {

// NCCL takes raw addresses and checks next to nothing, so every argument is checked here.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(CommStream& stream, Comm comm, CommunicatorSpec spec, int rank,
                   at::Device device);

  // NCCL connects each channel and each algorithm on first use, which holds the host and allocates
  // buffers on the device. This uses them now, up to `largest_bytes`. All members call it together.
  void Warm(int64_t largest_bytes);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(spec_.ranks.size()); }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors, int peer) override;
  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors, int peer) override;
  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override;
  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override;
  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override;
  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override;
  std::unique_ptr<Transfer> AllToAll(const at::Tensor& received, at::IntArrayRef received_counts,
                                     const at::Tensor& sent, at::IntArrayRef sent_counts) override;

 private:
  void WarmPeers();
  void WarmCollectives(int64_t part_count);
  at::Tensor Zeros(int64_t count) const;
  std::unique_ptr<Transfer> Issue(std::span<const at::Tensor> tensors,
                                  c10::function_ref<void(VendorApi&, Stream)> calls);
  void RequirePeer(int peer) const;
  void RequireParts(const at::Tensor& whole, const at::Tensor& part) const;
  Elements ElementsToReduce(const at::Tensor& tensor) const;
  [[noreturn]] void Refuse(const std::string& reason) const;

  CommStream& stream_;
  Comm comm_;
  Stream own_stream_;
  CommunicatorSpec spec_;
  int rank_;
  at::Device device_;
};

}  // namespace ppc::nccl
