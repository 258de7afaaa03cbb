#include "faults/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <sstream>

namespace ppc::runtime {
namespace {

using Cause = RunError::Cause;
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using std::chrono::milliseconds;
using namespace std::chrono_literals;

constexpr size_t kMaxReasonBytes = 8192;
constexpr milliseconds kMaxDrain = 30s;

// Polls slow down in a large job, so that the store sees about 10,000 a second at most.
milliseconds PollInterval(int world) {
  return std::clamp<milliseconds>(milliseconds(world / 10), 25ms, 1s);
}

std::string Reason(const std::exception& error) {
  if (const auto* ours = dynamic_cast<const Error*>(&error);
      ours != nullptr && !ours->diagnostics().all().empty()) {
    return ours->diagnostics().all().front().message;
  }
  const auto* torch = dynamic_cast<const c10::Error*>(&error);
  return torch != nullptr ? torch->what_without_backtrace() : error.what();
}

RunError ToError(const Alarm& verdict) {
  std::istringstream lines(verdict.text);
  std::string line;
  std::getline(lines, line);
  Diagnostics diagnostics;
  Diagnostic& diagnostic = diagnostics.Error(Code::kRunFailed, line);
  while (std::getline(lines, line)) diagnostic.Note(line);
  if (verdict.culprit) diagnostic.With({{"rank", *verdict.culprit}});
  if (verdict.cause == Cause::kTimeout) {
    diagnostic.Help("if the job is only slow, raise the timeout");
  }
  return {std::move(diagnostics), verdict.cause, verdict.culprit};
}

}  // namespace

// The methods expect `mutex` to be held.
struct Watchdog::State {
  State(Rendezvous where, WatchdogOptions settings)
      : rendezvous(std::move(where)), options(std::move(settings)) {
    progress.replica = options.replica;
  }

  const Rendezvous rendezvous;
  WatchdogOptions options;
  const milliseconds poll = PollInterval(rendezvous.world);

  std::mutex mutex;
  std::condition_variable changed;

  Activity activity{.in_call = true};
  std::vector<std::span<const int>> partners;  // in this call, by operation, counting from -1
  Progress progress;
  uint64_t moves = 0;  // counts changes of activity, so that the trainer's thread reads no clock
  uint64_t moves_seen = 0;
  Clock::time_point last_move = Clock::now();
  Clock::time_point last_store_reply = Clock::now();

  Transport* transport = nullptr;
  int neighbour = 0;
  Socket to_neighbour;

  std::optional<Alarm> raised;  // by this rank
  Clock::time_point raised_at;
  std::optional<Alarm> departure;
  std::optional<Alarm> verdict;
  bool doomed = false;       // the courier has seen an alarm that will end in a verdict
  bool end_awaited = false;  // it waits for the present call to end
  bool courier_done = false;
  bool closing = false;
  bool stopped = false;  // there is a verdict, and the transport has been aborted

  milliseconds Timeout() const {
    return activity.call.kind == Call::Kind::kStartup ? options.startup_timeout : options.timeout;
  }

  // How long ranks get to answer. It comes out of the timeout, so that errors arrive within that.
  milliseconds RollCall() const { return std::min(1s + 2 * poll, Timeout() / 8 + 2 * poll); }

  RankStatus Status() const {
    const auto stalled = moves == moves_seen ? Clock::now() - last_move : Clock::duration(0);
    return {!activity.awaited.empty() || activity.device_op.has_value(),
            std::chrono::duration_cast<milliseconds>(stalled), DescribeActivity(activity)};
  }

  void Raise(Alarm alarm) {
    if (raised || verdict) return;
    alarm.raised_by = rendezvous.rank;
    alarm.progress = progress;
    raised = std::move(alarm);
    raised_at = Clock::now();
    changed.notify_all();
  }

  void Decide(Alarm alarm) {
    if (!verdict) verdict = std::move(alarm);
    changed.notify_all();
  }

  Alarm Symptom(Cause cause, const std::string& text) const {
    return {.kind = Alarm::Kind::kSymptom,
            .cause = cause,
            .text = fmt::format("rank {} {}", rendezvous.rank, text.substr(0, kMaxReasonBytes))};
  }

  // The verdict when the store cannot be asked. This rank's own error needs no asking.
  Alarm WithoutStore(Cause cause, const std::string& trouble) const {
    if (raised && raised->kind == Alarm::Kind::kVerdict && raised->culprit == rendezvous.rank) {
      return *raised;
    }
    const std::optional<int> host = rendezvous.store_host;
    return {.cause = cause,
            .culprit = host,
            .text = fmt::format("{} {}\nrank {}: {}",
                                host ? fmt::format("rank {}, which hosts the store,", *host)
                                     : "the launcher's store",
                                trouble, rendezvous.rank, DescribeActivity(activity))};
  }

  bool NeedsDepartedRank() const {
    if (!departure || !activity.in_call) return false;
    const Progress& theirs = departure->progress;
    if (progress.rounds != theirs.rounds) return progress.rounds > theirs.rounds;
    if (activity.call.kind == Call::Kind::kTrainer) return false;  // Only its members matter.
    if (activity.call.kind != Call::Kind::kEval) return true;
    return progress.replica == theirs.replica && progress.eval_steps >= theirs.eval_steps;
  }

  void CheckTransport() {
    if (transport == nullptr) return;
    const TransportHealth health = transport->Poll();
    if (health.error) Raise(Symptom(Cause::kRankLost, "has a transport error: " + *health.error));
    if (health.oldest_unfinished != activity.device_op) ++moves;
    activity.device_op = health.oldest_unfinished;
    const auto index = static_cast<size_t>(activity.device_op.value_or(-1) + 1);
    activity.device_awaited = index < partners.size() ? partners[index] : std::span<const int>();
  }

  void CheckDeadline() {
    if (moves != moves_seen) last_move = Clock::now();
    moves_seen = moves;
    const milliseconds patience = std::max(Timeout() - RollCall() - 8 * poll, Timeout() / 2);
    if (activity.in_call && Clock::now() - last_move > patience) {
      Raise(Symptom(Cause::kTimeout, fmt::format("ran into its timeout of {:g} s",
                                                 static_cast<double>(Timeout().count()) / 1000)));
    }
  }

  void CheckNeighbour() {
    if (departure || !to_neighbour.Broken()) return;
    Raise({.cause = Cause::kRankLost,
           .culprit = neighbour,
           .silent_ranks = 1,
           .text = fmt::format("rank {} is gone: its process was killed, crashed or exited",
                               neighbour)});
  }

  // Decides alone where the courier cannot.
  void CheckCourier() {
    if (NeedsDepartedRank()) Decide(*departure);
    if (!raised || raised->kind == Alarm::Kind::kDeparture) return;
    if (departure) {
      Decide(*raised);
    } else if (Clock::now() - std::max(raised_at, last_store_reply) > RollCall()) {
      Decide(WithoutStore(Cause::kTimeout, "does not answer: it is frozen or out of reach"));
    }
  }

  // The courier's steps take the lock themselves, and never hold it while they use the store.
  Alarm AwaitAlarm(FaultBoard& board) {
    while (true) {
      Lock lock(mutex);
      last_store_reply = Clock::now();
      changed.wait_for(lock, poll, [&] { return raised.has_value(); });
      const std::optional<Alarm> mine = raised;
      lock.unlock();
      if (mine) return board.Raise(*mine);
      if (const std::optional<Alarm> alarm = board.Peek()) return *alarm;
    }
  }

  // No rank closes its connections before all have finished their last call.
  void SeeOff(FaultBoard& board, const Alarm& alarm) {
    Lock lock(mutex);
    departure = alarm;
    end_awaited = true;
    changed.notify_all();
    changed.wait(lock, [&] { return !activity.in_call || verdict; });
    const milliseconds drain = std::min(Timeout(), kMaxDrain);
    const milliseconds patience = RollCall();
    lock.unlock();
    board.Drain(0, drain);
    board.Leave(0, patience);
  }

  void Conclude(FaultBoard& board, Alarm alarm) {
    Lock lock(mutex);
    const milliseconds patience = RollCall();
    // A call that the rank at fault got through may finish here too, so that all stop at one step.
    end_awaited = true;
    changed.wait_for(lock, patience, [&] {
      return alarm.kind == Alarm::Kind::kSymptom || raised || !activity.in_call ||
             progress.rounds >= alarm.progress.rounds;
    });
    doomed = true;
    const RankStatus status = Status();
    // Ranks that are starting up may stall for seconds, and must still find the refusal.
    const bool is_refusal = activity.call.kind == Call::Kind::kStartup && activity.in_call &&
                            alarm.cause == Cause::kRankFailed;
    const milliseconds farewell = is_refusal ? std::min(Timeout(), kMaxDrain) : patience;
    lock.unlock();
    const bool is_symptom = alarm.kind == Alarm::Kind::kSymptom;
    if (is_symptom) alarm = board.Investigate(alarm, status, patience);
    // The trainer may exit as soon as it has the verdict, so the store's host holds that back.
    try {
      if (!is_symptom) board.Drain(alarm.silent_ranks, patience);
      board.Leave(alarm.silent_ranks, farewell);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the verdict says more
    }
    lock.lock();
    Decide(std::move(alarm));
  }
};

Watchdog::Watchdog(const Rendezvous& rendezvous, WatchdogOptions options)
    : state_(std::make_shared<State>(rendezvous, std::move(options))),
      courier_(RunCourier, state_),
      monitor_(&Watchdog::RunMonitor, this) {}

Watchdog::~Watchdog() {
  State& state = *state_;
  Lock lock(state.mutex);
  state.Raise({.kind = Alarm::Kind::kDeparture,
               .cause = Cause::kRankLost,
               .culprit = state.rendezvous.rank,
               .text = fmt::format("rank {} closed its executor after {}, while others went on",
                                   state.rendezvous.rank, DescribeCall(state.activity.call))});
  const milliseconds patience = state.verdict ? state.RollCall() : 5s;
  const Clock::time_point start = Clock::now();
  while (!state.courier_done && Clock::now() - std::max(start, state.last_store_reply) < patience) {
    state.changed.wait_for(lock, state.poll);
  }
  const bool courier_done = state.courier_done;
  state.closing = true;
  state.changed.notify_all();
  lock.unlock();
  monitor_.join();
  state.options.interrupted = nullptr;  // The courier must not be the one to destroy it.
  courier_done ? courier_.join() : courier_.detach();
}

void Watchdog::RunCourier(const std::shared_ptr<State>& state) {
  FaultBoard board(state->rendezvous, [&] {
    std::this_thread::sleep_for(state->poll / 4);
    const Lock lock(state->mutex);
    state->last_store_reply = Clock::now();
  });
  try {
    const Alarm alarm = state->AwaitAlarm(board);
    alarm.kind == Alarm::Kind::kDeparture ? state->SeeOff(board, alarm)
                                          : state->Conclude(board, alarm);
  } catch (const std::exception&) {
    const Lock lock(state->mutex);
    if (!state->departure) {
      state->Decide(state->WithoutStore(Cause::kRankLost,
                                        "is gone: its process was killed, crashed or exited"));
    }
  }
  const Lock lock(state->mutex);
  state->courier_done = true;
  state->changed.notify_all();
}

void Watchdog::RunMonitor() {
  State& state = *state_;
  Lock lock(state.mutex);
  while (
      !state.changed.wait_for(lock, state.poll, [&] { return state.closing || state.verdict; })) {
    if (state.activity.in_call && state.options.interrupted) {
      lock.unlock();
      const bool interrupted = state.options.interrupted();
      lock.lock();
      if (interrupted) {
        state.Raise({.cause = Cause::kInterrupted,
                     .culprit = state.rendezvous.rank,
                     .text = fmt::format("rank {} was interrupted {}", state.rendezvous.rank,
                                         DescribeProgress(state.activity))});
      }
    }
    state.CheckTransport();
    state.CheckNeighbour();
    state.CheckDeadline();
    state.CheckCourier();
  }
  if (!state.verdict) return;
  Transport* transport = state.transport;
  lock.unlock();
  if (transport != nullptr) transport->Abort();
  lock.lock();
  state.activity.device_awaited = {};  // The trainer may now destroy what it points into.
  state.stopped = true;
  state.changed.notify_all();
}

void Watchdog::Watch(Transport& transport) {
  const Lock lock(state_->mutex);
  state_->transport = &transport;
}

void Watchdog::Watch(int rank, Socket to_neighbour, Socket own_end) {
  const Lock lock(state_->mutex);
  state_->neighbour = rank;
  state_->to_neighbour = std::move(to_neighbour);
  own_end_ = std::move(own_end);
}

void Watchdog::BeginCall(const Call& call) {
  {
    const Lock lock(state_->mutex);
    state_->activity = {.call = call, .in_call = true};
    if (state_->NeedsDepartedRank()) state_->Decide(*state_->departure);
  }
  BeginOp(-1);
}

void Watchdog::BeginOp(int index) {
  {
    const Lock lock(state_->mutex);
    state_->activity.op = index;
    ++state_->moves;
    if (!state_->verdict) return;
  }
  ThrowVerdict();
}

void Watchdog::EndCall() {
  const Lock lock(state_->mutex);
  const Call call = state_->activity.call;
  state_->activity = {.call = {call.kind, call.step}};
  state_->partners.clear();
  ++state_->moves;
  Progress& progress = state_->progress;
  if (call.kind == Call::Kind::kEval) {
    ++progress.eval_steps;
  } else if (call.kind != Call::Kind::kTrainer) {
    progress = {progress.rounds + 1, 0, progress.replica};
  }
  if (state_->end_awaited) state_->changed.notify_all();
}

void Watchdog::NoteTransfer(std::span<const int> ranks) {
  const Lock lock(state_->mutex);
  const size_t index = state_->activity.op + 1;
  if (state_->partners.size() <= index) state_->partners.resize(index + 1);
  state_->partners[index] = ranks;
}

void Watchdog::SetAwaited(std::span<const int> ranks) {
  const Lock lock(state_->mutex);
  state_->activity.awaited = ranks;
  ++state_->moves;
}

void Watchdog::Report(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    Report(Reason(known));
  } catch (...) {
    Report("an exception of unknown type");
  }
}

void Watchdog::Report(const std::string& reason) {
  Lock lock(state_->mutex);
  const int rank = state_->rendezvous.rank;
  const std::string place = DescribeProgress(state_->activity);
  lock.unlock();
  RaiseAndWait({.culprit = rank,
                .text = fmt::format("rank {} failed {}: {}", rank, place,
                                    reason.substr(0, kMaxReasonBytes))});
}

void Watchdog::Accuse(int culprit, const std::string& text) {
  RaiseAndWait({.culprit = culprit, .text = text});
  ThrowVerdict();
}

std::function<bool()> Watchdog::StopSignal() const {
  return [state = state_] {
    const Lock lock(state->mutex);
    return state->doomed || state->verdict;
  };
}

void Watchdog::RaiseAndWait(Alarm alarm) {
  Lock lock(state_->mutex);
  state_->Raise(std::move(alarm));
  state_->changed.wait(lock, [&] { return state_->stopped; });
}

void Watchdog::FailOnSymptom(const std::exception& error) {
  RaiseAndWait(state_->Symptom(Cause::kRankLost, "has a transport error: " + Reason(error)));
  ThrowVerdict();
}

void Watchdog::ThrowVerdict() {
  Lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return state_->stopped; });
  throw ToError(*state_->verdict);
}

}  // namespace ppc::runtime
