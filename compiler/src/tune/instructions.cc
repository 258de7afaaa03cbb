#include "tune/instructions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/text.h"

namespace ppc::tune {
namespace {

using estimate::Architecture;
using estimate::Block;

class Flags {
 public:
  void Add(std::string_view name, bool holds = true) {
    if (holds) text_ += fmt::format("{}--{}", text_.empty() ? "" : " ", name);
  }
  template <typename Value>
  void Set(std::string_view name, const Value& value, bool holds = true) {
    Add(fmt::format("{} {}", name, value), holds);
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// One entry for each block, as a Python expression in the shell's quotes: '([0]*3+[1]*58)'.
template <typename Test>
std::string Pattern(const std::vector<Block>& blocks, Test test) {
  std::vector<std::string> runs;
  for (auto at = blocks.begin(), end = at; at != blocks.end(); at = end) {
    while (end != blocks.end() && test(*end) == test(*at)) ++end;
    runs.push_back(fmt::format("[{:d}]*{}", test(*at), end - at));
  }
  return fmt::format("'({})'", fmt::join(runs, "+"));
}

// The sizes that a model has one of, for Megatron.
struct Widths {
  std::set<int64_t> dense, shared, windows;
};

Widths WidthsOf(const Architecture& model) {
  Widths widths;
  for (const Block& block : model.blocks) {
    (block.has_experts ? widths.shared : widths.dense).insert(block.feed_forward);
    if (block.attention_window != 0) widths.windows.insert(block.attention_window);
  }
  return widths;
}

bool IsMegatronGpt(const Architecture& model) {
  const Widths widths = WidthsOf(model);
  const auto is_plain = [](const Block& block) {
    return block.attends && block.other_vectors == 0 && block.other_matrices == 0;
  };
  return std::ranges::all_of(model.blocks, is_plain) && model.causal && model.classes == 0 &&
         model.other_embedding_parameters == 0 && model.other_head_parameters == 0 &&
         model.output_bias == model.feed_forward_bias &&
         (model.query_key_value_bias || !model.output_bias) && !widths.dense.contains(0) &&
         std::max({widths.dense.size(), widths.shared.size(), widths.windows.size()}) == 1;
}

void DescribeAttention(const Architecture& model, const Widths& widths, Flags& flags) {
  flags.Set("num-attention-heads", model.heads);
  if (const estimate::LatentAttention& latent = model.latent) {
    flags.Add("multi-latent-attention");
    flags.Set("q-lora-rank", latent.query_rank, latent.query_rank != 0);
    flags.Set("kv-lora-rank", latent.key_value_rank);
    flags.Set("qk-head-dim", model.HeadSize());
    flags.Set("qk-pos-emb-head-dim", latent.rotary_size);
    flags.Set("v-head-dim", latent.value_size);
  } else {
    flags.Set("group-query-attention --num-query-groups", model.key_value_heads,
              model.key_value_heads != model.heads);
    flags.Set("kv-channels", model.HeadSize());
  }
  flags.Add("qk-layernorm", model.query_key_norm);
  if (widths.windows.empty()) return;
  const auto has_window = [](const Block& block) { return block.attention_window != 0; };
  flags.Set("window-size", fmt::format("{},0", *widths.windows.begin() - 1));
  flags.Set("window-attn-skip-freq", Pattern(model.blocks, has_window),
            !std::ranges::all_of(model.blocks, has_window));
}

void DescribeModel(const Architecture& model, int64_t vocabulary, int64_t tensor, Flags& flags) {
  const Widths widths = WidthsOf(model);
  flags.Set("num-layers", model.layers());
  flags.Set("hidden-size", model.hidden);
  flags.Set("ffn-hidden-size",
            widths.dense.empty() ? model.expert_feed_forward : *widths.dense.begin());
  DescribeAttention(model, widths, flags);
  if (model.experts > 0) {
    flags.Set("num-experts", model.experts);
    flags.Set("moe-router-topk", model.experts_per_token);
    flags.Add("moe-router-pre-softmax", model.experts_per_token == 1);
    flags.Set("moe-ffn-hidden-size", model.expert_feed_forward);
    flags.Set("moe-shared-expert-intermediate-size", *widths.shared.begin(),
              !widths.shared.contains(0));
    flags.Set("moe-layer-freq", Pattern(model.blocks, std::mem_fn(&Block::has_experts)),
              !widths.dense.empty());
  }
  flags.Add("swiglu", model.gated);
  flags.Set("normalization", "RMSNorm", !model.norm_bias);
  flags.Add("disable-bias-linear", !model.output_bias);
  flags.Add("add-qkv-bias", model.query_key_value_bias && !model.output_bias);
  flags.Set("position-embedding-type", "rope", !model.learned_positions);
  flags.Set("max-position-embeddings", model.longest_sequence);
  flags.Add("untie-embeddings-and-output-weights", !model.tied);
  flags.Set("vocab-size", vocabulary);
  flags.Set("make-vocab-size-divisible-by", VocabularyUnit(vocabulary, tensor));
}

// Such as 'Et*3|(t*4|)*6t*3L'.
std::string LayoutText(const std::vector<std::string>& stages) {
  const auto brief = [](const std::string& stage) {
    const auto blocks = std::ranges::count(stage, 't');
    return fmt::format("{}{}{}", stage.starts_with('E') ? "E" : "",
                       blocks > 2 ? fmt::format("t*{}", blocks) : std::string(blocks, 't'),
                       stage.ends_with('L') ? "L" : "");
  };
  std::string text;
  for (size_t at = 0, end = 0; at + 1 < stages.size(); at = end) {
    while (end + 1 < stages.size() && stages[end] == stages[at]) ++end;
    text += end - at > 1 ? fmt::format("({}|)*{}", brief(stages[at]), end - at)
                         : brief(stages[at]) + "|";
  }
  return "'" + text + brief(stages.back()) + "'";
}

void DescribeRecomputation(const Candidate& candidate, Flags& flags) {
  const estimate::Recomputation& parts = candidate.setting.training.method.recompute;
  if (parts != estimate::Recomputation()) {
    flags.Set("recompute-granularity", "selective");
    flags.Set("recompute-modules",
              fmt::format("{}{}{}{}{}", parts.attention ? "core_attn" : "",
                          parts.attention && parts.norms ? " " : "", parts.norms ? "layernorm" : "",
                          parts.latent_projection ? " mla_up_proj" : "",
                          parts.expert_activation ? " moe_act" : ""));
  } else if (candidate.recomputed > 0) {
    const bool all = candidate.recomputed >= candidate.MostBlocksInAStage();
    flags.Set("recompute-granularity", "full");
    flags.Set("recompute-method", all ? "uniform" : "block");
    flags.Set("recompute-num-layers", all ? 1 : candidate.recomputed);
  }
}

void DescribeLayout(const Candidate& candidate, Flags& flags) {
  const estimate::Training& training = candidate.setting.training;
  const auto& [model, method, sizes, length, dtype, device, tflops] = training;
  const auto& [schedule, chunks, counts] = candidate.staging;
  flags.Set("tensor-model-parallel-size", sizes.tp);
  flags.Set("pipeline-model-parallel-size", sizes.pp);
  flags.Set("context-parallel-size", sizes.cp, sizes.cp > 1);
  // Not every version of Transformer Engine has a ring for windows.
  flags.Set("cp-comm-type", "all_gather", sizes.cp > 1 && !WidthsOf(*model).windows.empty());
  flags.Add("sequence-parallel", method.sequence_parallel);
  if (model->experts > 0) {
    flags.Set("expert-model-parallel-size", method.expert_parallel);
    flags.Set("expert-tensor-parallel-size", training.ExpertTensor());
    flags.Set("moe-token-dispatcher-type", "alltoall");
    flags.Add(training.device->HasFusedKernels() ? "moe-grouped-gemm" : "no-moe-grouped-gemm");
  }
  if (counts == EvenSplit(model->layers(), static_cast<int>(counts.size()))) {
    flags.Set("num-virtual-stages-per-pipeline-rank", chunks, chunks > 1);
  } else {
    flags.Set("pipeline-model-parallel-layout", LayoutText(candidate.Stages()));
  }
  flags.Set("micro-batch-size", sizes.micro);
  flags.Set("global-batch-size", sizes.global_batch());
  flags.Set("seq-length", length);
  flags.Add(dtype == v1::BF16 ? "bf16" : "fp16", dtype != v1::F32);
  flags.Add("use-distributed-optimizer", method.zero == 1);
  flags.Add("overlap-grad-reduce", method.overlaps_gradients);
  flags.Add("overlap-param-gather", method.overlaps_weights);
  DescribeRecomputation(candidate, flags);
  flags.Add("no-create-attention-mask-in-dataloader");
  flags.Set("attention-dropout", 0, !model->attention_dropout);
  flags.Set("hidden-dropout", 0, !model->hidden_dropout);
}

void InstructMegatron(const Problem& problem, const Candidate& candidate, FoundLayout& layout) {
  const Architecture& model = *candidate.setting.model;
  Flags flags;
  DescribeLayout(candidate, flags);
  if (IsMegatronGpt(model)) {
    DescribeModel(model, problem.model.vocabulary, candidate.setting.training.sizes.tp, flags);
    layout.remarks.emplace_back(
        "add the flags of your data, tokenizer and optimizer. The model's flags give only its "
        "sizes: "
        "check its activation, residuals and rotary base");
  } else {
    flags.Set("padded-vocab-size", model.vocabulary, model.vocabulary != problem.model.vocabulary);
    layout.remarks.emplace_back(
        "Megatron's own GPT lacks some of this model's layers, so the flags give only the layout");
  }
  const estimate::Training& training = candidate.setting.training;
  if (training.sizes.tp * training.sizes.cp > 1 && training.device->name != "b200")
    layout.remarks.emplace_back(
        "start it with CUDA_DEVICE_MAX_CONNECTIONS=1, as Megatron requires");
  layout.flags = flags.text();
}

void InstructDeepSpeed(const Candidate& candidate, FoundLayout& layout) {
  const auto& [model, method, sizes, length, dtype, device, tflops] = candidate.setting.training;
  const std::vector<int>& counts = candidate.staging.layer_counts;
  std::vector<std::string> keys = {
      fmt::format(R"("train_batch_size": {})", sizes.global_batch()),
      fmt::format(R"("train_micro_batch_size_per_gpu": {})", sizes.micro),
      fmt::format(R"("gradient_accumulation_steps": {})", sizes.accumulation),
      fmt::format(R"("zero_optimization": {{"stage": {}, "overlap_comm": {}}})", method.zero,
                  method.overlaps_gradients),
      R"("dataloader_drop_last": true)"};
  if (dtype != v1::F32)
    keys.push_back(
        fmt::format(R"("{}": {{"enabled": true}})", dtype == v1::BF16 ? "bf16" : "fp16"));
  if (method.keeps_gradient_copy)
    keys.emplace_back(R"("data_types": {"grad_accum_dtype": "fp32"})");
  Flags options;
  options.Set("seq-len", length);
  if (sizes.pp > 1) {
    options.Set("stages", sizes.pp);
    options.Set("layers-per-stage", fmt::to_string(fmt::join(counts, ",")));
    const bool is_even = counts == EvenSplit(model->layers(), static_cast<int>(sizes.pp));
    layout.remarks.push_back(fmt::format(
        "build a PipelineModule of the embedding, the blocks and the head, with num_stages={} and "
        "partition_method={}",
        sizes.pp, is_even ? "\"type:\" and the name of the blocks' class" : "\"uniform\""));
    if (candidate.recomputed > 0)
      keys.emplace_back(R"("pipeline": {"activation_checkpoint_interval": 1})");
  } else if (candidate.recomputed > 0) {
    options.Add("recompute");
    layout.remarks.emplace_back("call the model's gradient_checkpointing_enable()");
  }
  if (model->experts > 0) {
    layout.remarks.emplace_back(
        "DeepSpeed's config cannot spread experts over the devices, so another --for may be much "
        "faster");
    if (method.zero == 3)
      layout.remarks.emplace_back(
          "pass the class that holds the experts to set_z3_leaf_modules, or the job may hang");
  }
  layout.config = fmt::format("{{{}}}", fmt::join(keys, ", "));
  layout.import_options = options.text();
}

std::string PythonCall(const Problem& problem, const Candidate& candidate) {
  const auto& [model, method, sizes, length, dtype, device, tflops] = candidate.setting.training;
  const Staging& staging = candidate.staging;
  std::string text = fmt::format("ppc.parallelize(model, example=batch, pipeline={}", sizes.pp);
  const auto add = [&](std::string_view name, const auto& value, bool holds = true) {
    if (holds) text += fmt::format(", {}={}", name, value);
  };
  add("tensor", sizes.tp, sizes.tp > 1);
  add("sequence_parallel", "True", method.sequence_parallel);
  add("expert", method.expert_parallel, method.expert_parallel > 1);
  add("zero", method.zero, method.zero > 0);
  add("micro", sizes.micro);
  add("accumulation", sizes.accumulation);
  add("schedule", fmt::format("\"{}\"", Lowered(staging.schedule->name)), sizes.pp > 1);
  add("stages_per_rank", staging.chunks, staging.schedule->any_chunks);
  add("recompute", "\"auto\"", candidate.recomputed > 0);
  add("memory_bytes", problem.cluster.memory_bytes());
  return text + ")";
}

void InstructPpc(const Problem& problem, const Candidate& candidate, FoundLayout& layout) {
  const auto& [model, method, sizes, length, dtype, device, tflops] = candidate.setting.training;
  if (sizes.cp == 1) layout.call = PythonCall(problem, candidate);
  if (method.sequence_parallel)
    layout.remarks.emplace_back("its memory is with sequence parallelism");
  if (method.expert_parallel > 1) {
    layout.remarks.emplace_back(
        "its memory is for even routing; given memory_bytes, ppc.parallelize proves the peak for "
        "the worst, which takes more");
  }
  if (sizes.cp > 1) {
    layout.remarks.emplace_back(
        "the layers must pass keys and values round the context axis themselves; ppc.parallelize "
        "does not, so for it give --context 1");
  }
  if (sizes.tp > 1 && (model->latent || model->experts > 0)) {
    layout.remarks.emplace_back(
        "the tensor axis is taken to cut experts and latent attention too; ppc.parallelize does "
        "that only with a tp_plan of your own, so otherwise give --tensor 1");
  }
}

}  // namespace

void WriteInstructions(const Problem& problem, const Candidate& candidate, FoundLayout& layout) {
  if (problem.framework == Framework::kMegatron) InstructMegatron(problem, candidate, layout);
  if (problem.framework == Framework::kDeepSpeed) InstructDeepSpeed(candidate, layout);
  if (problem.framework == Framework::kPpc) InstructPpc(problem, candidate, layout);
}

}  // namespace ppc::tune
