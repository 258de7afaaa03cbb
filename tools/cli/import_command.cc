#include "cli/import_command.h"

#include <fmt/format.h>

#include "cli/estimates.h"
#include "cli/shell_word.h"
#include "common/paths.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

std::vector<std::string> InputsOf(const ImportArguments& arguments) {
  const ImportRequest& request = arguments.request;
  std::vector<std::string> files;
  std::error_code absent;
  const bool has_folder = std::filesystem::is_directory(request.hf_config, absent);
  for (const std::string& path :
       {arguments.model, request.hf_config + (has_folder ? "/config.json" : ""), request.deepspeed,
        request.megatron, request.hostfile}) {
    if (std::filesystem::exists(path, absent)) files.push_back(path);
  }
  return files;
}

void ReadArguments(ImportArguments& arguments) {
  ImportRequest& request = arguments.request;
  EncodingFor(arguments.output);  // Refuse a bad name before the work.
  RefuseToOverwrite(InputsOf(arguments), arguments.output, "-o");
  if (!arguments.model.empty()) request.base = ReadModel(arguments.model);
  for (const std::string& variable : arguments.variables) {
    const size_t equals = variable.find('=');
    if (equals == 0 || equals == std::string::npos)
      throw Error(Code::kBadInput, fmt::format("--set is given {}", Quoted(variable)),
                  "write --set NAME=VALUE");
    request.variables[variable.substr(0, equals)] = variable.substr(equals + 1);
  }
}

std::string Summary(const Import& imported) {
  const v1::Model& model = imported.model;
  const v1::Cluster& cluster = model.cluster();
  const v1::Batch& batch = model.batch();
  int64_t layers = 0;
  for (const v1::Layer& layer : model.layers()) layers += std::max(1U, layer.repeat());
  const uint64_t replicas = batch.global() / batch.micro() / batch.accumulation();
  return fmt::format(
      "  {}{}\n  {} x {}: pipeline {} x tensor {} x context {} x data {}\n"
      "  batch {} = micro {} x accumulation {} x data {}\n",
      Count(layers, "layer"),
      imported.parameters == 0 ? "" : " with " + Count(imported.parameters, "parameter"),
      Count(cluster.nodes(), "node"), Count(cluster.devices_per_node(), "device"),
      std::max(1U, cluster.pipeline()), std::max(1U, cluster.tensor()),
      std::max(1U, cluster.context()), replicas, batch.global(), batch.micro(),
      batch.accumulation(), replicas);
}

}  // namespace

void ImportCommand(ImportArguments arguments, Report& report) {
  const std::vector<std::string> inputs = InputsOf(arguments);
  report.input = inputs.empty() ? arguments.output : inputs[0];
  ReadArguments(arguments);
  const Import imported = ImportModel(arguments.request);
  report.diagnostics.Append(imported.diagnostics);
  report.fields.update({{"assumed", imported.assumed}, {"not_modelled", imported.not_modelled}});
  if (!imported.diagnostics.ok()) return;
  WriteModelWithRemarks(imported.model, imported.assumed, imported.not_modelled, arguments.output);
  const v1::Batch& batch = imported.model.batch();
  report.fields["model"] = arguments.output;
  report.fields["batch"] = {
      {"global", batch.global()}, {"micro", batch.micro()}, {"accumulation", batch.accumulation()}};
  if (imported.parameters != 0) report.fields["parameters"] = imported.parameters;
  report.text =
      fmt::format("wrote {}\n{}{}next: ppc simulate {} --compare\n", Printable(arguments.output),
                  Summary(imported), ListRemarks(imported.assumed, imported.not_modelled, "  "),
                  Printable(ShellWord(arguments.output)));
}

}  // namespace ppc::tools
