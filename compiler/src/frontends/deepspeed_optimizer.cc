// ZeRO, and the optimizer that DeepSpeed's engine picks.
#include <fmt/format.h>

#include <charconv>

#include "frontends/deepspeed_reader.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

class OptimizerReader : DeepSpeedReader {
 public:
  using DeepSpeedReader::DeepSpeedReader;

  void Read() {
    ReadStage();
    ReadOffload();
    ReadBuffers();
    ChooseOptimizer();
    ReadReductionDtype();
    ReadMoments();
  }

 private:
  // A key of ZeRO, also under its other name. Some are far larger than any size.
  std::optional<double> ZeroNumber(const std::string& key, std::string* path = nullptr) const {
    for (const char* prefix : {"zero_optimization.stage3_", "zero_optimization."}) {
      const Value* value = has_zero_keys_ ? config_.Find(prefix + key) : nullptr;
      if (value == nullptr) continue;
      double number = 0;
      const char* end = value->text.data() + value->text.size();
      if (value->text.empty() || std::from_chars(value->text.data(), end, number).ptr != end ||
          !(number >= -1))
        Refuse(value->where, value->where.label + " must be a number, and not negative",
               "correct the value");
      if (path != nullptr) *path = prefix + key;
      return number;
    }
    return std::nullopt;
  }

  void ReadStage() {
    const Value* zero = config_.Find("zero_optimization");
    has_zero_keys_ = zero != nullptr && zero->kind != Value::Kind::kBool;
    if (zero != nullptr && zero->text == "true") stage_ = 1;  // the old form
    if (has_zero_keys_) stage_ = zero->Integer("stage", 0).value_or(0);
    if (stage_ > 3)
      Refuse(Where("zero_optimization.stage"), fmt::format("there is no ZeRO stage {}", stage_),
             "give 0, 1, 2 or 3");
    if (const Value* open = Auto("zero_optimization", "stage");
        open != nullptr && !importer_.request.zero)
      Refuse(open->where, "the ZeRO stage is \"auto\", so the launcher chooses it",
             "give it with --zero");
    stage_ = importer_.request.zero.value_or(stage_);
    has_zero_keys_ &= stage_ > 0;
    if (!has_zero_keys_) return;
    if (zero->Boolean("legacy_stage1").value_or(false))
      Reject("zero_optimization.legacy_stage1", "it no longer has the legacy stage 1",
             "remove the key");
    const Location& where =
        zero->Find("stage") == nullptr ? zero->where : zero->Find("stage")->where;
    importer_.NotModelled(where,
                          "ZeRO's own collectives are in the estimates, but not in the proof");
    if (stage_ < 2) return;
    if (config_.Boolean("progressive_layer_drop.enabled").value_or(false) && stage_ == 3) {
      Refuse(Where("progressive_layer_drop"),
             "with `progressive_layer_drop`, ZeRO stage 3 gathers other weights in each step",
             "check the job itself with `ppc dry-run`");
    }
    if (!has_pipeline_) return;
    Refuse(where, fmt::format("DeepSpeed refuses ZeRO stage {} with a pipeline", stage_),
           "use stage 0 or 1, or no pipeline");
  }

  bool IsOffloaded(const std::string& key, const std::string& old_key) const {
    const std::string path = "zero_optimization." + key;
    if (const Value* open = Auto(path, "device"))
      Refuse(open->where, open->where.label + " is \"auto\", so the launcher chooses it",
             "write \"none\", \"cpu\" or \"nvme\"");
    const std::string device = config_.String(path + ".device").value_or("none");
    if (!IsOneOf(device, {"none", "cpu", "nvme"}))
      Reject(path + ".device", "it cannot offload to " + Quoted(device),
             "write \"none\", \"cpu\" or \"nvme\"");
    return device != "none" || config_.Boolean("zero_optimization." + old_key).value_or(false);
  }

  void ReadOffload() {
    if (!has_zero_keys_) return;
    method_.optimizer_offloaded = IsOffloaded("offload_optimizer", "cpu_offload");
    method_.weights_offloaded = stage_ == 3 && IsOffloaded("offload_param", "cpu_offload_param");
    if (method_.weights_offloaded)
      importer_.NotModelled(
          {.file = config_.where.file, .label = "`zero_optimization.offload_param`"},
          "the estimated step has no copies of weights from the host");
    if (std::string path;
        method_.optimizer_offloaded && ZeroNumber("offload_optimizer.ratio", &path).value_or(1) < 1)
      Unestimated(path, "it keeps part of the optimizer's state on the device");
  }

  void ReadBuffers() {
    method_.under_deepspeed = true;
    method_.buffer_elements = ZeroNumber("reduce_bucket_size").value_or(method_.buffer_elements);
    if (stage_ < 3) return;
    // The estimates have room for the weights that the defaults keep gathered.
    const double live = ZeroNumber("max_live_parameters").value_or(1e9);
    method_.buffer_elements +=
        std::max({0.0, std::min(live, ZeroNumber("max_reuse_distance").value_or(1e9)) - 1e9,
                  std::min(live, ZeroNumber("prefetch_bucket_size").value_or(0)) - 1e9});
    std::string path;
    constexpr double kSmallestMatrix = 1 << 20;  // that of a hidden size of 1,024
    if (ZeroNumber("model_persistence_threshold").value_or(1e18) > 1e8 &&
        ZeroNumber("param_persistence_threshold", &path).value_or(0) >
            (facts_.architecture ? std::max(kSmallestMatrix, SmallestMatrix()) : kSmallestMatrix))
      Unestimated(path, "it keeps some of the weight matrices whole");
    if (ZeroNumber("zero_hpz_partition_size", &path).value_or(1) > 1)
      Unestimated(path, "it keeps a second copy of the weights, shared out in smaller groups");
    if (has_zero_keys_ &&
        !config_.Boolean("zero_optimization.memory_efficient_linear").value_or(true))
      Unestimated("zero_optimization.memory_efficient_linear",
                  "gathered weights stay until the backward pass");
    if (HasOwnLeafModules())
      Unestimated("zero_optimization.leaf_module", "it gathers all of a module's weights at once");
    if (ZeroNumber("mics_shard_size", &path).value_or(0) <= 0) return;
    method_.shard = *config_.Integer(path);
    if (Replicas() % method_.shard != 0)
      Reject(path, fmt::format("`mics_shard_size` does not divide the {} replicas", Replicas()),
             "give a divisor");
  }

  // DeepSpeed's own are the experts of one block, which the estimates gather together anyway.
  bool HasOwnLeafModules() const {
    const Value* leaves = has_zero_keys_ ? config_.Find("zero_optimization.leaf_module") : nullptr;
    const auto is_own = [](const Value& name) {
      return !name.text.empty() && !name.text.ends_with("SparseMoeBlock");
    };
    return leaves != nullptr && std::ranges::any_of(leaves->members, [&](const Value& names) {
             return is_own(names) || std::ranges::any_of(names.members, is_own);
           });
  }

  double SmallestMatrix() const {
    const Architecture& model = *facts_.architecture;
    const auto hidden = static_cast<double>(model.hidden);
    return hidden * hidden * static_cast<double>(model.key_value_heads) /
               static_cast<double>(model.heads) -
           1;
  }

  // 0 if the key is absent.
  int64_t DtypeAt(std::string_view path) const {
    const std::optional<std::string> name = config_.String(path);
    if (!name) return 0;
    if (IsOneOf(*name, {"fp32", "float32", "float", "torch.float32"})) return v1::F32;
    if (IsOneOf(*name, {"fp16", "float16", "half", "torch.float16"})) return v1::F16;
    if (IsOneOf(*name, {"bf16", "bfloat16", "torch.bfloat16"})) return v1::BF16;
    Reject(path, "it cannot train in " + Quoted(*name), "write \"fp32\", \"fp16\" or \"bf16\"");
  }

  // As DeepSpeedEngine._do_optimizer_sanity_check does.
  void ChooseOptimizer() {
    constexpr std::string_view kAccumulator = "data_types.grad_accum_dtype";
    const int64_t weights = facts_.dtype.Or(v1::F32);
    const int64_t accumulator = DtypeAt(kAccumulator) == 0 ? weights : DtypeAt(kAccumulator);
    if (const int64_t stated = DtypeAt("data_types.param_dtype"); stated != 0 && stated != weights)
      Reject("data_types.param_dtype", "`param_dtype` is not the precision that is enabled",
             "remove the key, or enable that precision");
    if (stage_ == 0 && accumulator != weights)
      Reject(kAccumulator, "without ZeRO, gradients accumulate in the dtype of the weights",
             "remove the key, or use ZeRO stage 1");
    // Megatron-DeepSpeed builds a PipelineModule even of one stage, and its reader has then
    // sharded.
    const bool is_pipeline_module = has_pipeline_ || method_.zero == 1;
    method_.zero = static_cast<int>(stage_);
    method_.f32_gradients = accumulator == v1::F32 && weights != v1::F32;
    method_.overlaps_weights = false;
    const bool has_bf16_optimizer =
        weights == v1::BF16 &&
        (stage_ == 0 ? is_pipeline_module
                     : stage_ == 1 && method_.f32_gradients && !method_.optimizer_offloaded);
    if (!has_bf16_optimizer) {
      method_.overlaps_gradients =
          stage_ > 0 && !has_pipeline_ &&
          (has_zero_keys_ ? config_.Boolean("zero_optimization.overlap_comm") : std::nullopt)
              .value_or(stage_ == 3);
      return;
    }
    // It shards its state at any stage, has no bucket, and keeps each gradient beside its sum. Two
    // copies in bf16 take what one in f32 does.
    method_.zero = 1;
    method_.keeps_gradient_copy = method_.f32_gradients;
    method_.f32_gradients = true;
    method_.overlaps_gradients = false;
    method_.buffer_elements = 0;
  }

  // A reduction in f32 works on a copy of the bucket, which takes two buckets of 16 bits.
  void ReadReductionDtype() {
    if (method_.buffer_elements == 0 || facts_.dtype.Or(v1::F32) == v1::F32 ||
        DtypeAt("communication_data_type") != v1::F32)
      return;
    const bool has_two_buckets = method_.overlaps_gradients && stage_ < 3;
    method_.buffer_elements +=
        ZeroNumber("reduce_bucket_size").value_or(estimate::Method().buffer_elements) *
        (has_two_buckets ? 1 : 2);
  }

  void ReadMoments() {
    const std::string type = Lowered(config_.String("optimizer.type").value_or(""));
    if (type.empty()) {
      if (importer_.request.megatron.empty() && !HasDeclaredLayers(importer_))
        importer_.Assume("the optimizer is Adam, since DeepSpeed's config names none");
    } else if (IsOneOf(type, {"adam", "adamw", "muadam", "muadamw", "lamb"})) {
      method_.optimizer_moments =
          config_.Boolean("optimizer.params.amsgrad").value_or(false) ? 3 : 2;
    } else if (IsOneOf(type, {"lion", "adagrad"})) {
      method_.optimizer_moments = 1;
    } else if (IsOneOf(type, {"sgd", "musgd"})) {
      const Value* momentum = config_.Find("optimizer.params.momentum");
      method_.optimizer_moments =
          momentum == nullptr || IsOneOf(momentum->text, {"0", "0.0"}) ? 0 : 1;
    } else {
      Unestimated("optimizer.type", "ppc does not know the state of this optimizer");
    }
  }

  int64_t stage_ = 0;
  bool has_zero_keys_ = false;  // ZeRO is on, and has an object of keys
};

}  // namespace

void ReadDeepSpeedOptimizer(const Value& config, Importer& importer) {
  OptimizerReader(config, importer).Read();
}

}  // namespace ppc::importer
