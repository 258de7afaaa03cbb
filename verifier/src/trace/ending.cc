// Finds the rank that a run failed because of, where the ranks' calls agree as far as they go.
#include <fmt/format.h>

#include <algorithm>

#include "ppc/verifier/trace_wording.h"
#include "trace/trace_rules.h"

namespace ppc {
namespace {

using Ending = RankLog::Ending;

// Of the ranks for which `wanted` holds, the one whose log ends first.
template <typename Predicate>
std::optional<int> Earliest(const TracedRun& run, Predicate wanted) {
  std::optional<int> first;
  for (int rank = 0; rank < std::ssize(run.ranks); ++rank) {
    if (wanted(rank) &&
        (!first || run.ranks[rank].last_microseconds < run.ranks[*first].last_microseconds))
      first = rank;
  }
  return first;
}

// The ranks that must make a further call before a post can end.
std::vector<int> AwaitedBy(const TraceProgram& trace, ItemId post) {
  std::vector<int> awaited;
  for (const ItemId other : trace.Meeting(post)) {
    if (trace.IsSupposed(other)) awaited.push_back(trace.program().RankOf(other));
  }
  return awaited;
}

// The post at which a rank needs another to go on, if any. On NCCL a wait holds only the stream, so
// the log goes on past it.
ItemId StuckAt(const TraceProgram& trace, int rank) {
  const RankLog& log = trace.run().ranks[rank];
  for (uint32_t index = 0; index < log.events.size(); ++index) {
    const TraceEvent& event = log.events[index];
    const bool on_nccl = trace.RanOnNccl(trace.run().calls[event.call].group);
    const bool holds = index == log.blocked_at || (on_nccl && log.ending == Ending::kCutShort);
    const ItemId post = trace.ItemOf(rank, index);
    if (holds && !AwaitedBy(trace, post).empty()) return post;
  }
  return kNoItem;
}

// For each rank, a post of another rank that is blocked until this one makes a further call.
std::vector<ItemId> FindWaiters(const TraceProgram& trace) {
  std::vector<ItemId> waiters(trace.run().ranks.size(), kNoItem);
  for (int rank = 0; rank < std::ssize(waiters); ++rank) {
    const ItemId post = StuckAt(trace, rank);
    if (post == kNoItem) continue;
    for (const int other : AwaitedBy(trace, post)) waiters[other] = std::min(waiters[other], post);
  }
  return waiters;
}

Diagnostic DescribeStop(const TraceProgram& trace, int rank, ItemId waiter, bool timed_out) {
  const RankLog& log = trace.run().ranks[rank];
  const bool told_to_stop = timed_out || !log.last_stack.empty();
  Diagnostic error{.code = Code::kRunFailed, .witness = {{"rank", rank}}};
  error.message =
      fmt::format("rank {} {}", rank,
                  told_to_stop ? "was busy or stuck outside torch.distributed when it was stopped"
                               : "never exited: it was killed, or is still running");
  if (!log.last_stack.empty()) {
    error.At(LocateStack(log, log.last_stack, fmt::format("where rank {} was", rank)))
        .Note(DescribeCallers(rank, log.last_stack));
  } else if (!log.events.empty()) {
    error.At(trace.program().Locate(trace.ItemOf(rank, log.events.size() - 1)));
    error.locations.back().label += ", its last call";
  }
  if (waiter != kNoItem) {
    error.At(trace.program().Locate(waiter))
        .Note(fmt::format("rank {} was waiting for it at {}", trace.program().RankOf(waiter),
                          trace.program().Describe(waiter)));
  }
  return error.Help(told_to_stop
                        ? "look at what it does there; if it is only slow, allow it more time"
                        : "look for a signal in the command's output, or for the out-of-memory "
                          "killer in the system log");
}

Diagnostic DescribeWait(const TraceProgram& trace, int rank) {
  const RankLog& log = trace.run().ranks[rank];
  const ItemId post = trace.ItemOf(rank, *log.blocked_at);
  Diagnostic error{.code = Code::kRunFailed, .witness = {{"rank", rank}}};
  error.message =
      fmt::format("rank {} never got past {}", rank, DescribeCall(trace.run(), trace.CallOf(post)));
  trace.PointAt(post, error);
  error.Note(log.wait_error.empty() ? "" : "the wait failed with " + log.wait_error)
      .Help(
          "if the run was stopped while it still made progress, record fewer steps; otherwise "
          "look at the network and the devices");
  const ItemId other = trace.matching().partner[post];
  if (other == kNoItem || trace.IsSupposed(other) || trace.EventOf(other).waited) return error;
  return error.At(trace.program().Locate(other))
      .Note(fmt::format("rank {} never waits for its end, and Gloo loses a message whose Work is "
                        "dropped",
                        trace.program().RankOf(other)))
      .Help("keep what isend or irecv returns, and call wait() on it");
}

}  // namespace

Diagnostic DescribeCrash(const TracedRun& run, int rank) {
  const RankLog& log = run.ranks[rank];
  Diagnostic error{.code = Code::kRunFailed,
                   .message = fmt::format("rank {} raised {}", rank, log.error),
                   .witness = {{"rank", rank}}};
  return error
      .At(LocateStack(log, log.last_stack,
                      fmt::format("rank {}{}", rank, InStep(log, log.steps_done))))
      .Note(DescribeCallers(rank, log.last_stack))
      .Help("fix this error first; the other ranks then hang or lose their connections");
}

std::optional<Diagnostic> FindCrash(const TracedRun& run) {
  const std::optional<int> first =
      Earliest(run, [&](int rank) { return run.ranks[rank].ending == Ending::kRaised; });
  if (!first) return std::nullopt;
  return DescribeCrash(run, *first).Note("up to there, the ranks' calls agree");
}

std::optional<Diagnostic> ExplainEnding(const TraceProgram& trace, bool timed_out) {
  const TracedRun& run = trace.run();
  const std::vector<ItemId> waiters = FindWaiters(trace);
  const auto ended = [&](int rank, Ending ending) {
    return run.ranks[rank].ending == ending && !run.ranks[rank].blocked_at;
  };
  // A launcher tells the others to stop once one rank has died, which leaves them a last stack.
  const auto died = [&](int rank) {
    return !timed_out && ended(rank, Ending::kCutShort) && run.ranks[rank].last_stack.empty() &&
           StuckAt(trace, rank) == kNoItem;
  };
  const auto stopped = [&](int rank) { return ended(rank, Ending::kCutShort); };
  const auto awaited = [&](int rank) {
    return run.ranks[rank].ending == Ending::kCutShort && waiters[rank] != kNoItem &&
           StuckAt(trace, rank) == kNoItem;
  };
  const auto failed_wait = [&](int rank) { return !run.ranks[rank].wait_error.empty(); };

  std::optional<Diagnostic> error;
  if (auto raised = Earliest(run, [&](int rank) { return ended(rank, Ending::kRaised); })) {
    error = DescribeCrash(run, *raised);
  } else {
    std::optional<int> culprit = Earliest(run, died);
    if (!culprit) culprit = Earliest(run, awaited);
    std::optional<int> blocked = Earliest(run, failed_wait);
    if (!blocked) blocked = Earliest(run, [&](int rank) { return run.ranks[rank].blocked_at; });
    if (!culprit && !blocked) culprit = Earliest(run, stopped);
    if (!culprit && !blocked) return std::nullopt;
    error = culprit ? DescribeStop(trace, *culprit, waiters[*culprit], timed_out)
                    : DescribeWait(trace, *blocked);
  }
  return error->Note("up to there, the ranks' calls agree");
}

}  // namespace ppc
