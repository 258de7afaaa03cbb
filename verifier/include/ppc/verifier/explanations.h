// The explanations of the codes that the verifier's rules raise.
#pragma once

#include "ppc/schemas/explanation.h"

namespace ppc::about {

extern const Explanation kBadPartition;
extern const Explanation kArityMismatch;
extern const Explanation kDtypeMismatch;
extern const Explanation kShapeMismatch;
extern const Explanation kGradientMismatch;
extern const Explanation kUnmatchedSend;
extern const Explanation kUnmatchedRecv;
extern const Explanation kCrossedMessages;
extern const Explanation kCollectiveMismatch;
extern const Explanation kDeadlock;
extern const Explanation kBadDataflow;
extern const Explanation kOutOfMemory;
extern const Explanation kUndecided;

}  // namespace ppc::about
