#include "ppc/verifier/verify_schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/deadlock_rules.h"
#include "ppc/schemas/text.h"
#include "schedule/action_index.h"
#include "schedule/action_lowering.h"

namespace ppc {
namespace {

// A stage is on the rank that has most of its actions, so one mistyped cell is one fault.
std::optional<StageLayout> InferLayout(const ScheduleTable& table, Diagnostics& out) {
  StageLayout layout{std::vector(table.stages, -1), std::vector(table.stages, true),
                     table.microbatches};
  std::vector<int64_t> most(table.stages);
  for (int rank = 0; rank < std::ssize(table.rows); ++rank) {
    std::map<int, int64_t> counts;
    for (const Action& action : table.rows[rank]) ++counts[action.stage];
    for (const auto& [stage, count] : counts) {
      if (count > most[stage]) std::tie(most[stage], layout.rank[stage]) = std::pair(count, rank);
    }
  }
  const auto missing = std::ranges::find(layout.rank, -1);
  if (missing == layout.rank.end()) return layout;
  const int last_rank = layout.rank.back();
  const std::vector<Action>& row = table.rows[last_rank];
  out.Error(Code::kBadPartition,
            fmt::format("no rank has stage {}, but rank {} has stage {}",
                        missing - layout.rank.begin(), last_rank, table.stages - 1))
      .At(table.Locate(last_rank,
                       std::ranges::find(row, table.stages - 1, &Action::stage) - row.begin()))
      .With({{"stage", missing - layout.rank.begin()}})
      .Help("number the stages from 0 without gaps, and give each rank one row");
  return std::nullopt;
}

void CheckRankCount(const ScheduleTable& table, const VerifyOptions& options, Diagnostics& out) {
  const int64_t ranks = std::ssize(table.rows);
  // The rest of a larger world may be data or tensor replicas.
  if (!options.world_size || *options.world_size % ranks == 0) return;
  out.Error(Code::kWorldSizeMismatch,
            fmt::format("the schedule has {}, which does not divide a world of {}",
                        Count(ranks, "rank"), *options.world_size))
      .At({table.file})
      .With({{"world", *options.world_size}, {"planned_world", ranks}})
      .Help(fmt::format("start a multiple of {} ranks, or write the schedule for another number",
                        ranks));
}

// Without FSDP these cells do nothing, so a fault among them is only a warning.
void WarnIfSharded(const ScheduleTable& table, Diagnostics& out) {
  enum class State { kUnmanaged, kGathered, kSharded };
  std::vector<State> states(table.stages, State::kUnmanaged);
  for (int rank = 0; rank < std::ssize(table.rows); ++rank) {
    const std::vector<Action>& row = table.rows[rank];
    for (const Action& action : row) {
      if (action.kind >= ActionKind::kUnshard) states[action.stage] = State::kSharded;
    }
    for (const Action& action : row) {
      if (action.kind == ActionKind::kUnshard) states[action.stage] = State::kGathered;
      if (action.kind == ActionKind::kReshard) states[action.stage] = State::kSharded;
      if (!action.is_compute() || states[action.stage] != State::kSharded) continue;
      out.Warning(Code::kBadDataflow,
                  fmt::format("under FSDP, {} would find its parameters sharded", Describe(action)))
          .At(table.Locate(rank, &action - row.data()))
          .Help(fmt::format("put {}UNSHARD before it", action.stage));
      return;
    }
  }
}

class ScheduleCheck {
 public:
  ScheduleCheck(const ScheduleTable& table, StageLayout layout, Findings& findings)
      : table_(table),
        layout_(std::move(layout)),
        findings_(findings),
        actions_(
            layout_, [&table](int rank, int32_t index) { return table.Locate(rank, index); },
            findings.diagnostics),
        lowering_(actions_, static_cast<int>(table.rows.size()), program_) {
    program_.describe = [&table](int rank, const Item& item) {
      return Describe(table.rows[rank][item.source]);
    };
    program_.locate = [&table](int rank, const Item& item) {
      return table.Locate(rank, item.source);
    };
  }

  // PyTorch waits for a receive at the compute that reads it, and for sends when the step ends.
  void CheckAsItStands(Semantics semantics, bool cross_check) {
    for (int rank = 0; rank < std::ssize(table_.rows); ++rank) {
      std::vector<int32_t> sends;
      for (int32_t index = 0; index < std::ssize(table_.rows[rank]); ++index) {
        const Action& action = table_.rows[rank][index];
        if (!actions_.Record(rank, index, action)) continue;
        Lower(action, index);
        if (action.is_send()) sends.push_back(index);
      }
      for (const int32_t index : sends) lowering_.WaitForSend(table_.rows[rank][index], index);
      program_.EndRank();
    }
    CheckDataflow(actions_, {.torch_runtime = true}, {table_.file}, findings_.diagnostics);
    CheckCommunication(program_, Match(program_, Pairing::kNamedInOrder), semantics, cross_check,
                       findings_);
  }

  // With the kindest transport there can be: every tensor is there as soon as it is computed.
  void CheckComputeOnly(Runtime runtime, bool cross_check) {
    for (int rank = 0; rank < std::ssize(table_.rows); ++rank) {
      std::vector<int32_t> unsent;
      for (int32_t index = 0; index < std::ssize(table_.rows[rank]); ++index) {
        const Action& action = table_.rows[rank][index];
        if (!action.is_message() && actions_.Record(rank, index, action) && action.is_compute()) {
          if (const auto recv = ReceiveFeeding(action, layout_)) Lower(*recv, index);
          Lower(action, index);
          unsent.push_back(index);
        }
        // PyTorch sends a fused pair's results only after both of its halves.
        if (runtime == Runtime::kTorch && FusedWithNext(rank, index)) {
          CheckPair(rank, index);
          continue;
        }
        for (const int32_t done : std::exchange(unsent, {})) {
          LowerSendAfter(table_.rows[rank][done], done);
        }
      }
      program_.EndRank();
    }
    CheckDataflow(actions_,
                  {.messages = false,
                   .reduction_required = false,
                   .torch_runtime = runtime == Runtime::kTorch},
                  {table_.file}, findings_.diagnostics);
    if (!findings_.diagnostics.ok()) return;
    CheckDeadlock(program_, Match(program_, Pairing::kByName),
                  {.semantics = Semantics::kPosted, .buffered_sends = true}, cross_check,
                  findings_);
  }

 private:
  void Lower(const Action& action, int32_t index) {
    lowering_.Add(action, action.is_message() ? layout_.rank[action.other_stage()] : 0, index);
  }

  void LowerSendAfter(const Action& compute, int32_t index) {
    const Action send{compute.kind == ActionKind::kForward ? ActionKind::kSendActivation
                                                           : ActionKind::kSendGradient,
                      compute.stage, compute.microbatch};
    if (compute.kind != ActionKind::kBackwardWeight && layout_.Needs(send)) Lower(send, index);
  }

  bool FusedWithNext(int rank, size_t index) const {
    if (table_.cells.empty() || index + 1 == table_.cells[rank].size()) return false;
    return table_.cells[rank][index].number == table_.cells[rank][index + 1].number;
  }

  // PyTorch places a pair only once the inputs of both halves are there.
  void CheckPair(int rank, size_t index) {
    const Action& first = table_.rows[rank][index];
    const Action& second = table_.rows[rank][index + 1];
    const auto step = [&](const Action& action) {
      return action.kind == ActionKind::kForward ? action.stage
                                                 : 2 * table_.stages - 1 - action.stage;
    };
    if (first.microbatch != second.microbatch || step(second) != step(first) + 1 ||
        first.kind == ActionKind::kBackwardWeight || second.kind == ActionKind::kBackwardWeight) {
      return;
    }
    findings_.diagnostics
        .Error(Code::kBadDataflow, fmt::format("rank {} fuses {} with {}, which needs its result",
                                               rank, Describe(first), Describe(second)))
        .At(table_.Locate(rank, index))
        .Help("write the two as separate cells");
  }

  const ScheduleTable& table_;
  StageLayout layout_;
  Findings& findings_;
  ActionIndex actions_;
  Program program_;
  ActionLowering lowering_;
};

// Runs `check`, and states `claims` if it finds no fault.
template <typename Check>
Findings Conclude(const ScheduleTable& table, const VerifyOptions& options,
                  std::vector<std::string> claims, Check check) {
  Findings findings;
  CheckRankCount(table, options, findings.diagnostics);
  if (auto layout = InferLayout(table, findings.diagnostics)) {
    ScheduleCheck schedule(table, std::move(*layout), findings);
    check(schedule);
  }
  claims.insert(claims.begin(),
                fmt::format("{} on {} compute each of {} once, from inputs that are there",
                            Count(table.stages, "stage"), Count(std::ssize(table.rows), "rank"),
                            Count(table.microbatches, "microbatch", "microbatches")));
  findings.proved.insert(findings.proved.begin(), claims.begin(), claims.end());
  if (!findings.diagnostics.ok()) findings.proved.clear();
  findings.assumed.emplace_back(
      "shapes, dtypes and memory were not checked, since a CSV carries no types");
  return findings;
}

}  // namespace

Findings VerifyComputeOrder(const ScheduleTable& table, Runtime runtime,
                            const VerifyOptions& options) {
  return Conclude(table, options, {"the compute order has no cycle"}, [&](ScheduleCheck& check) {
    check.CheckComputeOnly(runtime, options.cross_check);
  });
}

Findings VerifySchedule(const ScheduleTable& table, const VerifyOptions& options) {
  const Semantics semantics = options.semantics.value_or(Semantics::kStreams);
  Findings findings = Conclude(
      table, options,
      {"every send meets its own receive, and each stage reduces its gradients once, at the end",
       fmt::format("no timing can deadlock, under the {} semantics", SemanticsName(semantics))},
      [&](ScheduleCheck& check) { check.CheckAsItStands(semantics, options.cross_check); });
  if (findings.diagnostics.ok()) WarnIfSharded(table, findings.diagnostics);
  return findings;
}

}  // namespace ppc
