#include "transport/nccl/nccl_communicator.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

namespace ppc::nccl {

NcclCommunicator::NcclCommunicator(CommStream& stream, Comm comm, CommunicatorSpec spec, int rank,
                                   at::Device device)
    : stream_(stream),
      comm_(comm),
      own_stream_(stream.NextStream()),
      spec_(std::move(spec)),
      rank_(rank),
      device_(device) {
  if (!spec_.all_to_all) return;
  spec_.peers.clear();
  for (int peer = 0; peer < std::ssize(spec_.ranks); ++peer) {
    if (peer != rank_) spec_.peers.push_back(peer);
  }
}

void NcclCommunicator::Warm(int64_t largest_bytes) {
  WarmPeers();
  Broadcast(Zeros(1), 0)->Wait();  // It takes the ring at any size.
  // The largest come first, so that the allocator can cut the others from their memory.
  const int64_t largest = std::max<int64_t>(1, largest_bytes / size() / int64_t{sizeof(float)});
  for (int64_t count = largest; count > 0; count /= 4) WarmCollectives(count);
  stream_.Synchronize();
}

// NCCL picks among ring, tree, NVLS and others by the kind of collective and its size.
void NcclCommunicator::WarmCollectives(int64_t part_count) {
  AllReduce(Zeros(size() * part_count), Reduction::kSum)->Wait();
  AllGather(Zeros(size() * part_count), Zeros(part_count))->Wait();
  ReduceScatter(Zeros(part_count), Zeros(size() * part_count))->Wait();
}

// One group, with one message for each peer and direction, needs no order among the members. A
// first message of any size connects all the channels to its peer.
void NcclCommunicator::WarmPeers() {
  if (spec_.peers.empty()) return;
  const at::Tensor buffer = Zeros(2 * static_cast<int64_t>(spec_.peers.size()));
  Issue({&buffer, 1}, [&](VendorApi& api, Stream stream) {
    auto* word = buffer.mutable_data_ptr<float>();
    for (const int peer : spec_.peers) {
      api.Send(word++, sizeof(float), peer, comm_, stream);
      api.Recv(word++, sizeof(float), peer, comm_, stream);
    }
  })->Wait();
}

at::Tensor NcclCommunicator::Zeros(int64_t count) const {
  return at::zeros({count}, at::TensorOptions(device_).dtype(at::kFloat));
}

std::unique_ptr<Transfer> NcclCommunicator::Send(std::span<const at::Tensor> tensors, int peer) {
  RequirePeer(peer);
  return Issue(tensors, [&](VendorApi& api, Stream stream) {
    for (const at::Tensor& tensor : tensors) {
      api.Send(tensor.const_data_ptr(), tensor.nbytes(), peer, comm_, stream);
    }
  });
}

std::unique_ptr<Transfer> NcclCommunicator::Receive(std::span<const at::Tensor> tensors, int peer) {
  RequirePeer(peer);
  return Issue(tensors, [&](VendorApi& api, Stream stream) {
    for (const at::Tensor& tensor : tensors) {
      api.Recv(tensor.mutable_data_ptr(), tensor.nbytes(), peer, comm_, stream);
    }
  });
}

std::unique_ptr<Transfer> NcclCommunicator::AllReduce(const at::Tensor& tensor,
                                                      Reduction reduction) {
  const Elements elements = ElementsToReduce(tensor);
  return Issue({&tensor, 1}, [&](VendorApi& api, Stream stream) {
    api.AllReduce(tensor.mutable_data_ptr(), elements, reduction, comm_, stream);
  });
}

std::unique_ptr<Transfer> NcclCommunicator::Broadcast(const at::Tensor& tensor, int root) {
  if (root < 0 || root >= size()) {
    Refuse(fmt::format("the root is {}, but the members are 0 to {}", root, size() - 1));
  }
  return Issue({&tensor, 1}, [&](VendorApi& api, Stream stream) {
    api.Broadcast(tensor.mutable_data_ptr(), tensor.nbytes(), root, comm_, stream);
  });
}

std::unique_ptr<Transfer> NcclCommunicator::AllGather(const at::Tensor& whole,
                                                      const at::Tensor& part) {
  RequireParts(whole, part);
  return Issue(std::array{whole, part}, [&](VendorApi& api, Stream stream) {
    api.AllGather(part.const_data_ptr(), whole.mutable_data_ptr(), part.nbytes(), comm_, stream);
  });
}

std::unique_ptr<Transfer> NcclCommunicator::ReduceScatter(const at::Tensor& part,
                                                          const at::Tensor& whole) {
  RequireParts(whole, part);
  const Elements elements = ElementsToReduce(part);
  return Issue(std::array{whole, part}, [&](VendorApi& api, Stream stream) {
    api.ReduceScatter(whole.const_data_ptr(), part.mutable_data_ptr(), elements, comm_, stream);
  });
}

// NCCL's own all-to-all is for equal parts alone, and is such a group of messages too.
std::unique_ptr<Transfer> NcclCommunicator::AllToAll(const at::Tensor& received,
                                                     at::IntArrayRef received_counts,
                                                     const at::Tensor& sent,
                                                     at::IntArrayRef sent_counts) {
  if (!spec_.all_to_all) Refuse("no all-to-all was declared, so its channels are not connected");
  const std::vector<at::Tensor> arriving = received.detach().split_with_sizes(received_counts);
  const std::vector<at::Tensor> leaving = sent.detach().split_with_sizes(sent_counts);
  arriving[rank_].copy_(leaving[rank_]);
  return Issue(std::array{received, sent}, [&](VendorApi& api, Stream stream) {
    for (const int peer : spec_.peers) {
      if (sent_counts[peer] > 0)
        api.Send(leaving[peer].const_data_ptr(), leaving[peer].nbytes(), peer, comm_, stream);
      if (received_counts[peer] > 0)
        api.Recv(arriving[peer].mutable_data_ptr(), arriving[peer].nbytes(), peer, comm_, stream);
    }
  });
}

std::unique_ptr<Transfer> NcclCommunicator::Issue(
    std::span<const at::Tensor> tensors, c10::function_ref<void(VendorApi&, Stream)> calls) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.device() != device_) {
      Refuse(fmt::format("a tensor is on `{}`; move it to `{}`", tensor.device().str(),
                         device_.str()));
    }
    if (!tensor.is_contiguous()) Refuse("a tensor is not contiguous; call contiguous() on it");
  }
  return stream_.Issue(comm_, own_stream_, {tensors.begin(), tensors.end()}, calls);
}

void NcclCommunicator::RequirePeer(int peer) const {
  if (std::ranges::find(spec_.peers, peer) != spec_.peers.end()) return;
  Refuse(
      fmt::format("member {} has no channel to member {}; list it among the peers", rank_, peer));
}

void NcclCommunicator::RequireParts(const at::Tensor& whole, const at::Tensor& part) const {
  if (whole.scalar_type() == part.scalar_type() && whole.numel() == size() * part.numel()) return;
  Refuse(fmt::format("{} parts of {} x {} do not make a whole of {} x {}", size(), part.numel(),
                     c10::toString(part.scalar_type()), whole.numel(),
                     c10::toString(whole.scalar_type())));
}

Elements NcclCommunicator::ElementsToReduce(const at::Tensor& tensor) const {
  constexpr std::array kReducible = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble,
                                     at::kLong,  at::kInt,  at::kChar,     at::kByte};
  const at::ScalarType type = tensor.scalar_type();
  if (std::ranges::find(kReducible, type) == kReducible.end()) {
    Refuse(fmt::format("NCCL cannot reduce {}; convert the tensor first", c10::toString(type)));
  }
  return {static_cast<size_t>(tensor.numel()), type};
}

void NcclCommunicator::Refuse(const std::string& reason) const {
  throw std::invalid_argument(fmt::format("on communicator `{}`, {}", spec_.name, reason));
}

}  // namespace ppc::nccl
