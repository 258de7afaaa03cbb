// DeepSpeed's config. Each top-level key is read, known to be harmless, or listed.
#include <fmt/format.h>

#include <algorithm>

#include "frontends/facts.h"
#include "frontends/hjson.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

constexpr std::string_view kReadKeys[] = {"train_batch_size",
                                          "train_micro_batch_size_per_gpu",
                                          "gradient_accumulation_steps",
                                          "fp16",
                                          "bf16",
                                          "bfloat16",
                                          "zero_optimization",
                                          "dataloader_drop_last",
                                          "pipeline",
                                          "optimizer",
                                          "elasticity",
                                          "data_types"};

// These change no tensor's type and no rank's order of communication.
constexpr std::string_view kHarmlessKeys[] = {"aio",
                                              "autotuning",
                                              "checkpoint",
                                              "comet",
                                              "comms_logger",
                                              "csv_monitor",
                                              "disable_allgather",
                                              "dump_state",
                                              "flops_profiler",
                                              "gradient_clipping",
                                              "gradient_predivide_factor",
                                              "memory_breakdown",
                                              "nebula",
                                              "prescale_gradients",
                                              "scheduler",
                                              "steps_per_print",
                                              "tensorboard",
                                              "timers",
                                              "wall_clock_breakdown",
                                              "wandb",
                                              "zero_allow_untested_optimizer",
                                              "zero_force_ds_cpu_optimizer"};

struct Consequence {
  std::string_view key;
  std::string_view text;
};
constexpr Consequence kConsequences[] = {
    {"activation_checkpointing",
     "it only tunes recomputation that the model's code asks for; give --recompute if it does"},
    {"amp", "tensors keep the dtype of the weights here"},
    {"torch_autocast", "tensors keep the dtype of the weights here"},
    {"communication_data_type", "gradients are reduced in their own dtype here"},
    {"compression_training", "layers and dtypes do not change during training here"},
    {"curriculum_learning",
     "the sequence length is fixed here; if it changes, DeepSpeed's pipeline needs "
     "reset_activation_shape()"},
    {"data_efficiency", "the sequence length and the batch size are fixed here"},
    {"progressive_layer_drop", "every layer runs in every step here"},
    {"sequence_parallel_size", "give the axis with --context"},
    {"sparse_attention", "costs are those of dense attention"},
    {"sparse_gradients", "gradients are dense here"},
    {"tensor_parallel", "give the axis with --tensor"},
};

class DeepSpeedConfig {
 public:
  DeepSpeedConfig(const std::string& path, Importer& importer)
      : config_(ReadHjson(path)), importer_(importer), facts_(importer.facts) {}

  void Read() {
    ReadBatch();
    ReadPrecision();
    ReadZero();
    ReadOptimizer();
    ReadPipeline();
    if (const auto drop = config_.Boolean("dataloader_drop_last"); drop && !facts_.last_batch)
      facts_.last_batch = *drop ? v1::Dataset::DROP : v1::Dataset::KEEP;
    for (const Value& member : config_.members) ListIfNotModelled(member);
  }

 private:
  const Location& Where(std::string_view path) const { return config_.Find(path)->where; }

  void Learn(Fact& fact, std::string_view path) {
    if (const auto value = config_.Integer(path)) importer_.Learn(fact, *value, Where(path));
  }

  void ReadBatch() {
    if (!config_.Boolean("elasticity.enabled").value_or(false)) {
      Learn(facts_.global_batch, "train_batch_size");
      Learn(facts_.micro_batch, "train_micro_batch_size_per_gpu");
      Learn(facts_.accumulation, "gradient_accumulation_steps");
    } else if (facts_.micro_batch && (facts_.global_batch || facts_.accumulation)) {
      importer_.NotModelled(Where("elasticity"), "the proof is for one cluster and one batch size");
    } else {
      Refuse(Where("elasticity"),
             "with `elasticity`, DeepSpeed chooses `train_batch_size` and "
             "`train_micro_batch_size_per_gpu` at launch",
             "give the sizes that `ds_elastic` prints, with --global-batch and --micro-batch");
    }
  }

  void ReadPrecision() {
    for (const auto& [key, dtype] : {std::pair{"fp16.enabled", v1::F16},
                                     {"bf16.enabled", v1::BF16},
                                     {"bfloat16.enabled", v1::BF16}}) {
      if (config_.Boolean(key).value_or(false)) importer_.Learn(facts_.dtype, dtype, Where(key));
    }
    const auto accumulator = config_.String("data_types.grad_accum_dtype");
    // With a pipeline, DeepSpeed's optimizer for bf16 accumulates in f32.
    facts_.method.f32_gradients |=
        accumulator ? *accumulator == "fp32" : facts_.dtype.value == v1::BF16;
  }

  void ReadZero() {
    const Value* zero = config_.Find("zero_optimization");
    if (zero == nullptr) return;
    if (zero->kind == Value::Kind::kBool) {  // the old form
      facts_.method.zero = zero->text == "true" ? 1 : 0;
      return;
    }
    const int64_t stage = zero->Integer("stage", 0).value_or(0);
    if (stage > 3)
      Refuse(Where("zero_optimization.stage"), fmt::format("there is no ZeRO stage {}", stage),
             "give 0, 1, 2 or 3");
    facts_.method.zero = std::max(facts_.method.zero, static_cast<int>(stage));
    facts_.method.optimizer_offloaded =
        stage > 0 && (zero->String("offload_optimizer.device").value_or("none") != "none" ||
                      zero->Boolean("cpu_offload").value_or(false));
    if (zero->String("offload_param.device").value_or("none") != "none")
      importer_.NotModelled(Where("zero_optimization.offload_param"),
                            "weights count as on the device");
    if (stage == 0) return;
    const Location& where = Where("zero_optimization.stage");
    importer_.NotModelled(where, "ZeRO's own collectives and their buffers are not in the plan");
    if (stage < 2 || facts_.pipeline.value < 2) return;
    importer_.result.diagnostics
        .Warning(Code::kBadInput,
                 fmt::format("DeepSpeed refuses ZeRO stage {} with a pipeline", stage))
        .At(where)
        .Help("use stage 0 or 1, or no pipeline");
  }

  void ReadOptimizer() {
    std::string type = config_.String("optimizer.type").value_or("");
    std::ranges::transform(type, type.begin(), [](unsigned char c) { return std::tolower(c); });
    if (type == "sgd" || type == "lion" || type == "adagrad") facts_.method.optimizer_moments = 1;
    if (type.starts_with("onebit") || type.starts_with("zeroone"))
      importer_.NotModelled(Where("optimizer.type"),
                            "its compressed collectives are not in the plan");
  }

  void ReadPipeline() {
    for (const std::string_view key : {"pipeline.stages", "pipeline.partition"}) {
      if (config_.Find(key) != nullptr)
        importer_.NotModelled(Where(key),
                              "DeepSpeed ignores it too, and takes PipelineModule's arguments; "
                              "give --stages and --layers-per-stage");
    }
    constexpr std::string_view kInterval = "pipeline.activation_checkpoint_interval";
    const int64_t interval = config_.Integer(kInterval, 0).value_or(0);
    if (interval > 0) facts_.method.recompute.blocks = estimate::Recomputation::kAll;
    if (interval > 1)
      importer_.NotModelled(Where(kInterval), "each layer is recomputed by itself here");
    if (facts_.tensor.value > 1 && facts_.pipeline.value > 1 &&
        config_.Boolean("pipeline.pipe_partitioned").value_or(true)) {
      importer_.NotModelled({.file = config_.where.file, .label = "`pipeline.pipe_partitioned`"},
                            "messages between stages are not split over the tensor axis here");
    }
  }

  void ListIfNotModelled(const Value& member) {
    if (std::ranges::count(kReadKeys, member.key) > 0 ||
        std::ranges::count(kHarmlessKeys, member.key) > 0)
      return;
    const auto is_off = [](const Value& each) {
      return each.key == "enabled" && each.text == "false";
    };
    const auto* known = std::ranges::find(kConsequences, member.key, &Consequence::key);
    if (known != std::end(kConsequences)) {
      if (member.kind != Value::Kind::kNull && member.text != "false" &&
          std::ranges::none_of(member.members, is_off))
        importer_.NotModelled(member.where, std::string(known->text));
      return;
    }
    const std::string closest =
        Closest(member.key, std::vector<std::string>(std::begin(kReadKeys), std::end(kReadKeys)));
    importer_.NotModelled(
        member.where, closest.empty()
                          ? "ppc does not read this key"
                          : fmt::format("ppc does not read this key; did you mean `{}`?", closest));
  }

  const Value config_;
  Importer& importer_;
  Facts& facts_;
};

}  // namespace

void ReadDeepSpeedConfig(const std::string& path, Importer& importer) {
  DeepSpeedConfig(path, importer).Read();
}

}  // namespace ppc::importer
