#include "frontends/shell_slurm.h"

#include <fmt/format.h>

#include "frontends/facts.h"

namespace ppc::importer {
namespace {

struct Repeated {
  std::string_view option;
  char letter;
  std::string_view variable;
};
constexpr Repeated kRepeated[] = {
    {"account", 'A', "SLURM_JOB_ACCOUNT"},
    {"cpus-per-gpu", 0, "SLURM_CPUS_PER_GPU"},
    {"cpus-per-task", 'c', "SLURM_CPUS_PER_TASK"},
    {"gpus", 'G', "SLURM_GPUS"},
    {"gpus-per-node", 0, "SLURM_GPUS_PER_NODE"},
    {"gpus-per-socket", 0, "SLURM_GPUS_PER_SOCKET"},
    {"gpus-per-task", 0, "SLURM_GPUS_PER_TASK"},
    {"job-name", 'J', "SLURM_JOB_NAME"},
    {"nodes", 'N', "SLURM_JOB_NUM_NODES"},
    {"ntasks", 'n', "SLURM_NTASKS"},
    {"ntasks-per-core", 0, "SLURM_NTASKS_PER_CORE"},
    {"ntasks-per-gpu", 0, "SLURM_NTASKS_PER_GPU"},
    {"ntasks-per-node", 0, "SLURM_NTASKS_PER_NODE"},
    {"ntasks-per-socket", 0, "SLURM_NTASKS_PER_SOCKET"},
    {"partition", 'p', "SLURM_JOB_PARTITION"},
    {"qos", 'q', "SLURM_JOB_QOS"},
};

bool TakesNoValue(const std::string& option) {
  return option.starts_with("--no-") || IsAmong(option, {"-l",
                                                         "-u",
                                                         "-v",
                                                         "-K",
                                                         "-k",
                                                         "-O",
                                                         "-Q",
                                                         "-s",
                                                         "-X",
                                                         "--label",
                                                         "--exclusive",
                                                         "--overlap",
                                                         "--exact",
                                                         "--unbuffered",
                                                         "--verbose",
                                                         "--quiet",
                                                         "--pty",
                                                         "--requeue",
                                                         "--overcommit",
                                                         "--oversubscribe",
                                                         "--contiguous",
                                                         "--parsable",
                                                         "--kill-on-bad-exit"});
}

bool IsProgram(const ShellText& word) {
  const std::string path = Spell(word);
  const std::string_view name = BaseName(path);
  return name.starts_with("python") || name.ends_with(".py") || name.ends_with(".sh") ||
         IsAmong(name, {"torchrun", "deepspeed", "bash", "sh"});
}

}  // namespace

bool IsSlurmCommand(const ShellText& word) {
  return IsAmong(BaseName(Spell(word)), {"srun", "sbatch"});
}

std::vector<SlurmOption> ReadSlurmOptions(const ShellWords& words, size_t& at) {
  std::vector<SlurmOption> options;
  for (; at < words.size(); ++at) {
    const ShellText& word = words[at];
    if (IsPlaceholder(word)) {
      options.push_back({.written = word});
      continue;
    }
    if (word.size() < 2 || word[0].c != '-') break;
    const auto end = IsFlag(word) ? std::ranges::find(word, '=', &ShellChar::c) : word.begin() + 2;
    SlurmOption option{.written = {word.begin(), end}};
    const std::string written = Spell(option.written);
    const auto* known = std::ranges::find(kRepeated, written[1], &Repeated::letter);
    option.name = IsFlag(word)                   ? written.substr(2)
                  : known == std::end(kRepeated) ? written
                                                 : std::string(known->option);
    if (option.name == "tasks-per-node") option.name = "ntasks-per-node";
    if (end != word.end()) {
      option.value.assign(end + (end->c == '=' ? 1 : 0), word.end());
    } else if (at + 1 < words.size() && !TakesNoValue(written) && !IsProgram(words[at + 1]) &&
               !Spell(words[at + 1]).starts_with('-')) {
      option.value = words[++at];
    }
    options.push_back(std::move(option));
  }
  return options;
}

std::vector<ShellWords> ReadSlurmDirectives(const ShellText& script) {
  std::vector<ShellWords> directives;
  for (auto start = script.begin(); start != script.end();) {
    const auto end = std::ranges::find(start, script.end(), '\n', &ShellChar::c);
    ShellText line(start, end);
    start = end == script.end() ? end : end + 1;
    std::erase_if(line, [](ShellChar each) { return each.c == '"' || each.c == '\''; });
    ShellWords words = SplitAtSpaces(line);
    if (!words.empty() && words[0][0].c != '#') break;
    if (words.empty() || line[0].c != '#' || Spell(words[0]) != "#SBATCH") continue;
    const auto comment = std::find_if(words.begin() + 1, words.end(),
                                      [](const ShellText& word) { return word[0].c == '#'; });
    directives.emplace_back(words.begin() + 1, comment);
  }
  return directives;
}

std::map<std::string, ShellText> SlurmVariables(const std::vector<SlurmOption>& options) {
  std::map<std::string, ShellText> values;
  std::map<std::string, ShellText> variables;
  for (const SlurmOption& option : options) values[option.name] = option.value;
  for (const Repeated& each : kRepeated) {
    if (const auto found = values.find(std::string(each.option)); found != values.end())
      variables[std::string(each.variable)] = found->second;
  }
  // 0 if it is not known. A count of GPUs may follow their kind, as in gpu:a100:8.
  const auto count = [&](const std::string& name) -> int64_t {
    if (!values.contains(name) || DoubtOf(values[name]) != 0) return 0;
    const std::string text = Spell(values[name]);
    if (name == "gres" && (!text.starts_with("gpu:") || text.find(',') != std::string::npos))
      return 0;
    const int64_t number = ParseInteger(text.substr(text.rfind(':') + 1)).value_or(0);
    return number > 0 && number <= kLargestSize ? number : 0;
  };
  const ShellChar at = options.empty() ? ShellChar() : options.back().written[0];
  const auto written = [&](int64_t number) {
    return number > 0 ? Written(std::to_string(number), at) : ShellText();
  };
  const auto share = [](int64_t all, int64_t parts) {
    return parts > 0 && all % parts == 0 ? all / parts : 0;
  };
  int64_t nodes = count("nodes");  // A range, such as 2-4, leaves the choice to Slurm.
  int64_t on_node = count("ntasks-per-node");
  if (!values.contains("nodes")) nodes = share(count("ntasks"), on_node);
  if (DoubtOf(variables["SLURM_JOB_NUM_NODES"]) == 0)
    variables["SLURM_JOB_NUM_NODES"] = written(nodes);
  variables["SLURM_NNODES"] = variables["SLURM_JOB_NUM_NODES"];
  if (!values.contains("ntasks") && values.contains("ntasks-per-node"))
    variables["SLURM_NTASKS"] = written(nodes * on_node);
  if (variables.contains("SLURM_NTASKS")) variables["SLURM_NPROCS"] = variables["SLURM_NTASKS"];
  if (values.contains("ntasks") && count("ntasks") != nodes * on_node)
    on_node = nodes == 1 ? count("ntasks") : 0;
  variables["SLURM_TASKS_PER_NODE"] = nodes > 1 && on_node > 0
                                          ? Written(fmt::format("{}(x{})", on_node, nodes), at)
                                          : written(nodes * on_node);
  // With --exclusive a job gets all of a node's GPUs, however many it asks for.
  const int64_t gpus = std::max({count("gpus-per-node"), count("gres"),
                                 count("gpus-per-task") * on_node, nodes == 1 ? count("gpus") : 0});
  variables["SLURM_GPUS_ON_NODE"] = written(values.contains("exclusive") ? 0 : gpus);
  return variables;
}

bool IsAlwaysSetBySlurm(std::string_view variable) {
  return variable.starts_with("SLURM_JOB") ||
         (variable.starts_with("SLURM_") && variable != "SLURM_NPROCS" &&
          std::ranges::find(kRepeated, variable, &Repeated::variable) == std::end(kRepeated));
}

}  // namespace ppc::importer
