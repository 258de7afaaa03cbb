// A rank's NCCL communicators, from creation to teardown, and every wait of the host.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "transport/nccl/vendor_api.h"

namespace ppc::nccl {

class DeadlineExpired : public std::runtime_error {
 public:
  DeadlineExpired() : std::runtime_error("a wait of the NCCL transport passed its deadline") {}
};

// An abort is safe only while no other thread is inside NCCL. So every NCCL call is made under one
// mutex, none of them blocks, and the host waits by polling, with the mutex released.
//
// FindError and Abort may come from any thread, and the rest from one at a time.
class CommSet {
 public:
  explicit CommSet(VendorApi& api) : api_(api) {}
  CommSet(const CommSet&) = delete;
  CommSet& operator=(const CommSet&) = delete;
  ~CommSet() { Abort(); }

  UniqueId NewId();
  // Waits for the other members. `name` is for messages.
  Comm Open(std::string name, int size, const UniqueId& id, int rank, Channels channels);

  // Makes the calls as one group, and returns once that is on its stream.
  void Launch(Comm comm, c10::function_ref<void()> calls);

  // Polls until `done`. Throws upon an abort, an error of any communicator, or the deadline.
  void Await(c10::function_ref<bool()> done);

  // Bounds every Await during `action`. Elsewhere the executor's watchdog does, through Abort.
  void WithDeadline(std::chrono::milliseconds timeout, c10::function_ref<void()> action);

  // Never blocks, and so may miss an error that the next call finds.
  std::optional<std::string> FindError();
  void ThrowIfAborted() const;
  bool aborted() const { return aborted_; }

  // Flushes what the network still holds, and frees the communicators.
  void Close();
  // Ends all their kernels, and frees them.
  void Abort() noexcept;

 private:
  struct Entry {
    std::string name;
    Comm comm;
  };

  std::unique_lock<std::mutex> EnterNccl();
  // These two need the mutex.
  bool IsReady(const Entry& entry);
  void CheckAll();
  void AwaitReady(Comm comm);

  VendorApi& api_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  Comm last_called_ = nullptr;
  std::atomic<bool> aborted_ = false;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
};

}  // namespace ppc::nccl
