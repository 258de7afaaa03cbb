// Megatron's flags, and those of its launchers. Each is read, known to be harmless, or listed.
#include <fmt/format.h>

#include "frontends/megatron_flags.h"
#include "frontends/megatron_stages.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// Flags that start with one of these change no tensor's type and no rank's order of communication.
constexpr std::string_view kHarmless[] = {"adam-",
                                          "apply-",
                                          "async-save",
                                          "attention-backend",
                                          "attention-dropout",
                                          "attention-softmax",
                                          "auto-detect-ckpt",
                                          "ckpt-",
                                          "clip-grad",
                                          "data-cache",
                                          "data-impl",
                                          "data-path",
                                          "dataloader-type",
                                          "distributed-",
                                          "eod-mask",
                                          "exit-",
                                          "finetune",
                                          "hidden-dropout",
                                          "hysteresis",
                                          "init-method",
                                          "initial-loss-scale",
                                          "layernorm-epsilon",
                                          "load",
                                          "log-",
                                          "loss-scale",
                                          "lr",
                                          "manual-gc",
                                          "master-",
                                          "max-restarts",
                                          "merge-file",
                                          "min-l",
                                          "mock-data",
                                          "moe-aux-loss",
                                          "moe-grouped-gemm",
                                          "moe-router-load",
                                          "no-bias-",
                                          "no-load-",
                                          "no-masked-softmax",
                                          "no-mmap",
                                          "no-rope-fusion",
                                          "no-save-",
                                          "node-rank",
                                          "norm-epsilon",
                                          "num-workers",
                                          "override-",
                                          "profile",
                                          "rdzv-",
                                          "rope-",
                                          "rotary-",
                                          "save",
                                          "seed",
                                          "split",
                                          "standalone",
                                          "tee",
                                          "tensorboard-",
                                          "timing-log",
                                          "tokenizer-",
                                          "train-iters",
                                          "transformer-impl",
                                          "use-checkpoint-",
                                          "use-flash-attn",
                                          "use-mcore-models",
                                          "use-rope-scaling",
                                          "vocab-file",
                                          "wandb-",
                                          "weight-decay"};

struct Consequence {
  std::string_view prefix;
  std::string_view text;
};
constexpr Consequence kConsequences[] = {
    {"rampup-batch-size", "the proof is for the final batch size only"},
    {"step-batch-size-schedule", "the proof is for one batch size only"},
    {"use-tp-pp-dp-mapping", "ranks are numbered with the pipeline axis slowest here"},
    {"fp8", "sizes and times are those of 16-bit training"},
    {"fp32-residual-connection", "tensors between stages keep the training dtype here"},
    {"variable-seq-lengths", "every sequence has the full length here"},
    {"multi-latent-attention", "sizes and times are those of plain attention"},
    {"moe-layer-freq", "every layer has experts here"},
    {"overlap-", "this overlap does not shorten the estimated step"},
    {"eval-", "evaluation is not imported"},
    {"use-torch-fsdp2", "its sharding and its collectives are not in the plan"},
    {"use-megatron-fsdp", "its sharding and its collectives are not in the plan"},
    {"deepspeed-config", "the file is not read; give it with --deepspeed"},
    {"deepspeed", "ppc takes DeepSpeed's settings only from the config given with --deepspeed"},
    {"zero-stage", "give the DeepSpeed config with --deepspeed"},
};

class MegatronJob {
 public:
  MegatronJob(const std::string& file_or_flags, Importer& importer)
      : flags_(file_or_flags, importer.request.variables),
        importer_(importer),
        facts_(importer.facts) {}

  void Read() {
    if (flags_.Has("hybrid-layer-pattern")) {
      Refuse(flags_.Where("hybrid-layer-pattern"), "ppc does not know the layers of a hybrid model",
             "declare them in a model, and give --model without this flag");
    }
    ReadCluster();
    ReadBatch();
    ReadMemoryFlags();
    ReadStages();
    Learn(facts_.microbatch_group, {"microbatch-group-size-per-virtual-pipeline-stage"});
    ListUnread();
    flags_.ListDoubts(importer_);
  }

 private:
  // Reads the first of these flags that is there. An option spares it from having to be known.
  void Learn(Fact& fact, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      try {
        const std::optional<int64_t> value = flags_.Integer(name);
        if (!value) continue;
        importer_.Learn(fact, *value, flags_.Where(name));
      } catch (const Error&) {
        if (!fact.from_option) throw;
      }
      return;
    }
  }

  // The first of these flags that is there, or "".
  std::string FirstOf(std::initializer_list<const char*> names) {
    const auto* found =
        std::ranges::find_if(names, [&](const char* name) { return flags_.Has(name); });
    return found == names.end() ? "" : *found;
  }

  // Without a launcher, each task of Slurm is one rank.
  void ReadSlurmDevices() {
    const std::string gpus =
        FirstOf({"srun-gpus-per-node", "srun-gres", "sbatch-gpus-per-node", "sbatch-gres"});
    const std::string text = flags_.Text(gpus).value_or("");  // such as gpu:a100:8
    const int64_t devices = ParseInteger(text.substr(text.rfind(':') + 1)).value_or(0);
    const std::string name =
        FirstOf({"srun-ntasks", "srun-ntasks-per-node", "sbatch-ntasks", "sbatch-ntasks-per-node"});
    if (name.empty()) {
      if (devices > 0 && devices <= kLargestSize)
        importer_.Learn(facts_.devices_per_node, devices, flags_.Where(gpus));
      return;
    }
    const int64_t tasks = Required(name.c_str());
    const int64_t nodes = name.ends_with("per-node")
                              ? 1
                              : flags_.Integer(FirstOf({"srun-nodes", "sbatch-nodes"})).value_or(0);
    if (nodes == 0 || tasks % nodes != 0) {
      Refuse(flags_.Where(name), "the script does not spread Slurm's tasks evenly over its nodes",
             "give --nodes and --devices-per-node");
    }
    if (tasks == nodes && devices != 1) {
      Refuse(flags_.Where(name),
             "Slurm starts one task on a node, and ppc cannot tell how many ranks that task starts",
             "give --devices-per-node");
    }
    importer_.Learn(facts_.devices_per_node, tasks / nodes, flags_.Where(name));
  }

  void ReadCluster() {
    if (!facts_.nodes.from_option && flags_.Has("standalone") && !flags_.Has("nnodes")) {
      importer_.Learn(facts_.nodes, 1, flags_.Where("standalone"));
    } else {
      Learn(facts_.nodes, {"nnodes", "num-nodes", "srun-nodes", "sbatch-nodes"});
    }
    Learn(facts_.devices_per_node, {"nproc-per-node", "num-gpus"});
    if (!facts_.devices_per_node) ReadSlurmDevices();
    Learn(facts_.pipeline, {"pipeline-model-parallel-size"});
    Learn(facts_.tensor, {"tensor-model-parallel-size"});
    Learn(facts_.context, {"context-parallel-size"});
  }

  void ReadBatch() {
    if (flags_.Has("step-batch-size-schedule") && flags_.Has("global-batch-size")) {
      Refuse(
          flags_.Where("global-batch-size"),
          "Megatron would refuse this job: --step-batch-size-schedule excludes --global-batch-size",
          "remove one of the two", Code::kBatchMismatch);
    }
    Learn(facts_.micro_batch, {"micro-batch-size"});
    Learn(facts_.global_batch, {"global-batch-size"});
    Learn(facts_.samples, {"train-samples"});
    Learn(facts_.sequence_length, {"seq-length"});
    if (!facts_.last_batch) facts_.last_batch = v1::Dataset::DROP;  // as its samplers do
  }

  void ReadMemoryFlags() {
    if (flags_.Has("fp16")) importer_.Learn(facts_.dtype, v1::F16, flags_.Where("fp16"));
    if (flags_.Has("bf16")) importer_.Learn(facts_.dtype, v1::BF16, flags_.Where("bf16"));
    facts_.method.f32_gradients = flags_.Has("accumulate-allreduce-grads-in-fp32") ||
                                  (flags_.Has("bf16") && !flags_.Has("grad-reduce-in-bf16"));
    facts_.method.zero = flags_.Has("use-distributed-optimizer") ? 1 : 0;
    facts_.method.optimizer_moments = flags_.Text("optimizer") == "sgd" ? 1 : 2;
    Learn(facts_.expert, {"expert-model-parallel-size"});
    facts_.method.score_matrix = flags_.Text("attention-backend") == "unfused";
    facts_.method.recompute.attention = flags_.Text("recompute-granularity") == "selective";
    facts_.method.sequence_parallel = flags_.Has("sequence-parallel");
    const bool whole_layers =
        flags_.Text("recompute-granularity") == "full" || flags_.Has("checkpoint-activations");
    const bool only_some = flags_.Text("recompute-method") == "block";
    if (whole_layers && !only_some) facts_.method.recompute.blocks = estimate::Recomputation::kAll;
    if (whole_layers && only_some)
      importer_.NotModelled(flags_.Where("recompute-method"),
                            "no layer is recomputed here; --recompute recomputes all");
    if (flags_.Integer("recompute-num-layers").value_or(1) > 1 && !only_some)
      importer_.NotModelled(flags_.Where("recompute-num-layers"),
                            "each layer is recomputed by itself here");
  }

  int64_t Required(const char* name) {
    if (const auto value = flags_.Integer(name)) return *value;
    Refuse(flags_.Where(name), fmt::format("Megatron's flags lack --{}", name), "add it to them");
  }

  void ReadStages() {
    const v1::Model& base = importer_.result.model;
    const bool declared = !facts_.architecture && !base.layers().empty();
    if (declared && !flags_.Has("num-layers") && !ChoosesStages(flags_))
      return importer_.Assume("the base model's partition holds, since there is no --num-layers");
    const int64_t layers = declared ? Required("num-layers") : ReadArchitecture();
    const int64_t ranks = facts_.pipeline.Or(std::max(1U, base.cluster().pipeline()));
    facts_.stages = MegatronStages(flags_, layers, ranks);
    facts_.stages_where = flags_.Where("num-layers");
  }

  // Returns the number of decoder layers.
  int64_t ReadArchitecture() {
    if (!facts_.architecture) facts_.architecture = DescribedModel();
    const Architecture& model = *facts_.architecture;
    for (const auto& [name, size] : {std::pair{"num-layers", model.layers()},
                                     {"hidden-size", model.hidden},
                                     {"num-attention-heads", model.heads}}) {
      Fact stated{size, {.file = model.where.file, .label = "the Hugging Face config"}};
      Learn(stated, {name});
    }
    return model.layers();
  }

  Architecture DescribedModel() {
    Architecture model{.name = "megatron-gpt", .where = flags_.Where("hidden-size")};
    const int64_t layers = Required("num-layers");
    CheckLayerCount(layers, flags_.Where("num-layers"));
    model.hidden = Required("hidden-size");
    model.key_value_heads = model.heads = Required("num-attention-heads");
    if (flags_.Has("group-query-attention"))
      model.key_value_heads = flags_.Integer("num-query-groups").value_or(1);
    model.head_size = flags_.Integer("kv-channels").value_or(0);
    model.gated = flags_.Has("swiglu");
    const int64_t feed_forward =
        flags_.Integer("ffn-hidden-size")
            .value_or(model.gated ? std::max<int64_t>(1, 8 * model.hidden / 3 / 64) * 64
                                  : 4 * model.hidden);
    model.vocabulary = Vocabulary();
    model.longest_sequence = flags_.Integer("max-position-embeddings").value_or(0);
    model.learned_positions =
        flags_.Text("position-embedding-type").value_or("learned_absolute") == "learned_absolute" &&
        !flags_.Has("use-rotary-position-embeddings") && !flags_.Has("no-position-embedding");
    model.tied = !flags_.Has("untie-embeddings-and-output-weights");
    model.norm_bias = flags_.Text("normalization") != "RMSNorm";
    model.query_key_norm = flags_.Has("qk-layernorm");
    model.output_bias = model.feed_forward_bias = !flags_.Has("disable-bias-linear");
    model.query_key_value_bias = flags_.Has("add-qkv-bias") || model.output_bias;
    model.experts = flags_.Integer("num-experts").value_or(0);
    model.attention_dropout = flags_.Text("attention-dropout") != "0";
    model.hidden_dropout = flags_.Text("hidden-dropout") != "0";
    model.prediction_layers =
        std::min<int64_t>(flags_.Integer("mtp-num-layers", 0).value_or(0), 65536);
    model.blocks.assign(layers, {.feed_forward = feed_forward});
    if (model.experts == 0) return model;
    model.experts_per_token = flags_.Integer("moe-router-topk").value_or(2);
    model.expert_feed_forward = flags_.Integer("moe-ffn-hidden-size").value_or(feed_forward);
    model.blocks.assign(
        layers, {.feed_forward = flags_.Integer("moe-shared-expert-intermediate-size").value_or(0),
                 .has_experts = true});
    return model;
  }

  int64_t Vocabulary() {
    if (const auto padded = flags_.Integer("padded-vocab-size")) return *padded;
    const std::optional<int64_t> size = flags_.Integer("vocab-size");
    if (!size)
      importer_.Assume(
          "the vocabulary is GPT-2's 50,257 tokens, since no --vocab-size is among the flags");
    const int64_t unit =
        flags_.Integer("make-vocab-size-divisible-by").value_or(128) * facts_.tensor.Or(1);
    return CeilDivide(size.value_or(50257), unit) * unit;
  }

  void ListUnread() {
    std::vector<std::string> unknown;
    for (const std::string& name : flags_.Unread()) {
      if (!importer_.request.deepspeed.empty() &&
          (name == "deepspeed" || name == "deepspeed-config"))
        continue;
      const auto* known = std::ranges::find_if(
          kConsequences, [&](const Consequence& each) { return name.starts_with(each.prefix); });
      if (known != std::end(kConsequences)) {
        importer_.NotModelled(flags_.Where(name), std::string(known->text));
      } else if (!IsHarmlessFlag(name)) {
        unknown.push_back("--" + name);
      }
    }
    if (!unknown.empty())
      importer_.NotModelled(
          {.file = flags_.Where("").file, .label = "flags that ppc does not read"},
          JoinWords(unknown, "and"));
  }

  ScriptFlags flags_;
  Importer& importer_;
  Facts& facts_;
};

}  // namespace

bool IsHarmlessFlag(std::string_view name) {
  return std::ranges::any_of(kHarmless,
                             [&](std::string_view prefix) { return name.starts_with(prefix); });
}

void ReadMegatronFlags(const std::string& file_or_flags, Importer& importer) {
  MegatronJob(file_or_flags, importer).Read();
}

}  // namespace ppc::importer
