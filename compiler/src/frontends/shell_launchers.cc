// Commands that start other code: `source`, `eval`, `bash -c`, `srun` and other scripts.
#include <fmt/format.h>

#include <fstream>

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

// These files put programs on the path, and know nothing of a job.
bool SetsUpTools(const std::string& path) {
  // A job's own files often have these two names as well.
  const std::string folder = Lowered(path.substr(0, path.size() - BaseName(path).size()));
  if (BaseName(path) == "set_env.sh") return folder.find("ascend") != std::string::npos;
  if (BaseName(path) == "setup-env.sh") return folder.find("spack") != std::string::npos;
  return path.starts_with("/etc/") || path.ends_with("/init/bash") ||
         IsAmong(BaseName(path), {"activate", "conda.sh", "mamba.sh", ".bashrc", ".bash_profile",
                                  ".profile", "setvars.sh"});
}

bool IsShell(const ShellText& word) {
  return IsAmong(BaseName(Spell(word)), {"bash", "sh", "zsh", "dash"});
}

// No job has a function or a script of its own by these names.
bool IsCommonProgram(std::string_view name) {
  return name.starts_with("python") ||
         IsAmong(name, {"accelerate", "apptainer",   "aprun",  "awk",      "basename", "bash",
                        "cat",        "chmod",       "conda",  "cp",       "curl",     "cut",
                        "date",       "deepspeed",   "df",     "dirname",  "docker",   "env",
                        "find",       "free",        "git",    "grep",     "head",     "horovodrun",
                        "hostname",   "ibrun",       "jsrun",  "kill",     "ln",       "ls",
                        "mamba",      "micromamba",  "mkdir",  "ml",       "module",   "mpiexec",
                        "mpirun",     "mv",          "nohup",  "nsys",     "numactl",  "pdsh",
                        "pip",        "pip3",        "pkill",  "printenv", "pwd",      "realpath",
                        "rm",         "rsync",       "sbatch", "scontrol", "scp",      "sed",
                        "sh",         "singularity", "sleep",  "sort",     "spack",    "srun",
                        "ssh",        "sudo",        "tail",   "tar",      "tee",      "time",
                        "timeout",    "torchrun",    "touch",  "tr",       "umask",    "uv",
                        "wandb",      "wc",          "wget",   "which"});
}

// Whether the word is a script that the command starts, as against one that it copies or lists.
bool IsStarted(std::span<const ShellText> words, size_t at, bool in_shell, bool gets_training) {
  const std::string text = Spell(words[at]);
  if (text.starts_with('-') || text.find('=') != std::string::npos) return false;
  if (at > 0 && IsShell(words[at - 1])) return !text.empty();
  if (!IsScript(text) || (at > 0 && Spell(words[at - 1]).starts_with("--venv"))) return false;
  return at == 0 || in_shell || gets_training ||
         IsAmong(BaseName(Spell(words[0])),
                 {"apptainer", "docker", "env", "mpiexec", "mpirun", "nohup", "pdsh", "sbatch",
                  "setsid", "singularity", "srun", "ssh", "sudo", "timeout"});
}

// The options of #SBATCH lines that say how many devices a job gets.
std::string DevicesOf(const std::vector<ShellWords>& directives) {
  std::string text;
  for (const ShellWords& directive : directives) {
    size_t at = 0;
    for (const SlurmOption& option : ReadSlurmOptions(directive, at)) {
      if (option.name == "nodes" || option.name == "gres" || option.name.starts_with("ntasks") ||
          option.name.starts_with("gpus"))
        text += fmt::format("{}={} ", option.name, Spell(option.value));
    }
  }
  return text;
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
  const std::optional<Code> code = SetsUpTools(path) ? std::nullopt : FindCode(operands[0]);
  if (!code) {
    // The start of the path does not help to find the file.
    const auto rest = std::ranges::find(operands[0], 0, &ShellChar::doubt);
    const std::span<const ShellChar> name = std::span(operands[0]).last(BaseName(path).size());
    const int doubt = doubts_.Union(doubts_.Union(name), doubts_.Union({rest, operands[0].end()}));
    NoteUnread(Quoted("source " + path), SetsUpTools(path),
               {.variables = doubts_[doubt].variables, .remedy = HowToSupply(operands[0])});
    if (!SetsUpTools(path)) scope_.unread_code = variables_.state.unread;
    return doubts_.Undecided();
  }
  const Commands& commands = Keep(code->text);
  open_files_.push_back(code->file);
  const Truth status = InFrame(
      commands, operands.size() > 1 ? std::optional(operands.subspan(1)) : std::nullopt, false);
  open_files_.pop_back();
  return status;
}

Truth Reader::Evaluate(const ShellText& code) {
  const ShellWords words = SplitAtSpaces(code);
  const bool is_unknown = !words.empty() && !HoldsFlags(code) && words[0][0].opaque &&
                          (words.size() == 1 || Spell(words[0]).find('=') != std::string::npos);
  if (!is_unknown) return Run(Keep(code));
  const bool sets_up_tools =
      IsAmong(Spell(code), {"$(conda)", "$(mamba)", "$(micromamba)", "$(pyenv)", "$(spack)"});
  NoteUnread(Quoted("eval " + Spell(code)), sets_up_tools, doubts_[doubts_.Union(code)]);
  if (!sets_up_tools) scope_.unread_code = variables_.state.unread;
  return doubts_.Undecided();
}

// As `./launch` may be. After a launcher, a path that is not found is more likely a folder.
bool Reader::IsScriptWithoutExtension(const ShellText& word, bool is_first) {
  const std::string path = Spell(word);
  const std::string_view name = BaseName(path);
  if (name.size() == path.size() || name.find('.') != std::string::npos || IsCommonProgram(name) ||
      path.find_first_of("= ") != std::string::npos)
    return false;
  const std::optional<std::string> file = FindFile(word);
  if (!file) return is_first;
  std::array<char, 128> start{};
  std::ifstream(*file).getline(start.data(), start.size());
  const std::string line = start.data();
  if (!line.starts_with("#!")) return is_first && !line.starts_with("\177ELF");
  return std::ranges::any_of(SplitAtSpaces(Written(line, {})), IsShell);
}

// Code that ppc could not read may have defined the command.
void Reader::DoubtUnreadFunction(const ShellText& command, bool gets_training) {
  const std::string name = Spell(command);
  if (scope_.unread_code == 0 || !IsName(name) || IsCommonProgram(name)) return;
  const Doubt why = doubts_[scope_.unread_code];
  if (gets_training) {
    Refuse(script_.Place(command[0]),
           fmt::format("{} may be a function that adds flags of its own: {}", Quoted(name),
                       why.reason),
           why.remedy.empty() ? "give all the flags in a file of their own" : why.remedy);
  }
  variables_.DistrustAll(why);
}

bool Reader::RunScript(std::span<const ShellText> words, size_t at) {
  const std::string name = Quoted(Spell(words[at]));
  if (const std::optional<Code> code = FindCode(words[at])) {
    open_files_.push_back(code->file);
    RunChild(words.first(at), code->text, words.subspan(at + 1), Spell(words[0]) == "sbatch");
    open_files_.pop_back();
    return true;
  }
  script_.unread_script = script_.Place(variables_.at, name);
  if (!MentionsTraining(JoinWithSpaces(words))) return false;
  Refuse(script_.Place(words[at].back()),
         fmt::format("{} may add flags of its own, and ppc cannot read it", name),
         HowToSupply(words[at]) + ", or give all the flags in a file of their own");
}

Truth Reader::Launch(const ShellWords& words, const std::optional<ShellText>& input) {
  const std::span<const ShellText> all = words;
  const bool has_program = std::ranges::any_of(
      words, [](const ShellText& word) { return Spell(word).ends_with(".py"); });
  // Found once, since a command may list thousands of data files.
  const size_t training_end =
      std::ranges::find_if(words.rbegin(), words.rend(), MentionsTraining).base() - words.begin();
  bool in_shell = false;
  bool names_script = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string text = Spell(words[i]);
    const bool has_spaces = std::ranges::any_of(words[i], IsSpace);
    const bool gets_training = i < training_end;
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
        HoldsFlags(words[i]) && gets_training)
      return RunChild(all.first(i), JoinWithSpaces(all.subspan(i)), {}, false);
    const bool is_script =
        IsStarted(all, i, in_shell, gets_training) ||
        ((i == 0 || gets_training) && IsScriptWithoutExtension(words[i], i == 0));
    if (!is_script) continue;
    if (RunScript(all, i)) return doubts_.Undecided();
    names_script = true;
  }
  // Without a script, these read their commands from the input.
  const bool is_submitted = Spell(words[0]) == "sbatch";
  if (input && !names_script && !has_program &&
      (in_shell || is_submitted || Spell(words[0]) == "ssh") &&
      (HoldsFlags(*input) || std::ranges::any_of(SplitAtSpaces(*input), [](const ShellText& word) {
         return IsScript(Spell(word)) || Spell(word).ends_with(".py");
       })))
    return RunChild(all, *input, {}, is_submitted);
  DoubtUnreadFunction(words[0], training_end > 0);
  NoteDeepSpeedConfig(words);
  if (!names_script && !IsFlag(words[0]) && training_end == 0) NoteChangedFiles(words, input);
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
  std::vector<ShellWords> directives = script_.directives;
  if (is_submitted) script_.directives = ReadSlurmDirectives(code);
  const size_t first_command = script_.commands.size();
  const bool in_slurm = variables_.in_slurm;
  InSubshell([&] {
    PassEnvironment(launcher);
    scope_.loops.clear();
    scope_.frames.clear();
    scope_.launcher.insert(scope_.launcher.end(), launcher.begin(), launcher.end());
    if (std::ranges::any_of(launcher, IsSlurmCommand)) SetSlurmVariables();
    SetArguments(arguments);
    return Run(Keep(code));
  });
  variables_.in_slurm = in_slurm;
  if (is_submitted)
    KeepDirectives(std::exchange(script_.directives, std::move(directives)), first_command);
  return doubts_.Undecided();
}

// A script may submit other jobs too, such as one that converts the checkpoint.
void Reader::KeepDirectives(std::vector<ShellWords> directives, size_t first_command) {
  if (std::ranges::none_of(
          std::span(script_.commands).subspan(first_command),
          [](const ShellCommand& each) { return MentionsTraining(JoinWithSpaces(each.words)); }))
    return;
  if (submitted_ && DevicesOf(*submitted_) != DevicesOf(directives)) {
    Refuse(script_.Place(variables_.at),
           "the script submits trainings whose #SBATCH lines ask for different devices",
           "keep only the one to check, or choose it with --set");
  }
  submitted_ = std::move(directives);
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
