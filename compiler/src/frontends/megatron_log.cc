#include "frontends/megatron_log.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "frontends/megatron_flags.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kHead = "---- arguments ----";
constexpr std::string_view kFoot = "---- end of arguments ----";

struct Row {
  std::string value;
  int line = 0;
};
using Table = std::map<std::string, Row>;  // with `-` for `_` in the names

// Arguments that are not named after their flags.
struct Alias {
  std::string_view argument, flag;
  bool turns_off = false;
};
constexpr Alias kAliases[] = {
    {"add-bias-linear", "disable-bias-linear", true},
    {"add-position-embedding", "no-position-embedding", true},
    {"overlap-p2p-comm", "no-overlap-p2p-communication", true},
    {"pad-vocab-size", "no-pad-vocab-size", true},
    {"torch-fsdp2-reshard-after-forward", "torch-fsdp2-no-reshard-after-forward", true},
    {"bert-binary-head", "bert-no-binary-head", true},
    {"bias-swiglu-fusion", "no-bias-swiglu-fusion", true},
    {"create-attention-mask-in-dataloader", "no-create-attention-mask-in-dataloader", true},
    {"masked-softmax-fusion", "no-masked-softmax-fusion", true},
    {"fp4", "fp4-format"},
    {"fp8", "fp8-format"},
    {"logit-dtype", "output-logit-dtype"},
    {"logits-load-directory", "logits-load-dir"},
    {"logits-save-directory", "logits-save-dir"},
    {"microbatch-group-size-per-vp-stage", "microbatch-group-size-per-virtual-pipeline-stage"},
    {"nccl-ub", "use-nccl-ub"},
    {"overlap-p2p-comm-warmup-flush", "overlap-p2p-communication-warmup-flush"},
    {"wide-residual-num-streams", "wide-residual"}};

// Arguments of harmless flags under other names, and those that Megatron works out from others. The
// table is printed after a checkpoint's arguments are loaded.
constexpr std::string_view kSkipped =
    "-is-global-batch-size-explicitly-specified align-grad-reduce align-param-gather "
    "apply-rope-fusion async-tensor-model-parallel-allreduce barrier-with-L1-time "
    "batch-parallel-size bert-load bias-dropout-fusion bias-gelu-fusion "
    "check-for-nan-in-loss-and-grad check-optimizer-step-success "
    "ckpt-fully-parallel-save-deprecated ckpt-load-validate-sharding-integrity "
    "clone-scatter-output-in-embedding consumed-train-samples consumed-train-tokens "
    "consumed-valid-samples cuda-graph-scope-deprecated "
    "data-parallel-size data-sharding delay-grad-reduce deprecated-use-mcore-models "
    "disable-msc-deprecated dist-ckpt-format-deprecated ds-pipeline-enabled "
    "dsa-indexer-kpool-always-select-tail dsa-indexer-qk-proj-use-quantization "
    "dsa-indexer-rotate-activation dsa-indexer-scoring-relu "
    "dsa-indexer-weights-proj-use-quantization enable-gloo-process-groups "
    "expert-gtp-weight-remat-size export-kv-cache-quant export-model-type finetune-data-split "
    "flight-recorder-dump-on-timeout flight-recorder-extra-dump-on-exec "
    "flight-recorder-include-only-active fp8-wgrad gradient-accumulation-fusion "
    "gradient-reduce-div-fusion grpo-default-temperature grpo-default-top-p "
    "gtp-remat-num-sequence-shards gtp-weight-remat-size indexer-batch-size indexer-log-interval "
    "inference-dynamic-batching-buffer-guaranteed-fraction inference-dynamic-batching-chunk-size "
    "inference-dynamic-batching-enable-prefix-caching inference-max-batch-size iteration "
    "kv-cache-management-mode layernorm-zero-centered-gamma log-learning-rate-to-tensorboard "
    "log-loss-scale-to-tensorboard logits-load-loss-alpha logits-save-min-k manual-gc-eval "
    "megatron-fsdp-padded-shards mem-efficient-ln metadata-path "
    "mhc-learned-output-contract mmap-bin-files model-type moe-router-aux-loss-fusion "
    "moe-top2-2nd-expert-sampling muon-concurrent-groups muon-split-qkv num-residual-streams "
    "offset-sampling-seed-by-dp-rank params-dtype perform-initialization persistent-workers "
    "pin-cpu-grads pin-cpu-params pin-memory query-in-block-prob rank retro-attention-gate "
    "retro-encoder-attention-dropout retro-encoder-hidden-dropout retro-encoder-layers "
    "retro-num-neighbors retro-num-retrieved-chunks retro-verify-neighbor-count "
    "rl-parallel-generation-tasks save-tokenizer-assets scatter-gather-tensors-in-pipeline "
    "skipped-train-samples special-tokens static-kv-memory-pointers strict-fsdp-dtensor-load "
    "tokenizer-sentencepiece-ignore-extra-whitespaces tp-comm-bulk-dgrad tp-comm-bulk-wgrad "
    "tp-comm-overlap-ag tp-comm-overlap-rs tp-comm-split-ag tp-comm-split-rs "
    "transformer-pipeline-model-parallel-size use-checkpoint-args "
    "use-contiguous-buffers-in-local-ddp use-dist-ckpt-deprecated use-gloo-process-groups "
    "use-mamba-mem-eff-path use-tokenizer-model-from-checkpoint-args "
    "virtual-pipeline-model-parallel-size";

std::string WithoutColours(std::string_view line) {
  std::string plain;
  for (size_t at = 0; at < line.size(); ++at) {
    if (line.substr(at, 2) != "\x1b[") {
      plain += line[at];
      continue;
    }
    at = std::min(line.size(), line.find_first_not_of("0123456789;?", at + 2));
  }
  return plain;
}

// A row is a name, dots up to a fixed column, and a value; a rank or a time may come first. Other
// programs print dots too, and may do so among the rows.
void AddRow(const std::string& text, int line, Table& table) {
  constexpr size_t kColumn = 48;
  const std::vector<std::string_view> words = Pieces(text, " \t");
  for (size_t at = 0; at + 1 < words.size(); ++at) {
    if (!std::ranges::all_of(words[at],
                             [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }))
      continue;
    std::string name(words[at]);
    std::ranges::replace(name, '_', '-');
    const size_t dots = words[at + 1].find_first_not_of('.') == kNowhere ? words[at + 1].size() : 0;
    const size_t end = words[at].data() - text.data() + name.size();
    const bool is_row = dots == 0 ? name.size() >= kColumn && text.compare(end, 2, "  ") == 0
                                  : name.size() + dots == kColumn ||
                                        (dots > 3 && ClassOfFlag(name).kind != FlagKind::kUnknown);
    if (!is_row) continue;
    const size_t value = words[at + 1].data() - text.data() + dots;
    table[name] = {std::string(Trimmed(std::string_view(text).substr(value))), line};
    return;
  }
}

Table ReadTable(std::string_view text, int line) {
  Table table;
  for (size_t at = 0; at < text.size(); ++line) {
    const size_t end = std::min(text.size(), text.find('\n', at));
    for (const std::string_view part : Pieces(text.substr(at, end - at), "\r"))
      AddRow(WithoutColours(part), line, table);
    at = end + 1;
  }
  return table;
}

// Another rank's output may follow a value on its line.
bool IsOff(const std::string& value) {
  return value.empty() || value.starts_with("False") || value.starts_with("None") ||
         value.starts_with("[]");
}

// As a flag would have them, and not as Python prints them.
std::vector<std::string> FlagValues(const std::string& name, const std::string& value) {
  constexpr std::pair<std::string_view, const char*> kTypes[] = {{"torch.float32", "fp32"},
                                                                 {"torch.float16", "fp16"},
                                                                 {"torch.bfloat16", "bf16"},
                                                                 {"torch.uint8", "fp8"}};
  if (value.starts_with("True")) return {};
  for (const auto& [printed, word] : kTypes) {
    if (value == printed) return {word};
  }
  if (value.starts_with("AttnBackend.") || value.starts_with("PositionEmbeddingType."))
    return {value.substr(value.find('.') + 1)};
  if (!value.starts_with('[') || name.ends_with("-freq")) return {value};
  const std::vector<std::string_view> members = Pieces(value, "[], '");
  return {members.begin(), members.end()};
}

// Leaves what the user gave, of the arguments that Megatron fills in.
void DropDefaults(Table& table) {
  const auto is_on = [&](const char* name) {
    return table.contains(name) && !IsOff(table[name].value);
  };
  if (is_on("step-batch-size-schedule")) table.erase("global-batch-size");
  if (is_on("zero-stage") && table["zero-stage"].value == "1.0") table.erase("zero-stage");
  if (is_on("virtual-pipeline-model-parallel-size") && !is_on("pipeline-model-parallel-layout") &&
      !is_on("num-layers-per-virtual-pipeline-stage")) {
    table["num-virtual-stages-per-pipeline-rank"] = table["virtual-pipeline-model-parallel-size"];
  }
  if (is_on("params-dtype") && table["params-dtype"].value != "torch.float32")
    table[table["params-dtype"].value == "torch.bfloat16" ? "bf16" : "fp16"] = {
        "True", table["params-dtype"].line};
  // Legacy layers were the only ones until this argument came.
  if (table.contains("use-mcore-models") && !is_on("use-mcore-models") &&
      !table.contains("use-legacy-models"))
    table["use-legacy-models"] = {"True", table["use-mcore-models"].line};
  for (const std::string_view name : Pieces(kSkipped, " ")) table.erase(std::string(name));
}

std::vector<ScriptFlags::Listed> AsFlags(const Table& table) {
  std::vector<ScriptFlags::Listed> flags;
  for (const auto& [argument, row] : table) {
    const auto* alias = std::ranges::find(kAliases, argument, &Alias::argument);
    const std::string name(alias == std::end(kAliases) ? argument : alias->flag);
    if (alias != std::end(kAliases) && alias->turns_off) {
      if (row.value.starts_with("False")) flags.push_back({name, {}, row.line});
      continue;
    }
    // A value in the table may be a default, so it does not show that the flag was given.
    const FlagKind kind = ClassOfFlag(name).kind;
    if (IsOff(row.value) || (kind == FlagKind::kUnpriced && !row.value.starts_with("True")) ||
        (kind == FlagKind::kUnknown && ParseReal(row.value) == 0.0))
      continue;
    flags.push_back({name, FlagValues(name, row.value), row.line});
  }
  return flags;
}

// The tokenizer is built after the table is printed, and then reports the padded size.
void AddVocabulary(std::string_view rest, int line, Table& table) {
  constexpr std::string_view kSize = " dummy tokens (new size: ";
  const size_t at = rest.find(kSize);
  if (at == kNowhere || !IsOff(table["padded-vocab-size"].value)) return;
  const std::string_view size = rest.substr(at + kSize.size(), 20);
  table["padded-vocab-size"] = {
      std::string(size.substr(0, size.find(')'))),
      line + static_cast<int>(std::ranges::count(rest.substr(0, at), '\n'))};
}

}  // namespace

std::optional<ScriptFlags> ReadMegatronLog(const std::string& path, Importer& importer) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return std::nullopt;
  const std::string content = ReadFile(path, limits::kLogBytes);
  const std::string_view text = content;
  size_t head = kNowhere;
  int tables = 0;
  for (size_t at = 0; (at = text.find(kHead, at)) != kNowhere; at += kHead.size(), ++tables)
    head = at;
  if (head == kNowhere) return std::nullopt;
  const int line = 1 + static_cast<int>(std::ranges::count(text.substr(0, head), '\n'));
  const size_t foot = text.find(kFoot, head);
  Table table = ReadTable(text.substr(head, foot - head), line);
  if (table.empty() && tables == 1) return std::nullopt;  // a script with such a banner
  if (foot == kNowhere) {
    Refuse({path, line, 1}, "the log's last table of arguments has no end, so some may be missing",
           "give the log up to its line `end of arguments`");
  }
  if (tables > 1)
    importer.Assume(fmt::format("the job is the last of the log's {}, from line {}",
                                Count(tables, "run"), line));
  DropDefaults(table);
  AddVocabulary(text.substr(head), line, table);
  return ScriptFlags(path, AsFlags(table));
}

}  // namespace ppc::importer
