#include "frontends/hugging_face_decoder.h"

#include <fmt/format.h>

#include <algorithm>

#include "frontends/hugging_face_families.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

using Kind = Value::Kind;

// "gpt_neox" and "GPTNeoX" are one name.
std::string Folded(std::string_view name) {
  std::string folded = Lowered(name);
  std::erase(folded, '_');
  return folded;
}

// What comes before the head in the name of a language model's class.
std::optional<std::string_view> LanguageModelStem(std::string_view name) {
  for (const std::string_view head : {"ForCausalLM", "LMHeadModel"}) {
    if (name.ends_with(head)) return name.substr(0, name.size() - head.size());
  }
  return std::nullopt;
}

class DecoderReader {
 public:
  DecoderReader(const Value& config, const Family& family, Importer& importer)
      : keys_(config),
        family_(family),
        importer_(importer),
        model_{.name = std::string(family.model_type), .where = config.where} {}

  std::variant<Architecture, std::string> Run() {
    if (const std::string what = BeyondTheTable(); !what.empty()) return NotRead(what);
    ReadSizes();
    ReadAttention();
    ReadWindows();
    ReadFeedForward();
    if (family_.finish != nullptr) {
      const std::string_view key = family_.finish(keys_, model_);
      if (!key.empty()) return NotRead("this " + Quoted(key));
    }
    ListNotes();
    return std::move(model_);
  }

 private:
  std::string NotRead(const std::string& what) const {
    return fmt::format("ppc's table does not cover {} with {}", Quoted(family_.model_type), what);
  }

  std::string ClassName() const {
    const Value* classes = keys_.List("architectures", Kind::kString);
    return classes == nullptr || classes->members.empty() ? "" : classes->members[0].text;
  }

  const Value* LayerTypes() const {
    return family_.windows.reads_layer_types ? keys_.List("layer_types", Kind::kString) : nullptr;
  }

  std::string BeyondTheTable() const {
    if (const std::string name = ClassName(); !name.empty() && !LanguageModelStem(name))
      return "the class " + Quoted(name);
    for (const Key& key : family_.fixed) {
      if (keys_.IsOn(key) != (key.absent != 0)) return "this " + Quoted(key.names);
    }
    if (!keys_.IsOn({"is_causal", 1})) return "this `is_causal`";
    // The second is a tower that the model's own code would add.
    for (const char* name : {"per_layer_config", "visual"}) {
      const Value* value = keys_.Find({name});
      if (value != nullptr && !value->members.empty()) return Quoted(name);
    }
    if (const Value* types = LayerTypes()) {
      for (const Value& type : types->members) {
        if (type.text != "full_attention" && type.text != "sliding_attention")
          return "layers of type " + Quoted(type.text);
      }
    }
    return "";
  }

  void ReadSizes() {
    const Family::Names& names = family_.names;
    const Family::Defaults& defaults = family_.defaults;
    const Key layers{names.layers, defaults.layers};
    CheckLayerCount(keys_.RequiredSize(layers), keys_.Where(layers));
    model_.blocks.resize(keys_.RequiredSize(layers));
    model_.hidden = keys_.RequiredSize({names.hidden, defaults.hidden});
    model_.heads = keys_.RequiredSize({names.heads, defaults.heads});
    model_.vocabulary =
        importer_.facts.vocabulary.Or(keys_.RequiredSize({"vocab_size", defaults.vocabulary}));
    model_.learned_positions = family_.learned_positions;
    const Key positions{names.positions, defaults.positions};
    model_.longest_sequence =
        model_.learned_positions ? keys_.RequiredSize(positions) : keys_.Size(positions);
    model_.tied = keys_.IsOn({"tie_word_embeddings", family_.tied ? 1 : 0});
    model_.norm_bias = family_.norm_bias;
    model_.hidden_dropout = keys_.IsAboveZero(family_.hidden_dropout);
    AddVectors((family_.norms - 2) * model_.hidden * (model_.norm_bias ? 2 : 1));
  }

  void AddVectors(int64_t parameters) {
    for (Block& block : model_.blocks) block.other_vectors += parameters;
  }

  void ReadAttention() {
    model_.query_key_value_bias = keys_.IsOn(family_.biases.query_key_value);
    model_.output_bias = keys_.IsOn(family_.biases.output);
    model_.attention_dropout = keys_.IsAboveZero(family_.attention_dropout);
    model_.query_key_norm = family_.latent || keys_.IsOn(family_.head_norm);
    model_.key_value_heads = model_.heads;
    if (family_.latent) {
      model_.head_size = keys_.RequiredSize({"qk_nope_head_dim", 128});
      model_.latent = {.query_rank = keys_.Size({"q_lora_rank", 1536}),
                       .key_value_rank = keys_.RequiredSize({"kv_lora_rank", 512}),
                       .rotary_size = keys_.Size({"qk_rope_head_dim", 64}, 0),
                       .value_size = keys_.RequiredSize({"v_head_dim", 128})};
      return;
    }
    if (const int64_t heads = keys_.Size(family_.key_value_heads); heads != 0)
      model_.key_value_heads = heads;
    model_.head_size = keys_.Size(family_.head_size);
    if (!keys_.IsOn(family_.projection_norm)) return;
    model_.query_key_norm = true;  // which counts one head's weights, twice
    AddVectors((model_.heads + model_.key_value_heads - 2) * model_.HeadSize());
  }

  void ReadWindows() {
    const Family::Windows& windows = family_.windows;
    const Value* types = LayerTypes();
    if (types != nullptr && std::ssize(types->members) != model_.layers()) {
      Refuse(types->where,
             fmt::format("`layer_types` lists {}, but the model has {}",
                         Count(std::ssize(types->members), "layer"), model_.layers()),
             "list one type for each layer, or remove the list");
    }
    const int64_t size = keys_.IsOn(windows.are_on) ? keys_.Size(windows.size, 0) : 0;
    for (int64_t layer = 0; size != 0 && layer < model_.layers(); ++layer) {
      if (types != nullptr ? types->members[layer].text == "sliding_attention"
                           : windows.has_one == nullptr || windows.has_one(keys_, layer))
        model_.blocks[layer].attention_window = size;
    }
  }

  void ChooseBlocksWithExperts() {
    const Family::Experts& experts = family_.experts;
    if (experts.count.names.empty()) return;
    if (experts.reads_sparse_step && keys_.Size(experts.count, 0) == 0) return;
    if (constexpr Key kFrequency{"moe_layer_freq", 1};
        !experts.dense_first.names.empty() && keys_.Size(kFrequency) > 1) {
      Refuse(keys_.Where(kFrequency),
             "transformers ignores `moe_layer_freq` and the model's own code does not, so the "
             "config describes two models",
             "set it to 1 for the first; for the second, give Megatron's flags with --megatron");
    }
    const int64_t step =
        experts.reads_sparse_step ? keys_.RequiredSize({"decoder_sparse_step", 1}) : 1;
    for (int64_t layer = keys_.Size(experts.dense_first, 0); layer < model_.layers(); ++layer)
      model_.blocks[layer].has_experts = (layer + 1) % step == 0;
    const Value* dense =
        experts.reads_sparse_step ? keys_.List("mlp_only_layers", Kind::kNumber) : nullptr;
    if (dense == nullptr) return;
    for (const Value& each : dense->members) {
      const int64_t layer = ParseInteger(each.text).value_or(-1);
      if (layer >= 0 && layer < model_.layers()) model_.blocks[layer].has_experts = false;
    }
  }

  // Returns the width of the shared experts.
  int64_t ReadExperts() {
    const Family::Experts& experts = family_.experts;
    model_.experts = keys_.RequiredSize(experts.count);
    model_.experts_per_token = keys_.RequiredSize(experts.per_token);
    model_.expert_feed_forward = keys_.RequiredSize(experts.width);
    if (model_.experts_per_token > model_.experts) {
      Refuse(keys_.Where(experts.per_token),
             fmt::format("each token goes to {} experts, but there are only {}",
                         model_.experts_per_token, model_.experts),
             "lower `num_experts_per_tok`");
    }
    return keys_.Size(experts.shared_width, 0) +
           keys_.Size(experts.shared_count, 0) * model_.expert_feed_forward;
  }

  int64_t DenseWidth() {
    const Key& key = family_.feed_forward;
    const int64_t width = key.absent != 0 ? keys_.RequiredSize(key) : keys_.Size(key);
    return width != 0 ? width : 4 * model_.hidden;
  }

  void ReadFeedForward() {
    model_.gated = family_.gated;
    model_.feed_forward_bias = keys_.IsOn(family_.biases.feed_forward);
    ChooseBlocksWithExperts();
    const int64_t shared =
        std::ranges::any_of(model_.blocks, &Block::has_experts) ? ReadExperts() : 0;
    for (Block& block : model_.blocks)
      block.feed_forward = block.has_experts ? shared : DenseWidth();
  }

  void ListNotes() {
    if (const Value* size = keys_.Find({"vocab_size"}))
      importer_.Learn(importer_.facts.vocabulary, keys_.Size({size->key}), size->where);
    if (!keys_.defaults().empty()) {
      importer_.Assume(fmt::format("{}: {} leaves {} at the family's default",
                                   JoinWords(keys_.defaults(), "and"), model_.where.file,
                                   keys_.defaults().size() == 1 ? "it" : "them"));
    }
    const std::string name = ClassName();
    const std::string own =
        Folded(family_.class_name.empty() ? family_.model_type : family_.class_name);
    if (name.empty() || Folded(LanguageModelStem(name).value_or("")) == own) return;
    importer_.NotModelled(keys_.Where({"architectures"}),
                          fmt::format("this is the plain {} model, without what {} may add",
                                      Quoted(family_.model_type), Quoted(name)));
  }

  ConfigKeys keys_;
  const Family& family_;
  Importer& importer_;
  Architecture model_;
};

}  // namespace

std::variant<Architecture, std::string> ReadDecoder(const Value& config,
                                                    const std::string& model_type,
                                                    Importer& importer) {
  const auto family = std::ranges::find(Families(), model_type, &Family::model_type);
  if (family == Families().end())
    return fmt::format("{} is not in ppc's table of families", Quoted(model_type));
  return DecoderReader(config, *family, importer).Run();
}

}  // namespace ppc::importer
