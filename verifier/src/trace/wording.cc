#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "ppc/schemas/text.h"
#include "ppc/verifier/trace_wording.h"

namespace ppc {
namespace {

constexpr size_t kMostListed = 8;
constexpr int kMostOwnFrames = 4;

std::string DescribeTensor(const TracedTensor& tensor) {
  static const std::map<std::string, std::string> kShortNames = {
      {"float64", "f64"}, {"float32", "f32"}, {"float16", "f16"}, {"bfloat16", "bf16"},
      {"int64", "i64"},   {"int32", "i32"},   {"uint8", "u8"}};
  const auto known = kShortNames.find(tensor.dtype);
  return fmt::format("{}[{}]", known == kShortNames.end() ? tensor.dtype : known->second,
                     fmt::join(tensor.shape, ", "));
}

const StackFrame& OwnFrame(const CallStack& stack) {
  const auto own = std::ranges::find(stack, false, &StackFrame::library);
  return own == stack.end() ? stack.front() : *own;
}

std::string BriefFrame(const StackFrame& frame) {
  constexpr std::string_view kPackages = "-packages/";
  const size_t at = frame.file.rfind(kPackages);
  return fmt::format("{}:{}",
                     at == std::string::npos ? std::filesystem::path(frame.file).filename().string()
                                             : frame.file.substr(at + kPackages.size()),
                     frame.line);
}

}  // namespace

std::string DescribeTensors(std::span<const TracedTensor> tensors) {
  if (tensors.size() == 1) return DescribeTensor(tensors[0]);
  std::vector<std::string> words;
  for (const TracedTensor& tensor : tensors.first(std::min(tensors.size(), kMostListed)))
    words.push_back(DescribeTensor(tensor));
  return fmt::format("({}{})", fmt::join(words, ", "), tensors.size() > kMostListed ? ", ..." : "");
}

std::string DescribeRanks(std::span<const int> ranks) {
  if (ranks.size() > kMostListed)
    return fmt::format("{} ranks ({}, ...)", ranks.size(), fmt::join(ranks.first(4), ", "));
  std::vector<std::string> words;
  for (const int rank : ranks) words.push_back(std::to_string(rank));
  return (ranks.size() == 1 ? "rank " : "ranks ") + JoinWords(words, "and");
}

std::string DescribeCall(const TracedRun& run, const TracedCall& call) {
  std::string text =
      (call.op.starts_with('a') || call.op.starts_with('i') ? "an " : "a ") + call.op;
  if (!call.reduce.empty() && call.reduce != "sum") text += fmt::format(" ({})", call.reduce);
  if (!call.in.empty() || !call.out.empty())
    text += " of " + DescribeTensors(call.in.empty() ? call.out : call.in);
  if (call.is_send()) text += fmt::format(" to rank {}", call.peer);
  if (call.is_recv())
    text += call.any_source ? " from any rank" : fmt::format(" from rank {}", call.peer);
  if (call.root != TracedCall::kNobody) text += fmt::format(" with root {}", call.root);
  if (call.tag != 0) text += fmt::format(" with tag {}", call.tag);
  const std::vector<int>& members = run.groups[call.group].ranks;
  if (call.group != 0) text += ", in the group of " + DescribeRanks(members);
  return text;
}

std::string FromHere(const std::string& file) {
  std::error_code ignored;
  const std::string here = std::filesystem::current_path(ignored).string() + "/";
  return here.size() > 1 && file.starts_with(here) ? file.substr(here.size()) : file;
}

Location LocateStack(const CallStack& stack, std::string label) {
  if (stack.empty()) return {.label = std::move(label)};
  return {FromHere(OwnFrame(stack).file), OwnFrame(stack).line, 1, std::move(label)};
}

Location LocateStack(const RankLog& log, const CallStack& stack, std::string label) {
  if (stack.empty()) return {.file = log.file, .label = std::move(label)};
  return LocateStack(stack, std::move(label));
}

std::string BriefLocation(const CallStack& stack) { return BriefFrame(OwnFrame(stack)); }

std::string DescribeCallers(int rank, const CallStack& stack) {
  if (stack.size() < 2) return "";
  std::vector<std::string> words;
  int own = 0;
  for (const StackFrame& frame : stack) {
    if (!frame.library && ++own > kMostOwnFrames) break;
    words.push_back(fmt::format("{} ({})", frame.function, BriefFrame(frame)));
  }
  return fmt::format("rank {} is in {}", rank, fmt::join(words, " < "));
}

std::string InStep(const RankLog& log, int steps_done) {
  return log.counts_steps ? fmt::format(", in step {}", steps_done + 1) : "";
}

std::string DescribeCoverage(int steps) {
  return fmt::format(
      "the run was cut short, so this covers {}; nothing after {}, such as the last batch, "
      "evaluation or saving",
      steps == 0   ? "its first calls"
      : steps == 1 ? "step 1"
                   : fmt::format("steps 1 to {}", steps),
      steps == 1 ? "it" : "them");
}

}  // namespace ppc
