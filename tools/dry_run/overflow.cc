#include "dry_run/overflow.h"

#include <fmt/format.h>

#include <algorithm>

#include "dry_run/summary.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

constexpr size_t kMostPhases = 8;

std::optional<int> OverflowingRank(const Facts& facts) {
  std::optional<int> highest;
  for (const FiniteTest& test : facts.finite_tests)
    highest = std::max(highest, facts.processes[test.process].rank);
  return highest;
}

std::string DescribeTests(const std::set<Place>& places) {
  std::vector<std::string> words;
  words.reserve(places.size());
  for (const Place& place : places) words.push_back(DescribePlace(place));
  return fmt::format("the test{} at {}", places.size() == 1 ? "" : "s", JoinWords(words, "and"));
}

// Why the second pass did not cover all that the first did, if so.
std::string DescribeShortfall(const Facts& second, const Verdict& verdict) {
  if (second.stop == Stop::kTimedOut) return "it took far longer than the first";
  const std::span<const Diagnostic> all = verdict.findings.diagnostics.all();
  const auto error = std::ranges::find(all, Severity::kError, &Diagnostic::severity);
  return error == all.end() ? "" : error->message;
}

}  // namespace

std::optional<Pass::Request> PlanOverflow(const Pass& first, Pass::Request request) {
  const Facts& facts = first.facts();
  const std::optional<int> rank = OverflowingRank(facts);
  if (!rank || facts.ranks < 2) return std::nullopt;
  Json phases = Json::array();
  for (const FiniteTest& test : facts.finite_tests) {
    const Json phase = {{"step", test.steps_done}, {"backward", test.backward}};
    if (facts.processes[test.process].rank == rank && phases.size() < kMostPhases &&
        std::find(phases.begin(), phases.end(), phase) == phases.end())
      phases.push_back(phase);
  }
  Json forwards = Json::object();
  int step_forwards = 1;
  for (const ProcessFacts& each : facts.processes) {
    if (each.rank == rank) step_forwards = each.step_forwards;
    if (facts.stop == Stop::kSteps && each.rank && each.forwards)
      forwards[std::to_string(*each.rank)] = *each.forwards;
  }
  request.settings["overflow"] = {{"rank", *rank},
                                  {"phases", phases},
                                  {"forwards", forwards},
                                  {"step_forwards", step_forwards}};
  for (const Waiter& each : facts.waiters) {
    const ProcessFacts& process = facts.processes[each.process];
    if (each.paused && process.rank && process.forwards > 0)
      request.rules.first_paused.insert(*process.rank);
  }
  request.rules.second_pass = true;
  request.rules.first_went_past_steps = facts.went_past_steps;
  request.most_seconds = 3 * first.seconds() + 30;
  return request;
}

bool AddOverflow(const Pass& first, const Pass& second, const Verdict& of_second,
                 Findings& findings) {
  const int rank = *OverflowingRank(first.facts());
  const std::set<Place>& seen = second.facts().overflows_seen;
  for (Diagnostic fault : of_second.findings.diagnostics.all()) {
    if (!IsDisagreement(fault)) continue;
    fault.Note(fmt::format("this happens when the values of rank {} overflow{}", rank,
                           seen.empty() ? "" : ", and it sees that in " + DescribeTests(seen)));
    for (const auto& [file, line] : seen)
      fault.At({file, line, 1, fmt::format("rank {} sees its overflow here", rank)});
    findings.diagnostics.Add(std::move(fault))
        .Help("all-reduce the result of the test, so that every rank takes the same branch");
  }
  if (!findings.diagnostics.ok()) return true;

  if (!seen.empty()) {
    findings.proved.push_back(fmt::format(
        "the ranks' calls also agree when the values of rank {} overflow, as seen by {}", rank,
        DescribeTests(seen)));
  }
  std::set<Place> unseen;
  for (const FiniteTest& test : first.facts().finite_tests) {
    if (!seen.contains(test.place)) unseen.insert(test.place);
  }
  if (!unseen.empty()) {
    findings.assumed.push_back(
        fmt::format("all ranks take one branch after {}, which saw no overflow in the second pass",
                    DescribeTests(unseen)));
  }
  if (const std::string why = DescribeShortfall(second.facts(), of_second); !why.empty()) {
    findings.assumed.push_back("no fault follows where the second pass, with an overflow, ended: " +
                               why);
  }
  return false;
}

}  // namespace ppc::tools
