// Simple commands, and the builtins that print, read, or change the arguments or the flow.
#include <fmt/format.h>

#include "frontends/shell_conditions.h"
#include "frontends/shell_reader.h"
#include "ppc/schemas/text.h"

namespace ppc::importer::shell {
namespace {

// These print a number, a name or a path, whatever they are given.
bool PrintsValue(std::string_view program) {
  return IsAmong(program,
                 {"basename", "bc",     "date",  "dirname",    "expr", "getent",   "hostname",
                  "id",       "mktemp", "nproc", "nvidia-smi", "pwd",  "readlink", "realpath",
                  "scontrol", "seq",    "shuf",  "uname",      "wc",   "which",    "whoami"});
}

std::optional<int64_t> CountIn(std::span<const ShellText> operands, int64_t otherwise) {
  if (operands.empty()) return otherwise;
  return DoubtOf(operands[0]) == 0 ? ParseInteger(Spell(operands[0])) : std::nullopt;
}

}  // namespace

Truth Reader::RunSimple(const Command& command) {
  const std::optional<ShellText> input = InputOf(command);
  ShellWords words = expander_.Fields(command.words);
  const bool skips_functions = words.size() > 1 && !Spell(words[1]).starts_with('-') &&
                               IsAmong(Spell(words[0]), {"builtin", "command"});
  if (skips_functions) words.erase(words.begin());
  if (words.empty()) {
    bool runs_nothing = command.words.empty();
    for (const Assignment& assignment : command.assignments) {
      Assign(assignment);
      for (const Assignment::Element& element : assignment.elements)
        runs_nothing &= std::ranges::count(element.value, Part::Kind::kOutput, &Part::kind) == 0;
    }
    if (command.words.empty() && command.assignments.empty())  // as in $(<FILE)
      PrintOutputOf({Written("<", command.at)}, input);
    return runs_nothing ? Truth{true} : doubts_.Undecided();
  }
  // Assignments before a command are for its environment alone.
  Saved saved;
  std::vector<std::string> exported;
  for (const Assignment& assignment : command.assignments) {
    Save(assignment.name, saved);
    Assign(assignment);
    if (scope_.exported.insert(assignment.name).second) exported.push_back(assignment.name);
  }
  const std::string name = DoubtOf(words[0]) == 0 ? Spell(words[0]) : "";
  const std::span<const ShellText> operands = std::span(words).subspan(1);
  std::optional<Truth> status = scope_.functions.contains(name) && !skips_functions
                                    ? Call(name, operands)
                                    : RunBuiltin(name, operands, input);
  if (!status) {
    PrintOutputOf(words, input);
    status = Launch(words, input);
  }
  Restore(saved);
  for (const std::string& each : exported) scope_.exported.erase(each);
  return *status;
}

std::optional<Truth> Reader::RunBuiltin(const std::string& name,
                                        std::span<const ShellText> operands,
                                        const std::optional<ShellText>& input) {
  if (IsAmong(name, {":", "true", "false"})) return Truth{name != "false"};
  if (IsAmong(name, {"cd", "pushd", "popd"})) ChangeFolder(operands);
  if (name == "shopt" && Spell(JoinWithSpaces(operands)).starts_with("-s") &&
      Spell(JoinWithSpaces(operands)).find("nocasematch") != std::string::npos) {
    Refuse(script_.Place(variables_.at), "ppc does not follow `shopt -s nocasematch`",
           "compare `${NAME,,}` instead, or put the flags in a file of their own");
  }
  if (IsAmong(name, {"cd", "pushd", "popd", "trap", "wait", "ulimit", "shopt"}))
    return doubts_.Undecided();
  if (name == "source" || name == ".") return Source(operands);
  if (name == "eval") return Evaluate(JoinWithSpaces(operands));
  if (name == "shift") return Shift(operands);
  if (IsAmong(name, {"read", "mapfile", "readarray", "getopts", "printf"}))
    return ReadInto(name, operands);
  if (name == "test" || (name == "[" && !operands.empty()))
    return Test({operands.begin(), operands.end() - (name == "[" ? 1 : 0)}, false, variables_,
                doubts_);
  Truth status{true};
  if (IsAmong(name, {"exit", "return", "break", "continue"})) {
    Jump(name, operands);
  } else if (name == "exec" && !operands.empty()) {
    Launch({operands.begin(), operands.end()}, input);
    Jump("exit", {});
  } else if (name == "set") {
    Set(operands);
  } else if (name == "echo") {
    Echo(operands);
  } else if (name == "let") {
    for (const ShellText& formula : operands) {
      const ShellText value = Calculate(formula, variables_, doubts_);
      status = {Spell(value) != "0", DoubtOf(value)};
    }
  } else if (name == "unset") {
    for (const ShellText& operand : operands) {
      const std::string text = Spell(operand);
      if (text == "-f") break;
      if (IsName(text)) variables_.Assign(text, Variable{.is_array = true});
      if (condition_ == 0) scope_.exported.erase(text);
      if (text.ends_with(']'))
        variables_.Distrust(
            text.substr(0, text.find('[')),
            {.kind = Doubt::Kind::kValue, .reason = "ppc does not follow `unset " + text + "`"});
    }
  } else {
    return std::nullopt;
  }
  return status;
}

void Reader::SetArguments(std::span<const ShellText> arguments) {
  Variable list{.items = {arguments.begin(), arguments.end()}, .is_array = true};
  list.order = DoubtOfCount(list.items);
  variables_.Put("@", std::move(list));
}

void Reader::Set(std::span<const ShellText> operands) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::string word = Spell(operands[i]);
    if (word == "--" || word.find_first_of("-+") != 0)
      return SetArguments(operands.subspan(i + (word == "--" ? 1 : 0)));
    const bool is_long = word.ends_with('o') && ++i < operands.size();
    if (word.find('a') != std::string::npos || (is_long && Spell(operands[i]) == "allexport"))
      scope_.exports_all = word[0] == '-';
  }
}

Truth Reader::Shift(std::span<const ShellText> operands) {
  Variable list = variables_.Get("@");
  const bool is_open = !list.items.empty() && Variables::IsFurtherArguments(list.items.back());
  const int64_t known = std::ssize(list.items) - (is_open ? 1 : 0);
  const int64_t count = CountIn(operands, 1).value_or(-1);
  if (count < 0 || list.order != 0) {
    if (known == 0) return doubts_.Undecided();
    list.order = doubts_.Union(list.order, doubts_.Add({.reason = "ppc cannot follow `shift`"}));
    list.items = doubts_.Merge(list.items, {}, "@", list.order);
  } else if (count <= known || is_open) {
    list.items.erase(list.items.begin(), list.items.begin() + std::min(count, known));
  }
  const bool is_sure = list.order == 0 && (count <= known || !is_open);
  variables_.Put("@", std::move(list));
  return is_sure ? Truth{count <= known} : doubts_.Undecided();
}

Truth Reader::ReadInto(const std::string& builtin, std::span<const ShellText> operands) {
  std::vector<std::string> names;
  for (const ShellText& operand : operands) names.push_back(Spell(operand));
  if (builtin == "getopts") {
    const bool outer = std::exchange(expander_.in_loop_test, true);
    const ShellText count = expander_.Joined({{.kind = Part::Kind::kVariable, .name = "#"}});
    expander_.in_loop_test = outer;
    if (Spell(count) == "0" && names.size() == 2) {
      variables_.Assign("OPTIND", Written("1", variables_.at));
      return {false};
    }
    names = {names.size() > 1 ? names[1] : "", "OPTARG", "OPTIND"};
  } else if (builtin == "printf") {
    const bool assigns = names.size() > 1 && names[0] == "-v";
    if (!assigns)
      Print(variables_.Placeholder(
          "$(printf)", {.kind = Doubt::Kind::kAnything, .reason = "it is the output of `printf`"}));
    if (assigns && DoubtOf(operands[1]) != 0) NoteUnread("`printf -v`", false, {});
    names = {assigns ? names[1] : ""};
  } else {
    names.emplace_back(builtin == "read" ? "REPLY" : "MAPFILE");
  }
  for (const std::string& name : names) {
    if (!IsName(name)) continue;
    variables_.Assign(name, Variable{.is_array = true});  // `read -a` makes one.
    variables_.Distrust(name, {.kind = Doubt::Kind::kAnything,
                               .reason = fmt::format("${} is set by `{}`, on line {}", name,
                                                     builtin, variables_.at.line)});
  }
  return doubts_.Undecided();
}

void Reader::Jump(const std::string& builtin, std::span<const ShellText> operands) {
  if (builtin == "exit") {
    ++jumps_;
    if (scope_.is_top && condition_ == 0) script_.exit = variables_.at;
    variables_.state.live = false;
  } else if (builtin == "return" && !scope_.frames.empty()) {
    ++jumps_;
    Frame& frame = scope_.frames.back();
    const int64_t code = CountIn(operands, -1).value_or(-1);
    frame.status = code < 0 || frame.status ? doubts_.Undecided() : Truth{code == 0};
    variables_.Leave(frame.returned, condition_);
  } else if (builtin != "return" && !scope_.loops.empty()) {
    const int64_t levels =
        std::clamp<int64_t>(CountIn(operands, 1).value_or(1), 1, std::ssize(scope_.loops));
    Loop& loop = *(scope_.loops.end() - levels);
    variables_.Leave(builtin == "break" ? loop.broken : loop.continued, condition_);
  }
}

void Reader::Print(ShellText text) {
  if (output_ == nullptr) return;
  // After a jump, the rest may not be reached.
  const int condition = output_ == sure_output_ ? 0
                        : jumps_ > 0 ? doubts_.Union(condition_, doubts_.Undecided().doubt)
                                     : condition_;
  Doubt why = doubts_[condition];
  why.kind = Doubt::Kind::kBranch;
  if (why.reason.empty()) why.reason = "it is printed under a condition";
  const int doubt = condition == 0 ? 0 : doubts_.Add(std::move(why));
  for (ShellChar& each : text) {
    if (each.doubt == 0) each.doubt = doubt;
  }
  output_->insert(output_->end(), text.begin(), text.end());
}

void Reader::Echo(std::span<const ShellText> operands) {
  std::string options;
  for (; !operands.empty() && IsAmong(Spell(operands[0]), {"-n", "-e", "-ne", "-en"});
       operands = operands.subspan(1))
    options += Spell(operands[0]);
  const bool has_escapes = options.find('e') != std::string::npos;
  ShellText line;
  for (const ShellChar& each : JoinWithSpaces(operands)) {
    if (has_escapes && !line.empty() && line.back().c == '\\' && (each.c == 'n' || each.c == 't')) {
      line.back().c = each.c == 'n' ? '\n' : '\t';
    } else {
      line.push_back(each);
    }
  }
  if (options.find('n') == std::string::npos) line.push_back({.c = '\n'});
  Print(std::move(line));
}

std::optional<ShellText> Reader::InputOf(const Command& command) {
  std::optional<ShellText> piped = std::exchange(piped_, std::nullopt);
  if (!command.input_line.empty()) return expander_.Joined(command.input_line);
  // `: <<END` is a comment, and may hold anything.
  if (command.input == nullptr || command.words.empty() || PlainText(command.words[0]) == ":")
    return piped;
  const HereDocument& input = *command.input;
  return input.expands ? expander_.Joined(ParseHereDocument(input.text, script_)) : input.text;
}

void Reader::PrintOutputOf(const ShellWords& words, const std::optional<ShellText>& input) {
  if (output_ == nullptr) return;
  const std::string program(BaseName(Spell(words[0])));
  if (program == "cat" && words.size() == 1 && input) return Print(*input);
  const std::span<const ShellText> operands = std::span(words).subspan(1);
  if (program == "expr" && std::ranges::all_of(operands, [](const ShellText& word) {
        return DoubtOf(word) != 0 || ParseInteger(Spell(word)) ||
               IsAmong(Spell(word), {"+", "-", "*", "/", "%", "(", ")"});
      }))
    return Print(Calculate(JoinWithSpaces(operands), variables_, doubts_));
  Print(variables_.Placeholder(
      "$(" + program + ")",
      {.kind = PrintsValue(program) ? Doubt::Kind::kValue : Doubt::Kind::kAnything,
       .reason = "it is the output of " + Quoted(Spell(JoinWithSpaces(words)))}));
}

}  // namespace ppc::importer::shell
