// What the ranks settle through the store before any tensor moves.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "faults/watchdog.h"
#include "ppc/executor/launch.h"

namespace ppc::runtime {

// A prefix for the store's keys that no earlier executor has used. Rank 0 picks it, and the others
// wait for its offer; see Handshake::Admit.
//
// torchrun's store keeps the keys of a crashed attempt, and its nodes count restarts differently.
// So a rank draws a ticket, and takes an offer only if that was made after the draw.
std::string ClaimPrefix(const Rendezvous& rendezvous, std::chrono::milliseconds timeout,
                        const std::function<bool()>& interrupted);

class Handshake {
 public:
  // The rendezvous' store must be a WatchedStore.
  Handshake(Rendezvous rendezvous, Watchdog& watchdog)
      : rendezvous_(std::move(rendezvous)), watchdog_(watchdog) {}

  // Rank 0 offers `prefix` until all ranks have claimed it. `store` is as ClaimPrefix had it.
  void Admit(c10d::Store& store, const std::string& prefix);

  // Waits for all ranks. One whose plan or world size differs from the majority's stops the job.
  // Refuse nothing before this: only now is every rank's watchdog sure to hear of it.
  void ComparePlans(const std::string& digest);

  // Connects each rank to the next, in a ring, so that the end of a process is seen at once, where
  // a transport may not see it at all. Returns false where that neighbour cannot be reached.
  bool ConnectToNextRank();

  // Throws unless `lines` are the same as on the first of `ranks`. `what` names them.
  void CompareLayout(const std::string& what, std::span<const int> ranks,
                     const std::vector<std::string>& lines);

  // Returns once every rank has called it, so that a rank's refusal never strands others in
  // Connect.
  void AwaitAll();

  // If all ranks reach the store over loopback, has Gloo and NCCL listen nowhere else. It comes
  // after ConnectToNextRank and AwaitAll.
  void ConfineToLoopback();

 private:
  void Put(const std::string& topic, const std::string& value);
  std::string Get(const std::string& topic, int rank);

  Rendezvous rendezvous_;
  Watchdog& watchdog_;
};

}  // namespace ppc::runtime
