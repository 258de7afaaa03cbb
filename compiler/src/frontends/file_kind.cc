#include "frontends/file_kind.h"

#include <fmt/format.h>

#include <set>
#include <sstream>

#include "frontends/facts.h"
#include "frontends/shell_text.h"

namespace ppc::importer {
namespace {

constexpr std::string_view kByOptions =
    "give its sizes as options, such as --stages, --tensor, --micro-batch, --zero and --dtype";

struct Kind {
  std::string_view name;
  std::string_view keys;  // Any one of these, at the top, marks it.
  std::string_view help = kByOptions;
};
constexpr Kind kKinds[] = {
    {"a config of Accelerate", "compute_environment distributed_type deepspeed_config fsdp_config",
     "give the file that its `deepspeed_config_file` names with --deepspeed; or give its values "
     "with --zero, --dtype and --accumulation"},
    {"a config of GPT-NeoX", "pipe_parallel_size model_parallel_size make_vocab_size_divisible_by"},
    {"a config of axolotl", "base_model sequence_len sample_packing",
     "give the file that its `deepspeed` names with --deepspeed, and its sizes as options"},
    {"the arguments of Hugging Face's Trainer, or of LLaMA-Factory",
     "per_device_train_batch_size model_name_or_path",
     "give the file that its `deepspeed` names with --deepspeed, and its sizes as options"},
    {"a Hugging Face config", "model_type architectures transformers_version",
     "give it with --hf-config"},
    {"a config of NeMo", "exp_manager"},
    {"a config of Lightning or NeMo", "trainer seed_everything"},
    {"a config of torchtitan or nanotron", "parallelism"},
    {"a config of torchtitan", "job"},
    {"a config of LLM Foundry", "device_train_microbatch_size global_train_batch_size"},
    {"a config of torchtune", "checkpointer"},
    {"a config of Megatron",
     "language_model model_parallel MODEL_ARGS tensor_model_parallel_size "
     "pipeline_model_parallel_size"},
    {"a manifest of Kubernetes", "apiVersion", "give the script that its container runs"},
    {"a model of ppc", "layers cluster", "give it with --model"},
};

std::string Underscored(std::string key) {
  std::ranges::replace(key, '-', '_');
  return key;
}

// The line after any comments.
std::string FirstLine(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::string_view trimmed = Trimmed(line);
    if (!trimmed.empty() && trimmed[0] != '#' && !trimmed.starts_with("//"))
      return std::string(trimmed);
  }
  return "";
}

// The keys of the lines that are indented least, in JSON, YAML or TOML.
std::set<std::string> OuterKeys(const std::string& text) {
  std::set<std::string> keys;
  size_t least = SIZE_MAX;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const size_t start = line.find_first_not_of(" \t{[\"'");
    const size_t end = line.find_first_of(":=]\"' ", start);
    if (end == std::string::npos || !IsNameChar(line[start])) continue;
    const size_t indent = line.find_first_not_of(" \t");
    if (indent < least) keys.clear();
    least = std::min(least, indent);
    if (indent == least) keys.insert(Underscored(line.substr(start, end - start)));
  }
  return keys;
}

void RefuseKnownKind(const std::string& path, const std::set<std::string>& keys,
                     std::string_view wanted) {
  for (const Kind& kind : kKinds) {
    for (const std::string_view key : Pieces(kind.keys, " ")) {
      if (!keys.contains(std::string(key))) continue;
      Refuse({path},
             fmt::format("`{}` has `{}`, so it is {}, and not {}", path, key, kind.name, wanted),
             std::string(kind.help));
    }
  }
}

// "JSON", "YAML", "TOML", "Python" or "shell"; or "" if it is not plain which.
std::string_view LanguageOf(const std::string& path, const std::string& text) {
  const std::string first = FirstLine(text);
  if (text.starts_with("#!"))
    return text.substr(0, text.find('\n')).find("python") == std::string::npos ? "shell" : "Python";
  const std::string_view rest = std::string_view(first).substr(
      std::ranges::find_if_not(first, [](char c) { return IsNameChar(c) || c == '-'; }) -
      first.begin());
  const bool has_key = rest.size() < first.size() && first[0] != '-';
  if (path.ends_with(".py") || first.starts_with("import ") || first.starts_with("from ") ||
      first.starts_with(R"(""")"))
    return "Python";
  if (first.starts_with('{') && Trimmed(text.substr(text.find(first) + 1)).starts_with('"'))
    return "JSON";
  if (path.ends_with(".yaml") || path.ends_with(".yml") || first == "---" ||
      (has_key && (rest == ":" || rest.starts_with(": "))))
    return "YAML";
  if (path.ends_with(".toml") || (has_key && rest.starts_with(" = ")) ||
      (first.starts_with('[') && first.ends_with(']') && first.size() > 2 &&
       std::isalpha(static_cast<unsigned char>(first[1])) != 0 &&
       first.find(' ') == std::string::npos))
    return "TOML";
  if (path.ends_with(".json")) return "JSON";
  return path.ends_with(".sh") || first.starts_with("--") || (has_key && rest.starts_with('='))
             ? "shell"
             : "";
}

}  // namespace

void RequireShellScript(const std::string& path, const std::string& text) {
  const std::string_view language = LanguageOf(path, text);
  if (language.empty() || language == "shell") return;
  if (language != "Python") {
    std::set<std::string> keys = OuterKeys(text);
    try {
      for (const Value& member : ReadHjson(path).members) keys.insert(Underscored(member.key));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): Its lines have given the keys.
    }
    RefuseKnownKind(path, keys, "a launch script");
    if (keys.contains("zero_optimization") || keys.contains("train_batch_size") ||
        keys.contains("train_micro_batch_size_per_gpu"))
      Refuse({path}, fmt::format("`{}` is a config of DeepSpeed, and not a launch script", path),
             "give it with --deepspeed");
  }
  Refuse({path}, fmt::format("`{}` is {}, and not a shell script", path, language),
         "give the script that starts the job, the job's log, or its flags in quotes");
}

Value RequireDeepSpeedConfig(const std::string& path) {
  constexpr std::string_view kWanted = "a config of DeepSpeed";
  const std::string text = ReadText(path);
  const std::string_view language = LanguageOf(path, text);
  const auto refuse_language = [&] {
    Refuse({path},
           fmt::format("`{}` is {}, but a config of DeepSpeed is JSON", path,
                       language == "shell" ? "a shell script" : language),
           language == "shell"
               ? "give it with --megatron, and the file that it names or writes with --deepspeed"
               : "give the JSON file that DeepSpeed gets; or " + std::string(kByOptions));
  };
  std::optional<Value> config;
  try {
    config = ReadHjson(path);
  } catch (const Error&) {
    if (language != "Python" && language != "shell")
      RefuseKnownKind(path, OuterKeys(text), kWanted);
    if (!language.empty() && language != "JSON") refuse_language();
    throw;
  }
  std::set<std::string> keys;
  for (const Value& member : config->members) keys.insert(Underscored(member.key));
  RefuseKnownKind(path,
                  language == "YAML" && !FirstLine(text).starts_with('{') ? OuterKeys(text) : keys,
                  kWanted);
  // Hjson takes a nested key of YAML for the text of the key above it.
  if (std::ranges::any_of(config->members, [&](const Value& member) {
        return language == "YAML" && member.bare && member.text.find(':') != std::string::npos;
      }))
    refuse_language();
  return std::move(*config);
}

}  // namespace ppc::importer
