// How a Megatron job trains: its precision, optimizer, sharding, recomputation and overlaps.
#include <fmt/format.h>

#include <algorithm>

#include "frontends/megatron_job.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

using estimate::Method;
using estimate::Recomputation;

constexpr std::string_view kUpperBound = "import the job without it for an upper bound";
constexpr std::string_view kDryRun = "check the job with `ppc dry-run`";

void ReadPrecision(MegatronJob& job, Method& method) {
  for (const auto& [flag, dtype] : {std::pair{"fp16", v1::F16}, {"bf16", v1::BF16}}) {
    if (job.Has(flag)) job.importer.Learn(job.facts.dtype, dtype, job.Where(flag));
  }
  const bool is_bf16 = job.facts.dtype.value == v1::BF16;
  method.f32_gradients = !(is_bf16 && job.Has("grad-reduce-in-bf16")) &&
                         (job.Has("accumulate-allreduce-grads-in-fp32") ||
                          (is_bf16 && job.Choice("main-grads-dtype", {"fp32", "bf16"}) == "fp32"));
  method.fp8 = !job.FirstOf({"fp8-format", "fp8-e4m3", "fp8-hybrid"}).empty();
  method.fp8_weights = job.Has("fp8-param-gather");
  if (method.fp8_weights && !method.fp8)
    job.Reject("fp8-param-gather", "--fp8-param-gather needs --fp8-format", "add it");
}

// Transformer Engine fuses attention in 16 bits. Megatron's own layers do not, though the legacy
// ones can call FlashAttention.
void ReadAttentionKernel(MegatronJob& job, Method& method) {
  if (job.Has("spec") && job.Text("spec") != "local" && !job.HasDeclaredLayers())
    job.CannotModel("spec", "the layers are those of the code that it names",
                    "declare the layers in a model, and give it with --model");
  const std::string backend =
      job.Choice("attention-backend", {"auto", "flash", "fused", "unfused", "local"});
  const bool is_local =
      (job.Has("transformer-impl")
           ? job.Choice("transformer-impl", {"transformer_engine", "local"}) == "local"
           : job.IsLegacy()) ||
      job.Has("spec");
  const bool calls_flash =
      job.IsLegacy() && !job.FirstOf({"use-flash-attn", "use-flash-attn-v1", "use-flash-attn-v2",
                                      "use-flash-attn-triton", "use-flash-attn-builder"})
                             .empty();
  const bool is_f32 = job.facts.dtype.Or(v1::F32) == v1::F32 && !job.importer.HasDeepSpeedConfig();
  method.score_matrix =
      backend == "unfused" || backend == "local" || is_f32 || (is_local && !calls_flash);
  // The fused softmax takes up to this many keys.
  const bool fuses_softmax =
      !job.Has("no-masked-softmax-fusion") && job.facts.sequence_length.value <= 4096;
  const bool widens =
      !job.FirstOf({"attention-softmax-in-fp32", "apply-query-key-layer-scaling"}).empty();
  method.f32_scores = widens && !fuses_softmax && !is_f32;
  method.unfused_gate = job.Has("no-bias-swiglu-fusion");
}

// A shorter sequence's mask takes less than 256 MiB. Bare flags say nothing of the data loader.
void ReadMask(MegatronJob& job, Method& method) {
  constexpr char kFlag[] = "no-create-attention-mask-in-dataloader";
  if (job.Has(kFlag) || job.facts.sequence_length.value < 16384) return;
  method.dense_mask = job.is_log() || !job.script().Program().empty();
  if (!method.dense_mask)
    job.importer.Assume(
        fmt::format("the data loader makes no attention mask, as under --{}", kFlag));
}

void ReadOptimizer(MegatronJob& job, Method& method) {
  method.optimizer_moments =
      job.Choice("optimizer", {"adam", "adamw", "sgd", "lion"}).starts_with("adam") ? 2 : 1;
  const double offloaded =
      job.Has("optimizer-cpu-offload") ? job.Real("optimizer-offload-fraction").value_or(1) : 0;
  if (offloaded < 0 || offloaded > 1)
    job.Reject("optimizer-offload-fraction", "--optimizer-offload-fraction must be from 0 to 1",
               "correct the value");
  method.optimizer_offloaded = offloaded == 1;
  if (job.Has("cpu-optimizer") && !job.importer.HasDeepSpeedConfig())
    job.CannotModel("cpu-optimizer", "DeepSpeed's config says what is offloaded",
                    "give the config with --deepspeed");
  const bool is_narrow = job.Has("use-precision-aware-optimizer");
  if (!is_narrow && offloaded == 0) return;
  const auto width = [&](const char* flag) {
    const std::string type = is_narrow ? job.Choice(flag, {"fp32", "fp16", "bf16", "fp8"}) : "fp32";
    return type == "fp32" ? 4 : type == "fp8" ? 1 : 2;
  };
  // Of a master weight in f32, it keeps only the half that a weight in bf16 lacks.
  const int64_t dtype = job.facts.dtype.Or(v1::F32);
  const bool keeps_half = is_narrow && dtype == v1::BF16 && !method.fp8_weights && offloaded == 0;
  const int master = dtype == v1::F32 ? 0 : keeps_half ? 2 : width("main-params-dtype");
  const int gradient = is_narrow || method.f32_gradients || dtype == v1::F32 ? 0 : 4;
  const int moments =
      width("exp-avg-dtype") + (method.optimizer_moments > 1 ? width("exp-avg-sq-dtype") : 0);
  method.optimizer_bytes = (1 - offloaded) * (master + gradient + moments);
  if (offloaded > 0 && offloaded < 1)
    job.importer.NotModelled(job.Where("optimizer-offload-fraction"),
                             "the offloaded part of the step takes no time here");
}

int ShardingStage(MegatronJob& job, const std::string& flag) {
  const std::string strategy =
      job.Choice(flag, {"optim_grads_params", "optim_grads", "optim", "no_shard"});
  return strategy == "no_shard" ? 0 : strategy == "optim" ? 1 : strategy == "optim_grads" ? 2 : 3;
}

void ReadSharding(MegatronJob& job, Method& method) {
  constexpr char kStrategy[] = "data-parallel-sharding-strategy";
  constexpr char kExpertStrategy[] = "expert-data-parallel-sharding-strategy";
  method.zero = job.Has("use-distributed-optimizer") ? 1 : 0;
  if (job.Has("use-torch-fsdp2")) {
    if (job.PipelineAxis() > 1 || job.facts.expert.value > 1)
      job.Reject("use-torch-fsdp2", "--use-torch-fsdp2 excludes pipeline and expert parallelism",
                 "remove one of the two");
    method.zero = 3;
  } else if (job.Has("use-megatron-fsdp") || job.Has("use-custom-fsdp")) {
    // Under its first name, it sharded nothing by default.
    method.zero =
        job.Has("use-megatron-fsdp") || job.Has(kStrategy) ? ShardingStage(job, kStrategy) : 0;
    if (job.Has(kExpertStrategy) && ShardingStage(job, kExpertStrategy) != method.zero)
      job.CannotModel(kExpertStrategy, "ppc shards the experts as it does the other weights",
                      kDryRun);
    const std::string gradients =
        job.Choice("megatron-fsdp-main-grads-dtype", {"auto", "fp32", "bf16", "fp16"});
    if (gradients != "auto") method.f32_gradients = gradients == "fp32";
  }
  constexpr char kExpertCopies[] = "expert-num-distributed-optimizer-instances";
  Fact& copies = job.facts.optimizer_copies;
  job.Learn(copies, {"num-distributed-optimizer-instances"});
  if (job.Integer(kExpertCopies).value_or(copies.Or(1)) != copies.Or(1))
    job.CannotModel(kExpertCopies, "ppc shards the experts as it does the other weights", kDryRun);
}

// ZeRO is set in DeepSpeed's config. By custom --zero-stage repeats its stage.
void ReadDeepSpeed(MegatronJob& job, Method& method) {
  const ImportRequest& request = job.importer.request;
  if (!job.importer.HasDeepSpeedConfig() && job.names().contains("deepspeed-config")) {
    if (!job.HasDeclaredLayers() || job.Has("deepspeed")) {
      Refuse(job.Where("deepspeed-config"),
             "the job's ZeRO stage and offloads are in DeepSpeed's config, which ppc was not given",
             "give it with --deepspeed; or, if it adds nothing to the flags but the stage, give "
             "--zero and --ignore-flag deepspeed-config");
    }
    job.importer.NotModelled(
        job.Where("deepspeed-config"),
        "the file is not read, so nothing is offloaded here; give it with --deepspeed");
  }
  if (!job.Has("deepspeed")) return;
  if (!job.importer.HasDeepSpeedConfig() && !request.zero) {
    const int64_t stage = job.Integer("zero-stage", 0).value_or(0);
    if (stage > (job.PipelineAxis() > 1 ? 1 : 3))
      job.Reject("zero-stage",
                 fmt::format("DeepSpeed has no ZeRO stage {}{}", stage,
                             stage > 3 ? "" : " for a pipeline"),
                 "use stage 0 or 1, or up to 3 with no pipeline");
    method.zero = static_cast<int>(stage);
  }
  // The optimizer of its pipeline in bf16 has no bucket at stage 0.
  method.under_deepspeed = request.zero.value_or(method.zero) > 0;
  // In bf16, the optimizer of DeepSpeed's pipeline shards its state by itself.
  if (job.facts.dtype.value == v1::BF16 && !job.Has("no-pipeline-parallel"))
    method.zero = std::max(method.zero, 1);
}

void ReadRecomputedModules(MegatronJob& job, Recomputation& recompute) {
  constexpr std::pair<std::string_view, bool Recomputation::*> kModules[] = {
      {"core_attn", &Recomputation::attention},
      {"mla_up_proj", &Recomputation::latent_projection},
      {"layernorm", &Recomputation::norms},
      {"mlp", &Recomputation::mlp},
      {"shared_experts", &Recomputation::shared_experts},
      {"moe_act", &Recomputation::expert_activation},
      {"moe", &Recomputation::experts}};
  recompute.attention = !job.Has("recompute-modules");
  recompute.experts = job.Has("moe-layer-recompute");
  for (const std::string& name : job.Values("recompute-modules")) {
    const auto* module =
        std::ranges::find_if(kModules, [&](const auto& each) { return each.first == name; });
    if (module == std::end(kModules))
      job.CannotModel(
          "recompute-modules", fmt::format("ppc knows no module {}", Quoted(name)),
          "give core_attn, mla_up_proj, layernorm, mlp, shared_experts, moe_act or moe");
    recompute.*module->second = true;
  }
}

void ReadRecomputedBlocks(MegatronJob& job, const std::string& how, const std::string& count) {
  const bool by_block = job.Choice(how, {"uniform", "block"}) == "block";
  const int64_t layers = job.Integer(count, by_block ? 0 : 1).value_or(1);
  if (!by_block && layers > 1)
    job.CannotModel(count, "ppc recomputes each layer by itself, and this holds several at once",
                    "set it to 1");
  job.facts.method.recompute.blocks = by_block ? layers : Recomputation::kAll;
  const std::string split =
      job.FirstOf({"distribute-saved-activations", "distribute-checkpointed-activations",
                   "partition-activations"});
  if (!split.empty() && job.TensorAxis() > 1)
    job.CannotModel(split,
                    "ppc keeps a recomputed layer's whole input on each rank of the tensor axis",
                    kUpperBound);
  if (job.Has("checkpoint-in-cpu"))
    job.CannotModel("checkpoint-in-cpu", "ppc keeps a recomputed layer's input on the device",
                    kUpperBound);
}

void ReadRecomputation(MegatronJob& job, Method& method) {
  if (job.Has("checkpoint-activations")) {
    if (!job.IsLegacy() && !job.is_log() && !job.importer.HasDeepSpeedConfig())
      job.Reject(
          "checkpoint-activations", "only Megatron-DeepSpeed still takes --checkpoint-activations",
          "write --recompute-granularity full --recompute-method uniform --recompute-num-layers 1; "
          "or, if the job is for a Megatron-LM of 2021, import its log");
    return ReadRecomputedBlocks(job, "", "checkpoint-num-layers");
  }
  if (job.Has("activations-checkpoint-method"))
    return ReadRecomputedBlocks(job, "activations-checkpoint-method",
                                "activations-checkpoint-num-layers");
  const std::string granularity =
      job.Choice("recompute-granularity", {"none", "full", "selective"});
  if (job.Has("recompute-activations") || job.Has("moe-layer-recompute") ||
      granularity == "selective") {
    if (job.Has("recompute-method"))
      job.Reject("recompute-method", "selective recomputation excludes --recompute-method",
                 "remove it, or give --recompute-granularity full alone");
    return ReadRecomputedModules(job, method.recompute);
  }
  if (granularity != "full") return;
  if (!job.Has("recompute-method"))
    job.importer.Assume(
        "every layer is recomputed, though Megatron also wants a --recompute-method");
  ReadRecomputedBlocks(job, "recompute-method", "recompute-num-layers");
}

void ReadExperts(MegatronJob& job, Method& method) {
  if (!job.facts.architecture) return;
  if (job.facts.architecture->experts == 0) {
    if (job.facts.expert.value > 1)
      job.Reject("expert-model-parallel-size", "it has an expert axis, but no experts",
                 "add --num-experts, or remove the axis");
    return;
  }
  method.expert_tensor = job.Integer("expert-tensor-parallel-size").value_or(0);
  constexpr char kCapacity[] = "moe-expert-capacity-factor";
  const double capacity = job.Real(kCapacity).value_or(-1);
  if (capacity >= 0 &&
      (capacity < 1 || (capacity > 1 && job.Has("moe-pad-expert-input-to-capacity"))))
    job.CannotModel(
        kCapacity, "ppc gives each expert its even share of the tokens, with none dropped or added",
        kDryRun);
  if (job.Has("moe-extended-tp"))
    job.CannotModel("moe-extended-tp", "ppc does not form these groups of ranks",
                    "give --expert-tensor-parallel-size in its place");
  if (job.facts.expert.value > 1 && job.Hint("moe-token-dispatcher-type") == "allgather")
    job.importer.NotModelled(job.Where("moe-token-dispatcher-type"),
                             "tokens reach their experts by an all-to-all here, which moves fewer");
}

void ReadOverlaps(MegatronJob& job, Method& method) {
  method.sequence_parallel = job.TensorAxis() > 1 && job.Has("sequence-parallel");
  method.overlaps_gradients = job.Has("overlap-grad-reduce");
  method.overlaps_weights = job.Has("overlap-param-gather");
  method.overlaps_tensor = job.Has("tp-comm-overlap");
  if (method.overlaps_tensor && !method.sequence_parallel && !job.facts.tensor.from_option &&
      !job.importer.request.sequence_parallel)
    job.Reject("tp-comm-overlap", "--tp-comm-overlap needs a tensor axis with --sequence-parallel",
               "add them, or remove it");
}

}  // namespace

void ReadMegatronMethod(MegatronJob& job) {
  for (const auto read : {ReadPrecision, ReadAttentionKernel, ReadMask, ReadOptimizer, ReadSharding,
                          ReadDeepSpeed, ReadRecomputation, ReadExperts, ReadOverlaps}) {
    read(job, job.facts.method);
  }
}

}  // namespace ppc::importer
