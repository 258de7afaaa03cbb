#include "dry_run/verdict.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/trace_wording.h"
#include "ppc/verifier/verify_trace.h"

namespace ppc::tools {
namespace {

using Ending = RankLog::Ending;
constexpr size_t kMostShown = 4;

std::string DescribeStatus(int status) {
  const int signal = status < 0 ? -status : status - 128;
  if (signal <= 0 || signal >= SIGRTMIN) return fmt::format("failed with status {}", status);
  return fmt::format("was ended by signal {} ({})", signal, strsignal(signal));
}

// Explains a run that ended badly although the ranks' calls agree.
class Inquest {
 public:
  Inquest(const Pass& pass, const std::optional<Trace>& trace, const Diagnostics& verified)
      : facts_(pass.facts()), seconds_(pass.seconds()), verified_(verified) {
    if (!trace) return;
    for (const TracedRun& run : trace->runs) {
      for (const RankLog& log : run.ranks) {
        if (log.file.empty()) continue;
        logs_[std::filesystem::path(log.file).filename()] = {&run, &log};
      }
    }
  }

  std::optional<Diagnostic> FirstCause() const {
    if (const Raised* raised = FirstRaised()) return Describe(*raised);
    if (!facts_.failed_tasks.empty() && !facts_.failed_tasks[0].joined)
      return Describe(facts_.failed_tasks[0]);
    if (auto death = FindDeath()) return death;
    if (auto crash = Verified(Code::kRunFailed)) return crash;
    if (facts_.stop == Stop::kTimedOut || facts_.stop == Stop::kInterrupted) return DescribeHalt();
    if (facts_.mismatch) return DescribeMismatch();
    if (auto missing = Verified(Code::kWorldSizeMismatch)) return missing;
    if (facts_.stop == Stop::kStuck || facts_.stop == Stop::kFault) return DescribeStandstill();
    if (!facts_.failed_tasks.empty()) return Describe(facts_.failed_tasks[0]);
    return FindBadEnd();
  }

 private:
  const ProcessFacts& Of(ProcessId id) const { return facts_.processes[id]; }

  std::string Name(ProcessId id) const {
    return Of(id).rank ? fmt::format("rank {}", *Of(id).rank) : "the script";
  }

  std::pair<const TracedRun*, const RankLog*> LogOf(ProcessId id) const {
    const auto found = logs_.find(Of(id).log);
    return found == logs_.end() ? std::pair(nullptr, nullptr) : found->second;
  }

  std::optional<Diagnostic> Verified(Code code) const {
    for (const Diagnostic& each : verified_.all()) {
      if (each.code == code && each.severity == Severity::kError) return each;
    }
    return std::nullopt;
  }

  // A helper process may raise, and the job go on without it.
  const Raised* FirstRaised() const {
    const Raised* of_helper = nullptr;
    for (const Raised& each : facts_.raised) {
      if (Of(each.process).rank || Of(each.process).memory) return &each;
      const auto is_it = [&](const ProcessFacts& other) { return other.rank == each.rank; };
      if (each.rank && std::ranges::none_of(facts_.processes, is_it)) return &each;
      if (of_helper == nullptr) of_helper = &each;
    }
    if (FindDeath() && facts_.failed_tasks.empty()) return nullptr;  // A parent raises for it.
    if (!facts_.failed_tasks.empty()) return facts_.failed_tasks[0].joined ? nullptr : of_helper;
    if (Verified(Code::kRunFailed)) return nullptr;
    const bool failed = facts_.status.value_or(0) != 0 || (logs_.empty() && !UsedDevice()) ||
                        (facts_.stop == Stop::kStuck && Verified(Code::kWorldSizeMismatch));
    return failed ? of_helper : nullptr;
  }

  bool UsedDevice() const {
    return std::ranges::any_of(facts_.processes, [](auto& it) { return it.memory.has_value(); });
  }

  Diagnostic Describe(const Raised& raised) const {
    const std::string who = raised.rank ? fmt::format("rank {}", *raised.rank) : "the script";
    const int done = Of(raised.process).steps_done;
    Diagnostic error{.code = raised.doubt.empty() ? Code::kRunFailed : Code::kUndecided,
                     .message = fmt::format("{} raised {}", who, raised.error)};
    if (raised.rank) error.With({{"rank", *raised.rank}});
    error
        .At(LocateStack(raised.frames,
                        done > 0 ? fmt::format("{}, in step {}", who, done + 1) : who))
        .Note(DescribeCallers(raised.rank.value_or(0), raised.frames))
        .Note(raised.doubt);
    if (!raised.help.empty()) return error.Help(raised.help);
    return error.Help("fix this error first; the command's output has its traceback");
  }

  static Diagnostic Describe(const FailedTask& failed) {
    return {.code = Code::kRunFailed,
            .message = fmt::format("task {} of the job {}{}", failed.task.second,
                                   DescribeStatus(failed.status),
                                   failed.joined ? "" : ", and never called init_process_group"),
            .witness = {{"rank", failed.task.second}},
            .help = "the command's own output has the cause"};
  }

  // At the call where it waits, or else at its last.
  void PointAtCall(ProcessId id, std::string_view verb, Diagnostic& error) const {
    const auto [run, log] = LogOf(id);
    if (log == nullptr || log->events.empty()) return;
    const TraceEvent& event = log->events[log->blocked_at.value_or(log->events.size() - 1)];
    const std::string label = Name(id) + InStep(*log, event.steps_done);
    error.At(LocateStack(log->stacks[event.stack], label))
        .Note(fmt::format("{} {} {}", Name(id), verb, DescribeCall(*run, run->calls[event.call])));
  }

  // The first rank to end badly, if it logged no end.
  std::optional<Diagnostic> FindDeath() const {
    for (const ProcessId id : facts_.departed) {
      const RankLog* log = LogOf(id).second;
      if (log != nullptr && log->ending == Ending::kExited) continue;
      if (log != nullptr && log->ending == Ending::kRaised) break;
      const auto failed = std::ranges::find(facts_.failed_tasks, Of(id).task, &FailedTask::task);
      Diagnostic error{.code = Code::kRunFailed, .witness = {{"rank", *Of(id).rank}}};
      error.message =
          fmt::format("{} {}", Name(id),
                      failed == facts_.failed_tasks.end() ? "ended without an exit or an exception"
                                                          : DescribeStatus(failed->status));
      PointAtCall(id, "last made", error);
      return error.Help(
          "see the command's output. If compiled code crashed, it may need a real GPU: turn that "
          "extension off for the dry run");
    }
    return std::nullopt;
  }

  Diagnostic DescribeHalt() const {
    Diagnostic error{.code = Code::kRunFailed};
    error.message = fmt::format(
        "the dry run {} after {:.0f} s{}",
        facts_.stop == Stop::kTimedOut ? "timed out" : "was interrupted", seconds_,
        facts_.steps_done > 0 ? fmt::format(", in step {}", facts_.steps_done + 1) : "");
    for (const ProcessId id : facts_.busy) {
      const RankLog* log = LogOf(id).second;
      if (log == nullptr) continue;
      if (log->last_stack.empty()) {
        PointAtCall(id, "was busy, and had last made", error);
      } else {
        error.At(LocateStack(log->last_stack, fmt::format("where {} was", Name(id))))
            .Note(DescribeCallers(*Of(id).rank, log->last_stack));
      }
      error.With({{"rank", *Of(id).rank}});
      break;
    }
    if (facts_.ranks == 0) {
      error.Note("no process had called init_process_group");
    } else if (facts_.joined < facts_.ranks) {
      error.Note(fmt::format("only {} of {} ranks had joined", facts_.joined, facts_.ranks));
    } else {
      error.Note(fmt::format("the ranks agree in the {} up to there", Count(facts_.calls, "call")));
    }
    return error.Help(
        "give --steps N for a verdict on the first N steps; if the job is only slow, allow it "
        "more time");
  }

  // For one that the logs do not show.
  Diagnostic DescribeMismatch() const {
    const auto& [one, other] = *facts_.mismatch;
    Diagnostic error{
        .code = Code::kCollectiveMismatch,
        .message = fmt::format("rank {} posts {}, but rank {} meets it with {}", one.rank,
                               Quoted(one.signature), other.rank, Quoted(other.signature)),
        .witness = {{"rank", one.rank}, {"other_rank", other.rank}}};
    for (ProcessId id = 0; id < std::ssize(facts_.processes); ++id) {
      if (Of(id).rank == one.rank || Of(id).rank == other.rank) PointAtCall(id, "last made", error);
    }
    return error.Help("give both ranks the same calls, with the same dtype, size and device");
  }

  Diagnostic DescribeStandstill() const {
    std::vector<Waiter> waiters = facts_.waiters;
    std::ranges::stable_partition(waiters, [](const Waiter& it) { return it.key.has_value(); });
    const bool in_store = !waiters.empty() && waiters[0].key;
    Diagnostic error{.code = Code::kDeadlock, .message = "every rank waits, and none can go on"};
    if (in_store) {
      error.message = fmt::format("{} waits for the key {} of a store, which no rank can still set",
                                  Name(waiters[0].process), Quoted(*waiters[0].key));
    }
    if (!waiters.empty()) error.With({{"rank", Of(waiters[0].process).rank.value_or(0)}});
    for (const Waiter& each : std::span(waiters).first(std::min(waiters.size(), kMostShown))) {
      if (!each.key) {
        PointAtCall(each.process, "waits at", error);
        continue;
      }
      error
          .At(LocateStack(each.frames,
                          fmt::format("{} waits for {}", Name(each.process), Quoted(*each.key))))
          .Note(DescribeCallers(Of(each.process).rank.value_or(0), each.frames));
    }
    if (waiters.size() > kMostShown)
      error.Note(fmt::format("... and {} more", waiters.size() - kMostShown));
    return error.Help(in_store ? "set the key on some rank before that rank waits or exits"
                               : "check the order of these calls, on background threads too");
  }

  std::optional<Diagnostic> FindBadEnd() const {
    Diagnostic error{.code = Code::kRunFailed};
    if (facts_.status.value_or(0) != 0) {
      error.message = "the command " + DescribeStatus(*facts_.status);
      return error.Help("the command's own output has the cause");
    }
    if (const auto left = std::ssize(facts_.busy) + std::ssize(facts_.waiters);
        facts_.stop == Stop::kEnded && left > 0) {
      error.message = fmt::format("the command ended with {} still running", Count(left, "rank"));
      return error.Help("make the command wait for what it starts, as with the shell's `wait`");
    }
    if (!logs_.empty() || UsedDevice()) return std::nullopt;
    error.message = "nothing was checked: no process used a GPU or torch.distributed in PyTorch";
    return error.Help(
        "give the command that starts the training. It must run Python 3.11 or later, without -E, "
        "-I or -S");
  }

  const Facts& facts_;
  double seconds_;
  const Diagnostics& verified_;
  std::map<std::string, std::pair<const TracedRun*, const RankLog*>> logs_;  // by file name
};

bool StoppedRanks(const Facts& facts) {
  return facts.stop != Stop::kEnded || !facts.busy.empty() || !facts.waiters.empty();
}

// The steps that all ranks had done when the run was cut short. Some ranks have no optimizer.
int StepsCovered(const Facts& facts, int asked) {
  int covered = asked > 0 ? std::min(asked, facts.steps_done) : facts.steps_done;
  std::vector<ProcessId> running = facts.busy;
  for (const Waiter& each : facts.waiters) running.push_back(each.process);
  for (const ProcessId id : running) {
    if (const int done = facts.processes[id].steps_done; done > 0)
      covered = std::min(covered, done);
  }
  return covered;
}

void NoteWhatWasLeft(const Facts& facts, Findings& findings) {
  if (facts.stop == Stop::kLogsFull) {
    findings.diagnostics
        .Warning(Code::kUndecided,
                 fmt::format("the run was cut short, since ppc verifies at most {} calls and "
                             "waits, and {} of one rank's log",
                             Grouped(limits::kOperations), ByteSize(limits::kLogBytes)))
        .Help("to reach the end of the job, give it fewer samples or epochs");
    return;
  }
  std::set<int> waiting;
  for (const Waiter& each : facts.waiters) {
    const std::optional<int> rank = facts.processes[each.process].rank;
    if (rank && !each.paused) waiting.insert(*rank);
  }
  if (waiting.empty()) return;
  findings.assumed.push_back(
      fmt::format("later steps free {}, which still waited when the run was cut short",
                  DescribeRanks(std::vector(waiting.begin(), waiting.end()))));
}

}  // namespace

bool IsDisagreement(const Diagnostic& diagnostic) {
  constexpr Code kCodes[] = {
      Code::kArityMismatch, Code::kDtypeMismatch,   Code::kShapeMismatch,      Code::kUnmatchedSend,
      Code::kUnmatchedRecv, Code::kCrossedMessages, Code::kCollectiveMismatch, Code::kDeadlock};
  return diagnostic.severity == Severity::kError && std::ranges::count(kCodes, diagnostic.code) > 0;
}

Verdict Judge(const Pass& pass, int steps) {
  const Facts& facts = pass.facts();
  Verdict verdict{.has_logs = pass.logs().Bytes() > 0,
                  .cut_short = facts.stop == Stop::kSteps || facts.stop == Stop::kLogsFull};
  verdict.steps = verdict.cut_short ? StepsCovered(facts, steps) : facts.steps_done;
  Findings& findings = verdict.findings;
  if (facts.refusal) {
    findings.diagnostics.Add(*facts.refusal);
    return verdict;
  }
  std::optional<Trace> trace = pass.logs().Read();
  if (trace) {
    trace->cut_short = StoppedRanks(facts);
    trace->steps_covered = verdict.cut_short ? verdict.steps : 0;
    findings = VerifyTrace(*trace);
  } else {
    findings.proved = {"one process ran, and made no calls of torch.distributed"};
    if (verdict.cut_short) findings.assumed = {DescribeCoverage(verdict.steps)};
  }
  const Diagnostics verified = std::exchange(findings.diagnostics, {});
  const bool conclusive = std::ranges::any_of(verified.all(), IsDisagreement) ||
                          verified.Has(Code::kUndecided) || verified.Has(Code::kInternalError);
  if (conclusive) {
    findings.diagnostics = verified;
  } else if (auto cause = Inquest(pass, trace, verified).FirstCause()) {
    findings.diagnostics.Add(std::move(*cause));
    for (const Diagnostic& each : verified.all()) {
      if (each.severity == Severity::kWarning) findings.diagnostics.Add(each);
    }
  } else {
    findings.diagnostics = verified;
    if (verdict.cut_short) NoteWhatWasLeft(facts, findings);
  }
  if (!findings.diagnostics.ok()) findings.proved.clear();
  return verdict;
}

std::string DescribeOutcome(const Pass& pass, const Verdict& verdict,
                            const std::vector<std::string>& command) {
  const Facts& facts = pass.facts();
  const std::span<const Diagnostic> all = verdict.findings.diagnostics.all();
  const auto error = std::ranges::find(all, Severity::kError, &Diagnostic::severity);
  const Json outcome = {
      {"command", command},
      {"status", facts.status.value_or(0)},
      {"timed_out", facts.stop == Stop::kTimedOut || facts.stop == Stop::kInterrupted},
      {"dry_run",
       {{"cut_short", StoppedRanks(facts)},
        {"steps", verdict.cut_short ? verdict.steps : 0},
        {"failure", error == all.end() ? "" : error->message}}}};
  return Dump(outcome) + "\n";
}

}  // namespace ppc::tools
