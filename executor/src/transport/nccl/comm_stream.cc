#include "transport/nccl/comm_stream.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <utility>

namespace ppc::nccl {

// It holds its tensors until the current stream has been told to wait. The caching allocator hands
// a freed block only to later work of that stream, so nothing can then reuse one too early, and
// memory returns at a point that the plan fixes, which recordStream would not give.
class CommStream::StreamTransfer final : public Transfer {
 public:
  StreamTransfer(std::shared_ptr<CommStream> owner, std::vector<at::Tensor> tensors)
      : owner_(std::move(owner)), tensors_(std::move(tensors)) {
    ++owner_->open_transfers_;
  }

  ~StreamTransfer() override { owner_->Abandon(std::move(tensors_)); }

  void EndsAt(std::shared_ptr<Completion> completion) { completion_ = std::move(completion); }

  void Wait() override {
    if (!completion_) throw std::logic_error("a transfer was waited for twice");
    owner_->comms_.ThrowIfAborted();
    owner_->api_->StreamWaitEvent(owner_->api_->CurrentStream(), completion_->event);
    completion_.reset();
    tensors_.clear();
    --owner_->open_transfers_;
  }

 private:
  std::shared_ptr<CommStream> owner_;
  std::vector<at::Tensor> tensors_;
  std::shared_ptr<Completion> completion_;
};

CommStream::CommStream(std::unique_ptr<VendorApi> api) : api_(std::move(api)), comms_(*api_) {
  compute_mark_ = NewEvent();
}

CommStream::~CommStream() {
  comms_.Abort();  // Before the abandoned tensors go. It does nothing after a Close.
  for (Event event : events_) api_->DestroyEvent(event);
  for (Stream stream : streams_) api_->DestroyStream(stream);
}

Stream CommStream::NextStream() {
  if (streams_.empty() || api_->OrdersLaunches()) streams_.push_back(api_->CreateStream());
  return streams_.back();
}

std::unique_ptr<Transfer> CommStream::Issue(Comm comm, Stream stream,
                                            std::vector<at::Tensor> tensors,
                                            c10::function_ref<void(VendorApi&, Stream)> calls) {
  comms_.ThrowIfAborted();
  // Made first, so that the tensors outlive a launch that fails half way.
  auto transfer = std::make_unique<StreamTransfer>(shared_from_this(), std::move(tensors));
  // A receive needs this as much as a send: earlier kernels may still be reading its buffer.
  api_->EventRecord(compute_mark_, api_->CurrentStream());
  api_->StreamWaitEvent(stream, compute_mark_);
  comms_.Launch(comm, [&] { calls(*api_, stream); });
  transfer->EndsAt(RecordCompletion(stream));
  return transfer;
}

// cudaStreamSynchronize would see neither an asynchronous error nor a deadline.
void CommStream::Synchronize() {
  comms_.ThrowIfAborted();
  api_->EventRecord(compute_mark_, api_->CurrentStream());
  comms_.Await([&] { return api_->EventQuery(compute_mark_); });
}

TransportHealth CommStream::Inspect() {
  TransportHealth health{.error = comms_.FindError()};
  try {
    const std::scoped_lock lock(mutex_);
    health.oldest_unfinished = RetireFinished();
  } catch (const std::runtime_error& error) {
    if (!health.error) health.error = error.what();  // A kernel has faulted.
  }
  return health;
}

void CommStream::Close(std::chrono::milliseconds timeout) noexcept {
  // An open transfer means that the caller is unwinding, and its peer may never answer.
  if (open_transfers_ > 0 || comms_.aborted()) return comms_.Abort();
  try {
    comms_.WithDeadline(timeout, [&] {
      comms_.Await([&] {
        const std::scoped_lock lock(mutex_);
        return !RetireFinished();
      });
      comms_.Close();
    });
  } catch (const std::exception&) {
    comms_.Abort();
  }
}

Event CommStream::NewEvent() { return events_.emplace_back(api_->CreateEvent()); }

// Events are reused once they have finished and their transfer has let go of them, so their number
// follows what is in flight.
std::shared_ptr<CommStream::Completion> CommStream::RecordCompletion(Stream stream) {
  const auto is_free = [](const auto& completion) { return completion.use_count() == 1; };
  std::unique_lock lock(mutex_);
  if (std::ranges::none_of(finished_, is_free)) RetireFinished();
  std::shared_ptr<Completion> completion;
  if (const auto free = std::ranges::find_if(finished_, is_free); free != finished_.end()) {
    completion = std::move(*free);
    finished_.erase(free);
  }
  lock.unlock();  // Recording blocks when the device's queue is full.

  if (!completion) completion = std::make_shared<Completion>(Completion{.event = NewEvent()});
  completion->label = label_;
  api_->EventRecord(completion->event, stream);
  lock.lock();
  return unfinished_.emplace_back(std::move(completion));
}

std::optional<int64_t> CommStream::RetireFinished() {
  while (!unfinished_.empty()) {
    if (!api_->EventQuery(unfinished_.front()->event)) return unfinished_.front()->label;
    finished_.push_back(std::move(unfinished_.front()));
    unfinished_.pop_front();
  }
  return std::nullopt;
}

void CommStream::Abandon(std::vector<at::Tensor> tensors) {
  std::ranges::move(tensors, std::back_inserter(abandoned_));
}

}  // namespace ppc::nccl
