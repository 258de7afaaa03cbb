// Lowers lists of actions to a Program, for plans and for schedules alike.
#pragma once

#include <vector>

#include "core/program.h"
#include "schedule/action_index.h"

namespace ppc {

class ActionLowering {
 public:
  // Messages use communicator 0, which holds every rank.
  ActionLowering(const ActionIndex& actions, int ranks, Program& program);

  // A compute action first waits for the receive that feeds it. `peer` is for messages.
  void Add(const Action& action, int peer, uint32_t source);
  // Does nothing if the send has not been added, which the dataflow rules report.
  void WaitForSend(const Action& send, uint32_t source);

 private:
  void WaitFor(ItemId post, uint32_t source);

  const ActionIndex& actions_;
  Program& program_;
  std::vector<ItemId> sends_;  // by signature
  std::vector<ItemId> recvs_;
};

// The receive whose tensors a compute action reads, if the layout has one.
std::optional<Action> ReceiveFeeding(const Action& compute, const StageLayout& layout);

}  // namespace ppc
