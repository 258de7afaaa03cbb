// Collectives pair up by order alone, so a rank that is a call ahead mixes up tensors of one type
// without any error. Only the source lines tell. Ranks may well meet from different lines, such as
// the two branches of `if rank == 0`; it is suspect if each of them also runs the other's line.
//
// It stays a suspicion: a rank that has run out of data and joins in with zeros leaves such a log.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/verifier/trace_wording.h"
#include "trace/trace_rules.h"

namespace ppc {
namespace {

// The lines of a call stack, innermost first, by numbers that all ranks share.
using Lines = std::vector<int>;

// What calls must have in common to be taken for each other. With the root in it, ranks that take
// turns to broadcast from one line and to receive at another never run both.
struct Role {
  int rank;
  int group;
  std::string_view op;
  int root;
  auto operator<=>(const Role&) const = default;
};

// PyTorch's Join answers the collectives of other ranks from its own lines, on purpose.
bool StandsIn(const CallStack& stack) {
  return std::ranges::any_of(stack, [](const StackFrame& frame) {
    return frame.file.ends_with("/torch/distributed/algorithms/join.py");
  });
}

class LineRules {
 public:
  explicit LineRules(const TraceProgram& trace) : trace_(trace), program_(trace.program()) {
    NumberLines();
    for (const std::vector<ItemId>& call : trace.matching().collectives) {
      for (const ItemId id : call) {
        if (Counts(id)) runs_[RoleOf(id)].insert(LinesOf(id));
      }
    }
  }

  // One slip shifts many calls, so it warns only where the ranks fall out of step.
  int64_t Warn(Diagnostics& out) const {
    int64_t crossed = 0;
    std::set<int> out_of_step;  // groups
    std::set<std::set<Lines>> reported;
    for (const std::vector<ItemId>& call : trace_.matching().collectives) {
      const auto first = std::ranges::find_if(call, [&](ItemId id) { return Counts(id); });
      if (first == call.end()) continue;
      const int group = trace_.CallOf(*first).group;
      const std::optional<std::pair<ItemId, ItemId>> pair = FindCrossed(call);
      if (!pair) {
        out_of_step.erase(group);
        continue;
      }
      ++crossed;
      const auto [one, other] = *pair;
      if (out_of_step.insert(group).second && reported.size() < Diagnostics::kMaxPerCode &&
          reported.insert({LinesOf(one), LinesOf(other)}).second) {
        out.Add(Describe(one, other));
      }
    }
    return crossed;
  }

 private:
  // Nodes may keep the code in different folders, so a file goes by its name.
  void NumberLines() {
    std::map<std::string, int> numbers;
    for (const RankLog& log : trace_.run().ranks) {
      std::vector<Lines>& stacks = lines_.emplace_back();
      for (const CallStack& stack : log.stacks) {
        Lines& lines = stacks.emplace_back();
        if (StandsIn(stack)) continue;
        for (const StackFrame& frame : stack) {
          const std::string key = fmt::format("{} {} {}", frame.line, frame.function,
                                              frame.file.substr(frame.file.rfind('/') + 1));
          lines.push_back(numbers.try_emplace(key, numbers.size()).first->second);
        }
      }
    }
  }

  const Lines& LinesOf(ItemId id) const {
    return lines_[program_.RankOf(id)][trace_.EventOf(id).stack];
  }

  Role RoleOf(ItemId id) const {
    const TracedCall& call = trace_.CallOf(id);
    return {program_.RankOf(id), call.group, call.op, call.root};
  }

  // A barrier has nothing to mix up.
  bool Counts(ItemId id) const {
    if (trace_.IsSupposed(id) || LinesOf(id).empty()) return false;
    return !trace_.CallOf(id).in.empty() || !trace_.CallOf(id).out.empty();
  }

  // A helper's line is the same for all its callers, so stacks count up to where they differ.
  static size_t SharedDepth(const Lines& x, const Lines& y) {
    return std::ranges::mismatch(x, y).in1 - x.begin();
  }

  // Whether the rank of `id` also makes such a call from the line at which `other` departs from it.
  bool AlsoRuns(ItemId id, const Lines& other) const {
    const size_t depth = SharedDepth(LinesOf(id), other);
    if (depth == other.size()) return false;
    const Lines wanted(other.begin(), other.begin() + static_cast<ptrdiff_t>(depth) + 1);
    const std::set<Lines>& runs = runs_.at(RoleOf(id));
    const auto found = runs.lower_bound(wanted);
    return found != runs.end() && SharedDepth(*found, wanted) == wanted.size();
  }

  std::optional<std::pair<ItemId, ItemId>> FindCrossed(const std::vector<ItemId>& call) const {
    std::map<Lines, std::vector<ItemId>> by_lines;
    for (const ItemId id : call) {
      if (Counts(id)) by_lines[LinesOf(id)].push_back(id);
    }
    const auto that_runs = [&](const std::vector<ItemId>& posts, const Lines& lines) {
      const auto post = std::ranges::find_if(posts, [&](ItemId id) { return AlsoRuns(id, lines); });
      return post == posts.end() ? kNoItem : *post;
    };
    for (auto x = by_lines.begin(); x != by_lines.end(); ++x) {
      for (auto y = std::next(x); y != by_lines.end(); ++y) {
        const ItemId one = that_runs(x->second, y->first);
        const ItemId other = one == kNoItem ? kNoItem : that_runs(y->second, x->first);
        if (other != kNoItem) return std::pair(std::min(one, other), std::max(one, other));
      }
    }
    return std::nullopt;
  }

  Diagnostic Describe(ItemId one, ItemId other) const {
    const auto depth = static_cast<ptrdiff_t>(SharedDepth(LinesOf(one), LinesOf(other)));
    const auto place = [&](ItemId id) {
      const RankLog& log = trace_.run().ranks[program_.RankOf(id)];
      const CallStack& stack = log.stacks[trace_.EventOf(id).stack];
      return BriefLocation({stack[depth]});
    };
    Diagnostic warning =
        MakeFault(trace_, Code::kCollectiveMismatch,
                  fmt::format("rank {} enters {} from {}, but rank {} meets it from {}",
                              program_.RankOf(one), DescribeCall(trace_.run(), trace_.CallOf(one)),
                              place(one), program_.RankOf(other), place(other)),
                  {one, other})
            .diagnostic;
    warning.severity = Severity::kWarning;
    warning.witness.emplace_back("other_rank", program_.RankOf(other));
    return warning
        .Note(
            "each of the two ranks runs both lines, so they seem to be out of step; the types "
            "agree, and the tensors are mixed up without any error")
        .Help(
            "look for a condition or a number of steps that differs by rank; if the lines are "
            "meant to meet, choose the tensor first and make the call from one line");
  }

  const TraceProgram& trace_;
  const Program& program_;
  std::vector<std::vector<Lines>> lines_;  // by rank and stack; empty where it says nothing
  std::map<Role, std::set<Lines>> runs_;
};

}  // namespace

int64_t WarnOfCrossedLines(const TraceProgram& trace, Diagnostics& out) {
  return LineRules(trace).Warn(out);
}

}  // namespace ppc
