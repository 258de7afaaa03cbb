// Simple commands: assignments, and the builtins that change variables or the flow.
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

void Reader::Assign(const Assignment& assignment) {
  const std::string& name = assignment.name;
  if (scope_.exports_all) scope_.exported.insert(name);
  std::set<std::string> outer = std::exchange(expander_.read, {});
  const Variable* old = variables_.Find(name);
  if (scope_.constants.contains(name)) {
    // Bash keeps the value, and may skip the commands after this one.
    variables_.Distrust(name, {.kind = Doubt::Kind::kAnything,
                               .reason = fmt::format("${} is read-only, but line {} assigns it",
                                                     name, variables_.at.line)});
  } else if (assignment.is_array || !assignment.elements[0].index.empty()) {
    AssignItems(assignment);
  } else if (old != nullptr && old->items.size() > 1 && old->order == 0) {
    Assignment first = assignment;  // An array's name alone stands for its first item.
    first.elements[0].index = {{.text = Written("0", variables_.at)}};
    AssignItems(first);
  } else {
    AssignScalar(assignment);
  }
  copied_.merge(expander_.read);
  copied_.erase(name);
  expander_.read = std::move(outer);
}

void Reader::AssignScalar(const Assignment& assignment) {
  const std::string& name = assignment.name;
  ShellText value = expander_.Joined(assignment.elements[0].value);
  const bool is_integer = scope_.integers.contains(name);
  if (assignment.appends) {
    ShellText whole = variables_.Value(name);
    if (is_integer || IsPlaceholder(whole)) whole.push_back({.c = is_integer ? '+' : ' '});
    value.insert(value.begin(), whole.begin(), whole.end());
  }
  if (is_integer) value = Calculate(value, variables_, doubts_);
  // A given variable that the script only adds flags to keeps those flags.
  if (!assignment.appends && !expander_.read.contains(name)) replaced_.insert(name);
  if (variables_.IsGiven(name) && !replaced_.contains(name) && HoldsFlags(value))
    variables_.Put(name, {{value}});
  variables_.Assign(name, std::move(value));
}

void Reader::AssignItems(const Assignment& assignment) {
  const std::string& name = assignment.name;
  const Variable* old = variables_.Find(name);
  Variable array{.has_keys = old != nullptr && old->has_keys};
  if (assignment.appends || (!assignment.is_array && old != nullptr)) array = variables_.Get(name);
  if (!array.is_array && variables_.IsGiven(name) && !array.items.empty())
    array.items = SplitAtSpaces(array.items[0]);
  array.is_array = true;
  const auto lose_order = [&](int doubt) {
    if (array.order != 0) return;
    array.order = doubts_.Union(
        doubt, doubts_.Add({.reason = fmt::format("ppc does not know the order of ${}", name)}));
  };
  for (const Assignment::Element& element : assignment.elements) {
    if (element.index.empty()) {
      const ShellWords fields = expander_.Fields({&element.value, 1});
      array.items.insert(array.items.end(), fields.begin(), fields.end());
      if (DoubtOfCount(fields) != 0 ||
          BareText(element.value).find_first_of("{*?") != std::string::npos)
        lose_order(DoubtOfCount(fields));
      if (array.has_keys) array.keys.resize(array.items.size());
      continue;
    }
    const ShellText index = expander_.Joined(element.index);
    const ShellText value = expander_.Joined(element.value);
    const std::optional<size_t> at = expander_.IndexIn(array, index);
    if (!at) {
      // Any item may be the one that is replaced.
      lose_order(doubts_.Union(index));
      array.items = doubts_.Merge(array.items, {}, name, array.order);
    }
    if (at.value_or(array.items.size()) == array.items.size()) {
      array.items.push_back(value);
      if (array.has_keys) array.keys.push_back(Spell(index));
      continue;
    }
    ShellText& item = array.items[*at];
    if (assignment.is_array || !assignment.appends) item.clear();
    item.insert(item.end(), value.begin(), value.end());
  }
  if (!assignment.appends && !expander_.read.contains(name)) replaced_.insert(name);
  if (!variables_.IsGiven(name) || !replaced_.contains(name))
    variables_.Put(name, std::move(array));
}

void Reader::Declare(const Command& command) {
  const ShellWords words = expander_.Fields(command.words);
  const std::string builtin = Spell(words[0]);
  std::string options;
  std::vector<Assignment> assignments;
  for (const ShellText& word : std::span(words).subspan(1)) {
    const auto equals = std::ranges::find(word, '=', &ShellChar::c);
    const std::string name = Spell({word.begin(), equals});
    if (name.starts_with('-')) {
      options += name;
    } else if (!IsName(name) || DoubtOf({word.begin(), equals}) != 0) {
      NoteUnread(Quoted(builtin + " " + Spell(word)), false, {});
    } else if (equals == word.end()) {
      assignments.push_back({.name = name});
    } else {
      const Word value = {{.quoted = true, .text = {equals + 1, word.end()}}};
      assignments.push_back({.name = name, .elements = {{.value = value}}});
    }
  }
  const auto has = [&](std::string_view any) {
    return options.find_first_of(any) != std::string::npos;
  };
  if (has("fFp")) return;
  assignments.insert(assignments.end(), command.assignments.begin(), command.assignments.end());
  const auto function = std::find_if(scope_.frames.rbegin(), scope_.frames.rend(),
                                     [](const Frame& frame) { return frame.is_function; });
  const size_t frame = scope_.frames.rend() - function;
  const bool is_local = !IsAmong(builtin, {"export", "readonly"}) && !has("g") && frame > 0;
  // Bash expands all the values before it assigns any, so in `export A=1 B=$A` B gets the old A.
  Saved assigned;
  for (const Assignment& assignment : assignments) {
    const std::string& name = assignment.name;
    const bool is_bare = !assignment.is_array && assignment.elements.empty();
    if (is_local) Save(name, scope_.frames[frame - 1].locals);
    Saved old;
    Save(name, old);
    if (builtin == "export" && has("n")) {
      scope_.exported.erase(name);
    } else if (builtin == "export" || has("x")) {
      Export(name, is_bare);
    } else if (has("nlu")) {
      Refuse(script_.Place(command.at),
             fmt::format("ppc does not follow `{} {}`", builtin, options),
             "assign plainly, or put the flags in a file of their own");
    }
    if (has("i")) scope_.integers.insert(name);
    if (has("A") || (is_bare && (is_local || (has("a") && variables_.Find(name) == nullptr))))
      variables_.Assign(name, Variable{.is_array = true, .has_keys = has("A")});
    if (!is_bare) Assign(assignment);
    if (!is_local && condition_ == 0 && (builtin == "readonly" || has("r")))
      scope_.constants.insert(name);
    if (is_bare && assigned.contains(name)) continue;
    assigned.erase(name);
    Save(name, assigned);
    Restore(old);
  }
  Restore(assigned);
}

// With a value, the merge of the branches already puts the variable in doubt.
void Reader::Export(const std::string& name, bool is_bare) {
  const bool is_new = scope_.exported.insert(name).second;
  if (condition_ == 0) scope_.maybe_exported.erase(name);
  if (condition_ != 0 && is_new && is_bare) scope_.maybe_exported.insert(name);
}

void Reader::Save(const std::string& name, Saved& saved) {
  const auto found = variables_.state.variables.find(name);
  saved.try_emplace(name, found == variables_.state.variables.end() ? nullptr : found->second);
}

void Reader::Restore(const Saved& saved) {
  for (const auto& [name, variable] : saved) {
    variables_.state.variables[name] = variable;
    if (variable == nullptr) variables_.state.variables.erase(name);
  }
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
