#include "ppc/compiler/import.h"

#include <fmt/format.h>

#include <algorithm>

#include "frontends/assembly.h"
#include "ppc/compiler/compile.h"
#include "ppc/schemas/job.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace importer {
namespace {

int ParseEnum(const google::protobuf::EnumDescriptor& type, const std::string& name,
              std::string_view option) {
  std::string wanted = Lowered(name);
  std::ranges::replace(wanted, '-', '_');
  std::vector<std::string> names;
  for (int i = 0; i < type.value_count(); ++i) {
    names.emplace_back(type.value(i)->name());
    if (Lowered(names.back()) == wanted) return type.value(i)->number();
  }
  Refuse({}, fmt::format("{} cannot be {}", option, Quoted(name)),
         "give " + JoinWords(names, "or"));
}

v1::DType ParseDtype(const std::string& name) {
  const std::string lower = Lowered(name);
  if (lower == "f32" || lower == "fp32" || lower == "float32") return v1::F32;
  if (lower == "f16" || lower == "fp16" || lower == "float16") return v1::F16;
  if (lower == "bf16" || lower == "bfloat16") return v1::BF16;
  Refuse({}, fmt::format("--dtype cannot be {}", Quoted(name)), "give f32, f16 or bf16");
}

void ReadOptions(const ImportRequest& request, Facts& facts) {
  const auto option = [](Fact& fact, int64_t value, const char* name) {
    if (value != 0) fact = {value, {.label = name}, true};
  };
  option(facts.nodes, request.nodes, "--nodes");
  option(facts.devices_per_node, request.devices_per_node, "--devices-per-node");
  option(facts.pipeline, request.pipeline, "--stages");
  option(facts.tensor, request.tensor, "--tensor");
  option(facts.context, request.context, "--context");
  option(facts.global_batch, request.global_batch, "--global-batch");
  option(facts.micro_batch, request.micro_batch, "--micro-batch");
  option(facts.accumulation, request.accumulation, "--accumulation");
  option(facts.samples, request.samples, "--samples");
  option(facts.sequence_length, request.sequence_length, "--seq-len");
  option(facts.dtype, request.dtype.empty() ? 0 : ParseDtype(request.dtype), "--dtype");
  option(facts.expert, request.expert, "--expert");
  option(facts.vocabulary, request.vocabulary, "--vocab-size");
  estimate::Method& method = facts.method;
  method.framework = !request.megatron.empty()    ? Framework::kMegatron
                     : !request.deepspeed.empty() ? Framework::kDeepSpeed
                                                  : Framework::kPpc;
  method.f32_gradients = method.framework == Framework::kPpc;
  if (!request.last_batch.empty()) {
    facts.last_batch = static_cast<v1::Dataset::LastBatch>(
        ParseEnum(*v1::Dataset::LastBatch_descriptor(), request.last_batch, "--last-batch"));
  }
}

// Megatron's flags come after the config that they are compared with. DeepSpeed's config comes
// last, since what DeepSpeed refuses depends on the axes.
void ReadFiles(Importer& importer) {
  const ImportRequest& request = importer.request;
  Facts& facts = importer.facts;
  if (!request.hf_config.empty()) ReadHuggingFaceConfig(request.hf_config, importer);
  if (!request.hostfile.empty()) ReadHostfile(request.hostfile, importer);
  if (!request.megatron.empty()) ReadMegatronFlags(request.megatron, importer);
  if (!facts.pipeline) facts.pipeline.value = importer.result.model.cluster().pipeline();
  if (!facts.tensor) facts.tensor.value = importer.result.model.cluster().tensor();
  if (importer.HasDeepSpeedConfig()) ReadDeepSpeedConfig(importer);
  // The options that no file can contradict come last.
  estimate::Method& method = facts.method;
  method.expert_parallel = facts.expert.Or(1);
  if (!importer.HasDeepSpeedConfig()) method.zero = request.zero.value_or(method.zero);
  method.sequence_parallel |= request.sequence_parallel;
  if (request.recompute) method.recompute = {.blocks = estimate::Recomputation::kAll};
}

// No model is written that `ppc compile` could not even lay out.
void CheckModel(Importer& importer) {
  const std::optional<ModelFile>& base = importer.request.base;
  const ModelFile file{importer.result.model, base && !importer.facts.architecture
                                                  ? base->source
                                                  : SourceMap("the imported model")};
  importer.result.diagnostics.Append(CheckLayout(file));
}

void Run(Importer& importer) {
  const ImportRequest& request = importer.request;
  v1::Model& model = importer.result.model;
  if (request.base) model = request.base->model;
  ReadInputs(importer);
  const Sizes sizes = WriteSizes(importer);
  WriteLayers(sizes, WriteDevice(importer), importer);
  if (!request.megatron.empty()) CheckMegatronLimits(sizes, importer);
  if (!request.schedule.empty())
    model.mutable_schedule()->set_kind(ParseSchedule(request.schedule));
  CheckModel(importer);
}

}  // namespace

v1::Schedule::Kind ParseSchedule(const std::string& name) {
  // Its usual name, which no enumerator can have.
  if (Lowered(name) == "1f1b") return v1::Schedule::ONE_F_ONE_B;
  return static_cast<v1::Schedule::Kind>(
      ParseEnum(*v1::Schedule::Kind_descriptor(), name, "--schedule"));
}

void ReadInputs(Importer& importer) {
  ReadOptions(importer.request, importer.facts);
  ReadFiles(importer);
}

}  // namespace importer

Import ImportModel(const ImportRequest& request) {
  Import result;
  importer::Importer importer{request, result};
  try {
    importer::Run(importer);
  } catch (const Error& error) {
    result.diagnostics.Append(error.diagnostics());
  }
  return result;
}

}  // namespace ppc
