// Stops this rank when anything goes wrong on any rank, and says why.
//
// It runs two threads. The courier is the only one to use the fault board, and so may hang with a
// frozen store. The monitor never blocks: it keeps the deadline, polls the transport, and aborts
// that once there is a verdict, which frees the trainer's thread from whatever it waits in.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>

#include "faults/activity.h"
#include "faults/fault_board.h"
#include "launch/socket.h"
#include "ppc/executor/transport.h"

namespace ppc::runtime {

struct WatchdogOptions {
  std::chrono::milliseconds timeout;
  std::chrono::milliseconds startup_timeout;
  std::function<bool()> interrupted;
  int64_t replica = 0;
};

class Watchdog {
 public:
  // The rendezvous' store must be a connection of the watchdog's own.
  Watchdog(const Rendezvous& rendezvous, WatchdogOptions options);
  // Tells the other ranks, and lets them finish the call that they are in.
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  // The transport must outlive the watchdog.
  void Watch(Transport& transport);
  // `to_neighbour` breaks when the process of `rank` ends, as a peer's will when `own_end` closes.
  void Watch(int rank, Socket to_neighbour, Socket own_end);

  // These two throw RunError once the job has stopped.
  void BeginCall(const Call& call);
  void BeginOp(int index);
  void EndCall();
  // The current operation has issued a transfer with `ranks`. A device waits for them by itself.
  void NoteTransfer(std::span<const int> ranks);

  // Runs a call into the transport or the store. If that throws, the fault is probably elsewhere,
  // so this finds out where and throws RunError.
  template <typename Function>
  decltype(auto) Guard(const Function& function) {
    try {
      return function();
    } catch (const std::exception& error) {
      FailOnSymptom(error);
    }
  }

  // The same for a call that blocks until `ranks` do their part.
  template <typename Function>
  decltype(auto) Await(std::span<const int> ranks, const Function& function) {
    const Waiting waiting(*this, ranks);
    return Guard(function);
  }

  // Stops the job for this rank's own error. Both return once the transport has been aborted.
  void Report(const std::exception_ptr& error);
  void Report(const std::string& reason);

  // Stops the job for the fault of `culprit`.
  [[noreturn]] void Accuse(int culprit, const std::string& text);

  // Says whether the job is stopping. It may outlive the watchdog.
  std::function<bool()> StopSignal() const;

 private:
  struct State;

  class Waiting {
   public:
    Waiting(Watchdog& watchdog, std::span<const int> ranks) : watchdog_(watchdog) {
      watchdog_.SetAwaited(ranks);
    }
    ~Waiting() { watchdog_.SetAwaited({}); }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

   private:
    Watchdog& watchdog_;
  };

  static void RunCourier(const std::shared_ptr<State>& state);
  void RunMonitor();
  void SetAwaited(std::span<const int> ranks);
  void RaiseAndWait(Alarm alarm);
  [[noreturn]] void FailOnSymptom(const std::exception& error);
  [[noreturn]] void ThrowVerdict();

  std::shared_ptr<State> state_;  // shared with a courier that may have to be left behind
  std::thread courier_;
  std::thread monitor_;
  Socket own_end_;
};

// A view of `store` under `prefix` whose waits end when the job stops, and have no other deadline.
c10::intrusive_ptr<c10d::Store> WatchedStore(const std::string& prefix,
                                             c10::intrusive_ptr<c10d::Store> store,
                                             const Watchdog& watchdog);

}  // namespace ppc::runtime
