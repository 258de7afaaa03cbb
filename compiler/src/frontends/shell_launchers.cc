// Commands that start other code: `source`, `eval`, `bash -c`, `srun` and other scripts.
#include <fmt/format.h>

#include <filesystem>

#include "frontends/shell_reader.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {

bool MentionsTraining(const ShellText& text) {
  return std::ranges::any_of(SplitAtSpaces(text), [](const ShellText& word) {
    std::string flag = Spell(word);
    std::ranges::replace(flag, '_', '-');
    flag = flag.substr(0, flag.find('='));
    return IsFlag(word) &&
           (flag.find("-batch-size") != std::string::npos ||
            flag.find("-parallel-") != std::string::npos || flag.starts_with("--num-layers"));
  });
}

namespace shell {
namespace {

namespace fs = std::filesystem;

// These files put programs on the path, and know nothing of a job.
bool SetsUpTools(const std::string& path) {
  return path.starts_with("/etc/") || path.ends_with("/init/bash") ||
         IsAmong(BaseName(path), {"activate", "conda.sh", "mamba.sh", ".bashrc", ".bash_profile",
                                  ".profile", "setvars.sh", "set_env.sh", "setup-env.sh"});
}

bool IsShell(const ShellText& word) {
  return IsAmong(BaseName(Spell(word)), {"bash", "sh", "zsh", "dash"});
}

bool IsScript(const std::string& path) {
  return path.ends_with(".sh") || path.ends_with(".slurm") || path.ends_with(".sbatch");
}

}  // namespace

ShellText Reader::TextOf(const std::string& text, const std::string& file) {
  variables_.Spend(text.size());
  const auto known = std::ranges::find(script_.files, file);
  ShellChar at{.file = static_cast<uint16_t>(known - script_.files.begin()), .line = 1};
  if (known == script_.files.end()) script_.files.push_back(file);
  ShellText code;
  for (const char c : text) {
    at.c = c;
    code.push_back(at);
    at.line += c == '\n' ? 1 : 0;
  }
  return code;
}

const Commands& Reader::Keep(const ShellText& code) {
  variables_.Spend(code.size());
  return trees_.emplace_back(Parse(code, script_));
}

// The working folder is not known, and often neither is the start of the path. So the file is
// looked for from the folder of the script: by all that is known of its path, and then by its name.
std::optional<std::string> Reader::FindFile(const ShellText& path) {
  const auto known = std::ranges::find_if(path.rbegin(), path.rend(), &ShellChar::doubt).base();
  std::string rest = Spell({known, path.end()});
  if (known != path.begin() && !rest.starts_with('/')) return std::nullopt;
  if (known != path.begin()) rest.erase(0, rest.find_first_not_of('/'));
  for (const std::string& relative : {rest, std::string(BaseName(rest))}) {
    for (const std::string& script : {open_files_.back(), open_files_.front()}) {
      std::string file = (fs::path(script).parent_path() / relative).lexically_normal();
      std::error_code absent;
      if (!fs::is_regular_file(file, absent) ||
          std::ranges::any_of(open_files_, [&](const std::string& open) {
            return fs::equivalent(file, open, absent);
          }))
        continue;
      if (fs::path(Spell(path)).lexically_normal() != file)
        script_.assumed.insert(fmt::format("{} is the file `{}`", Quoted(Spell(path)), file));
      return file;
    }
  }
  return std::nullopt;
}

void Reader::NoteUnread(const std::string& label, bool sets_up_tools, Doubt why) {
  if (sets_up_tools) {
    script_.assumed.insert(label + " sets none of the job's variables");
    return;
  }
  script_.unread.try_emplace(label, script_.Place(variables_.at, label));
  why.kind = Doubt::Kind::kAnything;
  why.reason = fmt::format("{} on line {} may set any variable, and ppc cannot read it", label,
                           variables_.at.line);
  variables_.DistrustAll(why);
}

Truth Reader::Source(std::span<const ShellText> operands) {
  if (operands.empty()) return {false};
  const std::string path = Spell(operands[0]);
  const std::optional<std::string> file = SetsUpTools(path) ? std::nullopt : FindFile(operands[0]);
  if (!file) {
    const std::span<const ShellChar> name = std::span(operands[0]).last(BaseName(path).size());
    NoteUnread(Quoted("source " + path), SetsUpTools(path),
               {.variables = doubts_[doubts_.Union(name)].variables,
                .remedy = fmt::format("put {} beside the script", Quoted(Spell(name)))});
    return doubts_.Undecided();
  }
  const Commands& commands = Keep(TextOf(ReadText(*file), *file));
  open_files_.push_back(*file);
  const Truth status =
      InFrame(commands, operands.size() > 1 ? std::optional(operands.subspan(1)) : std::nullopt);
  open_files_.pop_back();
  return status;
}

Truth Reader::Evaluate(const ShellText& code) {
  const ShellWords words = SplitAtSpaces(code);
  const bool is_unknown = !words.empty() && !HoldsFlags(code) && words[0][0].opaque &&
                          (words.size() == 1 || Spell(words[0]).find('=') != std::string::npos);
  if (!is_unknown) return Run(Keep(code));
  NoteUnread(
      Quoted("eval " + Spell(code)),
      IsAmong(Spell(code), {"$(conda)", "$(mamba)", "$(micromamba)", "$(pyenv)", "$(spack)"}),
      doubts_[doubts_.Union(code)]);
  return doubts_.Undecided();
}

Truth Reader::Launch(const ShellWords& words) {
  const std::span<const ShellText> all = words;
  const bool has_program = std::ranges::any_of(
      words, [](const ShellText& word) { return Spell(word).ends_with(".py"); });
  bool in_shell = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string text = Spell(words[i]);
    const bool has_spaces = std::ranges::any_of(words[i], IsSpace);
    if (text.ends_with(".py") && !has_spaces) break;
    if (in_shell && text.starts_with('-') && !IsFlag(words[i]) && text.ends_with('c') &&
        i + 1 < words.size())
      return RunChild(all.first(i), words[i + 1], all.subspan(std::min(i + 3, words.size())),
                      false);
    in_shell |= IsShell(words[i]);
    // A whole command is often one quoted word, for `ssh` or `sbatch` to give to a shell.
    if (text.starts_with("--wrap="))
      return RunChild(all.first(i), {words[i].begin() + 7, words[i].end()}, {}, false);
    if (has_spaces && !Trimmed(text).starts_with("--") && !IsFlag(words[0]) &&
        HoldsFlags(words[i]) && MentionsTraining(JoinWithSpaces(all.subspan(i))))
      return RunChild(all.first(i), JoinWithSpaces(all.subspan(i)), {}, false);
    const bool is_submitted = Spell(words[0]) == "sbatch";
    if (!IsScript(text) || has_program || !(i == 0 || in_shell || IsSlurmCommand(words[0])))
      continue;
    if (const std::optional<std::string> file = FindFile(words[i])) {
      const ShellText code = TextOf(ReadText(*file), *file);
      open_files_.push_back(*file);
      RunChild(all.first(i), code, all.subspan(i + 1), is_submitted);
      open_files_.pop_back();
      return doubts_.Undecided();
    }
    if (MentionsTraining(JoinWithSpaces(words))) {
      Refuse(script_.Place(words[i].back()),
             fmt::format("{} may add flags of its own, and ppc cannot read it", Quoted(text)),
             "put it beside the script, or give all the flags in a file of their own");
    }
  }
  // A command whose name is in doubt may be one of the script's functions.
  if (DoubtOf(words[0]) != 0 && !has_program && !IsFlag(words[0]) && !calls_by_doubt_) {
    calls_by_doubt_ = true;
    Paths ends;
    for (const auto& function : Scope(scope_).functions) {
      if (IsPlaceholder(words[0]) || std::ranges::any_of(words, [&](const ShellText& word) {
            return Spell(word) == function.first;
          }))
        RunMaybe(doubts_.Union(words[0]), ends,
                 [&] { return Call(function.first, all.subspan(1)); });
    }
    variables_.Resume(std::move(ends));
    calls_by_doubt_ = false;
  }
  ShellCommand command{IsFlag(words[0]) ? ShellWords() : scope_.launcher, condition_};
  command.words.insert(command.words.end(), words.begin(), words.end());
  for (const ShellText& word : command.words) variables_.Spend(word.size());
  script_.commands.push_back(std::move(command));
  // As in `if $USE_FP8; then`.
  return words.size() == 1 && DoubtOf(words[0]) != 0 ? Truth{.doubt = doubts_.Union(words[0])}
                                                     : doubts_.Undecided();
}

Truth Reader::RunChild(std::span<const ShellText> launcher, const ShellText& code,
                       std::span<const ShellText> arguments, bool is_submitted) {
  if (is_submitted) script_.directives = ReadSlurmDirectives(code);
  const bool in_slurm = variables_.in_slurm;
  InSubshell([&] {
    HideUnexported();
    scope_.loops.clear();
    scope_.frames.clear();
    scope_.launcher.insert(scope_.launcher.end(), launcher.begin(), launcher.end());
    if (std::ranges::any_of(launcher, IsSlurmCommand)) SetSlurmVariables();
    for (const ShellText& word : launcher) {  // as in `env TP=2` or `--export=ALL,TP=2`
      const bool is_list = Spell(word).starts_with("--export=");
      for (auto start = word.begin() + (is_list ? 9 : 0); start < word.end();) {
        const auto end =
            is_list ? std::ranges::find(start, word.end(), ',', &ShellChar::c) : word.end();
        const auto equals = std::ranges::find(start, end, '=', &ShellChar::c);
        if (const std::string name = Spell({start, equals}); equals != end && IsName(name)) {
          variables_.Assign(name, ShellText(equals + 1, end));
          scope_.exported.insert(name);
        }
        start = end == word.end() ? end : end + 1;
      }
    }
    SetArguments(arguments);
    return Run(Keep(code));
  });
  variables_.in_slurm = in_slurm;
  return doubts_.Undecided();
}

void Reader::HideUnexported() {
  for (const auto& [name, variable] : State(variables_.state).variables) {
    if (scope_.exported.contains(name) || variables_.IsGiven(name) || name.starts_with("SLURM_"))
      continue;
    // Without these flags no job starts, so the variable can only have been exported outside.
    const std::string text = Spell(JoinWithSpaces(variable->items));
    if (!variable->is_array && (text.find("--micro-batch-size ") != std::string::npos ||
                                text.find("--num-layers ") != std::string::npos))
      continue;
    variables_.Put(
        name, {{variables_.Placeholder(
                  "$" + name, {Doubt::Kind::kUnset,
                               {name},
                               fmt::format("${} is not exported to the shell that line {} starts",
                                           name, variables_.at.line),
                               "export it"})}});
  }
  variables_.state.variables.erase("IFS");
}

// The options of a job step, or of sbatch's command line, win over the #SBATCH lines.
void Reader::SetSlurmVariables() {
  std::vector<SlurmOption> options;
  const auto add = [&](const ShellWords& words, size_t at) {
    for (SlurmOption& option : ReadSlurmOptions(words, at)) options.push_back(std::move(option));
  };
  for (const ShellWords& directive : script_.directives) add(directive, 0);
  for (size_t i = 0; i < scope_.launcher.size(); ++i) {
    if (IsSlurmCommand(scope_.launcher[i])) add(scope_.launcher, i + 1);
  }
  if (options.empty() && scope_.launcher.empty()) return;
  variables_.in_slurm = true;
  for (const char* name : {"SLURM_JOB_NUM_NODES", "SLURM_NNODES"}) {
    if (variables_.IsGiven(name))
      options.push_back({"nodes", Written(name, {}), variables_.Value(name)});
  }
  for (auto& [name, value] : SlurmVariables(options)) {
    if (value.empty()) {
      value = variables_.Placeholder(
          "$" + name,
          {Doubt::Kind::kValue, {name}, fmt::format("Slurm's options do not fix ${}", name)});
    }
    variables_.Assign(name, std::move(value));
  }
}

}  // namespace shell
}  // namespace ppc::importer
