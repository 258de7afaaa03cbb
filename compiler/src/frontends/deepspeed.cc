// DeepSpeed's config: its batch sizes, axes, precision and recomputation.
#include <fmt/format.h>

#include "frontends/deepspeed_reader.h"
#include "frontends/file_kind.h"

namespace ppc::importer {
namespace {

class SizeReader : DeepSpeedReader {
 public:
  using DeepSpeedReader::DeepSpeedReader;

  void Read() {
    ReadBatch();
    ReadAxes();
    ReadPrecision();
    ReadPipeline();
    ReadRecomputation();
    if (const auto drop = config_.Boolean("dataloader_drop_last"); drop && !facts_.last_batch)
      facts_.last_batch = *drop ? v1::Dataset::DROP : v1::Dataset::KEEP;
  }

 private:
  void Learn(Fact& fact, std::string_view path) {
    if (const auto value = config_.Integer(path)) importer_.Learn(fact, *value, Where(path));
  }

  void ReadBatch() {
    if (!config_.Boolean("managed_gradient_accumulation").value_or(true) &&
        !facts_.accumulation.from_option) {
      Refuse(Where("managed_gradient_accumulation"),
             "with `managed_gradient_accumulation` off, the training's code decides how many "
             "microbatches a step has",
             "give that number with --accumulation");
    }
    if (!config_.Boolean("elasticity.enabled").value_or(false)) {
      Learn(facts_.global_batch, "train_batch_size");
      Learn(facts_.micro_batch, "train_micro_batch_size_per_gpu");
      Learn(facts_.accumulation, "gradient_accumulation_steps");
      if (const Value* open = Auto("", "gradient_accumulation_steps"))
        facts_.open_accumulation = open->where;
    } else if (facts_.micro_batch && (facts_.global_batch || facts_.accumulation)) {
      importer_.NotModelled(Where("elasticity"), "the proof is for one cluster and one batch size");
    } else {
      Refuse(Where("elasticity"),
             "with `elasticity`, DeepSpeed chooses `train_batch_size` and "
             "`train_micro_batch_size_per_gpu` at launch",
             "give the sizes that `ds_elastic` prints, with --global-batch and --micro-batch");
    }
  }

  void ReadAxes() {
    if (constexpr std::string_view kAutoTensor = "tensor_parallel.autotp_size";
        config_.Integer(kAutoTensor, 0).value_or(0) > 1) {
      Unestimated(kAutoTensor, "AutoTP chooses the weights that it divides");
      Learn(facts_.tensor, kAutoTensor);
    }
    if (config_.Integer("sequence_parallel_size").value_or(1) > 1) {
      Learn(facts_.context, "sequence_parallel_size");
      importer_.NotModelled(Where("sequence_parallel_size"),
                            "the estimated step has a ring where Ulysses has all-to-alls");
    }
    const int64_t data = Replicas() / facts_.context.Or(1);
    if (data > 0 && config_.Integer("data_parallel_size").value_or(data) != data) {
      Refuse(Where("data_parallel_size"),
             fmt::format("`data_parallel_size` is {}, but the cluster and the other axes leave {}",
                         *config_.Integer("data_parallel_size"), data),
             "correct it, or --nodes and --devices-per-node", Code::kBatchMismatch);
    }
    if (constexpr std::string_view kOrder = "use_data_before_expert_parallelism";
        config_.Boolean(kOrder).value_or(false) && facts_.expert.value > 1)
      importer_.NotModelled(Where(kOrder),
                            "the estimated step has an expert group's ranks side by side");
  }

  void ReadPrecision() {
    const std::string bf16 = config_.Find("bf16") == nullptr ? "bfloat16" : "bf16";
    const Value* open = nullptr;
    bool is_enabled = false;
    for (const auto& [key, dtype] : {std::pair{std::string("fp16"), v1::F16}, {bf16, v1::BF16}}) {
      if (config_.Boolean(key + ".enabled").value_or(false)) {
        is_enabled = true;
        importer_.Learn(facts_.dtype, dtype, Where(key + ".enabled"));
      }
      if (const Value* value = Auto(key, "enabled")) open = value;
    }
    // DeepSpeed would then keep no master weights, and no moments in f32.
    if (facts_.dtype.Or(v1::F32) != v1::F32 && !facts_.dtype.from_option && !is_enabled &&
        open == nullptr) {
      Refuse(facts_.dtype.where,
             fmt::format("{} gives weights in 16 bits, but DeepSpeed's config enables neither "
                         "`fp16` nor `bf16`",
                         facts_.dtype.where.label),
             "make the two agree, or choose with --dtype");
    }
    if (facts_.dtype || open == nullptr) return;
    if (HasDeclaredLayers(importer_))
      return importer_.Assume(
          "the layers keep their dtypes, since the precision is \"auto\" (--dtype)");
    Refuse(open->where,
           fmt::format("{} is \"auto\", so the training's arguments choose the precision",
                       open->where.label),
           "give it with --dtype bf16, f16 or f32");
  }

  void ReadPipeline() {
    for (const std::string_view key : {"pipeline.stages", "pipeline.partition"}) {
      if (config_.Find(key) != nullptr)
        importer_.NotModelled(Where(key),
                              "DeepSpeed ignores it too, and takes PipelineModule's arguments; "
                              "give --stages and --layers-per-stage");
    }
    if (config_.Integer("pipeline.stages").value_or(1) > 1 && !facts_.pipeline) {
      Refuse(
          Where("pipeline.stages"),
          "DeepSpeed ignores `pipeline.stages`, so ppc cannot tell whether the job has a pipeline",
          "give PipelineModule's num_stages with --stages");
    }
    if (facts_.tensor.value > 1 && has_pipeline_ &&
        config_.Boolean("pipeline.pipe_partitioned").value_or(true)) {
      importer_.NotModelled({.file = config_.where.file, .label = "`pipeline.pipe_partitioned`"},
                            "messages between stages are not split over the tensor axis here");
    }
  }

  void ReadRecomputation() {
    constexpr std::string_view kInterval = "pipeline.activation_checkpoint_interval";
    const int64_t interval = config_.Integer(kInterval, 0).value_or(0);
    if (interval > 0 && has_pipeline_) {
      method_.recompute.blocks = estimate::Recomputation::kAll;
      if (interval > 1) Unestimated(kInterval, "it recomputes several layers at once");
    }
    const bool recomputes = importer_.request.recompute || method_.recompute.blocks > 0;
    if (!recomputes) {
      if (interval > 0)
        importer_.NotModelled(
            Where(kInterval),
            "only a PipelineModule heeds it; give --recompute if the model is one");
      if (config_.Find("activation_checkpointing") != nullptr)
        importer_.NotModelled(Where("activation_checkpointing"),
                              "it only tunes recomputation that the model's code asks for; give "
                              "--recompute if it does");
      return;
    }
    if (constexpr std::string_view kOnHost = "activation_checkpointing.cpu_checkpointing";
        config_.Boolean(kOnHost).value_or(false))
      Unestimated(kOnHost, "it keeps the inputs of recomputed layers on the host");
    if (constexpr std::string_view kDivided = "activation_checkpointing.partition_activations";
        config_.Boolean(kDivided).value_or(false) && facts_.tensor.value > 1)
      Unestimated(kDivided, "it divides the inputs of recomputed layers over the tensor axis");
  }
};

}  // namespace

void ReadDeepSpeedConfig(Importer& importer) {
  const std::optional<Value>& written = importer.facts.written_config;
  const Value config = written ? *written : RequireDeepSpeedConfig(importer.request.deepspeed);
  CheckDeepSpeedKeys(config, importer);
  SizeReader(config, importer).Read();
  ReadDeepSpeedOptimizer(config, importer);
}

}  // namespace ppc::importer
