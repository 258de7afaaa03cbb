// Finds the training's command in a script, and its flags.
#include "frontends/script_flags.h"

#include <fmt/format.h>

#include <filesystem>

#include "frontends/file_kind.h"
#include "frontends/shell_slurm.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// Flags are often quoted with their values, and values quoted twice, for a shell that reads them
// again.
ShellWords Loosened(const ShellWords& words) {
  ShellWords loose;
  for (ShellText word : words) {
    std::erase_if(word, [](ShellChar each) {
      return each.doubt == 0 ? each.c == '"' || each.c == '\'' || each.c == '\\' : each.c == '\\';
    });
    // As in "${EARLIER}--bf16".
    const auto known = std::ranges::find_if(word, [](ShellChar each) { return !each.opaque; });
    if (known != word.begin() && IsFlag({known, word.end()})) word.insert(known, {.c = ' '});
    const ShellWords pieces = SplitAtSpaces(word);
    if (!pieces.empty() && (IsFlag(pieces[0]) || DoubtOf(word) != 0)) {
      loose.insert(loose.end(), pieces.begin(), pieces.end());
    } else if (!pieces.empty()) {
      loose.push_back(std::move(word));
    }
  }
  return loose;
}

std::string NameOf(const ShellText& flag) {
  std::string name = Spell(flag).substr(2);
  std::ranges::replace(name, '_', '-');
  return name;
}

bool IsPython(const ShellText& word) { return !IsFlag(word) && Spell(word).ends_with(".py"); }

bool IsTraining(const ShellWords& words) {
  const bool may_hide_flags = std::ranges::any_of(words, IsPlaceholder);
  return IsFlag(words[0]) || std::ranges::any_of(words, [&](const ShellText& word) {
           return (IsFlag(word) && MentionsTraining(word)) ||
                  (may_hide_flags && IsPython(word) &&
                   BaseName(Spell(word)).starts_with("pretrain_"));
         });
}

}  // namespace

ScriptFlags::ScriptFlags(const std::string& file_or_flags,
                         const std::map<std::string, std::string>& variables) {
  std::error_code absent;
  const bool is_inline =
      !std::filesystem::exists(file_or_flags, absent) &&
      (file_or_flags.starts_with("--") || file_or_flags.find(" --") != std::string::npos);
  const std::string text = is_inline ? file_or_flags : ReadText(file_or_flags);
  if (!is_inline) RequireShellScript(file_or_flags, text);
  script_ = ReadShellScript(text, is_inline ? "--megatron" : file_or_flags, variables);
  FindCommands(text);
  for (const ShellWords& directive : script_.directives) {
    size_t at = 0;
    AddSlurmOptions(directive, at, "sbatch-", 0);
  }
  RequireNoHiddenFlags();
}

ScriptFlags::ScriptFlags(std::string file, const std::vector<Listed>& flags)
    : script_{.files = {std::move(file)}} {
  for (const Listed& each : flags) {
    const ShellChar at{.line = each.line};
    Flag flag{.name = Written((each.name.starts_with("--") ? "" : "--") + each.name, at)};
    for (const std::string& value : each.values) flag.values.push_back(Written(value, at));
    const std::string name = NameOf(flag.name);
    AddFlag(name, std::move(flag));
  }
}

void ScriptFlags::FindCommands(const std::string& text) {
  std::vector<ShellWords> bare;
  for (const ShellCommand& command : script_.commands) {
    ShellWords words = Loosened(command.words);
    // A tool such as `sed` or `cp` may name the program too.
    if (words.empty() || !IsTraining(words) ||
        IsAmong(Spell(words[0]), {"cp", "mv", "ln", "ls", "cat", "sed", "grep", "chmod", "pkill",
                                  "pgrep", "rsync", "scp", "git"}))
      continue;
    if (IsFlag(words[0])) {
      bare.push_back(std::move(words));
      continue;
    }
    trainings_.push_back({words[0][0], command.condition});
    AddCommand(words, static_cast<int>(trainings_.size()));
  }
  if (!bare.empty() && !trainings_.empty()) {
    const ShellText& first = bare[0][0];
    Refuse(script_.Place(first[0]),
           fmt::format("{} starts a command of its own, so the training never gets it",
                       Quoted(Spell(first))),
           "end the line before it with `\\`, and put no comment or blank line between them");
  }
  // In a file of bare flags, all lines are one command.
  for (const ShellWords& words : bare) AddCommand(words, 0);
  if (!flags_.empty() || !strays_.empty()) return;
  if (script_.exit) {
    Refuse(script_.Place(*script_.exit), "the script exits here, before it starts a training",
           "give the variables or the arguments that it checks with --set");
  }
  if (script_.unread_script) {
    Refuse(*script_.unread_script,
           fmt::format("{} may start the training, and ppc cannot read it",
                       script_.unread_script->label),
           "put it beside the script, or give all the flags in a file of their own");
  }
  // A file that only sets variables, for another to use.
  const bool is_complete = text.find(".py") == std::string::npos ||
                           std::ranges::any_of(script_.unused, [](const ShellWords& words) {
                             return std::ranges::any_of(words, IsPython);
                           });
  for (int command = 0; const ShellWords& words : script_.unused) {
    if (is_complete && std::ranges::any_of(words, IsFlag)) AddCommand(Loosened(words), --command);
  }
  if (!flags_.empty()) return;
  Refuse({script_.files[0]},
         fmt::format("`{}` has no flags of Megatron in any command that it runs", script_.files[0]),
         "give the script that has flags such as --num-layers, or the flags themselves in quotes");
}

void ScriptFlags::AddCommand(const ShellWords& words, int command) {
  std::optional<Flag> flag;
  const auto finish = [&] {
    if (flag) AddFlag(NameOf(flag->name), *flag);
    flag.reset();
  };
  bool in_program = false;
  for (size_t at = 0; at < words.size();) {
    const ShellText& word = words[at++];
    if (IsFlag(word)) {
      finish();
      const auto end = std::ranges::find(word, '=', &ShellChar::c);
      flag = {.name = {word.begin(), end}, .command = command};
      if (end != word.end() && end + 1 != word.end())
        flag->values.emplace_back(end + 1, word.end());
    } else if (!in_program && Spell(word) == "-np") {  // of mpirun
      finish();
      flag = {.name = Written("--np", word[0]), .command = command};
    } else if (!in_program && IsSlurmCommand(word)) {
      finish();
      AddSlurmOptions(words, at, "srun-", command);
    } else if (!in_program && IsPython(word)) {
      finish();
      in_program = true;
      if (program_.empty()) program_ = BaseName(Spell(word));
    } else {
      AddIfStray(word, flag && flag->values.empty() ? NameOf(flag->name) : "");
      if (flag) flag->values.push_back(word);
    }
  }
  finish();
}

void ScriptFlags::AddSlurmOptions(const ShellWords& words, size_t& at, const std::string& prefix,
                                  int command) {
  for (SlurmOption& option : ReadSlurmOptions(words, at)) {
    if (option.name.empty()) {
      AddIfStray(option.written, "");
      continue;
    }
    Flag flag{.name = std::move(option.written), .command = command};
    if (!option.value.empty()) flag.values.push_back(std::move(option.value));
    AddFlag(prefix + option.name, std::move(flag));
  }
}

// Within a command the last value wins, as in argparse.
void ScriptFlags::AddFlag(const std::string& name, Flag flag) {
  if (const auto earlier = flags_.find(name); earlier != flags_.end()) {
    Flag& other = earlier->second;
    flag.conflict = other.conflict;
    flag.commands = std::move(other.commands);
    if (other.command != flag.command) {
      // A value in doubt stays, so that its variable is asked for.
      if (DoubtOf(other.name) != 0 || (!other.values.empty() && DoubtOf(other.values[0]) != 0)) {
        std::swap(flag.name, other.name);
        std::swap(flag.values, other.values);
      }
      const auto certain = [](ShellWords values) {
        std::erase_if(values, IsPlaceholder);
        return Spell(JoinWithSpaces(values));
      };
      if (certain(other.values) != certain(flag.values)) flag.conflict = other.name[0];
    }
  }
  flag.commands.insert(flag.command);
  flags_[name] = std::move(flag);
}

// With a known part, as in $DIR/data, a word is a value.
void ScriptFlags::AddIfStray(const ShellText& word, const std::string& after) {
  if (IsPlaceholder(word) || (word.size() > 1 && word[0].c == '-' && word[1].opaque))
    strays_.push_back({word, after});
}

Location ScriptFlags::Where(const std::string& name) const {
  const auto found = flags_.find(name);
  if (found == flags_.end())
    return {.file = script_.files[0], .label = fmt::format("`--{}`", name)};
  return script_.Place(found->second.name[0], Quoted(Spell(found->second.name)));
}

bool ScriptFlags::Has(const std::string& name) { return Certain(name, 0) != nullptr; }

std::optional<std::string> ScriptFlags::Text(const std::string& name) {
  const Flag* flag = Certain(name, 1);
  if (flag == nullptr) return std::nullopt;
  if (flag->values.empty())
    Refuse(Where(name), Where(name).label + " has no value",
           "write one after it, or set the variable that should hold it");
  return Spell(flag->values[0]);
}

std::optional<int64_t> ScriptFlags::Integer(const std::string& name, int64_t least) {
  std::optional<std::string> text = Text(name);
  if (!text) return std::nullopt;
  std::string digits = *text;
  std::erase(digits, '_');  // Python reads 1_000.
  const int64_t most = name == "train-samples" ? INT64_MAX : kLargestSize;
  const std::optional<int64_t> value = ParseInteger(digits);
  if (value && *value >= least && *value <= most) return value;
  Refuse(Where(name),
         fmt::format("{} is {}, but must be a whole number from {} to {}", Where(name).label,
                     Quoted(*text), least, Grouped(most)),
         "correct the value");
}

std::vector<std::string> ScriptFlags::Values(const std::string& name) {
  if (!flags_.contains(name)) return {};
  ShellWords& words = flags_[name].values;
  if (words.size() > 1 && Spell(words.back()) == "$@") words.pop_back();  // It is assumed empty.
  std::vector<std::string> values;
  for (const ShellText& value : Certain(name, words.size())->values) values.push_back(Spell(value));
  return values;
}

std::vector<std::string> ScriptFlags::Unread() const {
  std::vector<std::string> names;
  for (const auto& [name, flag] : flags_) {
    if (!flag.read && !IsOfSlurm(name)) names.push_back(name);
  }
  return names;
}

}  // namespace ppc::importer
