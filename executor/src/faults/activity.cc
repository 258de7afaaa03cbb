#include "faults/activity.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "ppc/schemas/text.h"

namespace ppc::runtime {
namespace {

std::string DescribeMessage(const Op& op) {
  const std::string message = fmt::format("the {} of stage {}, microbatch {}",
                                          op.direction == Op::kGradient ? "gradient" : "activation",
                                          op.stage, op.microbatch);
  if (op.kind == Op::kWait) return "WAIT for the send of " + message;
  return fmt::format(fmt::runtime(op.kind == Op::kSend ? "SEND of {}, to pipeline rank {}"
                                                       : "RECV of {}, from pipeline rank {}"),
                     message, op.peer);
}

std::optional<std::string> DescribeOpAt(const Call& call, int64_t index) {
  if (call.program == nullptr || index < 0 || index >= std::ssize(call.program->ops)) return {};
  return fmt::format("{} (operation {})", DescribeOp(call.program->ops[index], *call.plan), index);
}

}  // namespace

std::string DescribeCall(const Call& call) {
  switch (call.kind) {
    case Call::Kind::kStartup:
      return "start-up";
    case Call::Kind::kTrain:
      return fmt::format("train step {}", call.step);
    case Call::Kind::kEval:
      return fmt::format("eval step {}", call.step);
    case Call::Kind::kEvalEnd:
      return "FinishEval";
    case Call::Kind::kNorm:
      return "ClipGradients";
    case Call::Kind::kTrainer:
      return "a collective of the trainer's, between steps";
    case Call::Kind::kTimeline:
      return "WriteTrace";
  }
  return {};
}

std::string DescribeOp(const Op& op, const Plan& plan) {
  if (op.is_collective() || op.kind == Op::kRelease) return Describe(op, plan);
  if (!op.is_compute()) return DescribeMessage(op);
  return fmt::format("{} of stage {}, microbatch {}", KindName(op.kind), op.stage, op.microbatch);
}

std::string DescribeProgress(const Activity& activity) {
  const std::string call = DescribeCall(activity.call);
  if (!activity.in_call) return "outside the executor, after " + call;
  const std::optional<std::string> op = DescribeOpAt(activity.call, activity.op);
  return op ? fmt::format("in {}, at {}", call, *op) : "in " + call;
}

std::string DescribeActivity(const Activity& activity) {
  std::string text = DescribeProgress(activity);
  if (!activity.awaited.empty()) text += ", waiting for " + DescribeRanks(activity.awaited);
  if (!activity.device_op) return text;
  text += "; its device is at " +
          DescribeOpAt(activity.call, *activity.device_op).value_or("a collective");
  if (!activity.device_awaited.empty()) {
    text += ", waiting for " + DescribeRanks(activity.device_awaited);
  }
  return text;
}

std::string DescribeRanks(std::span<const int> ranks) {
  constexpr size_t kMaxListed = 8;
  std::vector<std::string> words;
  for (const int rank : ranks.first(std::min(ranks.size(), kMaxListed))) {
    words.push_back(std::to_string(rank));
  }
  if (ranks.size() > kMaxListed) words.push_back(fmt::format("{} more", ranks.size() - kMaxListed));
  return (ranks.size() == 1 ? "rank " : "ranks ") + JoinWords(words, "and");
}

}  // namespace ppc::runtime
