#include <CLI/CLI.hpp>
#include <cmath>
#include <concepts>
#include <map>

#include "cli/commands.h"
#include "cli/dry_run_command.h"
#include "cli/heap.h"
#include "cli/import_command.h"
#include "cli/record_command.h"
#include "cli/tune_command.h"
#include "common/integer_options.h"
#include "common/usage_error.h"

namespace ppc::tools {
namespace {

using Command = std::function<void(Report&)>;

// Gives a subcommand its --format option and what it does once parsed.
class Subcommands {
 public:
  explicit Subcommands(CLI::App& app) : app_(app) {}

  CLI::App& Add(const std::string& name, const std::string& purpose, Command command) {
    CLI::App& subcommand = *app_.add_subcommand(name, purpose);
    subcommand.add_option("--format", format_, "How to report")
        ->check(CLI::IsMember({"text", "json", "sarif", "github"}));
    commands_[&subcommand] = std::move(command);
    return subcommand;
  }

  // For a command whose standard output is another program's.
  CLI::App& AddWithoutFormat(const std::string& name, const std::string& purpose, Command command) {
    CLI::App& subcommand = Add(name, purpose, std::move(command));
    subcommand.remove_option(subcommand.get_option("--format"));
    return subcommand;
  }

  const Command& Chosen() const { return commands_.at(app_.get_subcommands().at(0)); }

 private:
  CLI::App& app_;
  std::string format_;  // RequestedFormat has read it already.
  std::map<const CLI::App*, Command> commands_;
};

void AddSolverLimit(CLI::App& command, VerifyOptions& options) {
  command
      .add_option("--solver-limit", options.solver_limit,
                  "Work for a solver query, in Z3's resource units; it scales the run's budget too")
      ->check(WholeNumber(UINT32_MAX))
      ->capture_default_str();
}

void AddEffort(CLI::App& command, CompileOptions& options) {
  command.add_option("--effort", options.effort, "For AUTO: search this many times as long")
      ->check(WholeNumber(10'000));
}

void AddCompile(Subcommands& subcommands) {
  const auto arguments = std::make_shared<CompileArguments>();
  CLI::App& command = subcommands.Add("compile", "Turn a model into a plan, and verify it",
                                      [=](Report& report) { CompileCommand(*arguments, report); });
  command.add_option("model", arguments->model, "The model: binary, text or JSON protobuf")
      ->required();
  command.add_option("-o,--output", arguments->output, "The plan to write: .pb, .txtpb or .json")
      ->capture_default_str();
  command.add_flag("--no-verify", arguments->no_verify, "Write the plan without proving it");
  command.add_option("--schedule", arguments->schedule,
                     "Use the compute order of this CSV instead of the model's schedule");
  AddEffort(command, arguments->compile);
  command.add_flag("--exact", arguments->compile.exact,
                   "For AUTO on a small problem: have Z3 find the optimum");
  AddSolverLimit(command, arguments->verify);
}

void AddVerify(Subcommands& subcommands) {
  const auto arguments = std::make_shared<VerifyArguments>();
  CLI::App& command =
      subcommands.Add("verify", "Prove that the ranks of a plan, a schedule or a trace agree",
                      [=](Report& report) { VerifyCommand(*arguments, report); });
  command
      .add_option("files", arguments->files, "Plans, schedules in PyTorch's CSV form, or traces")
      ->required();
  command
      .add_option_function<int64_t>(
          "--world-size", [=](int64_t world) { arguments->options.world_size = world; },
          "The number of ranks that will be started")
      ->check(WholeNumber());
  command
      .add_option_function<std::string>(
          "--semantics",
          [=](const std::string& name) {
            for (const Semantics each :
                 {Semantics::kStrict, Semantics::kStreams, Semantics::kPosted}) {
              if (SemanticsName(each) == name) arguments->options.semantics = each;
            }
          },
          "When communication blocks. Default: strict for a plan, otherwise streams")
      ->check(CLI::IsMember({"strict", "streams", "posted"}));
  command.add_flag("--cross-check", arguments->options.cross_check,
                   "Decide deadlock again with Z3, for small inputs");
  AddSolverLimit(command, arguments->options);
}

void AddSimulate(Subcommands& subcommands) {
  const auto arguments = std::make_shared<SimulateArguments>();
  CLI::App& command =
      subcommands.Add("simulate", "Predict the step time, bubble, memory and traffic",
                      [=](Report& report) { SimulateCommand(*arguments, report); });
  command.add_option("file", arguments->file, "A plan, or a model")->required();
  command.add_flag("--compare", arguments->compare, "List every schedule for this model");
  AddEffort(command, arguments->compile);
}

void AddExport(Subcommands& subcommands) {
  const auto arguments = std::make_shared<ExportArguments>();
  CLI::App& command =
      subcommands.Add("export", "Write a timeline page, a Perfetto trace or a PyTorch schedule",
                      [=](Report& report) { ExportCommand(*arguments, report); });
  command.add_option("file", arguments->file, "A plan or a model; for html, also a schedule CSV")
      ->required();
  command.add_option("--to", arguments->to, "What to write")
      ->required()
      ->check(CLI::IsMember({"html", "perfetto", "torch-csv"}));
  command.add_option("-o,--output", arguments->output, "The file to write")->required();
}

// CLI::Range alone lets "nan" through.
CLI::Validator PositiveFigure() {
  const auto is_number = [](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? text + " is not a number"
                                                          : std::string();
  };
  return (CLI::Range(1e-6, 1e6) & CLI::Validator(is_number, "")).description("");
}

void AddSize(CLI::App& command, const char* names, std::integral auto& value, const char* purpose,
             int64_t most = INT32_MAX) {
  command.add_option(names, value, purpose)->check(WholeNumber(most));
}

// The options that `import` and `tune` share.
void AddJob(CLI::App& command, ImportRequest& request) {
  command.add_option("--hf-config", request.hf_config, "A Hugging Face config.json");
  AddSize(command, "--nodes", request.nodes, "Nodes in the cluster");
  AddSize(command, "--devices-per-node,--devices", request.devices_per_node,
          "Devices on each node");
  command.add_option("--device", request.device,
                     "One of " + CLI::detail::join(DeviceNames(), ", "));
  const auto figure = [&](const char* name, double& value, const char* purpose) {
    command.add_option(name, value, purpose)->check(PositiveFigure());
  };
  figure("--memory-gib", request.memory_gib, "The memory that tensors may take on a device");
  figure("--tflops", request.tflops, "The speed that a device sustains in matrix products");
  figure("--internode-gbps", request.internode_gbps, "A node's network, in gigabits a second");
  AddSize(command, "--global-batch", request.global_batch, "Samples in a step");
  AddSize(command, "--seq-len", request.sequence_length, "Tokens in a sample");
  AddSize(command, "--vocab-size", request.vocabulary, "Tokens in the vocabulary");
  command.add_option("--dtype", request.dtype, "f32, f16 or bf16");
  AddSize(command, "--stages,--pipeline", request.pipeline, "The size of the pipeline axis");
  AddSize(command, "--tensor", request.tensor, "The size of the tensor axis");
  AddSize(command, "--context", request.context, "The size of the context axis");
  AddSize(command, "--expert", request.expert, "The size of the expert axis");
  command.add_option("--zero", request.zero, "The ZeRO stage")->check(CLI::Range(0, 3));
  AddSize(command, "--micro-batch", request.micro_batch, "Samples in a microbatch");
  command.add_option("--schedule", request.schedule, "Such as ONE_F_ONE_B, ZB_V or AUTO");
  command.add_flag("--recompute", request.recompute, "Recompute each layer's activations");
}

void AddTune(Subcommands& subcommands) {
  const auto arguments = std::make_shared<TuneArguments>();
  CLI::App& command =
      subcommands.Add("tune", "Find the fastest layouts of a model that fit a cluster",
                      [=](Report& report) { TuneCommand(*arguments, report); });
  AddJob(command, arguments->request.job);
  for (const char* name :
       {"--hf-config", "--nodes", "--devices-per-node", "--global-batch", "--seq-len"})
    command.get_option(name)->required();
  command.add_option("--for", arguments->framework, "Keep to what this framework can run")
      ->check(CLI::IsMember({"ppc", "megatron", "deepspeed"}))
      ->capture_default_str();
  command.add_option("--top", arguments->request.count, "How many layouts to print")
      ->check(WholeNumber(100))
      ->capture_default_str();
  command.add_option("-o,--output", arguments->output,
                     "Write the best as a model: .pb, .txtpb or .json");
  command.add_option("--html", arguments->page, "Write a page that plots the layouts");
  command.footer("Whatever of the layout is not given, from --stages to --recompute, is searched.");
}

void AddImport(Subcommands& subcommands) {
  const auto arguments = std::make_shared<ImportArguments>();
  ImportRequest& request = arguments->request;
  CLI::App& command =
      subcommands.Add("import", "Build a model from a DeepSpeed or Megatron job's files",
                      [=](Report& report) { ImportCommand(*arguments, report); });
  command.add_option("-o,--output", arguments->output, "The model to write: .pb, .txtpb or .json")
      ->required();
  command.add_option("--model", arguments->model, "A model to start from");
  command.add_option("--deepspeed", request.deepspeed, "A DeepSpeed config");
  command.add_option("--hostfile", request.hostfile, "A DeepSpeed hostfile");
  command.add_option("--megatron", request.megatron,
                     "A Megatron launch script or log, or its flags in quotes");
  command.add_option("--set", arguments->variables, "NAME=VALUE: a shell variable of that script");
  command
      .add_option("--ignore-flag", request.ignored_flags,
                  "NAME, without dashes: a flag of Megatron to import the job without")
      ->delimiter(',');
  AddJob(command, request);
  AddSize(command, "--accumulation", request.accumulation, "Microbatches in a step");
  AddSize(command, "--samples", request.samples, "Samples in the training set", int64_t{1} << 60);
  command
      .add_option("--layers-per-stage", request.layers_per_stage,
                  "Such as 9,8,8,9; the embedding and the head count")
      ->delimiter(',');
  command.add_option("--last-batch", request.last_batch, "KEEP, DROP or PAD");
  command.add_flag("--sequence-parallel", request.sequence_parallel,
                   "The tensor axis divides the sequence between its products");
  command.add_flag("--dynamic-shape", request.dynamic_shape,
                   "DeepSpeed's PipelineModule has dynamic_shape=True");
}

void AddRecord(Subcommands& subcommands, std::vector<std::string> after_dashes) {
  const auto arguments = std::make_shared<RecordArguments>();
  arguments->command = std::move(after_dashes);
  CLI::App& command = subcommands.AddWithoutFormat(
      "record", "Log the torch.distributed calls of a command: ppc record -o TRACE -- COMMAND...",
      [=](Report& report) { RecordCommand(*arguments, report); });
  command.add_option("-o,--output", arguments->output, "The folder for the trace")
      ->capture_default_str();
  command
      .add_option("--timeout", arguments->timeout_seconds,
                  "End the command's processes after this many seconds")
      ->check(CLI::Range(0.001, 1e9).description(""));
  command.allow_extras()->callback([=, &command] {
    if (arguments->command.empty() || command.remaining_size() > 0)
      throw CLI::ValidationError(
          "the usage is: ppc record [-o TRACE] [--timeout SECONDS] -- COMMAND...");
  });
}

void AddDryRun(Subcommands& subcommands, std::vector<std::string> after_dashes) {
  const auto arguments = std::make_shared<DryRunArguments>();
  arguments->command = std::move(after_dashes);
  CLI::App& command = subcommands.Add(
      "dry-run", "Check an unmodified GPU job on this machine's CPU: ppc dry-run -- COMMAND...",
      [=](Report& report) { DryRunCommand(*arguments, report); });
  command.add_option("--device", arguments->device,
                     "The GPU, for its memory: one of " + CLI::detail::join(DeviceNames(), ", "));
  command.add_option("--memory-gib", arguments->memory_gib, "The memory of a device")
      ->check(PositiveFigure());
  AddSize(command, "--nodes", arguments->nodes,
          "Nodes in the cluster, unless the launcher's flags say");
  AddSize(command, "--devices-per-node", arguments->devices_per_node,
          "Devices on each node, likewise");
  AddSize(command, "--steps", arguments->steps, "Stop after this many steps of the optimizer");
  command.add_option("--timeout", arguments->timeout_seconds, "Give up after this many seconds")
      ->check(CLI::Range(0.001, 1e9).description(""));
  command.add_option("-o,--output", arguments->output, "A folder in which to keep the trace");
  command.allow_extras()->callback([=, &command] {
    if (arguments->command.empty() || command.remaining_size() > 0)
      throw CLI::ValidationError("the usage is: ppc dry-run [OPTIONS] -- COMMAND...");
  });
}

// Takes the user's own command off the arguments, so that the parser never interprets it.
std::vector<std::string> TakeCommand(int& argc, char** argv) {
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  if (dashes == end) return {};
  if (const std::string_view name = argv[1]; name != "record" && name != "dry-run") return {};
  argc = static_cast<int>(dashes - argv);
  return {dashes + 1, end};
}

void AddExplain(Subcommands& subcommands) {
  const auto code = std::make_shared<std::string>();
  subcommands
      .Add("explain", "Describe a diagnostic code, with a bad and a good example",
           [=](Report& report) { ExplainCommand(*code, report); })
      .add_option("code", *code, "Such as shape-mismatch; without one, list all codes");
}

void Run(int argc, char** argv, Report& report) {
  if (argc > 1 && argv[1] == std::string_view("run")) HandOver("ppc-run", argc - 1, argv + 1);
  CLI::App app("Compiles, verifies and runs pipeline-parallel training schedules.", "ppc");
  app.set_version_flag("--version", "ppc " PPC_VERSION);
  app.require_subcommand(0, 1);
  Subcommands subcommands(app);
  AddCompile(subcommands);
  AddVerify(subcommands);
  app.add_subcommand("run", "Rehearse a plan with stand-in stages");
  AddSimulate(subcommands);
  AddExport(subcommands);
  AddImport(subcommands);
  AddTune(subcommands);
  const std::vector<std::string> after_dashes = TakeCommand(argc, argv);
  AddDryRun(subcommands, after_dashes);
  AddRecord(subcommands, after_dashes);
  AddExplain(subcommands);
  for (CLI::App* command : app.get_subcommands({})) ReadIntegersAsDecimal(*command);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw UsageError(app, error);
    std::ostringstream help;
    app.exit(error, help);
    report.fields["help"] = report.text = help.str();
    return;
  }
  subcommands.Chosen()(report);
}

}  // namespace
}  // namespace ppc::tools

int main(int argc, char** argv) {
  namespace tools = ppc::tools;
  tools::PrepareHeap();
  return tools::RunAndFinish(tools::RequestedFormat(argc, argv),
                             [&](tools::Report& report) { tools::Run(argc, argv, report); });
}
