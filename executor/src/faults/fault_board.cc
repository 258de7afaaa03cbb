#include "faults/fault_board.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <sstream>

namespace ppc::runtime {
namespace {

constexpr int kMaxReportedRanks = 64;

std::string RestOf(std::istringstream& in) {
  in.ignore();
  return {std::istreambuf_iterator<char>(in), {}};
}

std::string Encode(const Alarm& alarm) {
  return fmt::format("{} {} {} {} {} {} {} {} {}", static_cast<int>(alarm.kind),
                     static_cast<int>(alarm.cause), alarm.raised_by, alarm.culprit.value_or(-1),
                     alarm.silent_ranks, alarm.progress.rounds, alarm.progress.eval_steps,
                     alarm.progress.replica, alarm.text);
}

Alarm DecodeAlarm(const std::string& encoded) {
  std::istringstream in(encoded);
  Alarm alarm;
  int kind = 0;
  int cause = 0;
  int culprit = -1;
  in >> kind >> cause >> alarm.raised_by >> culprit >> alarm.silent_ranks >>
      alarm.progress.rounds >> alarm.progress.eval_steps >> alarm.progress.replica;
  alarm.kind = static_cast<Alarm::Kind>(kind);
  alarm.cause = static_cast<RunError::Cause>(cause);
  if (culprit >= 0) alarm.culprit = culprit;
  alarm.text = RestOf(in);
  return alarm;
}

std::string Encode(const RankStatus& status) {
  return fmt::format("{:d} {} {}", status.waiting, status.stalled.count(), status.text);
}

RankStatus DecodeStatus(const std::string& encoded) {
  std::istringstream in(encoded);
  bool waiting = false;
  int64_t stalled = 0;
  in >> waiting >> stalled;
  return {waiting, std::chrono::milliseconds(stalled), RestOf(in)};
}

std::string StatusKey(int rank) { return fmt::format("status/{}", rank); }

// A silent rank is at fault. Failing that, it is the one that has kept the others waiting longest.
std::optional<int> Culprit(const std::vector<std::optional<RankStatus>>& answers) {
  std::optional<int> slowest;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (!answers[rank]) return rank;
    if (answers[rank]->waiting) continue;
    if (!slowest || answers[rank]->stalled > answers[*slowest]->stalled) slowest = rank;
  }
  return slowest;
}

std::string Headline(const Alarm& verdict, const std::vector<std::optional<RankStatus>>& answers) {
  if (verdict.silent_ranks > 0) {
    return fmt::format("rank {} does not answer: it is frozen, dead or was never started",
                       *verdict.culprit);
  }
  if (verdict.cause != RunError::Cause::kTimeout) return "the transport failed";
  if (!verdict.culprit)
    return "every rank waits for another: their calls differ, or a link is down";
  return fmt::format("rank {} keeps the others waiting: it is {}", *verdict.culprit,
                     answers[*verdict.culprit]->text);
}

std::string StatusLines(const std::vector<std::optional<RankStatus>>& answers,
                        std::optional<int> culprit) {
  std::string lines;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (rank >= kMaxReportedRanks && rank != culprit) continue;
    const std::optional<RankStatus>& answer = answers[rank];
    lines += answer ? fmt::format("\nrank {}: {} ({:.1f} s)", rank, answer->text,
                                  static_cast<double>(answer->stalled.count()) / 1000)
                    : fmt::format("\nrank {}: no answer", rank);
  }
  if (std::ssize(answers) > kMaxReportedRanks) lines += "\nthe other ranks are left out";
  return lines;
}

}  // namespace

Alarm JudgeRollCall(const Alarm& symptom, const std::vector<std::optional<RankStatus>>& answers) {
  Alarm verdict = symptom;
  verdict.kind = Alarm::Kind::kVerdict;
  verdict.silent_ranks = std::ranges::count_if(answers, [](const auto& answer) { return !answer; });
  // A transport that breaks among live ranks is no fault of whichever happens to be computing.
  const bool can_blame = verdict.silent_ranks > 0 || symptom.cause == RunError::Cause::kTimeout;
  verdict.culprit = can_blame ? Culprit(answers) : std::nullopt;
  verdict.text =
      Headline(verdict, answers) + "\n" + symptom.text + StatusLines(answers, verdict.culprit);
  return verdict;
}

Alarm FaultBoard::Raise(const Alarm& alarm) {
  return DecodeAlarm(rendezvous_.store->compareSet("alarm", std::string(), Encode(alarm)));
}

std::optional<Alarm> FaultBoard::Peek() {
  if (!rendezvous_.store->check({"alarm"})) return std::nullopt;
  return DecodeAlarm(rendezvous_.store->get_to_str("alarm"));
}

Alarm FaultBoard::Investigate(const Alarm& symptom, const RankStatus& status,
                              std::chrono::milliseconds patience) {
  c10d::Store& store = *rendezvous_.store;
  store.set(StatusKey(rendezvous_.rank), Encode(status));
  store.add("answers", 1);
  if (symptom.raised_by == rendezvous_.rank) {
    Reaches("answers", rendezvous_.world, patience);
  } else if (Within(2 * patience, [&] { return store.check({"verdict"}); })) {
    return DecodeAlarm(store.get_to_str("verdict"));
  }
  const Alarm verdict = JudgeRollCall(symptom, ReadAnswers());
  return DecodeAlarm(store.compareSet("verdict", std::string(), Encode(verdict)));
}

void FaultBoard::Drain(int silent_ranks, std::chrono::milliseconds patience) {
  rendezvous_.store->add("drained", 1);
  Reaches("drained", rendezvous_.world - silent_ranks, patience);
}

void FaultBoard::Leave(int silent_ranks, std::chrono::milliseconds patience) {
  rendezvous_.store->add("left", 1);
  if (rendezvous_.store_host == rendezvous_.rank) {
    Reaches("left", rendezvous_.world - silent_ranks, patience);
  }
}

bool FaultBoard::Within(std::chrono::milliseconds patience, const std::function<bool()>& done) {
  const auto end = std::chrono::steady_clock::now() + patience;
  while (!done()) {
    if (std::chrono::steady_clock::now() >= end) return false;
    pause_();
  }
  return true;
}

bool FaultBoard::Reaches(const std::string& counter, int64_t count,
                         std::chrono::milliseconds patience) {
  return Within(patience, [&] { return rendezvous_.store->add(counter, 0) >= count; });
}

std::vector<std::optional<RankStatus>> FaultBoard::ReadAnswers() {
  std::vector<std::optional<RankStatus>> answers(rendezvous_.world);
  for (int rank = 0; rank < rendezvous_.world; ++rank) {
    if (rendezvous_.store->check({StatusKey(rank)})) {
      answers[rank] = DecodeStatus(rendezvous_.store->get_to_str(StatusKey(rank)));
    }
  }
  return answers;
}

}  // namespace ppc::runtime
