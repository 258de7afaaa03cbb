// A Hugging Face config.json. A key that is absent takes its family's default, except for the
// main sizes, which are never guessed.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "frontends/facts.h"
#include "frontends/hjson.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// The first of several names for one size.
int64_t Required(const Value& config, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (const auto value = config.Integer(key)) return *value;
  }
  Refuse(config.where, fmt::format("`{}` has no `{}`", config.where.file, *keys.begin()),
         "add it, or give the config.json that was saved with the model");
}

void ReadGpt2(const Value& config, Architecture& model) {
  model.blocks[0].feed_forward = config.Integer("n_inner").value_or(4 * model.hidden);
  model.longest_sequence = config.Integer("n_positions").value_or(1024);
  model.learned_positions = model.tied = model.norm_bias = true;
  model.query_key_value_bias = model.output_bias = model.feed_forward_bias = true;
}

void ReadGptNeoX(const Value& config, Architecture& model) {
  model.blocks[0].feed_forward = Required(config, {"intermediate_size"});
  model.norm_bias = model.feed_forward_bias = true;
  model.query_key_value_bias = model.output_bias = config.Boolean("attention_bias").value_or(true);
}

void ReadLlama(const Value& config, Architecture& model) {
  model.blocks[0].feed_forward = Required(config, {"intermediate_size"});
  model.gated = true;
  model.key_value_heads = config.Integer("num_key_value_heads").value_or(model.heads);
  model.query_key_value_bias = model.output_bias = config.Boolean("attention_bias").value_or(false);
  model.feed_forward_bias = config.Boolean("mlp_bias").value_or(false);
}

void ReadMistral(const Value& config, Architecture& model) {
  ReadLlama(config, model);
  model.blocks[0].attention_window = config.Integer("sliding_window").value_or(0);
}

void ReadMixtral(const Value& config, Architecture& model) {
  ReadMistral(config, model);
  model.experts = Required(config, {"num_local_experts"});
  model.expert_feed_forward = std::exchange(model.blocks[0].feed_forward, 0);
}

// The first Qwen states twice the width of its feed-forward layers.
void ReadQwen(const Value& config, Architecture& model) {
  ReadLlama(config, model);
  model.blocks[0].feed_forward = std::max<int64_t>(1, model.blocks[0].feed_forward / 2);
  model.query_key_value_bias = true;
}

void ReadQwen2(const Value& config, Architecture& model) {
  ReadLlama(config, model);
  model.query_key_value_bias = true;
}

void ReadQwen3(const Value& config, Architecture& model) {
  ReadLlama(config, model);
  model.query_key_norm = true;
  model.head_size = model.experts > 0 ? 0 : 128;
}

template <void (*kReadDense)(const Value&, Architecture&)>
void ReadQwenExperts(const Value& config, Architecture& model) {
  model.experts = Required(config, {"num_experts", "num_local_experts"});
  kReadDense(config, model);
  model.expert_feed_forward = Required(config, {"moe_intermediate_size"});
  model.blocks[0].feed_forward = config.Integer("shared_expert_intermediate_size", 0).value_or(0);
  model.blocks[0].other_vectors = model.blocks[0].feed_forward > 0 ? model.hidden : 0;
}

struct Family {
  std::string_view model_type;
  void (*read)(const Value&, Architecture&);
};
constexpr Family kFamilies[] = {
    {"gpt2", ReadGpt2},
    {"gpt_neox", ReadGptNeoX},
    {"llama", ReadLlama},
    {"mistral", ReadMistral},
    {"mixtral", ReadMixtral},
    {"qwen", ReadQwen},
    {"qwen2", ReadQwen2},
    {"qwen3", ReadQwen3},
    {"qwen2_moe", ReadQwenExperts<ReadQwen2>},
    {"qwen3_moe", ReadQwenExperts<ReadQwen3>},
};

const Family& FindFamily(const Value& config) {
  const std::optional<std::string> type = config.String("model_type");
  const auto* family = std::ranges::find(kFamilies, type.value_or(""), &Family::model_type);
  if (family != std::end(kFamilies)) return *family;
  std::vector<std::string> names;
  for (const Family& each : kFamilies) names.emplace_back(each.model_type);
  Refuse(type ? config.Find("model_type")->where : config.where,
         type ? fmt::format("ppc does not know the layers of a {} model", Quoted(*type))
              : fmt::format("`{}` has no `model_type`", config.where.file),
         fmt::format("it knows {}; for another, declare the layers in a model and give --model",
                     JoinWords(names, "and")));
}

void ListWhatIsNotModelled(const Value& config, Importer& importer) {
  const auto list = [&](std::string_view key, const char* consequence) {
    importer.NotModelled(config.Find(key)->where, consequence);
  };
  if (config.Find("quantization_config") != nullptr)
    list("quantization_config", "all weights count as trained, at full width");
  if (config.Find("auto_map") != nullptr)
    list("auto_map", "the model's own code may differ from its family's");
  if (config.Boolean("add_cross_attention").value_or(false))
    list("add_cross_attention", "there is no encoder and no cross-attention here");
  if (config.Boolean("use_sliding_window").value_or(false))
    list("use_sliding_window", "every layer attends to the whole sequence here");
  if (config.Boolean("output_router_logits").value_or(false))
    list("output_router_logits", "no router logits pass between stages here");
  if (config.Integer("decoder_sparse_step").value_or(1) > 1)
    list("decoder_sparse_step", "every layer has experts here");
  if (const Value* dense = config.Find("mlp_only_layers");
      dense != nullptr && !dense->members.empty())
    list("mlp_only_layers", "every layer has experts here");
  const Value* classes = config.Find("architectures");
  if (classes == nullptr || classes->members.empty()) return;
  const std::string& name = classes->members[0].text;
  if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel"))
    list("architectures", "the head here is that of a language model");
}

}  // namespace

void ReadHuggingFaceConfig(const std::string& path, Importer& importer) {
  std::error_code absent;
  const Value config =
      ReadHjson(std::filesystem::is_directory(path, absent) ? path + "/config.json" : path);
  const Family& family = FindFamily(config);
  Architecture model{.name = std::string(family.model_type), .where = config.where};
  const int64_t layers = Required(config, {"num_hidden_layers", "n_layer"});
  CheckLayerCount(layers, config.where);
  model.blocks.resize(1);
  model.hidden = Required(config, {"hidden_size", "n_embd"});
  model.key_value_heads = model.heads = Required(config, {"num_attention_heads", "n_head"});
  model.vocabulary = Required(config, {"vocab_size"});
  model.longest_sequence = config.Integer("max_position_embeddings").value_or(0);
  family.read(config, model);
  model.head_size = config.Integer("head_dim").value_or(model.head_size);
  model.tied = config.Boolean("tie_word_embeddings").value_or(model.tied);
  if (model.experts > 0) model.experts_per_token = Required(config, {"num_experts_per_tok"});
  model.blocks[0].has_experts = model.experts > 0;
  model.blocks.assign(layers, Block(model.blocks[0]));
  importer.facts.architecture = std::move(model);
  ListWhatIsNotModelled(config, importer);
}

}  // namespace ppc::importer
