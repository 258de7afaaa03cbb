// The keys in the store through which the ranks learn why a job stops.
//
// The first alarm wins, so follow-on errors never hide the cause. An alarm that only reports a
// symptom, a timeout or a broken connection, starts a roll call: each rank says what it is doing,
// and the rank that raised the alarm works out who is at fault.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ppc/executor/launch.h"
#include "ppc/executor/run_error.h"

namespace ppc::runtime {

// How far a rank has come through the calls that it shares with others.
struct Progress {
  int64_t rounds = 0;      // finished calls that span the world
  int64_t eval_steps = 0;  // finished since the last of those
  int64_t replica = 0;
};

struct Alarm {
  enum class Kind { kVerdict, kSymptom, kDeparture };

  Kind kind = Kind::kVerdict;
  RunError::Cause cause = RunError::Cause::kRankFailed;
  int raised_by = 0;
  std::optional<int> culprit;
  int silent_ranks = 0;  // those known to be past answering
  Progress progress;     // of the rank that raised it
  std::string text;      // the message, then a line for each note
};

struct RankStatus {
  bool waiting = false;  // for other ranks
  std::chrono::milliseconds stalled{0};
  std::string text;
};

// Judges a symptom. `answers` has a member for each rank, empty where it gave none.
Alarm JudgeRollCall(const Alarm& symptom, const std::vector<std::optional<RankStatus>>& answers);

// Every call blocks on the store, and throws if that is gone.
class FaultBoard {
 public:
  // `pause` runs between two polls.
  FaultBoard(Rendezvous rendezvous, std::function<void()> pause)
      : rendezvous_(std::move(rendezvous)), pause_(std::move(pause)) {}

  // Returns the first alarm, which may be another rank's.
  Alarm Raise(const Alarm& alarm);
  std::optional<Alarm> Peek();

  // Answers the roll call, and returns the verdict that all ranks share.
  Alarm Investigate(const Alarm& symptom, const RankStatus& status,
                    std::chrono::milliseconds patience);

  // Says that this rank has no traffic left, and waits until none has.
  void Drain(int silent_ranks, std::chrono::milliseconds patience);
  // Says that this rank is done with the store. Its host waits until all are.
  void Leave(int silent_ranks, std::chrono::milliseconds patience);

 private:
  bool Within(std::chrono::milliseconds patience, const std::function<bool()>& done);
  bool Reaches(const std::string& counter, int64_t count, std::chrono::milliseconds patience);
  std::vector<std::optional<RankStatus>> ReadAnswers();

  Rendezvous rendezvous_;
  std::function<void()> pause_;
};

}  // namespace ppc::runtime
