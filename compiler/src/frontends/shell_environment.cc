// The variables that a new shell gets from the script, through whatever launches it.
#include <fmt/format.h>

#include "frontends/shell_reader.h"

namespace ppc::importer::shell {
namespace {

struct Environment {
  bool inherits = true;
  bool reads_file = false;
  std::set<std::string> passed;  // by name, as in `docker run -e TP`
  std::set<std::string> removed;
  std::vector<std::pair<std::string, ShellText>> assigned;
};

ShellWords SplitAtCommas(const ShellText& text) {
  ShellWords pieces = {{}};
  for (const ShellChar& each : text) {
    if (each.c == ',') {
      pieces.emplace_back();
    } else {
      pieces.back().push_back(each);
    }
  }
  return pieces;
}

bool IsApptainer(std::string_view program) {
  return IsAmong(program, {"apptainer", "singularity"});
}

void ReadOperand(const std::string& program, const std::string& option, const ShellText& operand,
                 Environment& environment) {
  if (program == "env" && IsAmong(option, {"-u", "--unset"})) {
    environment.removed.insert(Spell(operand));
    return;
  }
  const bool is_list = option == "--export" || (option == "--env" && IsApptainer(program));
  bool has_all = false;
  for (const ShellText& piece : is_list ? SplitAtCommas(operand) : ShellWords{operand}) {
    const auto equals = std::ranges::find(piece, '=', &ShellChar::c);
    const std::string name = Spell({piece.begin(), equals});
    has_all |= name == "ALL";
    environment.reads_file |= is_list && !piece.empty() && piece[0].opaque;
    if (!IsName(name)) continue;
    if (equals != piece.end()) {
      environment.assigned.emplace_back(name, ShellText(equals + 1, piece.end()));
    } else if (IsAmong(option, {"--export", "--env", "-e"})) {
      environment.passed.insert(name);
    }
  }
  if (option == "--export" && !has_all) environment.inherits = false;
}

Environment EnvironmentOf(std::span<const ShellText> launcher) {
  Environment environment;
  std::string program;
  std::string option;
  for (const ShellText& word : launcher) {
    const std::string text = Spell(word);
    if (const std::string_view name = BaseName(text);
        IsAmong(name, {"docker", "pdsh", "podman", "ssh", "sudo"})) {
      program = name;
      environment.inherits = false;
    } else if (name == "env" || IsApptainer(name)) {
      program = name;
    }
    if (!text.starts_with('-')) {
      ReadOperand(program, std::exchange(option, ""), word, environment);
      continue;
    }
    const auto equals = std::ranges::find(word, '=', &ShellChar::c);
    option = Spell({word.begin(), equals});
    environment.reads_file |= IsAmong(option, {"--env-file", "--export-file"});
    if (program == "sudo" && IsAmong(text, {"-E", "--preserve-env"})) environment.inherits = true;
    if ((program == "env" && IsAmong(text, {"-", "-i", "--ignore-environment"})) ||
        (IsApptainer(program) && IsAmong(text, {"-e", "--cleanenv", "-C", "--containall"})))
      environment.inherits = false;
    if (equals != word.end())
      ReadOperand(program, std::exchange(option, ""), {equals + 1, word.end()}, environment);
  }
  return environment;
}

// Without these flags no job starts, so the variable can only have been exported outside.
bool IsIndispensable(const Variable& variable) {
  const std::string text = Spell(JoinWithSpaces(variable.items));
  return !variable.is_array && (text.find("--micro-batch-size ") != std::string::npos ||
                                text.find("--num-layers ") != std::string::npos);
}

}  // namespace

void Reader::PassEnvironment(std::span<const ShellText> launcher) {
  Environment environment = EnvironmentOf(launcher);
  const bool in_apptainer = std::ranges::any_of(
      launcher, [](const ShellText& word) { return IsApptainer(BaseName(Spell(word))); });
  for (const auto& [name, variable] : State(variables_.state).variables) {
    if (IsNote(name) || variables_.IsGiven(name) || name.starts_with("SLURM_")) continue;
    const bool is_exported = scope_.exported.contains(name);
    if (is_exported && in_apptainer &&
        (name.starts_with("APPTAINERENV_") || name.starts_with("SINGULARITYENV_")))
      environment.assigned.emplace_back(name.substr(name.find('_') + 1), variables_.Value(name));
    if (IsIndispensable(*variable)) continue;
    if (is_exported && !environment.removed.contains(name) &&
        (environment.inherits || environment.passed.contains(name))) {
      if (scope_.maybe_exported.contains(name))
        variables_.Distrust(name,
                            {.kind = Doubt::Kind::kAnything,
                             .reason = fmt::format("${} is exported under a condition", name)});
      continue;
    }
    const std::string reason =
        fmt::format("${} is not {} to the shell that line {} starts", name,
                    is_exported ? "passed on" : "exported", variables_.at.line);
    variables_.Put(
        name,
        {{variables_.Placeholder(
            "$" + name, {Doubt::Kind::kUnset, {name}, reason, is_exported ? "" : "export it"})}});
  }
  variables_.state.variables.erase("IFS");
  scope_.constants.clear();
  if (environment.reads_file) NoteUnread("the launcher's environment", false, {});
  for (auto& [name, value] : environment.assigned) {
    variables_.Assign(name, std::move(value));
    scope_.exported.insert(name);
  }
}

}  // namespace ppc::importer::shell
