// What a rank is doing, in words for error reports and traces.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "ppc/schemas/plan.h"

namespace ppc::runtime {

struct Call {
  enum class Kind { kStartup, kTrain, kEval, kEvalEnd, kNorm, kTrainer, kTimeline };

  Kind kind = Kind::kStartup;
  int64_t step = 0;                      // of training or evaluation
  const RankProgram* program = nullptr;  // of those two
  const Plan* plan = nullptr;            // with the program
};

struct Activity {
  Call call;  // the last one, where `in_call` is false
  bool in_call = false;
  int op = -1;                   // into the call's program
  std::span<const int> awaited;  // global ranks
  // On a device that the host runs ahead of: the operation whose transfer is the oldest unfinished.
  std::optional<int64_t> device_op;
  std::span<const int> device_awaited;  // the other ends of that transfer
};

// "train step 3".
std::string DescribeCall(const Call& call);
// "FORWARD of stage 1, microbatch 2".
std::string DescribeOp(const Op& op, const Plan& plan);
// "in train step 3, at FORWARD of stage 1, microbatch 2 (operation 14)".
std::string DescribeProgress(const Activity& activity);
// The place, and whom the rank waits for.
std::string DescribeActivity(const Activity& activity);
// "rank 3", "ranks 1, 2 and 5"; a long list is cut short.
std::string DescribeRanks(std::span<const int> ranks);

}  // namespace ppc::runtime
