#include "common/explanations.h"

#include "ppc/verifier/explanations.h"

namespace ppc::tools {

// The compiler refuses this switch while a code has no explanation.
const Explanation& Explain(Code code) {
  switch (code) {
    case Code::kBadInput:
      return about::kBadInput;
    case Code::kWorldSizeMismatch:
      return about::kWorldSizeMismatch;
    case Code::kBatchMismatch:
      return about::kBatchMismatch;
    case Code::kBadPartition:
      return about::kBadPartition;
    case Code::kArityMismatch:
      return about::kArityMismatch;
    case Code::kDtypeMismatch:
      return about::kDtypeMismatch;
    case Code::kShapeMismatch:
      return about::kShapeMismatch;
    case Code::kGradientMismatch:
      return about::kGradientMismatch;
    case Code::kUnmatchedSend:
      return about::kUnmatchedSend;
    case Code::kUnmatchedRecv:
      return about::kUnmatchedRecv;
    case Code::kCrossedMessages:
      return about::kCrossedMessages;
    case Code::kCollectiveMismatch:
      return about::kCollectiveMismatch;
    case Code::kDeadlock:
      return about::kDeadlock;
    case Code::kBadDataflow:
      return about::kBadDataflow;
    case Code::kOutOfMemory:
      return about::kOutOfMemory;
    case Code::kUndecided:
      return about::kUndecided;
    case Code::kRunFailed:
      return about::kRunFailed;
    case Code::kInternalError:
      break;
  }
  return about::kInternalError;
}

}  // namespace ppc::tools
