// One fault makes many errors: later messages shift, a rank crashes, and its peers lose their
// connections. So faults are taken in the order in which they happened, each one taints all that
// comes after it by program order and by messages, and what is tainted is not reported.
#include "ppc/verifier/verify_trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/deadlock_rules.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/trace_wording.h"
#include "trace/trace_rules.h"

namespace ppc {
namespace {

class Taint {
 public:
  explicit Taint(const TraceProgram& trace)
      : trace_(trace), program_(trace.program()), from_(program_.rank_ends) {}

  bool Has(ItemId id) const { return id >= from_[program_.RankOf(id)]; }
  bool HasRank(int rank) const { return from_[rank] < program_.end(rank); }

  void Spread(std::vector<ItemId> pending) {
    while (!pending.empty()) {
      const ItemId first = pending.back();
      pending.pop_back();
      for (ItemId& from = from_[program_.RankOf(first)]; from > first;) {
        for (const ItemId other : trace_.Meeting(--from)) {
          if (!Has(other)) pending.push_back(other);
        }
      }
    }
  }

  // The matching without what is tainted, which then blocks nothing.
  Matching Untainted() const {
    Matching matching = trace_.matching();
    for (ItemId& partner : matching.partner) {
      if (partner != kNoItem && Has(partner)) partner = kNoItem;
    }
    std::erase_if(matching.collectives, [&](const auto& call) { return Has(call[0]); });
    return matching;
  }

 private:
  const TraceProgram& trace_;
  const Program& program_;
  std::vector<ItemId> from_;  // by rank: its first tainted item
};

std::vector<TraceFault> FindFaults(const TraceProgram& trace) {
  std::vector<TraceFault> faults;
  FindMessageFaults(trace, faults);
  FindCollectiveFaults(trace, faults);
  const auto time = [&](const TraceFault& fault) {
    int64_t latest = 0;
    for (const ItemId id : fault.items) latest = std::max(latest, trace.EventOf(id).microseconds);
    return latest;
  };
  std::ranges::stable_sort(faults, {}, time);
  return faults;
}

bool CrashedByItself(const RankLog& log) {
  return log.ending == RankLog::Ending::kRaised && !log.blocked_at;
}

// Connects the fault to the error that the user saw.
void NoteCrash(const TraceProgram& trace, TraceFault& fault) {
  for (const ItemId id : fault.items) {
    const int rank = trace.program().RankOf(id);
    const RankLog& log = trace.run().ranks[rank];
    if (!CrashedByItself(log)) continue;
    fault.diagnostic.Note(fmt::format("later, rank {} raised {}", rank, log.error));
    return;
  }
}

// Replicas that meet one fault at the same lines are reported once.
void ReportFirstCauses(const TraceProgram& trace, Taint& taint, Diagnostics& out) {
  std::vector<Diagnostic> causes;
  std::map<std::string, std::pair<size_t, std::vector<int>>> repeats;
  for (TraceFault& fault : FindFaults(trace)) {
    if (std::ranges::any_of(fault.items, [&](ItemId id) { return taint.Has(id); })) continue;
    taint.Spread(fault.items);
    std::string key(CodeName(fault.diagnostic.code));
    for (const Location& where : fault.diagnostic.locations)
      key += fmt::format(" {}:{}", where.file, where.line);
    const auto [entry, is_new] = repeats.try_emplace(key, causes.size(), std::vector<int>());
    if (!is_new) {
      entry->second.second.push_back(trace.program().RankOf(fault.items[0]));
      continue;
    }
    NoteCrash(trace, fault);
    causes.push_back(std::move(fault.diagnostic));
  }
  for (const auto& [key, repeat] : repeats) {
    if (!repeat.second.empty())
      causes[repeat.first].Note("these lines also fail on " + DescribeRanks(repeat.second));
  }
  for (Diagnostic& cause : causes) out.Add(std::move(cause));
}

// Returns whether every rank has a log.
bool CheckRanksPresent(const Trace& trace, const TracedRun& run, Diagnostics& out) {
  std::vector<int> missing;
  bool got_past_start = false;
  for (int rank = 0; rank < std::ssize(run.ranks); ++rank) {
    const RankLog& log = run.ranks[rank];
    if (log.ending == RankLog::Ending::kMissing) {
      missing.push_back(rank);
    } else {
      got_past_start |= log.blocked_at != 0U;
    }
  }
  if (missing.empty()) return true;
  if (got_past_start && !trace.dry) {
    out.Error(Code::kBadInput, fmt::format("the trace has no log of {}, in a world of {}",
                                           DescribeRanks(missing), run.ranks.size()))
        .At({trace.folder})
        .Help(
            "record on every node, and copy each node's trace into this folder; if a rank died "
            "before init_process_group, the command's output says why");
  } else {
    out.Error(Code::kWorldSizeMismatch,
              fmt::format("init_process_group waits for {} ranks, but {} never came",
                          run.ranks.size(), DescribeRanks(missing)))
        .At({trace.folder})
        .With({{"world", std::ssize(run.ranks)}, {"rank", missing[0]}})
        .Help("start as many ranks as the world size says, and look for one that died earlier");
  }
  return false;
}

void CheckWorld(const Trace& trace, const TracedRun& run, const VerifyOptions& options,
                Diagnostics& out) {
  if (options.world_size && *options.world_size != std::ssize(run.ranks)) {
    out.Error(Code::kWorldSizeMismatch,
              fmt::format("the trace is of {}, and says nothing of a job with {}",
                          Count(std::ssize(run.ranks), "rank"), *options.world_size))
        .At({trace.folder})
        .With({{"world", *options.world_size}, {"planned_world", std::ssize(run.ranks)}})
        .Help("record at that size, or leave out --world-size");
  }
}

// Returns whether the recorder saw everything. If not, a missing call proves no fault.
bool CheckGaps(const TracedRun& run, Diagnostics& out) {
  const auto log = std::ranges::find_if(run.ranks, [](auto& each) { return !each.gaps.empty(); });
  if (log == run.ranks.end()) return true;
  constexpr size_t kMostShown = 8;
  Diagnostic& error =
      out.Error(Code::kUndecided, fmt::format("the log of rank {} has a gap: {}",
                                              log - run.ranks.begin(), log->gaps[0]))
          .At({log->file})
          .Help("use PyTorch 2.13, and please report this with your version of PyTorch");
  std::set<std::string> shown = {log->gaps[0]};
  for (const std::string& gap : log->gaps) {
    if (shown.size() < kMostShown && shown.insert(gap).second) error.Note("another gap: " + gap);
  }
  return false;
}

// A refused post is ignored too, but waits for no event. Event 0 is init_process_group.
bool IsBackgroundWait(const TraceEvent& event) {
  return event.kind == TraceEvent::Kind::kIgnored && event.post != 0;
}

int64_t CountBackgroundWaits(const TracedRun& run) {
  int64_t waits = 0;
  for (const RankLog& log : run.ranks) waits += std::ranges::count_if(log.events, IsBackgroundWait);
  return waits;
}

// A log does not say which calls a background wait held up. So a cycle through one is no proof,
// but it is the likely cause of a run that failed.
void NoteBackgroundWaits(TracedRun run, Diagnostic& ending) {
  ending.Note(fmt::format("the search for a deadlock left out {} on background threads",
                          Count(CountBackgroundWaits(run), "wait")));
  for (RankLog& log : run.ranks) {
    for (TraceEvent& event : log.events) {
      if (IsBackgroundWait(event)) event.kind = TraceEvent::Kind::kWait;
    }
  }
  const TraceProgram lowered(run, Semantics::kPosted);
  const Program& program = lowered.program();
  const std::vector<Hop> hops = FindDeadlock(program, lowered.matching(), {Semantics::kPosted});
  if (hops.empty()) return;
  ending
      .Note(
          fmt::format("with them there is a cycle, in which rank {} is stuck at {}, until rank {} "
                      "reaches {}",
                      program.RankOf(hops[0].stuck), program.Describe(hops[0].stuck),
                      program.RankOf(hops[0].awaited), program.Describe(hops[0].awaited)))
      .Help("this is probably a deadlock: check the order of the calls on those threads");
}

void WarnIfNotStrict(const TraceProgram& trace, Diagnostics& out) {
  // The Gloo groups of a job on NCCL use no stream. Unmatched, their posts block nothing.
  const auto on_gloo = [&](ItemId id) {
    return trace.IsSupposed(id) || !trace.FollowsNccl(trace.CallOf(id).group);
  };
  Matching matching = trace.matching();
  for (ItemId& partner : matching.partner) {
    if (partner != kNoItem && on_gloo(partner)) partner = kNoItem;
  }
  std::erase_if(matching.collectives, [&](const auto& call) { return on_gloo(call[0]); });
  Findings strict;
  CheckDeadlock(trace.program(), matching, {Semantics::kStrict, Mapping::kEager}, false, strict);
  for (Diagnostic warning : strict.diagnostics.all()) {
    warning.severity = Severity::kWarning;
    warning.message =
        "if streams or the messages of a batch hold each other up, " + warning.message;
    out.Add(std::move(warning));
  }
}

void Summarize(const TracedRun& run, Semantics semantics, int64_t crossed, Findings& findings) {
  int64_t messages = 0;
  int64_t collectives = 0;
  int64_t unwaited = 0;
  for (const RankLog& log : run.ranks) {
    for (const TraceEvent& event : log.events) {
      const TracedCall& call = run.calls[event.call];
      if (event.kind != TraceEvent::Kind::kPost || call.makes_group()) continue;
      messages += call.is_send() ? 1 : 0;
      const bool leads = &log == &run.ranks[run.groups[call.group].ranks[0]];
      collectives += leads && !call.is_send() && !call.is_recv() ? 1 : 0;
      unwaited +=
          event.waited || (event.batch != TraceEvent::kNone && log.events[event.batch].waited) ? 0
                                                                                               : 1;
    }
  }
  const std::string prefix = run.name.empty() ? "" : run.name + ": ";
  findings.proved.insert(
      findings.proved.begin(),
      {fmt::format("{}{} agree on the order, dtype and size of {} and {}", prefix,
                   Count(std::ssize(run.ranks), "rank"), Count(messages, "message"),
                   Count(collectives, "collective")),
       fmt::format("{}no timing of these calls can deadlock, under the {} semantics", prefix,
                   SemanticsName(semantics))});
  if (const int64_t waits = CountBackgroundWaits(run); waits > 0) {
    findings.assumed.push_back(
        fmt::format("{}no deadlock passes through the {} on background "
                    "threads, which the search leaves out",
                    prefix, Count(waits, "wait")));
  }
  if (crossed > 0) {
    findings.assumed.push_back(fmt::format(
        "{}the different lines that meet in {} are meant to, as when one pads with zeros", prefix,
        Count(crossed, "collective")));
  }
  if (unwaited == 0) return;
  findings.assumed.push_back(fmt::format("{}nothing blocks on the {} for which no wait was seen",
                                         prefix, Count(unwaited, "call")));
}

// Returns whether the run ended well, or was cut short while all was well.
bool CheckEnding(const Trace& trace, const TraceProgram& lowered, Diagnostics& out) {
  const TracedRun& run = lowered.run();
  if (trace.dry && !trace.failure.empty()) return false;  // VerifyTrace reports it.
  std::optional<Diagnostic> ending =
      trace.cut_short ? FindCrash(run) : ExplainEnding(lowered, trace.timed_out);
  if (trace.dry && !FindCrash(run) && !CheckRanksPresent(trace, run, out)) return false;
  if (!ending) return true;
  if (CountBackgroundWaits(run) > 0) NoteBackgroundWaits(run, *ending);
  out.Add(std::move(*ending));
  return false;
}

void CheckCycles(const TraceProgram& trace, const Matching& matching, WaitRules rules,
                 bool cross_check, Findings& findings) {
  Findings found;
  for (const Mapping mapping : trace.Mappings()) {
    rules.mapping = mapping;
    if (!CheckDeadlock(trace.program(), matching, rules, cross_check, found)) break;
  }
  const Diagnostics faults = std::exchange(found.diagnostics, {});
  for (Diagnostic fault : faults.all()) {
    if (fault.code == Code::kDeadlock && !found.cycle.empty()) {
      const RankLog& log = trace.run().ranks[found.cycle[0].rank];
      const size_t stuck = found.cycle[0].stuck_at;
      if (stuck < log.events.size() && log.counts_steps)
        fault.witness.emplace_back("step", log.events[stuck].steps_done + 1);
    }
    found.diagnostics.Add(std::move(fault));
  }
  findings.Append(std::move(found));
}

Findings VerifyRun(const Trace& trace, const TracedRun& run, const VerifyOptions& options) {
  Findings findings;
  Diagnostics& out = findings.diagnostics;
  CheckWorld(trace, run, options, out);
  if (!CheckGaps(run, out)) return findings;
  // A dry run may stop at a fault before its slowest rank has joined.
  if (!trace.dry && !CheckRanksPresent(trace, run, out)) return findings;
  const Semantics semantics = options.semantics.value_or(Semantics::kStreams);
  const TraceProgram lowered(run, semantics, trace.dry);
  const int64_t errors = out.error_count();
  Taint taint(lowered);
  ReportFirstCauses(lowered, taint, out);
  CheckCycles(lowered, taint.Untainted(), {semantics}, options.cross_check, findings);
  int64_t crossed = 0;
  if (out.error_count() == errors) {
    crossed = WarnOfCrossedLines(lowered, out);
    if (CheckEnding(trace, lowered, out) && semantics == Semantics::kStreams)
      WarnIfNotStrict(lowered, out);
  } else {
    for (int rank = 0; rank < std::ssize(run.ranks); ++rank) {
      if (!CrashedByItself(run.ranks[rank]) || taint.HasRank(rank)) continue;
      out.Add(DescribeCrash(run, rank));
      break;
    }
  }
  Summarize(run, semantics, crossed, findings);
  return findings;
}

}  // namespace

Findings VerifyTrace(const Trace& trace, const VerifyOptions& options) {
  Findings findings;
  for (const TracedRun& run : trace.runs) {
    Findings of_run = VerifyRun(trace, run, options);
    const bool failed = !of_run.diagnostics.ok();
    findings.Append(std::move(of_run));
    if (failed) break;  // A launcher's restarts repeat the fault.
  }
  if (findings.diagnostics.ok() && !trace.failure.empty()) {
    findings.diagnostics.Error(Code::kRunFailed, "the dry run failed: " + trace.failure)
        .At({trace.folder})
        .Note("the ranks' calls agree as far as they were recorded")
        .Help("the report of `ppc dry-run` has the place and the remedy");
  }
  if (findings.diagnostics.ok() && (trace.timed_out || trace.exit_status.value_or(0) != 0)) {
    findings.diagnostics
        .Error(Code::kRunFailed,
               trace.timed_out
                   ? "the command timed out after all its ranks had exited"
                   : fmt::format("the command failed with status {}", *trace.exit_status))
        .At({trace.folder})
        .Note("the ranks' calls agree as far as they were recorded")
        .Help("the command's own output has the cause");
  }
  if (!findings.diagnostics.ok()) findings.proved.clear();
  findings.assumed.insert(
      findings.assumed.begin(),
      {"this covers only the run that was recorded: other data, sizes or steps "
       "may make other calls",
       "ranks communicate and wait for each other only through "
       "torch.distributed's process groups",
       "each tensor meets the one that it is meant for: no contents are "
       "recorded, so tensors of equal type (dtype and size) can be swapped unseen"});
  if (trace.cut_short)
    findings.assumed.insert(findings.assumed.begin(), DescribeCoverage(trace.steps_covered));
  if (options.semantics.value_or(Semantics::kStreams) == Semantics::kStreams) {
    findings.assumed.push_back(fmt::format(
        "a rank's streams really run concurrently, and so do the messages of a batch, which CUDA "
        "and NCCL do not ensure{}",
        trace.dry ? "" : "; --semantics strict does not rely on it"));
  }
  return findings;
}

}  // namespace ppc
