#include "export/timeline_page.h"

#include <fmt/format.h>

#include <algorithm>

#include "export/page.h"
#include "ppc/schemas/plan.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

constexpr std::string_view kBody =
#include "timeline.html.inc"
    ;
// Each part uses those before it.
constexpr std::string_view kScript =
#include "timeline_view.js.inc"
    "\n"
#include "timeline_rows.js.inc"
    "\n"
#include "timeline_memory.js.inc"
    "\n"
#include "timeline.js.inc"
    ;

// The kinds of box in timeline_rows.js: those of ActionKind, these two, then the chores.
constexpr int kWait = static_cast<int>(ActionKind::kReshard) + 1;
constexpr int kCollective = kWait + 1;
constexpr int kFirstChore = kCollective + 1;

// Boxes that follow one another, as columns.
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
    Add(kind, stage, microbatch, end(),
        end() + (kind <= static_cast<int>(ActionKind::kBackwardWeight) ? 3 : 2));
  }

  int64_t end() const { return ends_.empty() ? 0 : ends_.back(); }

  Json ToJson(const std::vector<Row>& lanes = {}) const {
    Json row = Columns();
    row["lanes"] = Json::array();
    for (const Row& lane : lanes) row["lanes"].push_back(lane.Columns());
    return row;
  }

 private:
  Json Columns() const {
    return {{"kind", kinds_},
            {"stage", stages_},
            {"microbatch", microbatches_},
            {"start", starts_},
            {"end", ends_}};
  }

  std::vector<int> kinds_;
  std::vector<int64_t> stages_;
  std::vector<int64_t> microbatches_;
  std::vector<int64_t> starts_;
  std::vector<int64_t> ends_;
};

Json Heading(const std::string& title, const Findings& findings) {
  Json page = {{"title", title},
               {"layout", Json::array()},
               {"proved", findings.proved},
               {"estimated", findings.estimated},
               {"assumed", findings.assumed},
               {"faults", RenderText(findings.diagnostics)},
               {"cycle", Json::array()},
               {"ranks", Json::array()}};
  for (const Findings::Wait& wait : findings.cycle) {
    page["cycle"].push_back({wait.rank, wait.stuck_at, wait.awaited_rank, wait.awaited});
  }
  return page;
}

// "embedding, 5 x block" for each stage.
std::vector<std::string> DescribeStages(const Plan& plan, const Job& job) {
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

void AddFact(Json& facts, std::string_view name, std::string_view value) {
  facts.push_back(Json::array({name, value}));
}

// Megatron and DeepSpeed shard by themselves, so that only their layers' traffic shows how.
Sizes WithFrameworkSharding(Sizes sizes, const v1::Model& model) {
  for (const v1::Layer& layer : model.layers()) {
    for (const v1::Traffic& call : layer.cost().traffic()) {
      const int64_t members = call.members();
      if (call.group() == v1::Collective::EXPERT && call.kind() == v1::Collective::ALL_TO_ALL) {
        sizes.ep = std::max(sizes.ep, members);
      }
      if (call.group() != v1::Collective::DATA) continue;
      int64_t zero = 0;
      if (call.kind() == v1::Collective::REDUCE_SCATTER) {
        zero = call.when() == v1::Traffic::BACKWARD_WEIGHT ? 2 : 1;
      } else if (call.kind() == v1::Collective::ALL_GATHER) {
        zero = call.when() == v1::Traffic::UPDATE ? 1 : 3;
      }
      if (zero == 0) continue;
      sizes.shard = std::max(sizes.zero == 0 ? 1 : sizes.shard, members > 0 ? members : sizes.dp);
      sizes.zero = std::max(sizes.zero, zero);
    }
  }
  return sizes;
}

void AddLayout(Json& facts, const Plan& plan, const Job& job) {
  const Sizes sizes = WithFrameworkSharding(job.sizes, plan.model);
  AddFact(facts, "layout",
          fmt::format("pipeline {} × tensor {} × context {} × data {}", sizes.pp, sizes.tp,
                      sizes.cp, sizes.dp));
  if (sizes.ep > 1) AddFact(facts, "expert", Grouped(sizes.ep));
  AddFact(facts, "ZeRO",
          sizes.zero > 0 && sizes.shard < sizes.dp
              ? fmt::format("{} over {}", sizes.zero, Count(sizes.shard, "replica"))
              : Grouped(sizes.zero));
  AddFact(facts, "stages", Grouped(std::ssize(plan.stages)));
  AddFact(facts, "microbatches",
          fmt::format("{} of size {}", Grouped(sizes.accumulation), Grouped(sizes.micro)));
  const std::string& device = plan.model.estimate().device().empty()
                                  ? plan.model.capture().device()
                                  : plan.model.estimate().device();
  AddFact(facts, "cluster",
          fmt::format("{} × {}", Count(sizes.nodes, "node"),
                      device.empty() ? Count(sizes.devices_per_node, "device")
                                     : fmt::format("{} {}", sizes.devices_per_node, device)));
}

Json Results(const Simulation& simulation, const Job& job, bool is_estimate) {
  const auto against = [](int64_t peak, int64_t limit) {
    if (limit == 0) return ByteSize(peak);
    return fmt::format("{}{} {}", ByteSize(peak), peak > limit ? ", over the limit of" : " of",
                       ByteSize(limit));
  };
  const std::string lead = is_estimate ? "estimated " : "";
  Json facts = Json::array();
  AddFact(facts, lead + "step time", TimeSpan(simulation.issued_time));
  AddFact(facts, lead + "peak memory", against(simulation.PeakBytes(), job.memory_bytes));
  AddFact(facts, lead + "peak activations",
          against(simulation.PeakActivationBytes(), job.activation_limit_bytes));
  return facts;
}

// The chores of the whole rank follow its passes in its own row. The others run beside the passes,
// each in the first lane that is free.
Json RowOf(const Simulation::Rank& rank) {
  Row row;
  std::vector<int64_t> held;
  std::vector<int64_t> total;
  std::vector<int64_t> waiting;
  for (const Simulation::Event& event : rank.compute) {
    row.Add(static_cast<int>(event.action.kind), event.action.stage, event.action.microbatch,
            event.start, event.end);
    held.push_back(event.held_bytes);
    total.push_back(event.peak_bytes);
    waiting.push_back(event.waiting);
  }
  std::vector<Simulation::Chore> chores = rank.chores;
  std::ranges::stable_sort(chores, {}, &Simulation::Chore::start);
  std::vector<Row> lanes;
  for (const Simulation::Chore& chore : chores) {
    const auto is_free = [&](const Row& each) { return each.end() <= chore.start; };
    const auto lane = std::ranges::find_if(lanes, is_free);
    Row& place = chore.stage < 0 && is_free(row) ? row
                 : lane != lanes.end()           ? *lane
                                                 : lanes.emplace_back();
    place.Add(kFirstChore + static_cast<int>(chore.kind), chore.stage, -1, chore.start, chore.end);
  }
  Json columns = row.ToJson(lanes);
  columns["held"] = held;
  columns["total"] = total;
  columns["waiting"] = waiting;
  return columns;
}

}  // namespace

std::string TimelinePage(const std::string& title, std::string_view schedule, const Plan& plan,
                         const Simulation& simulation, const Findings& findings) {
  Diagnostics none;
  const Job job = *AnalyzeModel(plan.model, {}, none);
  Json page = Heading(plan.model.name().empty() ? title : plan.model.name(), findings);
  page["timed"] = true;
  page["estimate"] = plan.model.has_estimate();
  page["stages"] = DescribeStages(plan, job);
  AddFact(page["layout"], "schedule", schedule);
  AddLayout(page["layout"], plan, job);
  page["results"] = Results(simulation, job, plan.model.has_estimate());
  for (const auto& [name, time] : simulation.shares.Named()) page["shares"][name] = time;
  Json memory = {{"total", {{"limit", job.memory_bytes}}},
                 {"activations", {{"limit", job.activation_limit_bytes}}}};
  for (const Simulation::Rank& rank : simulation.ranks) {
    page["ranks"].push_back(RowOf(rank));
    memory["total"]["peaks"].push_back(rank.peak_bytes);
    memory["activations"]["peaks"].push_back(rank.peak_activation_bytes);
  }
  page["memory"] = memory;
  return AssemblePage(kBody, kScript, page);
}

std::string FaultyPlanPage(const std::string& title, const Plan& plan, const Findings& findings) {
  const Role* named = std::ranges::find(kRoles, findings.cycle_program, RoleName);
  const Role role = named == std::end(kRoles) ? Role::kTrain : *named;
  Json page = Heading(title, findings);
  AddFact(page["layout"], "program", RoleName(role));
  Diagnostics ignored;
  if (const std::optional<Job> job = AnalyzeModel(plan.model, {}, ignored)) {
    AddLayout(page["layout"], plan, *job);
  }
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
