#include "frontends/script_flags.h"

#include <fmt/format.h>

#include <filesystem>
#include <set>

#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

using Words = std::vector<ShellText>;

bool IsFlag(const ShellText& word) {
  return word.size() > 2 && word[0].c == '-' && word[1].c == '-';
}

// A whole command is often one quoted word, for `eval`, `bash -c` or `srun` to split again.
Words SplitQuotedCommands(const Words& words) {
  Words split;
  for (const ShellText& word : words) {
    const std::string text = Spell(word);
    const bool holds_flags = text.starts_with("--") || text.find(" --") != std::string::npos ||
                             text.find("\n--") != std::string::npos;
    split.emplace_back();
    for (const ShellChar& each : word) {
      if (holds_flags &&
          (std::isspace(static_cast<unsigned char>(each.c)) != 0 || each.c == '\\')) {
        if (each.c != '\\') split.emplace_back();
      } else if (each.c != '"' && each.c != '\'' && each.c != '\\') {
        split.back().push_back(each);
      }
    }
  }
  std::erase_if(split, [](const ShellText& word) { return word.empty(); });
  return split;
}

// Whether a command starts the training, as against `pip install --upgrade` or `mkdir --parents`.
bool IsTraining(const Words& words) {
  return std::ranges::any_of(words, [&](const ShellText& word) {
    std::string text = Spell(word);
    std::ranges::replace(text, '_', '-');
    return IsFlag(word) &&
           (&word == words.data() || text.find("-batch-size") != std::string::npos ||
            text.find("-parallel-") != std::string::npos || text.starts_with("--num-layers"));
  });
}

std::string SpellAll(const Words& words) {
  std::string text;
  for (const ShellText& word : words) text += (text.empty() ? "" : " ") + Spell(word);
  return text;
}

bool IsOfSlurm(const std::string& name) {
  return name.starts_with("sbatch-") || name.starts_with("srun-");
}

// The long name of an option of Slurm that sizes the job, or nothing.
std::string SlurmSize(const std::string& word) {
  if (word.starts_with("-N")) return "nodes";
  if (word.starts_with("-n")) return "ntasks";
  for (const char* name : {"nodes", "ntasks", "ntasks-per-node", "gpus-per-node", "gres"}) {
    if (word.substr(0, word.find('=')) == std::string("--") + name) return name;
  }
  return "";
}

}  // namespace

ScriptFlags::ScriptFlags(const std::string& file_or_flags,
                         const std::map<std::string, std::string>& variables) {
  std::error_code absent;
  const bool is_inline =
      !std::filesystem::exists(file_or_flags, absent) &&
      (file_or_flags.starts_with("--") || file_or_flags.find(" --") != std::string::npos);
  file_ = is_inline ? "--megatron" : file_or_flags;
  script_ = ReadShellScript(is_inline ? file_or_flags : ReadText(file_), file_, variables);
  std::vector<Words> bare;
  for (const Words& command : script_.commands) {
    Words words = SplitQuotedCommands(command);
    if (words.empty() || Spell(words[0]) == "#SBATCH" || !IsTraining(words)) continue;
    if (IsFlag(words[0])) {
      bare.push_back(std::move(words));
      continue;
    }
    training_lines_.push_back(words[0][0].line);
    AddCommand(words, static_cast<int>(training_lines_.size()));
  }
  if (!bare.empty() && !training_lines_.empty()) {
    const ShellText& first = bare[0][0];
    Refuse({file_, first[0].line, 1},
           fmt::format("{} starts a command of its own, so the training never gets it",
                       Quoted(Spell(first))),
           "end the line before it with `\\`, and put no comment or blank line between them");
  }
  // In a file of bare flags, all lines are one command.
  for (const Words& words : bare) AddCommand(words, 0);
  // A file that only sets variables, for another to use.
  for (const Words& variable : flags_.empty() ? script_.unused : std::vector<Words>())
    AddCommand(SplitQuotedCommands(variable), 0);
  if (flags_.empty())
    Refuse(
        {file_}, fmt::format("`{}` has no flags of Megatron", file_),
        "give the script that has flags such as --num-layers, or the flags themselves in quotes");
  for (const Words& command : script_.commands) {
    if (Spell(command[0]) == "#SBATCH") AddCommand(command, 0);
  }
}

ScriptFlags::ScriptFlags(std::string file, const std::vector<Listed>& flags)
    : file_(std::move(file)) {
  for (const Listed& each : flags) {
    const auto written = [&](const std::string& text) {
      ShellText word;
      for (const char c : text) word.push_back({.c = c, .line = each.line});
      return word;
    };
    std::string name = each.name.substr(each.name.starts_with("--") ? 2 : 0);
    std::ranges::replace(name, '_', '-');
    Flag flag{.name = written("--" + name)};
    for (const std::string& value : each.values)
      (flag.values.empty() ? flag.values : flag.more).push_back(written(value));
    AddFlag(name, std::move(flag));
  }
}

void ScriptFlags::AddCommand(const Words& words, int command) {
  if (words.empty()) return;
  std::string slurm = Spell(words[0]) == "#SBATCH" ? "sbatch-" : "";
  for (size_t at = 0; at < words.size(); ++at) {
    const ShellText& word = words[at];
    const std::string text = Spell(word);
    if (command > 0 && program_.empty() && !IsFlag(word) && text.ends_with(".py"))
      program_ = std::filesystem::path(text).filename();
    const std::string size = slurm.empty() ? "" : SlurmSize(text);
    if (!IsFlag(word) && size.empty()) {
      if (DoubtOf(word) != 0 && word[0].c == '$' && text.find('/') == std::string::npos)
        strays_.push_back(word);
      // The options of srun end at the program, which is not the value of a short option.
      if (text == "srun" || text.ends_with("/srun")) {
        slurm = "srun-";
      } else if (slurm == "srun-" && text[0] != '-' &&
                 (words[at - 1].size() != 2 || words[at - 1][0].c != '-')) {
        slurm.clear();
      }
      continue;
    }
    const auto name_end =
        IsFlag(word) ? std::ranges::find(word, '=', &ShellChar::c) : word.begin() + 2;
    Flag flag{.name = {word.begin(), name_end}, .command = command};
    if (name_end != word.end()) {
      flag.values.emplace_back(name_end + (name_end->c == '=' ? 1 : 0), word.end());
    } else if (at + 1 < words.size() && !IsFlag(words[at + 1]) &&
               (slurm.empty() || words[at + 1][0].c != '-')) {
      flag.values.push_back(words[at + 1]);
      for (size_t next = at + 2; next < words.size() && !IsFlag(words[next]); ++next)
        flag.more.push_back(words[next]);
      // After a switch of the launcher, such as --standalone, comes the program.
      if (!Spell(words[at + 1]).ends_with(".py")) ++at;
    }
    if (slurm == "sbatch-" && size.empty()) continue;
    std::string name = size.empty() ? Spell(flag.name).substr(2) : slurm + size;
    std::ranges::replace(name, '_', '-');
    AddFlag(name, std::move(flag));
  }
}

// Within a command the last value wins, as in argparse.
void ScriptFlags::AddFlag(const std::string& name, Flag flag) {
  if (const auto earlier = flags_.find(name); earlier != flags_.end()) {
    Flag& other = earlier->second;
    const bool differs =
        other.command != flag.command && SpellAll(other.values) != SpellAll(flag.values);
    flag.conflicting_line = differs ? other.name[0].line : other.conflicting_line;
    flag.commands = std::move(other.commands);
  }
  flag.commands.insert(flag.command);
  flags_[name] = std::move(flag);
}

Location ScriptFlags::Where(const std::string& name) const {
  const auto found = flags_.find(name);
  if (found == flags_.end()) return {.file = file_, .label = fmt::format("`--{}`", name)};
  return {file_, found->second.name[0].line, 1, Quoted(Spell(found->second.name))};
}

const ScriptFlags::Flag* ScriptFlags::Certain(const std::string& name) {
  const auto found = flags_.find(name);
  if (found == flags_.end()) return nullptr;
  Flag& flag = found->second;
  flag.read = true;
  const Location where = Where(name);
  if (flag.conflicting_line != 0) {
    Refuse(where,
           fmt::format("{} has another value in the command on line {}", where.label,
                       flag.conflicting_line),
           "keep only the command to check, or give its flags in a file of their own");
  }
  for (int command = 1; flag.command != 0 && command <= std::ssize(training_lines_); ++command) {
    if (flag.commands.contains(command)) continue;
    Refuse(where,
           fmt::format("{} is missing from the command on line {}, and ppc cannot tell which "
                       "command is the job",
                       where.label, training_lines_[command - 1]),
           "keep only the command to check, or give its flags in a file of their own");
  }
  int doubt = DoubtOf(flag.name);
  for (const ShellText& value : flag.values) {
    if (doubt == 0 && flag.needed) doubt = DoubtOf(value);
  }
  if (doubt == 0) return &flag;
  const Doubt& why = script_.doubts[doubt];
  Refuse(
      where, fmt::format("{} is not known without running the script: {}", where.label, why.reason),
      why.variable.empty()
          ? "write the value in its place, or give the variable that holds it with --set NAME=VALUE"
          : fmt::format("give it with --set {}=VALUE", why.variable));
}

bool ScriptFlags::Has(const std::string& name) { return Certain(name) != nullptr; }

std::optional<std::string> ScriptFlags::Text(const std::string& name) {
  if (flags_.contains(name)) flags_[name].needed = true;
  const Flag* flag = Certain(name);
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
  Flag& flag = flags_[name];
  flag.needed = true;
  flag.values.insert(flag.values.end(), flag.more.begin(), flag.more.end());
  flag.more.clear();
  std::vector<std::string> values;
  for (const ShellText& value : Certain(name)->values) values.push_back(Spell(value));
  return values;
}

std::vector<std::string> ScriptFlags::Unread() const {
  std::vector<std::string> names;
  for (const auto& [name, flag] : flags_) {
    if (!flag.read && !IsOfSlurm(name)) names.push_back(name);
  }
  return names;
}

void ScriptFlags::ListDoubts(Importer& importer) const {
  for (const Unfollowed& each : script_.unfollowed)
    importer.NotModelled({file_, each.line, 1, each.label}, each.consequence);
  for (const ShellText& word : strays_) {
    importer.NotModelled({file_, word[0].line, 1, Quoted(Spell(word))},
                         "it may hold further flags, but " + script_.doubts[DoubtOf(word)].reason);
  }
  std::vector<std::string> left;
  for (const auto& [name, flag] : flags_) {
    if (!flag.values.empty() && DoubtOf(flag.values[0]) != 0 && !IsOfSlurm(name))
      left.push_back(fmt::format("--{} {}", name, Spell(flag.values[0])));
  }
  if (!left.empty())
    importer.NotModelled({.file = file_, .label = "left as shell variables"},
                         JoinWords(left, "and"));
  std::vector<std::string> defaulted;
  for (const std::string& name : std::set(script_.defaulted.begin(), script_.defaulted.end()))
    defaulted.push_back("$" + name);
  if (!defaulted.empty())
    importer.Assume(
        fmt::format("the script's defaults hold for {} (--set)", JoinWords(defaulted, "and")));
}

}  // namespace ppc::importer
