#include "frontends/hugging_face_description.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "frontends/hugging_face_keys.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

constexpr int64_t kMostParameters = int64_t{1} << 50;  // Sums of them stay exact as doubles.

// Counts of parameters are past the range of Value::Integer.
int64_t Number(const Value& holder, std::string_view key) {
  const Value* value = holder.Find(key);
  if (value == nullptr) return 0;
  const int64_t number = ParseInteger(value->text).value_or(INT64_MAX);
  if (number > kMostParameters) {
    Refuse({}, fmt::format("a part of the model has {} parameters", value->text),
           "check the config's sizes");
  }
  return number;
}

bool IsTrue(const Value& holder, std::string_view key) {
  return holder.Boolean(key).value_or(false);
}

class DescriptionReader {
 public:
  DescriptionReader(const Value& description, const Value& config, Importer& importer)
      : said_(description),
        blocks_(description.Find("blocks")->members),
        config_(config),
        importer_(importer),
        model_{.name = config.String("model_type").value_or(""), .where = config.where} {}

  Architecture Run() {
    CheckLayerCount(std::ssize(blocks_), config_.where);
    ReadSizes();
    ReadExperts();
    for (const Value& block : blocks_) model_.blocks.push_back(ReadBlock(block));
    ReadEnds();
    LearnVocabulary();
    ListAssumptions();
    ListLimitsOfBlocks();
    ListLimitsOfEnds();
    return std::move(model_);
  }

 private:
  int64_t Size(std::string_view key) const { return said_.Integer(key, 0).value_or(0); }

  // Biases are left to the blocks' other vectors.
  void ReadSizes() {
    model_.hidden = Size("hidden");
    model_.heads = Size("heads");
    model_.key_value_heads = Size("key_value_heads");
    model_.head_size = Size("head_size");
    model_.latent = {Size("q_lora_rank"), Size("kv_lora_rank"), Size("qk_rope_head_dim"),
                     Size("v_head_dim")};
    model_.causal = IsTrue(said_, "causal");
    model_.query_key_norm = IsTrue(said_, "query_key_norm");
    model_.norm_bias = IsTrue(said_, "norm_bias");
    model_.attention_dropout = IsTrue(said_, "attention_dropout");
    model_.hidden_dropout = IsTrue(said_, "hidden_dropout");
    model_.gated = std::ranges::any_of(blocks_, [](const Value& b) { return IsTrue(b, "gated"); });
  }

  // The parameters of an MLP for each unit of its width.
  int64_t MlpUnit() const { return (model_.gated ? 3 : 2) * model_.hidden; }

  // By the block with the smallest.
  void ReadExperts() {
    int64_t least = 0;
    for (const Value& block : blocks_) {
      const int64_t routed = Number(block, "routed");
      if (routed == 0) continue;
      experts_differ_ |= least != 0 && routed != least;
      if (least != 0 && routed >= least) continue;
      least = routed;
      model_.experts = Number(block, "experts");
    }
    if (least == 0) return;
    model_.expert_feed_forward = std::max<int64_t>(1, least / model_.experts / MlpUnit());
    model_.experts_per_token = std::clamp<int64_t>(Size("experts_per_token"), 1, model_.experts);
  }

  Block ReadBlock(const Value& said) const {
    Block block{.attends = IsTrue(said, "attends"),
                .attention_window = Number(said, "window"),
                .feed_forward = Number(said, "mlp") / MlpUnit(),
                .has_experts = Number(said, "routed") != 0};
    const estimate::Parameters implied = estimate::OfBlock(model_, block);
    const estimate::LatentAttention& latent = model_.latent;
    const int64_t narrow =
        block.attends ? latent.query_rank + latent.key_value_rank + latent.rotary_size : 0;
    block.other_matrices = Number(said, "matrices") - Number(said, "routed") -
                           std::llround(implied.split) - narrow * model_.hidden;
    // One side of such a matrix is the hidden size, and the other is kept for the backward.
    block.other_activations = std::max<int64_t>(0, block.other_matrices / model_.hidden);
    block.other_vectors =
        Number(said, "parameters") - std::llround(implied.total()) - block.other_matrices;
    return block;
  }

  void ReadEnds() {
    model_.vocabulary = Size("vocabulary");
    model_.tied = IsTrue(said_, "tied");
    if (!model_.tied && (Size("classes") != model_.vocabulary || model_.vocabulary == 0))
      model_.classes = std::max<int64_t>(1, Size("classes"));
    // An image's table of positions can be interpolated, so it sets no limit.
    const bool has_patches = model_.vocabulary == 0 && Size("patches") > 1;
    model_.longest_sequence = Size(has_patches ? "patches" : "longest_sequence");
    model_.learned_positions =
        !has_patches && Size("positions") > 0 && Size("longest_sequence") > 0;
    if (model_.learned_positions)
      model_.longest_sequence = std::min(Size("positions"), model_.longest_sequence);
    model_.other_embedding_parameters =
        Number(said_, "embedding") - std::llround(estimate::OfEmbedding(model_).total());
    const estimate::Parameters head = estimate::OfHead(model_);
    model_.other_head_parameters =
        Number(said_, "head") - std::llround(model_.tied ? head.whole : head.total());
  }

  void LearnVocabulary() {
    Fact& vocabulary = importer_.facts.vocabulary;
    if (vocabulary && model_.vocabulary < vocabulary.value) {
      Refuse(config_.where,
             fmt::format("{} does not set the size of any table of {}", vocabulary.where.label,
                         ClassName()),
             "leave it out");
    }
    Location where = config_.where;
    where.label = "`vocab_size`";
    if (const int64_t saved = Size("saved_vocabulary")) importer_.Learn(vocabulary, saved, where);
  }

  std::string ClassName() const { return Quoted(said_.String("class").value_or("")); }

  void ListAssumptions() {
    importer_.Assume(fmt::format("the model is {}, as transformers {} builds it (`architectures`)",
                                 ClassName(), said_.String("version").value_or("")));
    const auto others = std::ranges::count_if(
        model_.blocks, [](const Block& block) { return block.other_matrices > 0; });
    if (others > 0) {
      importer_.Assume(fmt::format(
          "in {} of {}, weights beyond plain attention and MLPs cost one product with each token; "
          "the scans of linear attention or Mamba, if any, take no time or memory",
          others, Count(model_.layers(), "block")));
    }
    if (model_.experts > 0 && Size("experts_per_token") == 0)
      importer_.Assume("each token goes to one expert, since the config gives no number");
    if (model_.vocabulary == 0)
      importer_.Assume("each patch or frame of the input counts as a token (--seq-len)");
  }

  void List(bool applies, const std::string& consequence) {
    Location where = config_.Find("model_type")->where;
    where.label = ClassName();
    if (applies) importer_.NotModelled(where, consequence);
  }

  void ListLimitsOfBlocks() {
    const bool has_two_stacks = said_.Find("stacks")->members.size() > 1;
    List(has_two_stacks,
         "the decoder's blocks follow the encoder's, on sequences of the same length; the "
         "encoder's output is not sent to each stage, and cross-attention costs only its weights");
    const int64_t stated = Size("stated_layers");
    const bool has_stages = IsTrue(said_, "has_stages");
    List(has_stages,
         "its stages differ in width and resolution, but have one here, so only the parameters "
         "are exact, and times and activations may be far off");
    List(!has_two_stacks && !has_stages && stated > model_.layers(),
         fmt::format("the config states {}, but the model holds {}, each of which runs once here",
                     Count(stated, "layer"), Count(model_.layers(), "block")));
    List(std::ranges::any_of(blocks_, [](const Value& block) { return IsTrue(block, "shares"); }),
         "weights that several blocks share are held and multiplied only in the first");
    List(experts_differ_,
         "the blocks' experts differ in size; what is beyond the smallest takes no time, and every "
         "rank holds it");
    List(!has_stages && std::ranges::any_of(model_.blocks,
                                            [&](const Block& block) {
                                              return -block.other_matrices >
                                                     model_.hidden * model_.hidden / 2;
                                            }),
         "its attention has fewer weights than its heads imply, but takes as long here");
    List(IsTrue(said_, "selects_keys"),
         "attention sees all earlier keys here, and choosing the `index_topk` best takes no time");
  }

  void ListLimitsOfEnds() {
    const Value* named = ConfigKeys(config_).List("architectures", Value::Kind::kString);
    if (named != nullptr && !named->members.empty()) {
      const std::string name = Quoted(named->members[0].text);
      List(name != ClassName(), fmt::format("it stands in for {}, which may differ", name));
    }
    List(IsTrue(said_, "has_tower"),
         "layers outside the main blocks, such as a vision tower, hold their parameters with the "
         "embedding or the head, but take no time and keep no activations");
    List(Size("classes") == 0, "it has no head, so the loss costs almost nothing here");
    List(Size("classes") != 0 && model_.classes != 0,
         fmt::format("its head of {} runs on every token here", Count(model_.classes, "output")));
    List(model_.vocabulary != 0 && Size("table_width") != model_.hidden,
         fmt::format("its table of tokens is {} wide, but its times and its tie are for {}",
                     Size("table_width"), model_.hidden));
  }

  const Value& said_;
  const std::vector<Value>& blocks_;
  const Value& config_;
  Importer& importer_;
  Architecture model_;
  bool experts_differ_ = false;
};

}  // namespace

Architecture ReadDescription(const Value& description, const Value& config, Importer& importer) {
  return DescriptionReader(description, config, importer).Run();
}

}  // namespace ppc::importer
