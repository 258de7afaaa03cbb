// The transformer that Megatron builds from its flags. Beside a Hugging Face config, the config
// gives the sizes, and each flag that states one must agree with it.
#include <fmt/format.h>

#include <algorithm>

#include "frontends/megatron_job.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

class ModelReader {
 public:
  explicit ModelReader(MegatronJob& job)
      : job_(job),
        has_config_(job.facts.architecture.has_value()),
        model_(has_config_ ? *job.facts.architecture
                           : job.facts.architecture.emplace(Architecture{
                                 .name = "megatron-gpt", .where = job.Where("hidden-size")})),
        describes_model_(!has_config_ || (job.Has("num-layers") && job.Has("hidden-size") &&
                                          job.Has("num-attention-heads"))) {}

  void Read() {
    ReadMainSizes();
    ReadSwitches();
    model_.latent || job_.Has("multi-latent-attention") ? ReadLatentAttention() : ReadAttention();
    ReadFeedForward();
    ReadEmbedding();
    if (!has_config_) AddSmallParts();
    ReadWindows();
    ReadDropout("attention-dropout", model_.attention_dropout);
    ReadDropout("hidden-dropout", model_.hidden_dropout);
    model_.prediction_layers = job_.Integer("mtp-num-layers", 0).value_or(0);
    CheckLayerCount(model_.prediction_layers, job_.Where("mtp-num-layers"));
    if (has_config_ && describes_model_)
      job_.importer.Assume("the Hugging Face config holds where Megatron's flags say nothing");
  }

 private:
  [[noreturn]] void Disagree(const std::string& flag, const std::string& how) const {
    Diagnostics diagnostics;
    diagnostics.Error(Code::kBadInput, fmt::format("{} {}", job_.Where(flag).label, how))
        .At(job_.Where(flag))
        .At(model_.where)
        .Help("make the two agree, or leave out --hf-config");
    throw Error(std::move(diagnostics));
  }

  // The flag's value, or else `fallback`. Without a fallback the flag is required.
  void Size(int64_t& size, const std::string& flag, std::optional<int64_t> fallback = {}) {
    const std::optional<int64_t> stated = job_.Integer(flag, fallback == 0 ? 0 : 1);
    if (!has_config_) {
      size = stated ? *stated : fallback ? *fallback : job_.Required(flag);
    } else if (stated && *stated != size) {
      Disagree(flag, fmt::format("gives {}, but the Hugging Face config gives {}", *stated, size));
    }
  }

  void Switch(bool& is_on, const std::string& flag, bool value) {
    if (!has_config_) is_on = value;
    if (is_on != value && job_.Has(flag)) Disagree(flag, "contradicts the Hugging Face config");
  }

  void ReadMainSizes() {
    int64_t layers = model_.layers();
    Size(layers, !job_.Has("num-layers") && job_.Has("encoder-num-layers") ? "encoder-num-layers"
                                                                           : "num-layers");
    CheckLayerCount(layers, job_.Where("num-layers"));
    model_.blocks.resize(layers);
    Size(model_.hidden, "hidden-size");
    Size(model_.heads, "num-attention-heads");
    if (!has_config_ && !job_.facts.sequence_length && !job_.script().Program().empty())
      job_.Required("seq-length");
  }

  void ReadSwitches() {
    const std::string gate = job_.FirstOf({"swiglu", "quick-geglu", "glu-activation"});
    Switch(model_.gated, gate, !gate.empty());
    constexpr char kUntie[] = "untie-embeddings-and-output-weights";
    Switch(model_.tied, kUntie, !job_.Has(kUntie));
    Switch(model_.norm_bias, "normalization",
           job_.Choice("normalization", {"layernorm", "rmsnorm"}) == "layernorm");
    Switch(model_.query_key_norm, "qk-layernorm", job_.Has("qk-layernorm"));
    const bool biased = !job_.Has("disable-bias-linear");
    Switch(model_.output_bias, "disable-bias-linear", biased);
    Switch(model_.feed_forward_bias, "disable-bias-linear", biased);
    Switch(model_.query_key_value_bias, "add-qkv-bias",
           (biased || job_.Has("add-qkv-bias")) && !job_.Has("multi-latent-attention"));
  }

  // Megatron reads --num-query-groups only under --group-query-attention.
  void ReadAttention() {
    if (job_.Has("group-query-attention")) {
      Size(model_.key_value_heads, "num-query-groups", 1);
    } else {
      Size(model_.key_value_heads, "num-key-value-heads", model_.heads);
    }
    if (has_config_ && job_.Has("kv-channels")) model_.head_size = model_.HeadSize();
    Size(model_.head_size, "kv-channels", 0);
  }

  void ReadLatentAttention() {
    if (has_config_ && !model_.latent)
      Disagree("multi-latent-attention", "contradicts the Hugging Face config");
    if (job_.Has("group-query-attention"))
      job_.Reject("group-query-attention",
                  "--multi-latent-attention excludes --group-query-attention",
                  "remove one of the two");
    if (!has_config_) model_.key_value_heads = model_.heads;
    Size(model_.latent.query_rank, "q-lora-rank", 0);
    Size(model_.latent.key_value_rank, "kv-lora-rank", 32);
    Size(model_.head_size, "qk-head-dim", 128);
    const std::optional<int64_t> rotary = job_.Integer("qk-pos-emb-head-dim", 0);
    Size(model_.latent.rotary_size, "qk-pos-emb-head-dim", rotary ? 0 : 64);
    Size(model_.latent.value_size, "v-head-dim", 128);
  }

  // One for each layer: by a list, or by whether `picks` the layer's index under a number.
  template <typename Picks>
  std::vector<bool> Layers(const std::string& flag, Picks picks) {
    if (job_.Text(flag).value_or("").find('[') != std::string::npos)
      return LayerPattern(job_, flag, model_.layers());
    const std::optional<int64_t> period = job_.Integer(flag);
    std::vector<bool> picked(model_.layers(), true);
    for (int64_t i = 0; period && i < model_.layers(); ++i) picked[i] = picks(i, *period);
    return picked;
  }

  // In Megatron-DeepSpeed, one expert is a dense layer.
  void ReadExpertCount() {
    const bool is_deepspeed = job_.names().contains("deepspeed") || job_.names().contains("topk") ||
                              job_.names().contains("expert-interval");
    if (!is_deepspeed) return Size(model_.experts, "num-experts", 0);
    if (std::ranges::any_of(job_.Values("num-experts"),
                            [](const std::string& count) { return count != "1"; }))
      job_.CannotModel("num-experts",
                       "ppc models the experts of megatron-core, and not those of DeepSpeed",
                       "declare the layers in a model, and give it with --model");
  }

  void ReadFeedForward() {
    ReadExpertCount();
    std::vector<bool> routed(model_.layers(), false);
    if (model_.experts > 0)
      routed = Layers("moe-layer-freq", [](int64_t i, int64_t period) { return i % period == 0; });
    const int64_t usual = job_.Has("swiglu") ? std::max<int64_t>(1, 8 * model_.hidden / 3 / 64) * 64
                                             : 4 * model_.hidden;
    for (int64_t i = 0; i < model_.layers(); ++i) {
      Block& block = model_.blocks[i];
      Switch(block.has_experts, model_.experts > 0 ? "moe-layer-freq" : "", routed[i]);
      Size(block.feed_forward,
           block.has_experts ? "moe-shared-expert-intermediate-size" : "ffn-hidden-size",
           block.has_experts ? 0 : usual);
    }
    if (model_.experts == 0) return;
    Size(model_.expert_feed_forward, "moe-ffn-hidden-size",
         job_.Integer("ffn-hidden-size").value_or(usual));
    Size(model_.experts_per_token, "moe-router-topk", 2);
    if (model_.experts_per_token > model_.experts) {
      job_.Reject("moe-router-topk",
                  fmt::format("each token goes to {} of only {}", model_.experts_per_token,
                              Count(model_.experts, "expert")),
                  "lower --moe-router-topk");
    }
  }

  void ReadEmbedding() {
    const std::string type = job_.Choice(
        "position-embedding-type",
        {"learned_absolute", "absolute", "rope", "rotary", "yarn", "mrope", "alibi", "none"});
    const std::string flag =
        job_.FirstOf({"use-rotary-position-embeddings", "no-position-embedding"});
    Switch(model_.learned_positions, flag.empty() ? "position-embedding-type" : flag,
           flag.empty() && type.ends_with("absolute"));
    // Without a table of positions, this size is no part of the model.
    if (model_.learned_positions || (!has_config_ && !job_.facts.sequence_length))
      Size(model_.longest_sequence, "max-position-embeddings", 0);
    model_.vocabulary = MegatronVocabulary(job_, model_.vocabulary, describes_model_);
  }

  // Parameters that the sizes do not imply.
  void AddSmallParts() {
    const int64_t norm = model_.norm_bias ? 2 : 1;
    if (job_.Has("embed-layernorm")) model_.other_embedding_parameters = norm * model_.hidden;
    Block all;
    if (job_.Choice("softmax-type", {"vanilla", "off-by-one", "learnable"}) == "learnable")
      all.other_vectors += model_.heads;
    if (job_.Has("qk-l2-norm") && !model_.query_key_norm && !model_.latent) {  // It has no weights.
      model_.query_key_norm = true;
      all.other_vectors -= 2 * norm * model_.HeadSize();
    }
    if (job_.Has("attention-output-gate")) {
      const int64_t width = std::min(kLargestSize, model_.heads * model_.HeadSize());
      all.other_matrices = (model_.hidden + (model_.query_key_value_bias ? 1 : 0)) * width;
      all.other_activations = 2 * width;
    }
    const bool gates_shared = job_.Has("moe-shared-expert-gate");
    for (Block& block : model_.blocks) {
      block.other_matrices = all.other_matrices;
      block.other_activations = all.other_activations;
      block.other_vectors = all.other_vectors;
      if (!block.has_experts) continue;
      block.other_vectors += model_.feed_forward_bias ? model_.experts : 0;  // the router's bias
      block.other_vectors += gates_shared && block.feed_forward > 0 ? model_.hidden : 0;
    }
  }

  // The flag counts the keys before and after a query, and -1 is all of them.
  void ReadWindows() {
    if (!job_.Has("window-size")) return;
    std::vector<int64_t> reach;
    for (const std::string& value : job_.Values("window-size")) {
      for (const std::string_view number : Pieces(value, "(,)"))
        reach.push_back(ParseInteger(number).value_or(-2));
    }
    if (reach.size() != 2 || std::min(reach[0], reach[1]) < -1 || reach[0] > kLargestSize) {
      Refuse(job_.Where("window-size"), "`--window-size` must have two whole numbers",
             "write the keys before and after each query, as in 4095,0");
    }
    const std::vector<bool> windowed = Layers(
        "window-attn-skip-freq", [](int64_t i, int64_t period) { return (i + 1) % period != 0; });
    for (int64_t i = 0; i < model_.layers(); ++i)
      model_.blocks[i].attention_window = windowed[i] ? reach[0] + 1 : 0;
  }

  void ReadDropout(const std::string& flag, bool& drops) {
    if (describes_model_ || job_.Has(flag)) drops = job_.Real(flag).value_or(0.1) > 0;
  }

  MegatronJob& job_;
  const bool has_config_;
  Architecture& model_;
  const bool describes_model_;
};

}  // namespace

void ReadMegatronModel(MegatronJob& job) {
  if (!job.HasDeclaredLayers()) return ModelReader(job).Read();
  if (job.names().contains("hidden-size"))
    job.importer.Assume("the base model's layers replace those that Megatron's flags describe");
}

}  // namespace ppc::importer
