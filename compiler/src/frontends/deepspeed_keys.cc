#include "frontends/deepspeed_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// The keys of an object that deepspeed.cc reads, or that change nothing in a model. What lies
// below such a key is looked at only if it is a section too.
struct Section {
  std::string_view path;
  bool is_strict;  // DeepSpeed refuses a key that it does not know.
  std::string_view keys;
};
constexpr Section kSections[] = {
    {"", false,
     "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps elasticity "
     "managed_gradient_accumulation dataloader_drop_last fp16 bf16 bfloat16 data_types optimizer "
     "zero_optimization pipeline tensor_parallel sequence_parallel_size data_parallel_size "
     "use_data_before_expert_parallelism activation_checkpointing "
     // harmless
     "aio checkpoint comet comms_logger csv_monitor datastates_ckpt disable_allgather "
     "dump_state flops_profiler gradient_allreduce_op gradient_clipping gradient_predivide_factor "
     "graph_harvesting log_level memory_breakdown nebula prescale_gradients scheduler "
     "steps_per_print tensorboard timers vocabulary_size wall_clock_breakdown wandb "
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"},
    {"fp16", true,
     "enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis "
     "consecutive_hysteresis min_loss_scale"},
    // Older versions took, and ignored, the keys of loss scaling here.
    {"bf16", true,
     "enabled immediate_grad_update check_grad_overflow auto_cast loss_scale initial_scale_power "
     "loss_scale_window hysteresis consecutive_hysteresis min_loss_scale"},
    {"data_types", false, "grad_accum_dtype param_dtype buffer_dtype"},
    {"tensor_parallel", true,
     "autotp_size dtype injection_policy_tuple keep_module_on_host kernel_inject partition_config "
     "preset_model replace_with_kernel_inject tensor_parallel tp tp_overlap_comm"},
    {"pipeline", false,
     "stages partition seed_layers activation_checkpoint_interval pipe_partitioned "
     "grad_partitioned use_reentrant"},
    {"activation_checkpointing", false,
     "partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints "
     "synchronize_checkpoint_boundary profile"},
    {"zero_optimization", true,
     "stage overlap_comm offload_optimizer offload_param cpu_offload cpu_offload_param "
     "mics_shard_size reduce_bucket_size zero_hpz_partition_size legacy_stage1 "
     "prefetch_bucket_size stage3_prefetch_bucket_size max_live_parameters "
     "stage3_max_live_parameters max_reuse_distance stage3_max_reuse_distance "
     "param_persistence_threshold stage3_param_persistence_threshold model_persistence_threshold "
     "stage3_model_persistence_threshold memory_efficient_linear "
     // harmless
     "allgather_bucket_size allgather_partitions contiguous_gradients cpu_offload_use_pin_memory "
     "elastic_checkpoint enable_sanity_checks gather_16bit_weights_on_model_save "
     "ignore_unused_parameters leaf_module load_from_fp32_weights log_trace_cache_warnings "
     "module_granularity_threshold override_module_apply pipeline_loading_checkpoint "
     "reduce_scatter round_robin_gradients stage3_gather_16bit_weights_on_model_save "
     "stage3_gather_fp16_weights_on_model_save stage3_module_granularity_threshold sub_group_size "
     "use_multi_rank_bucket_allreduce"},
    {"zero_optimization.offload_optimizer", true,
     "device ratio nvme_path buffer_count pin_memory pipeline pipeline_read pipeline_write "
     "fast_init cpuadam_cores_perc"},
    {"zero_optimization.offload_param", true,
     "device nvme_path buffer_count buffer_size max_in_cpu pin_memory"},
};

enum class Changes : uint8_t { kSpeed, kMemory, kJob };

// A key that does nothing while it is off.
struct Feature {
  std::string_view path;
  Changes changes;
  std::string_view effect;
  std::string_view switched_by = {};  // a key of this name at any depth below; else its own value
};
constexpr std::string_view kOtherBytes = "the estimated step has other bytes in these collectives";
constexpr std::string_view kOtherGather = "the estimated step has the usual gathers of weights";
constexpr std::string_view kShortState = "it keeps the optimizer's state in 16 bits";
constexpr Feature kFeatures[] = {
    {"amp", Changes::kJob, "it gives each operator a dtype of its own", "enabled"},
    {"torch_autocast", Changes::kJob, "it gives each operator a dtype of its own", "enabled"},
    {"curriculum_learning", Changes::kJob, "it changes the sequence length during training",
     "enabled"},
    {"data_efficiency", Changes::kJob, "it changes sequence lengths or batch sizes during training",
     "enabled"},
    {"compression_training", Changes::kJob, "it changes layers or dtypes during training",
     "enabled"},
    {"quantize_training", Changes::kJob, "it changes dtypes during training", "enabled"},
    {"autotuning", Changes::kJob, "it tries other batch sizes and ZeRO stages", "enabled"},
    {"eigenvalue", Changes::kJob, "it runs backward passes of its own", "enabled"},
    {"hybrid_engine", Changes::kJob, "it also generates text, in groups of its own", "enabled"},
    {"expert_parallel", Changes::kJob, "it replaces the model's layers of experts", "enabled"},
    {"compile", Changes::kJob, "DeepCompile moves ZeRO's collectives and buffers", "deepcompile"},
    {"weight_quantization", Changes::kMemory, "it keeps weights in fewer bits"},
    {"progressive_layer_drop", Changes::kMemory, "it skips layers at random", "enabled"},
    {"sparse_attention", Changes::kMemory, "it gives attention another cost"},
    {"sparse_gradients", Changes::kMemory, "it keeps the gradients of embeddings sparse"},
    {"communication_data_type", Changes::kSpeed, kOtherBytes},
    {"seq_parallel_communication_data_type", Changes::kSpeed, kOtherBytes},
    {"fp16.fp16_master_weights_and_grads", Changes::kMemory, kShortState},
    {"bf16.bf16_master_weights_and_grads", Changes::kMemory, kShortState},
    {"bf16.bf16_optimizer_states", Changes::kMemory, kShortState},
    {"zero_optimization.zenflow", Changes::kMemory,
     "it updates some weights on the device, and others later"},
    {"zero_optimization.zeropp_loco_param", Changes::kMemory,
     "it keeps the errors of quantized gradients"},
    {"zero_optimization.zero_quantized_nontrainable_weights", Changes::kMemory,
     "it keeps frozen weights in 8 bits"},
    {"zero_optimization.save_muon_momentum_buffer_in_memory", Changes::kMemory,
     "it keeps Muon's momentum in memory"},
    {"zero_optimization.offload_optimizer.super_offload", Changes::kMemory,
     "it divides the optimizer between the device and the host"},
    {"zero_optimization.zero_quantized_weights", Changes::kSpeed, kOtherBytes},
    {"zero_optimization.zero_quantized_gradients", Changes::kSpeed, kOtherBytes},
    {"zero_optimization.mics_hierarchical_params_gather", Changes::kSpeed, kOtherGather},
    {"zero_optimization.allgather_sequential", Changes::kSpeed, kOtherGather},
    {"zero_optimization.stage3_allgather_sequential", Changes::kSpeed, kOtherGather},
    {"zero_optimization.use_all_reduce_for_fetch_params", Changes::kSpeed, kOtherGather},
    {"zero_optimization.stage3_use_all_reduce_for_fetch_params", Changes::kSpeed, kOtherGather},
};

bool IsOff(const Value& value) {
  if (value.kind == Value::Kind::kObject) return false;
  return value.kind == Value::Kind::kNull || value.text == "false" || value.text == "0";
}

bool IsSwitchedOn(const Value& value, std::string_view name) {
  const auto own = std::ranges::find(value.members, name, &Value::key);
  if (own != value.members.end()) return !IsOff(*own);
  return std::ranges::any_of(value.members,
                             [&](const Value& member) { return IsSwitchedOn(member, name); });
}

void CheckFeature(const Feature& feature, const Value& key, Importer& importer) {
  if (feature.switched_by.empty() ? IsOff(key) : !IsSwitchedOn(key, feature.switched_by)) return;
  const std::string effect(feature.effect);
  if (feature.changes == Changes::kSpeed) return importer.NotModelled(key.where, effect);
  if (feature.changes == Changes::kMemory) return ChangesMemory(key, effect, importer);
  Refuse(key.where, fmt::format("a job with {} cannot be imported: {}", key.where.label, effect),
         "check the job itself with `ppc dry-run`, or remove the key to import the job without it");
}

// DeepSpeed ignores it, but the training's own code may take sizes from it.
bool LooksLikeSize(const std::string& key) {
  return std::ranges::any_of(
      std::initializer_list{"parallel", "batch", "seq_len", "sequence", "stage", "offload",
                            "expert", "shard", "layers", "checkpointing", "recomput", "precision",
                            "dtype"},
      [&](const char* word) { return key.find(word) != std::string::npos; });
}

void CheckUnknown(const Section& section, const Value& key, const std::vector<std::string>& known,
                  Importer& importer) {
  const std::string closest = Closest(key.key, known);
  const std::string hint = closest.empty() ? "" : fmt::format("; did you mean `{}`?", closest);
  if (!section.is_strict && !LooksLikeSize(key.key))
    return importer.NotModelled(key.where, "DeepSpeed ignores this key too" + hint);
  Refuse(key.where,
         fmt::format("DeepSpeed 0.19 has no key {}, so ppc cannot tell which job this is{}",
                     key.where.label, hint),
         section.is_strict ? "correct or remove it: DeepSpeed refuses it too"
                           : "correct it; if the training's own code reads it, remove it and give "
                             "the size as an option");
}

// Returns how many of its keys are DeepSpeed's.
int CheckSection(const Section& section, const Value& object, Importer& importer) {
  const std::string prefix = section.path.empty() ? "" : fmt::format("{}.", section.path);
  std::vector<std::string> known;
  std::istringstream keys{std::string(section.keys)};
  for (std::string key; keys >> key;) known.push_back(key);
  int count = 0;
  for (const Value& member : object.members) {
    const std::string path = prefix + (member.key == "bfloat16" ? "bf16" : member.key);
    const auto* feature = std::ranges::find(kFeatures, path, &Feature::path);
    const auto* inner = std::ranges::find(kSections, path, &Section::path);
    if (feature != std::end(kFeatures)) {
      CheckFeature(*feature, member, importer);
    } else if (std::ranges::count(known, member.key) == 0) {
      if (!section.is_strict || member.text != "auto")
        CheckUnknown(section, member, known, importer);
      continue;
    } else if (inner != std::end(kSections)) {
      CheckSection(*inner, member, importer);
    }
    ++count;
  }
  return count;
}

}  // namespace

bool HasDeclaredLayers(const Importer& importer) {
  return !importer.facts.architecture && !importer.result.model.layers().empty();
}

void ChangesMemory(const Value& key, const std::string& effect, Importer& importer) {
  if (!HasDeclaredLayers(importer)) {
    Refuse(
        key.where,
        fmt::format("ppc cannot estimate the memory of a job with {}: {}", key.where.label, effect),
        "check the job itself with `ppc dry-run`, declare its layers with --model, or remove "
        "the key to import the job without it");
  }
  importer.NotModelled(key.where, effect + ", so no peak of memory is proved");
  for (v1::Layer& layer : *importer.result.model.mutable_layers()) {
    if (layer.cost().has_memory()) layer.mutable_cost()->clear_memory();
  }
}

void CheckDeepSpeedKeys(const Value& config, Importer& importer) {
  if (CheckSection(kSections[0], config, importer) > 0 || config.members.empty()) return;
  Refuse(config.where, fmt::format("`{}` has no key of DeepSpeed's config", config.where.file),
         "give the JSON file that DeepSpeed gets, with keys such as `train_batch_size`");
}

}  // namespace ppc::importer
