// Pairs the posts of a program, and finds those that are left over, crossed or at odds.
#pragma once

#include <vector>

#include "core/program.h"

namespace ppc {

enum class Pairing {
  // The k-th post meets the k-th, as on NCCL, also after a fault.
  kInOrder,
  // The same, where a signature names one message. One that has no partner is then set aside, and
  // does not shift all the later ones.
  kNamedInOrder,
  kByName,  // for lists that say nothing of the order of their messages
};

struct MatchFault {
  enum class Kind {
    kUnmatched,    // a send or a receive
    kCrossed,      // the send `item` fills the receive `other`, which is for another message
    kAbsent,       // `other_rank` never enters the collective
    kOtherCall,    // it enters `other` instead
    kOtherTensors  // see Program::misfit
  };
  Kind kind;
  ItemId item;
  ItemId other = kNoItem;
  int other_rank = 0;
  size_t position = 0;  // among the messages between the two, or the group's collectives
};

// A post that meets none has a fault, and blocks nothing.
struct Matching {
  std::vector<ItemId> partner;                   // by item, for sends and receives
  std::vector<std::vector<ItemId>> collectives;  // the posts of each call
  // The first between each two ranks and in each group, and each message that was set aside.
  std::vector<MatchFault> faults;
};

Matching Match(const Program& program, Pairing pairing);

// Words the faults with the program's own descriptions.
void ReportMatchFaults(const Program& program, const Matching& matching, Diagnostics& out);

}  // namespace ppc
