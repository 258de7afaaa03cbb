#include "frontends/megatron_flags.h"

#include <map>

#include "frontends/facts.h"

namespace ppc::importer {
namespace {

struct Group {
  FlagClass common;
  std::string_view names;  // each as `name`, or as `name=neutral`
};

constexpr Group kGroups[] = {
    {{FlagKind::kRead},
     "nnodes num-nodes standalone nproc-per-node num-gpus num-accelerators np world-size include "
     "exclude inprocess-restart inprocess-active-world-size tensor-model-parallel-size "
     "pipeline-model-parallel-size context-parallel-size expert-model-parallel-size "
     "expert-tensor-parallel-size sequence-parallel tensor-parallel-num-weight-shards "
     "expert-tensor-parallel-num-weight-shards micro-batch-size global-batch-size "
     "rampup-batch-size step-batch-size-schedule decrease-batch-size-if-needed train-samples "
     "seq-length encoder-seq-length num-layers encoder-num-layers hidden-size ffn-hidden-size "
     "num-attention-heads kv-channels group-query-attention num-query-groups num-key-value-heads "
     "max-position-embeddings position-embedding-type use-rotary-position-embeddings "
     "no-position-embedding untie-embeddings-and-output-weights embed-layernorm normalization "
     "qk-layernorm qk-l2-norm disable-bias-linear add-qkv-bias swiglu quick-geglu glu-activation "
     "softmax-type attention-output-gate attention-dropout hidden-dropout window-size "
     "window-attn-skip-freq multi-latent-attention q-lora-rank kv-lora-rank qk-head-dim "
     "qk-pos-emb-head-dim v-head-dim mtp-num-layers num-experts moe-router-topk "
     "moe-ffn-hidden-size moe-layer-freq moe-shared-expert-intermediate-size "
     "moe-shared-expert-gate moe-expert-capacity-factor moe-pad-expert-input-to-capacity "
     "moe-token-dispatcher-type moe-extended-tp vocab-size padded-vocab-size pad-vocab-size-to "
     "extra-vocab-size make-vocab-size-divisible-by no-pad-vocab-size disable-pad-vocab-size "
     "fp16 bf16 fp8-format fp8-e4m3 fp8-hybrid fp8-param-gather "
     "accumulate-allreduce-grads-in-fp32 grad-reduce-in-bf16 attention-backend transformer-impl "
     "spec use-flash-attn use-flash-attn-v1 use-flash-attn-v2 use-flash-attn-triton "
     "use-flash-attn-builder recompute-granularity recompute-method recompute-num-layers "
     "recompute-modules recompute-activations moe-layer-recompute checkpoint-activations "
     "checkpoint-num-layers activations-checkpoint-method activations-checkpoint-num-layers "
     "distribute-saved-activations distribute-checkpointed-activations partition-activations "
     "checkpoint-in-cpu optimizer optimizer-cpu-offload optimizer-offload-fraction cpu-optimizer "
     "use-precision-aware-optimizer main-grads-dtype main-params-dtype exp-avg-dtype "
     "exp-avg-sq-dtype use-distributed-optimizer num-distributed-optimizer-instances "
     "expert-num-distributed-optimizer-instances use-torch-fsdp2 use-megatron-fsdp "
     "use-custom-fsdp data-parallel-sharding-strategy expert-data-parallel-sharding-strategy "
     "megatron-fsdp-main-grads-dtype overlap-grad-reduce overlap-param-gather tp-comm-overlap "
     "pipeline-model-parallel-layout num-layers-per-virtual-pipeline-stage "
     "num-virtual-stages-per-pipeline-rank decoder-first-pipeline-num-layers "
     "decoder-last-pipeline-num-layers account-for-embedding-in-pipeline-split "
     "account-for-loss-in-pipeline-split no-overlap-p2p-communication "
     "microbatch-group-size-per-virtual-pipeline-stage deepspeed zero-stage no-pipeline-parallel "
     "pp-partition-method no-create-attention-mask-in-dataloader attention-softmax-in-fp32 "
     "apply-query-key-layer-scaling no-masked-softmax-fusion no-bias-swiglu-fusion"},
    {{FlagKind::kUnpriced, "the estimated step leaves out the effect on speed"},
     "pipeline-model-parallel-comm-backend hierarchical-context-parallel-sizes cp-comm-type "
     "attention-cp-layout deterministic-mode batch-invariant-mode no-tp-comm-bulk-wgrad "
     "disable-tp-comm-bulk-wgrad no-tp-comm-bulk-dgrad disable-tp-comm-bulk-dgrad "
     "no-tp-comm-overlap-ag disable-tp-comm-overlap-ag no-tp-comm-overlap-rs "
     "disable-tp-comm-overlap-rs tp-comm-overlap-rs-dgrad no-tp-comm-split-ag "
     "disable-tp-comm-split-ag no-tp-comm-split-rs disable-tp-comm-split-rs tp-comm-overlap-cfg "
     "cross-entropy-loss-fusion fp16-lm-cross-entropy use-ring-exchange-p2p "
     "overlap-p2p-communication overlap-p2p-communication-warmup-flush flash-attention-version "
     "attn-logit-softcapping qk-clip disable-bf16-reduced-precision-matmul "
     "use-fused-weighted-squared-relu fused-residual-rmsnorm use-transformer-engine-op-fuser "
     "use-te-activation-func use-kitchen-attention no-fp8-wgrad disable-fp8-wgrad "
     "fp8-output-proj first-last-layers-bf16 keep-mtp-in-bf16 keep-fp8-transpose-cache "
     "moe-shared-expert-overlap use-grouped-gemm-for-shared-expert "
     "use-grouped-gemm-for-dense-mlp no-moe-grouped-gemm disable-moe-grouped-gemm "
     "moe-use-legacy-grouped-gemm moe-use-grouped-tensor moe-router-padding-for-quantization "
     "moe-router-padding-for-fp8 moe-router-dtype moe-router-group-topk "
     "moe-router-topk-limited-devices moe-enable-deepep moe-permute-fusion "
     "moe-permute-fusion-into-hybridep moe-router-fusion moe-dispatch-fwd-dtype "
     "moe-combine-bwd-dtype mla-down-proj-fusion no-clone-scatter-output-in-embedding "
     "disable-clone-scatter-output-in-embedding symmetric-ar-type "
     "no-bias-gelu-fusion no-bias-dropout-fusion no-rope-fusion "
     "no-persist-layer-norm no-gradient-accumulation-fusion no-gradient-reduce-div-fusion "
     "disable-jit-fuser optimizer-cuda-graph overlap-cpu-optimizer-d2h-h2d "
     "overlap-param-gather-with-optimizer-step no-align-grad-reduce disable-align-grad-reduce "
     "no-align-param-gather no-delay-grad-reduce delay-param-gather use-sharp "
     "nccl-communicator-config-path ddp-num-buckets ddp-bucket-size "
     "ddp-reduce-scatter-with-fp32-accumulation "
     "suggested-communication-unit-size megatron-fsdp-grad-comm-dtype "
     "overlap-outer-communication hfsdp-param-gather-overlap "
     "no-async-tensor-model-parallel-allreduce no-scatter-gather-tensors-in-pipeline "
     "deepspeed-activation-checkpointing synchronize-each-layer disable-mem-efficient-ln"},
    {{FlagKind::kUnpriced, "its buffers must fit in the room that is left for CUDA and NCCL"},
     "use-nccl-ub fsdp-double-buffer"},
    {{FlagKind::kUnpriced, "evaluation is not imported"},
     "eval-global-batch-size eval-micro-batch-size"},
    {{FlagKind::kRefused, "ppc does not know the layers of a hybrid model",
      "declare the layers in a model, and give it with --model"},
     "hybrid-layer-pattern hybrid-override-pattern mtp-hybrid-override-pattern is-hybrid-model "
     "hybrid-attention-ratio=0 hybrid-mlp-ratio=0"},
    {{FlagKind::kRefused,
      "ppc does not know the layers of an encoder, a retriever or a vision model",
      "declare the layers in a model, and give it with --model"},
     "decoder-num-layers decoder-seq-length vocab-extra-ids=0 bert-no-binary-head "
     "encoder-pipeline-model-parallel-size=0 encoder-tensor-model-parallel-size=0 "
     "pipeline-model-parallel-split-rank retro-add-retriever retro-project-dir retro-workdir "
     "ict-head-size vision-pretraining vision-model-type img-h=224 img-w=224 patch-dim=16 "
     "num-channels=3 num-classes=1000"},
    {{FlagKind::kRefused, "it changes the layers in a way that ppc does not model",
      "declare the layers in a model, and give it with --model"},
     "experimental-attention-variant heterogeneous-layers-config-path "
     "heterogeneous-layers-config-encoded-json enable-mhc-connections enable-hyper-connections "
     "wide-residual moe-shortcut-connection moe-latent-size moe-num-hash-layers=0 "
     "mtp-use-repeated-layer mtp-hsm mtp-kl-loss-weight=0 num-experts-switch "
     "moe-expert-parallel-size=1 compression-training"},
    {{FlagKind::kRefused, "ppc trains every parameter, and this freezes some",
      "declare the layers in a model, and give it with --model"},
     "freeze-all-layers freeze-base-model-for-mtp freeze-LM freeze-ViT"},
    {{FlagKind::kRefused, "ppc models only the training of one model on its labels",
      "check the job with `ppc dry-run`"},
     "skip-train inference ds-inference perform-rl-step rl-rollout-only logits-save-dir "
     "logits-load-dir kd mos export-kd-teacher-load fake-process-group"},
    {{FlagKind::kRefused, "the job's settings are in a file that ppc does not read",
      "give the job's log, which has them all"},
     "use-checkpoint-args yaml-cfg"},
    {{FlagKind::kRefused, "ppc gives every sequence the full length",
      "check the job with `ppc dry-run`"},
     "variable-seq-lengths max-seq-length-per-sample use-varlen-dataset "
     "sequence-packing-scheduler dynamic-context-parallel hybrid-context-parallel "
     "data-efficiency-curriculum-learning curriculum-learning curriculum-learning-legacy "
     "random-ltd"},
    {{FlagKind::kRefused, "ppc does not count the memory of these number formats",
      "check the job with `ppc dry-run`"},
     "fp32-residual-connection fp4-format output-logit-dtype=bf16 te-precision-config-file "
     "kitchen-config-file kitchen-recipe-number embedding-weights-in-fp32 "
     "megatron-fsdp-main-params-dtype=fp32 ddp-param-name-patterns-for-fp32-local-accumulation"},
    {{FlagKind::kRefused, "it saves device memory in a way that ppc does not count",
      "import the job without it for an upper bound"},
     "cpu-offloading-num-layers=0 fine-grained-activation-offloading moe-paged-stash "
     "mlp-chunks-for-training=1 mtp-loss-early-backward outer-dp-sharding-strategy=no_shard "
     "expert-outer-dp-sharding-strategy=no_shard enable-full-sharding-in-hsdp remote-device=none "
     "scattered-embeddings split-transformers memory-centric-tiled-linear"},
    {{FlagKind::kRefused, "it takes device memory that ppc does not count",
      "import the job without it, and leave room with --memory-gib"},
     "enable-cuda-graph external-cuda-graph cuda-graph-impl=none defer-embedding-wgrad-compute "
     "delay-wgrad-compute overlap-dispatch-backward-with-experts-wgrad "
     "torch-fsdp2-no-reshard-after-forward moe-megakernel-backend "
     "moe-virtual-expert-load-balance moe-expert-rank-capacity-factor"},
    {{FlagKind::kRefused, "it changes the order of the passes, and so what each rank holds",
      "choose an order with --schedule"},
     "overlap-moe-expert-parallel-comm enable-zbh1-pipeline enable-zero-bubble"},
    {{FlagKind::kRefused, "ppc does not form these groups of ranks",
      "check the job with `ppc dry-run`"},
     "use-tp-pp-dp-mapping ds-sequence-parallel-size=1 force-ds-sequence-parallel "
     "standalone-embedding-stage DDP-impl=local|torch elastic-training enable-elastic-training"},
    {{FlagKind::kRefused, "Megatron no longer takes it",
      "write --micro-batch-size, --tensor-model-parallel-size or --lr-warmup-fraction"},
     "batch-size model-parallel-size warmup"},
};

const std::map<std::string, FlagClass, std::less<>>& Classes() {
  static const auto classes = [] {
    std::map<std::string, FlagClass, std::less<>> all;
    const auto add = [&](FlagClass common, std::string_view names) {
      for (const std::string_view entry : Pieces(names, " ")) {
        const size_t equals = entry.find('=');
        common.neutral = equals == std::string_view::npos ? "" : entry.substr(equals + 1);
        all.emplace(entry.substr(0, equals), common);
      }
    };
    for (const Group& group : kGroups) add(group.common, group.names);
    for (const std::string_view names : HarmlessFlagLists()) add({FlagKind::kHarmless}, names);
    return all;
  }();
  return classes;
}

}  // namespace

FlagClass ClassOfFlag(std::string_view name) {
  const auto found = Classes().find(name);
  return found == Classes().end() ? FlagClass() : found->second;
}

bool IsHarmlessFlag(std::string_view name) {
  const FlagKind kind = ClassOfFlag(name).kind;
  return kind == FlagKind::kHarmless || kind == FlagKind::kUnpriced;
}

std::vector<std::string> KnownFlags() {
  std::vector<std::string> names;
  for (const auto& [name, unused] : Classes()) names.push_back(name);
  return names;
}

}  // namespace ppc::importer
