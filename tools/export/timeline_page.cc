#include "export/timeline_page.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "export/page.h"
#include "ppc/schemas/plan.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

constexpr std::string_view kBody =
#include "timeline.html.inc"
    ;
constexpr std::string_view kScript =
#include "timeline.js.inc"
    ;

// The kinds of box in timeline.js: those of ActionKind, then these.
constexpr int kWait = static_cast<int>(ActionKind::kReshard) + 1;
constexpr int kCollective = kWait + 1;

// One rank's boxes, as columns.
class Row {
 public:
  void Add(int kind, int64_t stage, int64_t microbatch, int64_t start, int64_t end) {
    kinds_.push_back(kind);
    stages_.push_back(stage);
    microbatches_.push_back(microbatch);
    starts_.push_back(start);
    ends_.push_back(end);
  }

  // For a list without times: compute is drawn wider than the rest.
  void Append(int kind, int64_t stage, int64_t microbatch) {
    const int64_t start = ends_.empty() ? 0 : ends_.back();
    Add(kind, stage, microbatch, start,
        start + (kind <= static_cast<int>(ActionKind::kBackwardWeight) ? 3 : 2));
  }

  Json ToJson() const {
    return {{"kind", kinds_},
            {"stage", stages_},
            {"microbatch", microbatches_},
            {"start", starts_},
            {"end", ends_}};
  }

 private:
  std::vector<int> kinds_;
  std::vector<int64_t> stages_;
  std::vector<int64_t> microbatches_;
  std::vector<int64_t> starts_;
  std::vector<int64_t> ends_;
};

Json Heading(const std::string& title, const Findings& findings) {
  Json page = {{"title", title},
               {"facts", Json::array()},
               {"faults", RenderText(findings.diagnostics)},
               {"cycle", Json::array()},
               {"ranks", Json::array()}};
  for (const Findings::Wait& wait : findings.cycle) {
    page["cycle"].push_back({wait.rank, wait.stuck_at, wait.awaited_rank, wait.awaited});
  }
  return page;
}

// "embedding, 5 x block" for each stage.
std::vector<std::string> DescribeStages(const Plan& plan) {
  Diagnostics none;
  const Job job = *AnalyzeModel(plan.model, {}, none);
  std::vector<std::string> texts;
  for (const v1::Stage& stage : plan.stages) {
    std::string& text = texts.emplace_back();
    const auto end = static_cast<int>(stage.first_layer() + stage.layer_count());
    for (auto copy = static_cast<int>(stage.first_layer()); copy < end && text.size() < 200;) {
      const LayerSpec& layer = job.LayerOf(copy);
      const int copies = std::min(end, layer.first_copy + layer.repeat) - copy;
      text += fmt::format("{}{}{}", text.empty() ? "" : ", ",
                          copies > 1 ? fmt::format("{} x ", copies) : "", layer.name);
      copy += copies;
    }
  }
  return texts;
}

}  // namespace

std::string TimelinePage(const std::string& title, const Plan& plan, const Simulation& simulation,
                         const Findings& findings) {
  Json page = Heading(plan.model.name().empty() ? title : plan.model.name(), findings);
  page["timed"] = true;
  page["stages"] = DescribeStages(plan);
  page["facts"] = Json::array(
      {Json::array({"step time", TimeSpan(simulation.step_time)}),
       Json::array(
           {"bubble", fmt::format("{:.2f}%", 100 * simulation.Bubble(simulation.step_time))}),
       Json::array({"peak memory", ByteSize(simulation.PeakBytes())}),
       Json::array({"peak activations", ByteSize(simulation.PeakActivationBytes())}),
       Json::array({"stages", fmt::format("{} on {}", static_cast<int>(plan.stages.size()),
                                          Count(std::ssize(simulation.ranks), "rank"))})});
  for (const Simulation::Rank& rank : simulation.ranks) {
    Row row;
    std::vector<int64_t> held;
    for (const auto& [action, start, end, held_bytes, peak_bytes, waiting] : rank.compute) {
      row.Add(static_cast<int>(action.kind), action.stage, action.microbatch, start, end);
      held.push_back(held_bytes);
    }
    page["ranks"].emplace_back(row.ToJson())["held"] = held;
  }
  return AssemblePage(kBody, kScript, page);
}

std::string FaultyPlanPage(const std::string& title, const Plan& plan, const Findings& findings) {
  const Role* named = std::ranges::find(kRoles, findings.cycle_program, RoleName);
  const Role role = named == std::end(kRoles) ? Role::kTrain : *named;
  Json page = Heading(title, findings);
  page["facts"].push_back(Json::array({"program", RoleName(role)}));
  for (const RankProgram& list : plan.program(role)) {
    Row row;
    Json names = Json::object();
    for (int index = 0; index < std::ssize(list.ops); ++index) {
      const Op& op = list.ops[index];
      const std::optional<Action> action = ActionOf(op, plan);
      const int kind = action                 ? static_cast<int>(action->kind)
                       : op.kind == Op::kWait ? kWait
                                              : kCollective;
      row.Append(kind, action ? action->stage : op.stage, op.microbatch);
      if (kind == kCollective) names[std::to_string(index)] = Describe(op, plan);
    }
    page["ranks"].emplace_back(row.ToJson())["names"] = names;
  }
  return AssemblePage(kBody, kScript, page);
}

std::string SchedulePage(const std::string& title, const ScheduleTable& table,
                         const Findings& findings) {
  Json page = Heading(title, findings);
  for (const std::vector<Action>& list : table.rows) {
    Row row;
    for (const Action& action : list) {
      row.Append(static_cast<int>(action.kind), action.stage, action.microbatch);
    }
    page["ranks"].push_back(row.ToJson());
  }
  return AssemblePage(kBody, kScript, page);
}

}  // namespace ppc::tools
