#include "frontends/megatron_job.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/text.h"

namespace ppc::importer {

MegatronJob::MegatronJob(ScriptFlags flags, bool is_log, Importer& importer)
    : importer(importer), facts(importer.facts), flags_(std::move(flags)), is_log_(is_log) {
  for (const std::string& name : flags_.Unread()) names_.insert(name);
  for (const auto& [fact, name] : {std::pair{&facts.nodes, "nnodes"},
                                   {&facts.devices_per_node, "nproc-per-node"},
                                   {&facts.pipeline, "pipeline-model-parallel-size"},
                                   {&facts.tensor, "tensor-model-parallel-size"},
                                   {&facts.context, "context-parallel-size"},
                                   {&facts.expert, "expert-model-parallel-size"},
                                   {&facts.micro_batch, "micro-batch-size"},
                                   {&facts.global_batch, "global-batch-size"},
                                   {&facts.samples, "train-samples"},
                                   {&facts.sequence_length, "seq-length"}}) {
    if (fact->from_option) flags_.Spare(name);
  }
  std::vector<std::string> listed;
  for (std::string name : importer.request.ignored_flags) {
    name.erase(0, name.find_first_not_of('-'));
    std::ranges::replace(name, '_', '-');
    if (names_.erase(name) == 0) continue;
    ignored_.insert(name);
    flags_.Spare(name);
    listed.push_back("--" + name);
  }
  if (!listed.empty())
    importer.Assume(
        fmt::format("the job is the same without {} (--ignore-flag)", JoinWords(listed, "and")));
}

bool MegatronJob::Has(const std::string& name) {
  return !ignored_.contains(name) && flags_.Has(name);
}

std::optional<std::string> MegatronJob::Text(const std::string& name) {
  return ignored_.contains(name) ? std::nullopt : flags_.Text(name);
}

std::vector<std::string> MegatronJob::Values(const std::string& name) {
  if (!Text(name)) return {};
  std::vector<std::string> words;
  for (const std::string& value : flags_.Values(name)) {
    for (const std::string_view word : Pieces(value, " \t\n")) words.emplace_back(word);
  }
  return words;
}

std::optional<int64_t> MegatronJob::Integer(const std::string& name, int64_t least) {
  return ignored_.contains(name) ? std::nullopt : flags_.Integer(name, least);
}

int64_t MegatronJob::Required(const std::string& name) {
  if (const auto value = Integer(name)) return *value;
  Refuse(Where(name), fmt::format("Megatron's flags lack --{}", name), "add it to them");
}

std::optional<double> MegatronJob::Real(const std::string& name) {
  const std::optional<std::string> text = Text(name);
  if (!text) return std::nullopt;
  if (const std::optional<double> value = ParseReal(*text)) return value;
  Refuse(Where(name),
         fmt::format("{} is {}, but must be a number", Where(name).label, Quoted(*text)),
         "correct the value");
}

std::string MegatronJob::Choice(const std::string& name,
                                std::initializer_list<std::string_view> choices) {
  const std::optional<std::string> text = Text(name);
  if (!text) return std::string(*choices.begin());
  if (std::ranges::count(choices, Lowered(*text)) > 0) return Lowered(*text);
  const std::vector<std::string> known(choices.begin(), choices.end());
  CannotModel(
      name, fmt::format("it is {}, and ppc knows only {}", Quoted(*text), JoinWords(known, "and")),
      "give one of those");
}

std::string MegatronJob::Hint(const std::string& name) {
  try {
    return Lowered(Text(name).value_or(""));
  } catch (const Error&) {
    return "";
  }
}

std::string MegatronJob::FirstOf(std::initializer_list<const char*> names) {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return Has(name); });
  return found == names.end() ? "" : *found;
}

void MegatronJob::Learn(Fact& fact, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    try {
      const std::optional<int64_t> value = Integer(name);
      if (!value) continue;
      importer.Learn(fact, *value, Where(name));
    } catch (const Error&) {
      if (!fact.from_option) throw;
    }
    return;
  }
}

bool MegatronJob::IsLegacy() const {
  return std::ranges::any_of(
      std::initializer_list<const char*>{
          "deepspeed", "deepspeed-config", "zero-stage", "no-pipeline-parallel",
          "pp-partition-method", "data-impl", "DDP-impl", "checkpoint-num-layers",
          "activations-checkpoint-method", "no-query-key-layer-scaling", "use-legacy-models"},
      [&](const char* name) { return names_.contains(name); });
}

bool MegatronJob::HasDeclaredLayers() const {
  return importer.request.hf_config.empty() && !importer.result.model.layers().empty();
}

int64_t MegatronJob::TensorAxis() const {
  return facts.tensor.Or(std::max(1U, importer.result.model.cluster().tensor()));
}

int64_t MegatronJob::PipelineAxis() const {
  return facts.pipeline.Or(std::max(1U, importer.result.model.cluster().pipeline()));
}

void MegatronJob::Reject(const std::string& name, const std::string& why, std::string help,
                         Code code) const {
  Refuse(Where(name), "Megatron would refuse this job: " + why, std::move(help), code);
}

void MegatronJob::CannotModel(const std::string& name, std::string_view reason,
                              std::string_view remedy) const {
  Refuse(Where(name), fmt::format("a job with `--{}` cannot be imported: {}", name, reason),
         fmt::format("{}; `--ignore-flag {}` leaves the flag out", remedy, name));
}

}  // namespace ppc::importer
