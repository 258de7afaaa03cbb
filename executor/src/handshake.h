// What the ranks settle through the store before any tensor moves.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ppc/executor/launch.h"
#include "watchdog.h"

namespace ppc::runtime {

// A prefix for the store's keys that all ranks arrive at, and that no earlier executor has used.
std::string ClaimPrefix(const Rendezvous& rendezvous);

class Handshake {
 public:
  // The rendezvous' store must be a WatchedStore.
  Handshake(Rendezvous rendezvous, Watchdog& watchdog)
      : rendezvous_(std::move(rendezvous)), watchdog_(watchdog) {}

  // Waits for all ranks. One whose plan or world size differs from the majority's stops the job.
  void ComparePlans(const std::string& digest);

  // Connects each rank to the next, in a ring, so that the end of a process is seen at once, where
  // a transport may not see it at all. Returns false where that neighbour cannot be reached.
  bool TieLifelines();

  // Throws unless `lines` are the same as on the first of `ranks`. `what` names them.
  void CompareLayout(const std::string& what, std::span<const int> ranks,
                     const std::vector<std::string>& lines);

  // Returns once every rank has called it, so that a rank's refusal never strands others in
  // Connect.
  void AwaitAll();

 private:
  void Put(const std::string& topic, const std::string& value);
  std::string Get(const std::string& topic, int rank);

  Rendezvous rendezvous_;
  Watchdog& watchdog_;
};

}  // namespace ppc::runtime
