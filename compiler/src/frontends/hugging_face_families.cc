// Each row follows its family's configuration and model in transformers 5.17, and a test compares
// them. `qwen` and `kimi_k2` are not in transformers.
#include "frontends/hugging_face_families.h"

#include <utility>

#include "frontends/facts.h"

namespace ppc::importer {
namespace {

template <int64_t kPeriod>
bool AllButEvery(ConfigKeys& /*keys*/, int64_t layer) {
  return (layer + 1) % kPeriod != 0;
}

bool ByGemma3Pattern(ConfigKeys& keys, int64_t layer) {
  return (layer + 1) % keys.RequiredSize({"sliding_window_pattern", 6}) != 0;
}

bool FromMaxWindowLayers(ConfigKeys& keys, int64_t layer) {
  return layer >= keys.Size({"max_window_layers", 28}, 0);
}

bool EvenBelowMaxWindowLayers(ConfigKeys& keys, int64_t layer) {
  return layer % 2 == 0 && !FromMaxWindowLayers(keys, layer);
}

bool WithoutRotation(ConfigKeys& keys, int64_t layer) {
  const Value* rotates = keys.List("no_rope_layers", Value::Kind::kNumber);
  if (rotates == nullptr)
    return (layer + 1) % keys.RequiredSize({"no_rope_layer_interval", 4}) == 0;
  return layer < std::ssize(rotates->members) && rotates->members[layer].text == "0";
}

std::string_view AddHeadBias(ConfigKeys& /*keys*/, Architecture& model) {
  model.other_head_parameters += model.vocabulary;
  return {};
}

std::string_view AddEmbeddingNorm(ConfigKeys& /*keys*/, Architecture& model) {
  model.other_embedding_parameters += 2 * model.hidden;
  return {};
}

std::string_view DropLastNorm(ConfigKeys& /*keys*/, Architecture& model) {
  model.other_head_parameters -= model.hidden;
  return {};
}

std::string_view AddSharedExpertGate(ConfigKeys& /*keys*/, Architecture& model) {
  for (Block& block : model.blocks) block.other_vectors += block.has_experts ? model.hidden : 0;
  return {};
}

std::string_view AddSinksAndRouterBias(ConfigKeys& /*keys*/, Architecture& model) {
  for (Block& block : model.blocks) block.other_vectors += model.heads + model.experts;
  return {};
}

// The first Qwen states twice the width of its MLPs.
std::string_view HalveFeedForward(ConfigKeys& /*keys*/, Architecture& model) {
  for (Block& block : model.blocks) block.feed_forward /= 2;
  return {};
}

// Its table of positions has two spare rows.
std::string_view FinishOpt(ConfigKeys& keys, Architecture& model) {
  constexpr Key kTableWidth{"word_embed_proj_dim"};
  model.other_embedding_parameters += 2 * model.hidden;
  const int64_t width = keys.Size(kTableWidth);
  return width == 0 || width == model.hidden ? "" : kTableWidth.names;
}

std::string_view FinishFalcon(ConfigKeys& keys, Architecture& model) {
  const bool is_new = keys.IsOn({"new_decoder_architecture"});
  if (!is_new) model.key_value_heads = keys.IsOn({"multi_query", 1}) ? 1 : model.heads;
  const int64_t norms = keys.Size({"num_ln_in_parallel_attn"});
  if (!keys.IsOn({"parallel_attn", 1}) || norms == 2 || (norms == 0 && is_new)) return {};
  for (Block& block : model.blocks) block.other_vectors -= 2 * model.hidden;
  return {};
}

constexpr Key Intermediate(int64_t absent) { return {"intermediate_size", absent}; }
constexpr Key KeyValueHeads(int64_t absent) { return {"num_key_value_heads", absent}; }
constexpr Key Window(int64_t absent) { return {"sliding_window", absent}; }
constexpr Key PerToken(int64_t absent) { return {"num_experts_per_tok", absent}; }
constexpr Key ExpertWidth(int64_t absent) { return {"moe_intermediate_size", absent}; }
constexpr Family::Biases Everywhere(Key key) { return {key, key, key}; }

constexpr Key kUsesWindows{"use_sliding_window"};
constexpr Key kBidirectional{"use_bidirectional_attention"};
constexpr Family::Biases kWithMlpBias{.feed_forward = {"mlp_bias"}};
constexpr Family::Names kGpt2Names{"num_hidden_layers n_layer", "hidden_size n_embd",
                                   "num_attention_heads n_head",
                                   "max_position_embeddings n_positions"};

constexpr Family DeepSeekV3(std::string_view model_type) {
  return {.model_type = model_type,
          .class_name = "DeepseekV3",
          .defaults = {61, 7168, 128, 129280, 4096},
          .feed_forward = Intermediate(18432),
          .latent = true,
          .experts = {.count = {"num_local_experts n_routed_experts", 256},
                      .per_token = PerToken(8),
                      .width = ExpertWidth(2048),
                      .shared_count = {"n_shared_experts", 1},
                      .dense_first = {"first_k_dense_replace", 3}}};
}

// The defaults are the layers, the hidden size, the heads, the vocabulary and the positions.
// clang-format off
constexpr Family kFamilies[] = {
    {.model_type = "bloom",
     .names = {"num_hidden_layers n_layer", "n_embed hidden_size", "num_attention_heads n_head", ""},
     .defaults = {2, 64, 8, 250880, 0}, .gated = false, .key_value_heads = kNo, .head_size = kNo,
     .biases = Everywhere(kYes), .norm_bias = true, .tied = true,
     .hidden_dropout = {"hidden_dropout"}, .finish = AddEmbeddingNorm},
    {.model_type = "cohere", .defaults = {40, 8192, 64, 256000, 8192},
     .feed_forward = Intermediate(22528), .norms = 1, .projection_norm = {"use_qk_norm"},
     .tied = true},
    {.model_type = "deepseek_v2", .defaults = {32, 4096, 32, 102400, 2048},
     .feed_forward = Intermediate(11008), .latent = true,
     .experts = {.count = {"num_experts n_routed_experts", 64}, .per_token = PerToken(0),
                 .width = ExpertWidth(1407), .shared_count = {"n_shared_experts", 2},
                 .dense_first = {"first_k_dense_replace"}},
     .fixed = {{{"mlp_bias"}}}},
    DeepSeekV3("deepseek_v3"),
    {.model_type = "falcon", .names = {.hidden = "n_embed hidden_size"},
     .defaults = {32, 4544, 71, 65024, 2048}, .feed_forward = {"ffn_hidden_size"}, .gated = false,
     .key_value_heads = {"num_kv_heads"}, .head_size = kNo, .biases = Everywhere({"bias"}),
     .norm_bias = true, .tied = true, .hidden_dropout = {"hidden_dropout"}, .finish = FinishFalcon},
    {.model_type = "gemma", .defaults = {28, 3072, 16, 256000, 8192},
     .feed_forward = Intermediate(24576), .key_value_heads = KeyValueHeads(16),
     .head_size = {"head_dim", 256}, .tied = true, .fixed = {kBidirectional}},
    {.model_type = "gemma2", .defaults = {26, 2304, 8, 256000, 8192},
     .feed_forward = Intermediate(9216), .key_value_heads = KeyValueHeads(4),
     .head_size = {"head_dim", 256}, .norms = 4, .tied = true,
     .windows = {Window(4096), kYes, true, AllButEvery<2>}, .fixed = {kBidirectional}},
    {.model_type = "gemma3_text", .class_name = "Gemma3", .defaults = {26, 2304, 8, 262208, 131072},
     .feed_forward = Intermediate(9216), .key_value_heads = KeyValueHeads(4),
     .head_size = {"head_dim", 256}, .norms = 4, .head_norm = kYes, .tied = true,
     .windows = {Window(4096), kYes, true, ByGemma3Pattern}, .fixed = {kBidirectional}},
    {.model_type = "glm4_moe", .defaults = {46, 4096, 96, 151552, 131072},
     .feed_forward = Intermediate(10944), .key_value_heads = KeyValueHeads(8),
     .biases = {.output = kNo}, .head_norm = {"use_qk_norm"},
     .experts = {.count = {"num_local_experts n_routed_experts", 128}, .per_token = PerToken(8),
                 .width = ExpertWidth(1408), .shared_count = {"n_shared_experts", 1},
                 .dense_first = {"first_k_dense_replace", 1}}},
    {.model_type = "gpt2", .names = kGpt2Names, .defaults = {12, 768, 12, 50257, 1024},
     .feed_forward = {"n_inner"}, .gated = false, .key_value_heads = kNo, .head_size = kNo,
     .biases = Everywhere(kYes), .norm_bias = true, .learned_positions = true, .tied = true,
     .attention_dropout = {"attn_pdrop", 1}, .hidden_dropout = {"resid_pdrop", 1},
     .fixed = {{{"add_cross_attention"}}}},
    {.model_type = "gpt_neox", .defaults = {44, 6144, 64, 50432, 2048},
     .feed_forward = Intermediate(24576), .gated = false, .key_value_heads = kNo, .head_size = kNo,
     .biases = {{"attention_bias", 1}, {"attention_bias", 1}, kYes}, .norm_bias = true,
     .hidden_dropout = {"hidden_dropout"}},
    {.model_type = "gpt_oss", .defaults = {36, 2880, 64, 201088, 131072},
     .key_value_heads = KeyValueHeads(8), .head_size = {"head_dim", 64},
     .biases = {{"attention_bias", 1}, {"attention_bias", 1}, kYes},
     .windows = {Window(128), kYes, true, AllButEvery<2>},
     .experts = {{"num_experts num_local_experts", 128}, PerToken(4), Intermediate(2880)},
     .finish = AddSinksAndRouterBias},
    {.model_type = "gptj", .names = kGpt2Names, .defaults = {28, 4096, 16, 50400, 2048},
     .feed_forward = {"n_inner"}, .gated = false, .key_value_heads = kNo, .head_size = kNo,
     .biases = {kNo, kNo, kYes}, .norm_bias = true, .norms = 1,
     .attention_dropout = {"attn_pdrop"}, .hidden_dropout = {"resid_pdrop"}, .finish = AddHeadBias},
    {.model_type = "granite", .defaults = {32, 4096, 32, 32000, 2048},
     .feed_forward = Intermediate(11008), .biases = kWithMlpBias},
    DeepSeekV3("kimi_k2"),
    {.model_type = "llama", .defaults = {32, 4096, 32, 32000, 2048},
     .feed_forward = Intermediate(11008), .biases = kWithMlpBias},
    {.model_type = "mistral", .defaults = {32, 4096, 32, 32000, 131072},
     .feed_forward = Intermediate(14336), .key_value_heads = KeyValueHeads(8),
     .biases = Everywhere(kNo), .windows = {Window(4096), kYes, true}},
    {.model_type = "mixtral", .defaults = {32, 4096, 32, 32000, 131072},
     .key_value_heads = KeyValueHeads(8), .biases = Everywhere(kNo), .windows = {Window(0)},
     .experts = {{"num_experts num_local_experts", 8}, PerToken(2), Intermediate(14336)}},
    {.model_type = "olmo", .defaults = {32, 4096, 32, 50304, 2048},
     .feed_forward = Intermediate(11008), .norms = 0, .finish = DropLastNorm},
    {.model_type = "olmo2", .defaults = {32, 4096, 32, 50304, 2048},
     .feed_forward = Intermediate(11008), .projection_norm = kYes},
    {.model_type = "olmo3", .defaults = {32, 4096, 32, 50304, 2048},
     .feed_forward = Intermediate(11008), .projection_norm = kYes,
     .windows = {Window(4096), kYes, true, AllButEvery<4>}},
    {.model_type = "olmoe", .defaults = {16, 2048, 16, 50304, 4096}, .projection_norm = kYes,
     .experts = {{"num_local_experts num_experts", 64}, PerToken(8), Intermediate(2048)}},
    {.model_type = "opt", .defaults = {12, 768, 12, 50272, 2048}, .feed_forward = {"ffn_dim", 3072},
     .gated = false, .key_value_heads = kNo, .head_size = kNo,
     .biases = Everywhere({"enable_bias", 1}), .norm_bias = true, .learned_positions = true,
     .tied = true, .hidden_dropout = {"dropout", 1},
     .fixed = {{{"do_layer_norm_before", 1}, {"_remove_final_layer_norm"},
                {"layer_norm_elementwise_affine", 1}}},
     .finish = FinishOpt},
    {.model_type = "phi", .defaults = {24, 2048, 32, 51200, 2048},
     .feed_forward = Intermediate(8192), .gated = false, .biases = Everywhere(kYes),
     .norm_bias = true, .norms = 1, .head_norm = {"qk_layernorm"},
     .hidden_dropout = {"resid_pdrop"}, .finish = AddHeadBias},
    {.model_type = "phi3", .defaults = {32, 3072, 32, 32064, 4096},
     .feed_forward = Intermediate(8192), .biases = Everywhere(kNo),
     .hidden_dropout = {"resid_pdrop"}, .windows = {Window(0)}},
    {.model_type = "qwen", .defaults = {32, 4096, 32, 151936, 8192},
     .feed_forward = Intermediate(22016), .key_value_heads = kNo, .head_size = {"kv_channels", 128},
     .biases = {kYes, kNo, kNo}, .attention_dropout = {"attn_dropout_prob"},
     .fixed = {{{"no_bias", 1}}}, .finish = HalveFeedForward},
    {.model_type = "qwen2", .defaults = {32, 4096, 32, 151936, 32768},
     .feed_forward = Intermediate(22016), .key_value_heads = KeyValueHeads(32),
     .biases = {kYes, kNo, kNo}, .windows = {Window(4096), kUsesWindows, true, FromMaxWindowLayers}},
    {.model_type = "qwen2_moe", .defaults = {24, 2048, 16, 151936, 32768},
     .feed_forward = Intermediate(5632), .key_value_heads = KeyValueHeads(16),
     .biases = {{"qkv_bias", 1}, kNo, kNo},
     .windows = {Window(4096), kUsesWindows, true, EvenBelowMaxWindowLayers},
     .experts = {.count = {"num_experts", 60}, .per_token = PerToken(4), .width = ExpertWidth(1408),
                 .shared_width = {"shared_expert_intermediate_size", 5632},
                 .reads_sparse_step = true},
     .finish = AddSharedExpertGate},
    {.model_type = "qwen3", .defaults = {32, 4096, 32, 151936, 32768},
     .feed_forward = Intermediate(22016), .key_value_heads = KeyValueHeads(32),
     .head_size = {"head_dim", 128}, .head_norm = kYes,
     .windows = {Window(4096), kUsesWindows, true, FromMaxWindowLayers}},
    {.model_type = "qwen3_moe", .defaults = {24, 2048, 32, 151936, 32768},
     .feed_forward = Intermediate(6144), .key_value_heads = KeyValueHeads(4), .head_norm = kYes,
     .windows = {Window(4096), kUsesWindows},
     .experts = {.count = {"num_local_experts num_experts", 128}, .per_token = PerToken(8),
                 .width = ExpertWidth(768), .reads_sparse_step = true}},
    {.model_type = "smollm3", .defaults = {36, 2048, 16, 128256, 32768},
     .feed_forward = Intermediate(11008), .key_value_heads = KeyValueHeads(4),
     .biases = kWithMlpBias, .tied = true,
     .windows = {Window(0), kUsesWindows, true, WithoutRotation}},
    {.model_type = "starcoder2", .defaults = {30, 3072, 24, 49152, 4096},
     .feed_forward = Intermediate(12288), .gated = false, .key_value_heads = KeyValueHeads(2),
     .biases = Everywhere({"use_bias", 1}), .norm_bias = true, .tied = true,
     .hidden_dropout = {"residual_dropout"}, .windows = {Window(0)}},
};
// clang-format on

}  // namespace

std::span<const Family> Families() { return kFamilies; }

}  // namespace ppc::importer
