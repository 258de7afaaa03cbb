// The streams that carry a rank's traffic, and the events that join them to compute.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "ppc/executor/transport.h"
#include "transport/nccl/comm_set.h"
#include "transport/nccl/vendor_api.h"

namespace ppc::nccl {

// Transfers share ownership of this object, so they may outlive their transport.
class CommStream : public std::enable_shared_from_this<CommStream> {
 public:
  explicit CommStream(std::unique_ptr<VendorApi> api);
  CommStream(const CommStream&) = delete;
  CommStream& operator=(const CommStream&) = delete;
  ~CommStream();

  CommSet& comms() { return comms_; }

  // For a new communicator. Kernels must start in the order that the verifier proved, so all share
  // one stream unless NCCL sees to that itself.
  Stream NextStream();

  // Puts the calls on the stream as one group, behind all that the current stream holds.
  // `tensors` are those that the calls touch.
  std::unique_ptr<Transfer> Issue(Comm comm, Stream stream, std::vector<at::Tensor> tensors,
                                  c10::function_ref<void(VendorApi&, Stream)> calls);

  void Label(int64_t label) { label_ = label; }
  void Synchronize();
  // It may block inside the driver; see HealthMonitor.
  TransportHealth Inspect();

  // Lets the traffic end and frees the communicators. Aborts them if that cannot be done in time.
  void Close(std::chrono::milliseconds timeout) noexcept;

 private:
  class StreamTransfer;

  // Marks the end of one transfer.
  struct Completion {
    Event event = nullptr;
    int64_t label = 0;
  };

  Event NewEvent();
  std::shared_ptr<Completion> RecordCompletion(Stream stream);
  // Returns the label of the oldest transfer that is left. It needs the mutex.
  std::optional<int64_t> RetireFinished();
  void Abandon(std::vector<at::Tensor> tensors);

  std::unique_ptr<VendorApi> api_;
  CommSet comms_;
  std::vector<Stream> streams_;
  std::vector<Event> events_;
  // One will do, since a wait holds on to what the event meant at the time.
  Event compute_mark_ = nullptr;
  int64_t label_ = -1;
  int open_transfers_ = 0;
  // The tensors of transfers that nobody waited for, which a kernel may touch until the abort.
  std::vector<at::Tensor> abandoned_;

  std::mutex mutex_;  // For the two queues, which Inspect reads from another thread.
  std::deque<std::shared_ptr<Completion>> unfinished_;
  std::deque<std::shared_ptr<Completion>> finished_;
};

}  // namespace ppc::nccl
