#include "cli/tune_command.h"

#include <fmt/format.h>

#include <algorithm>

#include "cli/estimates.h"
#include "cli/shell_word.h"
#include "common/paths.h"
#include "export/layouts_page.h"
#include "ppc/driver/driver.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

constexpr int kLayoutsOnAPage = 24;

Json Describe(const FoundLayout& layout, const Simulation& step, int64_t sequence_length) {
  const v1::Cluster& cluster = layout.model.cluster();
  const v1::Batch& batch = layout.model.batch();
  const v1::Partition& partition = layout.model.partition();
  const double time = Real(step.issued_time);
  Json entry = {{"pipeline", cluster.pipeline()},
                {"tensor", cluster.tensor()},
                {"context", cluster.context()},
                {"expert", layout.expert},
                {"data", cluster.data()},
                {"zero", layout.zero},
                {"sequence_parallel", layout.sequence_parallel},
                {"micro", batch.micro()},
                {"accumulation", batch.accumulation()},
                {"schedule", v1::Schedule::Kind_Name(layout.model.schedule().kind())},
                {"stages_per_rank", partition.stages_per_rank()},
                {"layers_per_stage", std::vector(partition.layers_per_stage().begin(),
                                                 partition.layers_per_stage().end())},
                {"recompute", layout.recompute},
                {"step_time_us", time / 1000},
                {"tokens_per_second",
                 1e9 * static_cast<double>(batch.global()) * Real(sequence_length) / time},
                {"utilisation", layout.ideal_time / time},
                {"peak_bytes", step.PeakBytes()},
                {"time_us", SharesAsJson(step.shares)},
                {"remarks", layout.remarks}};
  if (!layout.call.empty()) entry["call"] = layout.call;
  if (!layout.flags.empty()) entry["flags"] = layout.flags;
  if (!layout.config.empty()) {
    entry["config"] = Json::parse(layout.config);
    entry["import_options"] = layout.import_options;
  }
  return entry;
}

std::string Table(const Tuning& tuning, const Json& layouts) {
  constexpr std::string_view kRow =
      "{:>2}{:>10}{:>8}{:>9}{:>8}{:>6}{:>6}{:>7}  {:<19}{:<10}{:>10}{:>12}{:>13}{:>12}\n";
  std::string text =
      fmt::format(kRow, "", "pipeline", "tensor", "context", "expert", "data", "zero", "micro",
                  "schedule", "recompute", "step time", "tokens/s", "utilisation", "memory");
  std::string shares = "\nwhere the time goes:\n";
  for (size_t i = 0; i < layouts.size(); ++i) {
    const Json& layout = layouts[i];
    const Simulation& step = tuning.simulations[i];
    const auto size = [&](const char* name) { return layout[name].get<int64_t>(); };
    const std::string chunks =
        size("stages_per_rank") > 1 ? fmt::format(" x{}", size("stages_per_rank")) : "";
    text += fmt::format(kRow, i + 1, size("pipeline"), size("tensor"), size("context"),
                        size("expert"), size("data"), size("zero"), size("micro"),
                        layout["schedule"].get<std::string>() + chunks, tuning.layouts[i].recompute,
                        TimeSpan(step.issued_time),
                        Grouped(std::llround(layout["tokens_per_second"].get<double>())),
                        fmt::format("{:.1f}%", 100 * layout["utilisation"].get<double>()),
                        ByteSize(step.PeakBytes()));
    shares += fmt::format("{:>2}  {}\n", i + 1, DescribeShares(step));
  }
  return text + shares;
}

std::string Instructions(const FoundLayout& best) {
  std::string text;
  if (!best.call.empty())
    text = fmt::format("\nTo train with the first (for another framework, give --for):\n{}\n",
                       best.call);
  if (!best.flags.empty())
    text = fmt::format("\nMegatron's flags for the first:\n{}\n", best.flags);
  if (!best.config.empty()) {
    text =
        fmt::format("\nDeepSpeed's config for the first, which `ppc import` reads with {}:\n{}\n",
                    best.import_options, Dump(Json::parse(best.config), 2));
  }
  text += "\n";
  for (const std::string& line : best.remarks) text += fmt::format("  note: {}\n", line);
  return text;
}

void CheckOutputs(const TuneArguments& arguments) {
  const std::string& config = arguments.request.job.hf_config;
  const std::vector<std::string> inputs = {config, config + "/config.json"};
  if (!arguments.output.empty()) {
    EncodingFor(arguments.output);
    RefuseToOverwrite(inputs, arguments.output, "-o");
    RequireWritable(arguments.output);
  }
  if (arguments.page.empty()) return;
  RefuseToOverwrite(inputs, arguments.page, "--html");
  RequireWritable(arguments.page);
  const auto whole = [](const std::string& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  };
  if (!arguments.output.empty() && whole(arguments.page) == whole(arguments.output))
    throw Error(Code::kBadInput, "-o and --html name the same file", "give each its own");
}

}  // namespace

void TuneCommand(TuneArguments arguments, Report& report) {
  TuneRequest& request = arguments.request;
  const ImportRequest& job = request.job;
  report.input = job.hf_config;
  CheckOutputs(arguments);
  request.framework = arguments.framework == "megatron"    ? Framework::kMegatron
                      : arguments.framework == "deepspeed" ? Framework::kDeepSpeed
                                                           : Framework::kPpc;
  const size_t printed = request.count;
  if (!arguments.page.empty()) request.count = std::max(request.count, kLayoutsOnAPage);
  const Tuning tuning = Tune(request);
  report.diagnostics.Append(tuning.diagnostics);
  Json& fields = report.fields;
  fields = {{"layouts", Json::array()},
            {"assumed", tuning.assumed},
            {"not_modelled", tuning.not_modelled}};
  if (tuning.layouts.empty()) return;

  const v1::Model& best = tuning.layouts[0].model;
  const auto limit = static_cast<int64_t>(best.cluster().memory_bytes());
  fields.update({{"name", best.name()},
                 {"parameters", tuning.parameters},
                 {"for", arguments.framework},
                 {"device", best.estimate().device()},
                 {"nodes", job.nodes},
                 {"devices_per_node", job.devices_per_node},
                 {"global_batch", job.global_batch},
                 {"seq_len", job.sequence_length},
                 {"memory_bytes", limit}});
  Json& layouts = fields["layouts"];
  for (size_t i = 0; i < tuning.layouts.size(); ++i)
    layouts.push_back(Describe(tuning.layouts[i], tuning.simulations[i], job.sequence_length));
  if (!arguments.page.empty()) WriteFile(arguments.page, LayoutsPage(fields));
  while (layouts.size() > printed) layouts.erase(layouts.size() - 1);

  report.text = fmt::format(
      "{} with {} on {} x {} {}, for {}; each step has {} x {} tokens\n"
      "Each layout is compiled and verified. Its time and memory are estimated, and the limit is "
      "{}.\n\n{}{}",
      Printable(best.name()), Count(tuning.parameters, "parameter"), job.nodes,
      job.devices_per_node, best.estimate().device(), arguments.framework,
      Grouped(job.global_batch), Grouped(job.sequence_length), ByteSize(limit),
      Table(tuning, layouts), Instructions(tuning.layouts[0]));
  report.text += ListRemarks(tuning.assumed, tuning.not_modelled, "  ");
  if (!arguments.page.empty()) report.text += fmt::format("wrote {}\n", Printable(arguments.page));
  if (arguments.output.empty()) return;
  WriteModelWithRemarks(best, tuning.assumed, tuning.not_modelled, arguments.output);
  fields["model"] = arguments.output;
  report.text += fmt::format("wrote {}\nnext: ppc simulate {}\n", Printable(arguments.output),
                             Printable(ShellWord(arguments.output)));
}

}  // namespace ppc::tools
