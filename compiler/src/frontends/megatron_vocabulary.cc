// The rows of Megatron's embedding: its tokenizer's size, padded.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "frontends/megatron_job.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// A BPE vocabulary is one JSON object from tokens to numbers. Returns 0 for any other text.
int64_t CountTokens(std::string_view json) {
  int64_t tokens = 0;
  std::string brackets;
  for (size_t at = 0; at < json.size(); ++at) {
    if (json[at] == '"') {
      for (++at; at < json.size() && json[at] != '"'; ++at) at += json[at] == '\\' ? 1 : 0;
    } else if (json[at] == ':') {
      ++tokens;
    } else if (json[at] == '{' || json[at] == '}' || json[at] == '[') {
      brackets += json[at];
    }
  }
  return brackets == "{}" ? tokens : 0;
}

// The size of --vocab-file, if it is on this machine: from here, or from the script's folder.
int64_t TokensOnFile(MegatronJob& job) {
  constexpr int64_t kFileBytes = int64_t{64} << 20;
  if (job.Hint("vocab-file").empty()) return 0;
  const std::filesystem::path named = *job.Text("vocab-file");
  for (const auto& path :
       {named, std::filesystem::path(job.Where("").file).parent_path() / named}) {
    std::error_code absent;
    if (!is_regular_file(path, absent)) continue;
    const int64_t tokens = CountTokens(ReadFile(path, kFileBytes));
    if (tokens > 0)
      job.importer.Assume(fmt::format("the vocabulary is the {} of {} (--vocab-size)",
                                      Count(tokens, "token"), Quoted(path.string())));
    return tokens;
  }
  return 0;
}

// pretrain_gpt.py takes GPT-2's tokenizer unless told otherwise.
int64_t TokenizerSize(MegatronJob& job) {
  const bool ignores_tokenizer = std::ranges::any_of(job.ignored(), [](const std::string& name) {
    return name.find("tokenizer") != std::string::npos;
  });
  const bool is_bpe =
      !ignores_tokenizer &&
      Lowered(job.Text("tokenizer-type").value_or("GPT2BPETokenizer")) == "gpt2bpetokenizer" &&
      !job.names().contains("tokenizer-model") && !job.names().contains("tokenizer-name-or-path");
  if (const int64_t tokens = is_bpe ? TokensOnFile(job) : 0) return tokens;
  const bool has_file = job.names().contains("vocab-file");
  if (is_bpe && (!has_file ||
                 std::filesystem::path(job.Hint("vocab-file")).filename() == "gpt2-vocab.json")) {
    job.importer.Assume("the vocabulary is GPT-2's 50,257 tokens (--vocab-size)");
    return 50257;
  }
  Refuse(job.Where(is_bpe ? "vocab-file" : "tokenizer-type"),
         "the size of the vocabulary is in the tokenizer's files, and not among the flags",
         "give it to `ppc import` with --vocab-size, before padding; GPT-2's is 50257");
}

// Before padding, or 0 if no input states it.
int64_t StatedSize(MegatronJob& job, int64_t configured) {
  Fact size = job.facts.vocabulary;
  if (!size && configured != 0)
    size = {configured,
            {.file = job.importer.request.hf_config, .label = "the Hugging Face config"}};
  job.Learn(size, {"vocab-size"});
  return size.value;
}

}  // namespace

int64_t MegatronVocabulary(MegatronJob& job, int64_t configured, bool flags_describe_model) {
  const std::string padded = job.FirstOf({"padded-vocab-size", "pad-vocab-size-to"});
  if (!padded.empty()) {
    const int64_t rows = job.Required(padded);
    const int64_t tokens = StatedSize(job, configured);
    if (rows < tokens || rows % job.TensorAxis() != 0) {
      job.Reject(padded,
                 fmt::format("an embedding of {} {}", Count(rows, "row"),
                             rows < tokens ? "cannot hold " + Count(tokens, "token")
                                           : fmt::format("cannot be split over a tensor axis of {}",
                                                         job.TensorAxis())),
                 "pad the vocabulary to a multiple of the tensor axis", Code::kShapeMismatch);
    }
    return rows;
  }
  if (!job.facts.vocabulary && configured == 0 &&
      job.Integer("extra-vocab-size", 0).value_or(0) > 0) {
    job.CannotModel("extra-vocab-size", "versions of Megatron differ in what they add it to",
                    "give the whole vocabulary to `ppc import` with --vocab-size");
  }
  const int64_t stated = StatedSize(job, configured);
  const int64_t tokens = stated != 0 ? stated : TokenizerSize(job);
  if (!flags_describe_model || job.Has("no-pad-vocab-size") || job.Has("disable-pad-vocab-size"))
    return tokens;
  const int64_t unit = job.Integer("make-vocab-size-divisible-by").value_or(128) * job.TensorAxis();
  return CeilDivide(tokens, unit) * unit;
}

}  // namespace ppc::importer
