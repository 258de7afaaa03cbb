#include <CLI/CLI.hpp>
#include <map>

#include "cli/commands.h"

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

  const Command& Chosen() const { return commands_.at(app_.get_subcommands().at(0)); }

 private:
  CLI::App& app_;
  std::string format_;  // RequestedFormat has read it already.
  std::map<const CLI::App*, Command> commands_;
};

void AddSolverLimit(CLI::App& command, VerifyOptions& options) {
  command
      .add_option("--solver-limit", options.solver_limit,
                  "Work for each solver query, in Z3's resource units")
      ->check(CLI::Range(1U, UINT32_MAX).description(""))
      ->capture_default_str();
}

void AddEffort(CLI::App& command, CompileOptions& options) {
  command.add_option("--effort", options.effort, "For AUTO: search this many times as long")
      ->check(CLI::Range(1, 10'000));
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
      subcommands.Add("verify", "Prove that the ranks of a plan or a PyTorch schedule agree",
                      [=](Report& report) { VerifyCommand(*arguments, report); });
  command.add_option("files", arguments->files, "Plans, or schedules in PyTorch's CSV form")
      ->required();
  command
      .add_option_function<int64_t>(
          "--world-size", [=](int64_t world) { arguments->options.world_size = world; },
          "The number of ranks that will be started")
      ->check(CLI::Range(int64_t{1}, int64_t{INT32_MAX}).description(""));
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
  AddExplain(subcommands);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) {
      const std::string name =
          app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
      throw Error(Code::kBadInput, error.what(), "see `ppc " + name + "--help`");
    }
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
  return tools::RunAndFinish(tools::RequestedFormat(argc, argv),
                             [&](tools::Report& report) { tools::Run(argc, argv, report); });
}
