// How Megatron divides the layers into stages, and what it refuses. A stage is written as in a
// layout string: E is the embedding, t a decoder layer, m multi-token prediction, and L the loss.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "estimate/transformer.h"
#include "frontends/megatron_job.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

constexpr char kLayout[] = "pipeline-model-parallel-layout";
constexpr char kChunkLayers[] = "num-layers-per-virtual-pipeline-stage";
constexpr char kChunks[] = "num-virtual-stages-per-pipeline-rank";
constexpr char kFirst[] = "decoder-first-pipeline-num-layers";
constexpr char kLast[] = "decoder-last-pipeline-num-layers";
constexpr char kCountEmbedding[] = "account-for-embedding-in-pipeline-split";
constexpr char kCountLoss[] = "account-for-loss-in-pipeline-split";
constexpr char kRanks[] = "pipeline-model-parallel-size";

// If `text` goes on at `at` with `*N`, appends N copies of `unit` and moves past it.
bool Repeat(std::string_view text, size_t& at, std::string_view unit, std::string& out,
            const Location& where) {
  constexpr int64_t kLongest = 4 * limits::kLayers;
  if (at >= text.size() || text[at] != '*') return false;
  const std::string_view digits =
      text.substr(at + 1, text.find_first_not_of("0123456789", at + 1) - (at + 1));
  if (digits.empty()) return false;
  const int64_t copies = ParseInteger(digits).value_or(INT64_MAX);
  if (copies > (kLongest - std::ssize(out)) / std::ssize(unit))
    Refuse(where, fmt::format("the layout expands to more than {} characters", Grouped(kLongest)),
           "check its counts");
  for (int64_t i = 0; i < copies; ++i) out += unit;
  at += 1 + digits.size();
  return true;
}

// Megatron rewrites the text in three passes, so `t*1,2` is twelve layers and brackets do not nest.
std::string Unroll(std::string layout, const Location& where) {
  std::erase(layout, ',');
  std::string groups;
  for (size_t at = 0, close = 0; at < layout.size();) {
    if (close <= at) close = layout.find(')', at);
    size_t after = close + 1;
    const bool is_group = layout[at] == '(' && close != std::string::npos && close > at + 1;
    if (is_group && Repeat(layout, after, std::string_view(layout).substr(at + 1, close - at - 1),
                           groups, where)) {
      at = after;
    } else {
      groups += layout[at++];
    }
  }
  std::string unrolled;
  for (size_t at = 0; at < groups.size();) {
    const std::string_view letter = std::string_view(groups).substr(at++, 1);
    if (!Repeat(groups, at, letter, unrolled, where)) unrolled += letter;
  }
  return unrolled;
}

class Splitter {
 public:
  Splitter(MegatronJob& job, int64_t layers, int64_t ranks)
      : job_(job), layers_(layers), ranks_(ranks) {}

  std::vector<std::string> Run() {
    Exclude(kLayout, {kChunkLayers, kChunks, kFirst, kLast, kCountEmbedding, kCountLoss});
    Exclude(kChunkLayers, {kChunks, kFirst, kLast});
    Exclude(kFirst, {kCountEmbedding, kCountLoss});
    Exclude(kLast, {kCountEmbedding, kCountLoss});
    const std::vector<std::string> stages = job_.Has(kLayout) ? FromLayout() : FromCounts();
    const bool overlap = !job_.Has("no-overlap-p2p-communication");
    if (std::ssize(stages) > ranks_ && ranks_ < (overlap ? 2 : 3)) {
      Fail(kRanks,
           fmt::format("interleaving needs at least {} pipeline ranks{}", overlap ? 2 : 3,
                       overlap ? "" : " with --no-overlap-p2p-communication"),
           "use more pipeline ranks, or one stage on each");
    }
    return stages;
  }

 private:
  [[noreturn]] void Fail(const char* flag, const std::string& message, std::string help) const {
    job_.Reject(flag, message, std::move(help), Code::kBadPartition);
  }

  void Exclude(const char* flag, std::initializer_list<const char*> others) {
    for (const char* other : others) {
      if (job_.Has(flag) && job_.Has(other))
        Fail(flag, fmt::format("--{} excludes --{}", flag, other), "remove one of the two");
    }
  }

  std::vector<std::string> FromLayout() {
    const std::string unrolled = Unroll(*job_.Text(kLayout), job_.Where(kLayout));
    if (const size_t odd = unrolled.find_first_not_of("EtmL|"); odd != std::string::npos) {
      Refuse(job_.Where(kLayout),
             fmt::format("the layout has a stray {}", Quoted(unrolled.substr(odd, 1))),
             "use E, t, m, L and |, with x*N or (text)*N to repeat; there are no spaces, and "
             "brackets do not nest");
    }
    std::vector<std::string> stages(1);
    std::string all;
    for (const char letter : unrolled) {
      if (letter == '|') {
        stages.emplace_back();
      } else {
        stages.back() += letter;
        all += letter;
      }
    }
    if (std::ssize(stages) % ranks_ != 0) {
      Fail(kLayout,
           fmt::format("the layout has {}, which {} pipeline ranks cannot share equally",
                       Count(std::ssize(stages), "stage"), ranks_),
           "add or remove a `|`; one at the end starts an empty stage");
    }
    CheckLetters(all);
    CheckPrediction(stages, all);
    return stages;
  }

  void CheckLetters(const std::string& all) {
    if (all.rfind('E') != 0 || all.find('L') != all.size() - 1)
      Fail(kLayout, "the layout must have one E, first, and one L, last",
           "move, add or remove them");
    for (const auto& [letter, wanted, flag] :
         {std::tuple{'t', layers_, "num-layers"},
          {'m', job_.Integer("mtp-num-layers", 0).value_or(0), "mtp-num-layers"}}) {
      const int64_t found = std::ranges::count(all, letter);
      if (found != wanted)
        Fail(kLayout,
             fmt::format("the layout has {} of `{}`, but --{} is {}", found, letter, flag, wanted),
             "correct the counts; commas are deleted first, so `t*1,2` is twelve");
    }
  }

  void CheckPrediction(const std::vector<std::string>& stages, const std::string& all) const {
    if (all.find('m') == std::string::npos) return;
    const auto predicts = [](const std::string& stage) {
      return stage.find('m') != std::string::npos;
    };
    if (all.find('t', all.find('m')) != std::string::npos ||
        std::ranges::count_if(stages, predicts) > 1 ||
        stages.end() - std::ranges::find_if(stages, predicts) > ranks_)
      Fail(kLayout, "every `m` must follow every `t`, in one stage that is its rank's last",
           "move them");
  }

  // The layers of each rank. The embedding and the loss are among them if they are counted.
  std::vector<int64_t> RankShares() {
    const auto first = job_.Integer(kFirst);
    const auto last = job_.Integer(kLast);
    const int64_t ranks = ranks_ - (first ? 1 : 0) - (last ? 1 : 0);
    const int64_t layers = layers_ + (job_.Has(kCountEmbedding) ? 1 : 0) +
                           (job_.Has(kCountLoss) ? 1 : 0) - first.value_or(0) - last.value_or(0);
    if (ranks < 0 || layers < 0 || (ranks == 0) != (layers == 0) ||
        (ranks > 0 && layers % ranks != 0)) {
      Fail(first  ? kFirst
           : last ? kLast
                  : kRanks,
           fmt::format("{} cannot be spread evenly over {}",
                       Count(layers, first || last ? "other layer" : "layer"),
                       Count(ranks, first || last ? "other rank" : "pipeline rank")),
           fmt::format("change the number of ranks, or give uneven ends with --{} and --{}", kFirst,
                       kLast));
    }
    std::vector<int64_t> shares(ranks_, ranks > 0 ? layers / ranks : 0);
    if (first) shares.front() = *first;
    if (last) shares.back() = *last;
    return shares;
  }

  std::vector<std::string> FromCounts() {
    const std::vector<int64_t> shares = RankShares();
    const auto chunk_layers = job_.Integer(kChunkLayers);
    const int64_t divisor = chunk_layers.value_or(job_.Integer(kChunks).value_or(1));
    for (const int64_t share : shares) {
      if (share % divisor != 0)
        Fail(chunk_layers ? kChunkLayers : kChunks,
             fmt::format("a rank's {} cannot be divided by {}", Count(share, "layer"), divisor),
             "choose a divisor of every rank's number of layers");
    }
    const int64_t chunks = chunk_layers ? shares[0] / divisor : divisor;
    std::vector<std::string> stages(chunks * ranks_);
    for (int64_t stage = 0; stage < chunks * ranks_; ++stage) {
      stages[stage].assign(shares[stage % ranks_] / chunks, 't');
    }
    if (job_.Has(kCountEmbedding)) stages.front().pop_back();
    if (job_.Has(kCountLoss)) stages.back().pop_back();
    stages.front().insert(0, "E");
    stages.back() +=
        std::string(std::min(job_.Integer("mtp-num-layers", 0).value_or(0), limits::kLayers), 'm') +
        "L";
    return stages;
  }

  MegatronJob& job_;
  int64_t layers_;
  int64_t ranks_;
};

// The first flag that asks for more than the even split, or "".
std::string StageFlag(MegatronJob& job) {
  return job.FirstOf({kLayout, kChunkLayers, kChunks, kFirst, kLast, kCountEmbedding, kCountLoss});
}

template <typename Counts>
std::vector<std::string> Cut(const std::string& letters, const Counts& counts) {
  std::vector<std::string> stages;
  size_t at = 0;
  for (const size_t count : counts) {
    stages.push_back(letters.substr(at, count));
    at += count;
  }
  return stages;
}

// DeepSpeed balances the layers whose class matches the method's pattern. Its versions agree only
// where the stages can have equally many.
std::vector<std::string> DeepSpeedStages(MegatronJob& job, int64_t layers, int64_t ranks) {
  constexpr char kMethod[] = "pp-partition-method";
  const std::string method = Lowered(job.Text(kMethod).value_or("type:transformer"));
  const auto matches = [&](std::string_view class_name) {
    return method.starts_with("type:") &&
           std::ranges::any_of(Pieces(std::string_view(method).substr(5), "|"),
                               [&](std::string_view word) {
                                 return class_name.find(word) != std::string_view::npos;
                               });
  };
  const bool counts_ends = matches("embeddingpipe");
  const int64_t counted = layers + (counts_ends ? 2 : 0);
  const bool is_plain =
      method.find_first_not_of("abcdefghijklmnopqrstuvwxyz|", 5) == std::string::npos &&
      matches("paralleltransformerlayerpipe") && !matches("mixedfusedlayernorm");
  if (!is_plain || counted % ranks != 0) {
    Refuse(job.Where(job.Has(kMethod) ? kMethod : kRanks),
           fmt::format("how DeepSpeed splits {} over {} by {} depends on its version",
                       Count(layers, "layer"), Count(ranks, "stage"), Quoted(method)),
           "give the split that it logs at start with --layers-per-stage, counting the embedding "
           "and the head");
  }
  std::vector<int64_t> counts(ranks, counted / ranks);
  counts.front() += counts_ends ? 0 : 1;
  counts.back() += counts_ends ? 0 : 1;
  return Cut("E" + std::string(layers, 't') + "L", counts);
}

// The option's stages, if they hold the model's layers. Otherwise the layout's check says why not.
std::vector<std::string> StagesOfOption(const MegatronJob& job) {
  if (!job.facts.architecture) return {};
  const std::vector<uint32_t>& counts = job.importer.request.layers_per_stage;
  const std::string letters = estimate::AllLetters(*job.facts.architecture);
  if (std::accumulate(counts.begin(), counts.end(), size_t{0}) != letters.size() ||
      std::ranges::count(counts, 0U) > 0)
    return {};
  return Cut(letters, counts);
}

}  // namespace

void ReadMegatronStages(MegatronJob& job) {
  Facts& facts = job.facts;
  facts.stages_where = job.Where("num-layers");
  const std::string chosen = StageFlag(job);
  if (!job.importer.request.layers_per_stage.empty()) {
    if (!chosen.empty())
      job.importer.Assume(fmt::format("--layers-per-stage replaces the split of --{}", chosen));
    facts.stages = StagesOfOption(job);
    return;
  }
  if (!facts.architecture && !job.Has("num-layers") && chosen.empty())
    return job.importer.Assume("the base model's partition holds, since there is no --num-layers");
  const int64_t layers =
      facts.architecture ? facts.architecture->layers() : job.Required("num-layers");
  const int64_t ranks = job.PipelineAxis();
  if (layers > limits::kLayers || ranks > limits::kPipelineRanks) {
    Refuse(job.Where(layers > limits::kLayers ? "num-layers" : kRanks),
           fmt::format("the limits are {} layers and {} pipeline ranks", Grouped(limits::kLayers),
                       Grouped(limits::kPipelineRanks)),
           "check the number");
  }
  if (ranks > 1 && job.Has("no-pipeline-parallel"))
    job.Reject(kRanks, "--no-pipeline-parallel excludes a pipeline axis", "remove one of the two",
               Code::kBadPartition);
  if (ranks > 1 && job.Has("deepspeed")) {
    if (!chosen.empty() || job.Integer("mtp-num-layers", 0).value_or(0) > 0)
      job.CannotModel(chosen.empty() ? "mtp-num-layers" : chosen,
                      "DeepSpeed's pipeline has no such stages",
                      "give the split with --layers-per-stage");
    facts.stages = DeepSpeedStages(job, layers, ranks);
    return;
  }
  facts.stages = Splitter(job, layers, ranks).Run();
  job.Learn(facts.microbatch_group, {"microbatch-group-size-per-virtual-pipeline-stage"});
}

}  // namespace ppc::importer
