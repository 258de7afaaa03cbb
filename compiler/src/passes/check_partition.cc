// Reconciles what the partition, the schedule and the cluster each say about the stages.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "passes/draft.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "schedules/schedules.h"

namespace ppc {
namespace {

class PartitionCheck {
 public:
  explicit PartitionCheck(Draft& draft)
      : draft_(draft),
        job_(*draft.job),
        given_(draft.input.model.partition()),
        request_(draft.request),
        ranks_(job_.sizes.pp) {}

  bool Run() {
    if (given_.stages_per_rank() != 0) stages_ = given_.stages_per_rank() * ranks_;
    if (given_.placement() != v1::Partition::PLACEMENT_UNSET) {
      request_.placement =
          given_.placement() == v1::Partition::V ? Placement::kVee : Placement::kLooped;
    }
    if (!ReadLayerCounts() ||
        !(draft_.options.schedule ? FitTable(*draft_.options.schedule) : FitSchedule())) {
      return false;
    }
    const int64_t stages = stages_.value_or(ranks_);
    if (stages > limits::kStages || stages * job_.sizes.accumulation > limits::kStageMicrobatches) {
      return Fail(
          fmt::format(
              "{} and {} are past the limit of {} stages, or of {} stages times microbatches",
              Count(stages, "stage"), Count(job_.sizes.accumulation, "microbatch", "microbatches"),
              Grouped(limits::kStages), Grouped(limits::kStageMicrobatches)),
          "use fewer stages, or fewer and larger microbatches", Code::kBadInput);
    }
    if (stages > job_.copy_count()) {
      return Fail(
          fmt::format("{} cannot fill {} ({} x {} on each)", Count(job_.copy_count(), "layer"),
                      Count(stages, "stage"), Count(ranks_, "rank"), stages / ranks_),
          "declare smaller layers, or use fewer pipeline ranks or a schedule with fewer stages on "
          "each");
    }
    if (stages_) request_.chunks = static_cast<int>(stages / ranks_);
    return true;
  }

 private:
  bool Fail(std::string message, std::string help, Code code = Code::kBadPartition) {
    const char* field = draft_.input.model.has_partition() ? "partition" : "cluster";
    draft_.result.diagnostics.Error(code, std::move(message))
        .At(draft_.input.source.Find(field, field))
        .Help(std::move(help));
    return false;
  }

  bool ReadLayerCounts() {
    const auto& counts = given_.layers_per_stage();
    if (counts.empty()) return true;
    const int64_t covered = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    if (covered != job_.copy_count()) {
      return Fail(fmt::format("layers_per_stage covers {}, but the model has {}, counting repeats",
                              Count(covered, "layer"), job_.copy_count()),
                  fmt::format("{} {}, or leave layers_per_stage unset for the best split",
                              covered < job_.copy_count() ? "add" : "remove",
                              Count(std::abs(covered - job_.copy_count()), "layer")));
    }
    if (const auto empty = std::ranges::find(counts, 0U); empty != counts.end()) {
      return Fail(fmt::format("layers_per_stage gives stage {} no layers", empty - counts.begin()),
                  "give every stage at least one");
    }
    if (stages_ ? *stages_ != counts.size()
                : !draft_.options.schedule && counts.size() % ranks_ != 0) {
      return Fail(fmt::format("layers_per_stage lists {}, but {} {}", Count(counts.size(), "stage"),
                              Count(ranks_, "pipeline rank"),
                              stages_ ? fmt::format("with {} each make {}",
                                                    given_.stages_per_rank(), *stages_)
                                      : "cannot share them equally"),
                  "give one number for each stage, or change cluster.pipeline");
    }
    stages_ = counts.size();
    request_.layer_counts.assign(counts.begin(), counts.end());
    return true;
  }

  bool FitSchedule() {
    const std::string name(v1::Schedule::Kind_Name(draft_.input.model.schedule().kind()));
    const NamedSchedule* named = FindSchedule(name);
    if (named != nullptr && request_.placement && *request_.placement != named->placement) {
      return Fail(fmt::format("{} needs the {} placement", name,
                              named->placement == Placement::kVee ? "V" : "LOOPED"),
                  "leave partition.placement unset, or choose " + Alternatives());
    }
    if (named != nullptr && !stages_) stages_ = named->chunks * ranks_;
    if (named != nullptr &&
        !named->Takes(static_cast<int>(std::min(*stages_ / ranks_, limits::kStages)),
                      named->placement)) {
      return Fail(fmt::format("{} needs {} on each rank, but the partition has {}", name,
                              Count(named->chunks, "stage"), *stages_ / ranks_),
                  fmt::format("give {} in all, or choose {}",
                              Count(named->chunks * ranks_, "stage"), Alternatives()));
    }
    if (named != nullptr) request_.placement = named->placement;
    if (request_.placement != Placement::kVee) return true;
    if (!stages_) stages_ = 2 * ranks_;
    return *stages_ == 2 * ranks_ ||
           Fail(fmt::format("a V placement has 2 stages on each rank, but the partition has {}",
                            *stages_ / ranks_),
                "set stages_per_rank to 2, or the placement to LOOPED");
  }

  // The schedules that take the partition as it is given.
  std::string Alternatives() const {
    std::vector<std::string> names;
    for (const NamedSchedule& each : NamedSchedules()) {
      const int chunks =
          stages_ ? static_cast<int>(std::min(*stages_ / ranks_, limits::kStages)) : each.chunks;
      if (each.Takes(chunks, request_.placement.value_or(each.placement))) {
        names.emplace_back(each.name);
      }
    }
    names.emplace_back("AUTO");
    return JoinWords(names, "or");
  }

  bool FitTable(const ScheduleTable& table) {
    const auto differs = [&](Code code, std::string_view noun, std::string_view plural,
                             int64_t in_table, int64_t in_model, std::string_view field) {
      if (in_table == in_model) return false;
      draft_.result.diagnostics
          .Error(code, fmt::format("the schedule has {}, but the model has {}",
                                   Count(in_table, noun, plural), in_model))
          .At({table.file})
          .At(draft_.input.source.Find(field, std::string(field)))
          .Help(fmt::format("change the model's `{}`, or the schedule", field));
      return true;
    };
    const bool ranks = differs(Code::kWorldSizeMismatch, "pipeline rank", "",
                               std::ssize(table.rows), ranks_, "cluster");
    const bool microbatches = differs(Code::kBatchMismatch, "microbatch", "microbatches",
                                      table.microbatches, job_.sizes.accumulation, "batch");
    if (differs(Code::kBadPartition, "stage", "", table.stages, stages_.value_or(table.stages),
                "partition") ||
        ranks || microbatches) {
      return false;
    }
    stages_ = table.stages;
    for (int rank = 0; request_.placement && rank < ranks_; ++rank) {
      for (const Action& action : table.rows[rank]) {
        if (RankOf(action.stage, static_cast<int>(ranks_), *request_.placement) == rank) continue;
        return Fail(fmt::format("the schedule has stage {} on rank {}, against partition.placement",
                                action.stage, rank),
                    "leave partition.placement unset");
      }
    }
    return true;
  }

  Draft& draft_;
  const Job& job_;
  const v1::Partition& given_;
  LayoutRequest& request_;
  int64_t ranks_;
  std::optional<int64_t> stages_;
};

}  // namespace

bool CheckPartition(Draft& draft) {
  return PartitionCheck(draft).Run() && draft.result.diagnostics.ok();
}

}  // namespace ppc
