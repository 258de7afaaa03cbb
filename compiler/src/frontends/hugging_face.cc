// A Hugging Face config.json: by the table of families where that holds, and else by transformers.
#include <fmt/format.h>

#include <filesystem>

#include "frontends/facts.h"
#include "frontends/hjson.h"
#include "frontends/hugging_face_decoder.h"
#include "frontends/hugging_face_description.h"
#include "frontends/hugging_face_python.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// A multimodal config keeps its language model's keys apart.
const Value* FindInEither(const Value& config, const std::string& key) {
  const Value* found = config.Find(key);
  const Value* text = config.Find("text_config");
  if (found != nullptr || text == nullptr || text->kind != Value::Kind::kObject) return found;
  return text->Find(key);
}

void ReadSavedDtype(const Value& config, Facts& facts) {
  const Value* saved = FindInEither(config, "dtype");
  if (saved == nullptr) saved = FindInEither(config, "torch_dtype");
  if (saved == nullptr) return;
  for (const auto& [name, dtype] :
       {std::pair{"float32", v1::F32}, {"float16", v1::F16}, {"bfloat16", v1::BF16}}) {
    if (saved->text == name) facts.saved_dtype = {dtype, saved->where};
  }
}

void ListNotes(const Value& config, Importer& importer) {
  const auto list = [&](const char* key, const char* consequence) {
    const Value* value = FindInEither(config, key);
    if (value != nullptr && value->text != "false") importer.NotModelled(value->where, consequence);
  };
  list("quantization_config", "all weights count as trained, at full width");
  list("auto_map", "the model's own code is not run, and may differ from its family's");
  list("output_router_logits", "no router logits pass between stages here");
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"}) {
    const Value* layers = FindInEither(config, key);
    if (layers == nullptr || layers->text == "0") continue;
    importer.Assume(fmt::format(
        "the multi-token prediction layers of {} are not trained or counted, as in transformers",
        Quoted(key)));
  }
}

}  // namespace

void ReadHuggingFaceConfig(const std::string& path, Importer& importer) {
  std::error_code absent;
  if (!std::filesystem::exists(path, absent) && !absent) {
    Refuse({path}, fmt::format("there is no file or folder {}", Quoted(path)),
           "give the path of a config.json; for a model on the Hugging Face Hub, download that "
           "file first");
  }
  const Value config =
      ReadHjson(std::filesystem::is_directory(path, absent) ? path + "/config.json" : path);
  const std::optional<std::string> model_type = config.String("model_type");
  if (!model_type) {
    Refuse(config.where, fmt::format("{} has no `model_type`", Quoted(config.where.file)),
           config.Find("peft_type") != nullptr
               ? "this is an adapter's config; give the config.json of its base model"
               : "give the config.json that transformers saved with the model");
  }
  auto read = ReadDecoder(config, *model_type, importer);
  if (const auto* why = std::get_if<std::string>(&read)) {
    // transformers would take all the memory there is for a mistyped depth.
    if (const Value* layers = FindInEither(config, "num_hidden_layers"))
      CheckLayerCount(ParseInteger(layers->text).value_or(0), layers->where);
    const Value description = DescribeInPython(config, importer.facts.vocabulary.value, *why);
    read = ReadDescription(description, config, importer);
  }
  importer.facts.architecture = std::get<Architecture>(std::move(read));
  ReadSavedDtype(config, importer.facts);
  ListNotes(config, importer);
}

}  // namespace ppc::importer
