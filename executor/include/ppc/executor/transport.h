// The narrow interface between the executor and whatever moves its tensors.
//
// It is shaped for a transport on device streams. "The current stream" below is the device's
// current compute stream; on the CPU it is the calling thread.
//
// One thread at a time issues work, in the order that the verifier proved. Only Transport::Poll and
// Transport::Abort come from another thread. Failures are thrown as any std::exception.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace ppc {

// Traffic that was issued. It starts after all that the current stream held at that time, and it
// keeps its tensors alive. It is waited for exactly once, or else dropped after Transport::Abort.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Whatever the current stream is given next runs after the transfer, and may read, overwrite or
  // free its tensors. A stream transport does not block the host here.
  virtual void Wait() = 0;
};

enum class Reduction { kSum, kMax };

// A group of ranks. `peer` and `root` count within the group. Tensors are contiguous, not empty and
// on the transport's device. A call may block only where the STRICT semantics would.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // One message of several tensors, of any dtype. The k-th send to a peer meets its k-th receive.
  [[nodiscard]] virtual std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors,
                                                       int peer) = 0;
  [[nodiscard]] virtual std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors,
                                                          int peer) = 0;

  // In place. Reductions take every ppc::Dtype but bool.
  [[nodiscard]] virtual std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor,
                                                            Reduction reduction) = 0;
  [[nodiscard]] virtual std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) = 0;
  // `whole` has size() times the elements of `part`. Both have one dimension. `part` may be this
  // member's own part of `whole`; a reduce-scatter may then overwrite the others.
  [[nodiscard]] virtual std::unique_ptr<Transfer> AllGather(const at::Tensor& whole,
                                                            const at::Tensor& part) = 0;
  [[nodiscard]] virtual std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part,
                                                                const at::Tensor& whole) = 0;
  // Deals `sent` out in the members' order, and fills `received` likewise. Both have one dimension,
  // and may be empty. The counts are of elements. A transport need not have it.
  [[nodiscard]] virtual std::unique_ptr<Transfer> AllToAll(const at::Tensor& /*received*/,
                                                           at::IntArrayRef /*received_counts*/,
                                                           const at::Tensor& /*sent*/,
                                                           at::IntArrayRef /*sent_counts*/) {
    throw std::logic_error("this transport has no all-to-all");
  }
  // On which the members tell each other the counts of their next all-to-all.
  virtual Communicator& ForCounts() { return *this; }
};

struct CommunicatorSpec {
  std::string name;        // the same on all members and unique in the job, so fit for store keys
  std::vector<int> ranks;  // global and ascending; at least two, and this rank is among them
  // The members, by index and ascending, that this rank exchanges messages with. Each lists this
  // rank in turn.
  std::vector<int> peers;
  bool all_to_all = false;  // Every member then needs a channel to every other.
};

// What carries the trainer's own collectives between steps.
enum class Carrier {
  kOwn,  // a communicator for those alone, so that they cannot meet a step's
  kOwnWithAllToAll,
  kOfPlan,  // the plan's for those ranks, which saves memory; for calls that no rank can leave out
};

struct TransportHealth {
  std::optional<std::string> error;
  // The label of the oldest transfer that the device has not finished, where the host runs ahead.
  std::optional<int64_t> oldest_unfinished;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Blocks until all members have made the same call, and warms the channels to the peers. It is
  // called only while no traffic is under way, and in one global order. The transport owns the
  // result.
  virtual Communicator& Connect(const CommunicatorSpec& spec) = 0;

  // Labels the transfers that are issued from now on; see TransportHealth.
  virtual void Label(int64_t /*label*/) {}

  // Blocks the host until the current stream has drained. The executor calls it before it reads a
  // device's memory: in a step's prologue and at its end.
  virtual void Synchronize() = 0;

  // Called by the watchdog thread, several times a second. It must not block.
  virtual TransportHealth Poll() = 0;
  // Called at most once, by the watchdog thread. Calls that are blocked, and all later ones, throw.
  virtual void Abort() = 0;
};

struct TransportContext {
  c10::intrusive_ptr<c10d::Store> store;  // under a prefix that is this transport's alone
  int rank = 0;
  int world = 1;
  at::Device device = at::kCPU;
  // The executor's watchdog enforces this with Abort. A transport needs it only to bound Connect.
  std::chrono::milliseconds timeout{0};
};

using TransportFactory = std::function<std::unique_ptr<Transport>(const TransportContext&)>;

// c10d's Gloo backend, for tensors on the CPU.
std::unique_ptr<Transport> MakeGlooTransport(const TransportContext& context);

// Gloo, except that small messages between ranks on one machine go through shared memory.
std::unique_ptr<Transport> MakeCpuTransport(const TransportContext& context);

// That for the CPU, and the NCCL transport for CUDA.
std::unique_ptr<Transport> MakeDefaultTransport(const TransportContext& context);

}  // namespace ppc
