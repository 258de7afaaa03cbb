// Reads a Megatron job. A flag is read, known to change at most the speed, or refused.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "frontends/deepspeed_written.h"
#include "frontends/megatron_flags.h"
#include "frontends/megatron_job.h"
#include "frontends/megatron_log.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// The flags do not say which model the program builds from them.
void CheckProgram(MegatronJob& job) {
  if (job.HasDeclaredLayers()) return;
  constexpr std::string_view kOtherModels[] = {
      "bert", "t5",    "ul2",  "mt0",    "retro", "ict", "mamba",      "hybrid", "vlm",
      "vl",   "llava", "mimo", "vision", "vit",   "rl",  "multimodal", "lora"};
  const std::string& program = job.script().Program();
  const std::string lower = Lowered(program);
  const std::vector<std::string_view> words = Pieces(lower, "_-.");
  const std::string tokenizer = job.Hint("tokenizer-type");
  const bool by_program = std::ranges::find_first_of(words, kOtherModels) != words.end();
  if (by_program || tokenizer.starts_with("bert") ||
      tokenizer.find("multimodal") != std::string::npos) {
    Refuse(by_program ? Location{job.Where("").file} : job.Where("tokenizer-type"),
           fmt::format("{} is for another kind of job than training a GPT, whose layers ppc knows",
                       by_program ? Quoted(program) : "the tokenizer"),
           "declare the layers in a model, and give it with --model");
  }
  if (!program.empty() && program != "pretrain_gpt.py")
    job.importer.Assume(fmt::format(
        "{} trains the model that pretrain_gpt.py builds from these flags", Quoted(program)));
}

bool IsNeutral(MegatronJob& job, const std::string& name, std::string_view neutral) {
  if (!job.Has(name)) return true;
  if (neutral.empty()) return false;
  const std::string value = Lowered(*job.Text(name));
  return std::ranges::any_of(Pieces(neutral, "|"), [&](std::string_view each) {
    return value == each || (ParseReal(value) && ParseReal(value) == ParseReal(each));
  });
}

void AddUnknown(MegatronJob& job, const std::vector<std::string>& names, Diagnostics& faults) {
  const std::vector<std::string> known = KnownFlags();
  std::vector<std::string> shown;
  for (const std::string& name : names) {
    const std::string closest = job.is_log() ? "" : Closest(name, known);
    shown.push_back(Quoted("--" + name) +
                    (closest.empty() ? "" : fmt::format(" (did you mean `--{}`?)", closest)));
  }
  const bool are_plain = std::ranges::all_of(names, [](const std::string& name) {
    return std::ranges::all_of(name,
                               [](unsigned char c) { return std::isalnum(c) != 0 || c == '-'; });
  });
  faults
      .Error(Code::kBadInput,
             fmt::format("ppc does not know {}, and so cannot tell which job this is",
                         JoinWords(shown, "or")))
      .At(job.Where(names[0]))
      .Help(fmt::format("correct any misspelling; if the others change no size, batch, group or "
                        "memory, give --ignore-flag {}",
                        are_plain ? fmt::format("{}", fmt::join(names, ",")) : "NAME,NAME"));
}

void CheckFlags(MegatronJob& job) {
  Diagnostics refusals;
  std::vector<std::string> unknown;
  std::map<std::string_view, std::vector<std::string>> unpriced;
  for (const std::string& name : job.names()) {
    const FlagClass known = ClassOfFlag(name);
    if (known.kind == FlagKind::kUnpriced) unpriced[known.reason].push_back("--" + name);
    try {
      // Where a variable is in the name, `Has` asks for it.
      if (known.kind == FlagKind::kUnknown &&
          (name.find('$') == std::string::npos || job.Has(name)))
        unknown.push_back(name);
      if (known.kind == FlagKind::kRefused && !IsNeutral(job, name, known.neutral))
        job.CannotModel(name, known.reason, known.remedy);
    } catch (const Error& error) {
      refusals.Append(error.diagnostics());
    }
  }
  Diagnostics faults;
  if (!unknown.empty()) AddUnknown(job, unknown, faults);
  faults.Append(refusals);
  if (!faults.ok()) throw Error(std::move(faults));
  for (const auto& [reason, names] : unpriced)
    job.importer.NotModelled({.file = job.Where("").file, .label = JoinWords(names, "and")},
                             std::string(reason));
}

}  // namespace

void ReadMegatronFlags(const std::string& file_or_flags, Importer& importer) {
  std::optional<ScriptFlags> logged = ReadMegatronLog(file_or_flags, importer);
  const bool is_log = logged.has_value();
  MegatronJob job(
      is_log ? std::move(*logged) : ScriptFlags(file_or_flags, importer.request.variables), is_log,
      importer);
  CheckProgram(job);
  CheckFlags(job);
  ReadMegatronCluster(job);
  ReadMegatronBatch(job);
  ReadMegatronModel(job);
  if (job.names().contains("deepspeed-config") && job.Has("deepspeed"))
    job.facts.written_config = ReadWrittenConfig(job.script().shell(), importer);
  ReadMegatronMethod(job);
  ReadMegatronStages(job);
  job.script().ListDoubts(importer);
}

}  // namespace ppc::importer
