#include "core/deadlock_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "ppc/schemas/text.h"
#include "ppc/verifier/explanations.h"

namespace ppc {
namespace {

bool Passes(const Program& program, const Matching& matching, const WaitRules& rules) {
  return FindDeadlock(program, matching, rules).empty();
}

bool PassesStreams(const Program& program, const Matching& matching, bool buffered_sends) {
  return Passes(program, matching, {Semantics::kStreams, Mapping::kEager, buffered_sends}) &&
         Passes(program, matching, {Semantics::kStreams, Mapping::kLazy, buffered_sends});
}

bool PassesThroughBatches(const std::vector<Hop>& hops) {
  return std::ranges::any_of(hops, [](const Hop& hop) { return !hop.through.empty(); });
}

// Says where a program that deadlocks under `rules` would run, which is why tests have missed it.
void ExplainBackends(const Program& program, const Matching& matching, const WaitRules& rules,
                     const std::vector<Hop>& hops, Diagnostic& diagnostic) {
  if (!Passes(program, matching, {.semantics = Semantics::kPosted, .buffered_sends = true})) {
    diagnostic.Note("this hangs on every backend, however much is buffered");
    return;
  }
  if (rules.semantics == Semantics::kStrict && PassesStreams(program, matching, false)) {
    diagnostic.Note(fmt::format(
        "{} on NCCL only if {}",
        program.only_nccl ? "this works" : "it passes --semantics streams: it works on Gloo, and",
        PassesThroughBatches(hops) ? "the messages of a batch really advance independently"
                                   : "its streams really run concurrently"));
    return;
  }
  const bool works_on_gloo = Passes(program, matching, {Semantics::kPosted});
  diagnostic.Note(program.only_nccl ? "this can hang on NCCL, which runs a stream's calls in order"
                  : works_on_gloo   ? "this works on Gloo, but can hang on NCCL"
                                    : "this hangs on Gloo, and can hang on NCCL");
  if (PassesStreams(program, matching, true)) {
    diagnostic.Note("on NCCL it works only while the messages are small enough to be buffered");
  }
  if (rules.semantics == Semantics::kStreams && rules.mapping == Mapping::kEager &&
      Passes(program, matching, {Semantics::kStreams, Mapping::kLazy})) {
    diagnostic.Note(
        "the cycle needs ProcessGroupNCCL's eager initialisation (`device_id=`), where all peers "
        "share a stream");
  }
}

// Two posts that meet. If `joined`, the awaited one has started, and its batch is stuck next.
struct Link {
  ItemId stuck;
  ItemId awaited;
  bool joined;
};

std::vector<Link> LinksOf(const std::vector<Hop>& hops) {
  std::vector<Link> links;
  for (const Hop& hop : hops) {
    ItemId stuck = hop.stuck;
    for (const Hop::Batch& batch : hop.through)
      links.push_back({std::exchange(stuck, batch.held), batch.met, true});
    links.push_back({stuck, hop.awaited, false});
  }
  return links;
}

Diagnostic DescribeCycle(const Program& program, const std::vector<Hop>& hops) {
  constexpr size_t kMostShown = 16;
  const std::vector<Link> links = LinksOf(hops);
  std::set<int> ranks;
  for (const Link& link : links) ranks.insert(program.RankOf(link.stuck));
  Diagnostic diagnostic{.code = Code::kDeadlock};
  diagnostic.message = ranks.size() == 1
                           ? fmt::format("rank {} waits for itself", *ranks.begin())
                           : fmt::format("{} ranks wait for each other in a cycle", ranks.size());
  if (!program.name.empty()) diagnostic.message += fmt::format(", in the {} program", program.name);
  for (const Link& link : std::span(links).first(std::min(links.size(), kMostShown))) {
    diagnostic.At(program.Locate(link.stuck))
        .Note(fmt::format("rank {} is stuck at {}, until rank {} {} {}", program.RankOf(link.stuck),
                          program.Describe(link.stuck), program.RankOf(link.awaited),
                          link.joined ? "ends the batch that has" : "reaches",
                          program.Describe(link.awaited)));
  }
  if (links.size() > kMostShown) {
    diagnostic.Note(fmt::format("... and {} more", links.size() - kMostShown));
  }
  return diagnostic.With({{"rank", *ranks.begin()}, {"ranks_in_cycle", std::ssize(ranks)}})
      .Help(PassesThroughBatches(hops)
                ? "split these batches, so that none has both a message and one that must come "
                  "after it"
                : "on one of these ranks, move the operation that is waited for ahead of the one "
                  "where it is stuck");
}

void CrossCheck(const Program& program, const Matching& matching, const WaitRules& rules,
                bool deadlocks, Findings& findings) {
  const std::optional<bool> second_opinion = DeadlocksByZ3(program, matching, rules);
  const std::string subject =
      program.name.empty() ? "the schedule" : fmt::format("the {} program", program.name);
  if (second_opinion && *second_opinion != deadlocks) {
    findings.diagnostics
        .Error(Code::kInternalError,
               fmt::format("the wait graph and Z3 disagree on whether {} deadlocks", subject))
        .Help("this is a bug in ppc: trust neither verdict, and report it with this file");
    return;
  }
  const std::string remark =
      second_opinion ? fmt::format("Z3 reached the same verdict on deadlock for {}", subject)
                     : fmt::format("{} was not cross-checked: Z3 takes up to {} operations",
                                   subject, Grouped(kMostItemsForZ3));
  std::vector<std::string>& list = second_opinion ? findings.proved : findings.assumed;
  if (std::ranges::count(list, remark) == 0) list.push_back(remark);
}

void WarnIfOnlyGloo(const Program& program, const Matching& matching, Findings& findings) {
  for (const Mapping mapping : {Mapping::kLazy, Mapping::kEager}) {
    const WaitRules rules{Semantics::kStreams, mapping};
    if (const std::vector<Hop> hops = FindDeadlock(program, matching, rules); !hops.empty()) {
      Diagnostic warning = DescribeCycle(program, hops);
      warning.severity = Severity::kWarning;
      warning.message = "on NCCL, " + warning.message;
      ExplainBackends(program, matching, rules, hops, warning);
      findings.diagnostics.Add(std::move(warning));
      return;
    }
  }
}

}  // namespace

std::string_view SemanticsName(Semantics semantics) {
  constexpr std::string_view kNames[] = {"strict", "streams", "posted"};
  return kNames[static_cast<int>(semantics)];
}

bool CheckDeadlock(const Program& program, const Matching& matching, const WaitRules& rules,
                   bool cross_check, Findings& findings) {
  const std::vector<Hop> hops = FindDeadlock(program, matching, rules);
  if (cross_check) CrossCheck(program, matching, rules, !hops.empty(), findings);
  if (hops.empty()) return true;
  Diagnostic error = DescribeCycle(program, hops);
  ExplainBackends(program, matching, rules, hops, error);
  findings.diagnostics.Add(std::move(error));
  if (!findings.cycle.empty()) return false;
  findings.cycle_program = program.name;
  for (const Link& link : LinksOf(hops)) {
    findings.cycle.push_back({program.RankOf(link.stuck), program.items[link.stuck].source,
                              program.RankOf(link.awaited), program.items[link.awaited].source});
  }
  return false;
}

// These have no batches, so the lazy mapping orders fewer posts, and passes if the eager one does.
void CheckCommunication(const Program& program, const Matching& matching, Semantics semantics,
                        bool cross_check, Findings& findings) {
  ReportMatchFaults(program, matching, findings.diagnostics);
  if (CheckDeadlock(program, matching, {semantics, Mapping::kEager}, cross_check, findings) &&
      matching.faults.empty() && semantics == Semantics::kPosted) {
    WarnIfOnlyGloo(program, matching, findings);
  }
}

constexpr Explanation about::kDeadlock = {
    "Ranks wait for each other in a cycle",
    "Each rank of the cycle is stuck until the next one reaches an operation that lies behind the "
    "place where that one is stuck. The report walks the cycle, and says whether it shows on "
    "Gloo, on NCCL, or only with large messages. In the bad schedule, rank 0 wants the gradient "
    "of microbatch 0 before it sends microbatch 1, which rank 1 wants first.",
    R"(0F0,0B0,0F1,0B1
1F0,1F1,1B0,1B1)",
    R"(0F0,0F1,0B0,0B1
1F0,1F1,1B0,1B1)"};

}  // namespace ppc
