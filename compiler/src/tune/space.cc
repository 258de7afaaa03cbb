#include "tune/space.h"

#include <algorithm>
#include <numeric>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/limits.h"
#include "search/partition.h"

namespace ppc::tune {
namespace {

constexpr int kMostChunks = 8;
constexpr int64_t kShortestContextPiece = 512;      // tokens on a rank
constexpr int64_t kMostMicrobatchTokens = 1 << 18;  // on a rank; a single row may have more

// Just `chosen`, if that is not 0 and is one of them.
std::vector<int64_t> Divisors(int64_t whole, int64_t chosen = 0) {
  if (chosen != 0) return whole % chosen == 0 ? std::vector{chosen} : std::vector<int64_t>();
  std::vector<int64_t> divisors;
  for (int64_t each = 1; each * each <= whole; ++each) {
    if (whole % each != 0) continue;
    divisors.push_back(each);
    if (each * each != whole) divisors.push_back(whole / each);
  }
  std::ranges::sort(divisors);
  return divisors;
}

class SettingLister {
 public:
  explicit SettingLister(const Problem& problem)
      : problem_(problem),
        model_(problem.model),
        is_megatron_(problem.framework == Framework::kMegatron),
        is_deepspeed_(problem.framework == Framework::kDeepSpeed) {}

  std::vector<Setting> List() {
    const int64_t world = int64_t{problem_.cluster.nodes()} * problem_.cluster.devices_per_node();
    for (const int64_t tp : Divisors(is_deepspeed_ ? 1 : world, problem_.tensor)) {
      if (!CanCut(tp)) continue;
      const auto model = Padded(tp);
      for (const int64_t cp : Divisors(is_deepspeed_ ? 1 : world / tp, problem_.context)) {
        if (problem_.context == 0 && cp > 1 &&
            problem_.sequence_length / cp < kShortestContextPiece)
          continue;
        for (const int64_t pp : Divisors(world / tp / cp, problem_.pipeline)) {
          if (pp > std::min(model_.layers() + 2, limits::kPipelineRanks)) continue;
          AddBatches(model, {.nodes = problem_.cluster.nodes(),
                             .devices_per_node = problem_.cluster.devices_per_node(),
                             .pp = pp,
                             .dp = world / tp / cp / pp,
                             .cp = cp,
                             .tp = tp});
        }
      }
    }
    return std::move(settings_);
  }

 private:
  // ppc cuts a projection by its columns, so each rank needs a key-value head of its own.
  bool CanCut(int64_t tp) const {
    if (model_.heads % tp != 0 || (!is_megatron_ && model_.key_value_heads % tp != 0)) return false;
    return std::ranges::all_of(
        model_.blocks, [&](const estimate::Block& block) { return block.feed_forward % tp == 0; });
  }

  std::shared_ptr<const estimate::Architecture> Padded(int64_t tp) const {
    auto model = std::make_shared<estimate::Architecture>(model_);
    const int64_t unit = VocabularyUnit(model_.vocabulary, tp) * tp;
    if (is_megatron_) model->vocabulary = CeilDivide(model_.vocabulary, unit) * unit;
    return model;
  }

  void AddBatches(const std::shared_ptr<const estimate::Architecture>& model, Sizes sizes) {
    if (problem_.global_batch % sizes.dp != 0) return;
    const int64_t share = problem_.global_batch / sizes.dp;
    for (const int64_t micro : Divisors(share, problem_.micro)) {
      const int64_t tokens = micro * (problem_.sequence_length / sizes.cp);
      if (problem_.micro == 0 && micro > 1 && tokens > kMostMicrobatchTokens) break;
      sizes.micro = sizes.eval_micro = micro;
      sizes.accumulation = share / micro;
      if (sizes.accumulation > limits::kMicrobatches) continue;
      AddExperts({model,
                  {model.get(),
                   {.framework = problem_.framework},
                   sizes,
                   problem_.sequence_length,
                   problem_.dtype,
                   problem_.device,
                   problem_.tflops}});
    }
  }

  // Megatron lays its experts over all devices of a pipeline rank, and ppc over the replicas.
  void AddExperts(Setting setting) {
    const Sizes& sizes = setting.training.sizes;
    estimate::Method& method = setting.training.method;
    method.sequence_parallel = sizes.tp > 1 && problem_.sequence_length / sizes.cp % sizes.tp == 0;
    method.score_matrix =
        is_megatron_ && problem_.dtype == v1::F32;               // Its fused kernels need 16 bits.
    if (sizes.cp > 1 && setting.training.KeepsScores()) return;  // Only fused attention has a ring.
    const bool has_experts = model_.experts > 0;
    if (is_megatron_ && has_experts && sizes.tp > 1 && !method.sequence_parallel) return;
    const int64_t holders = is_megatron_ ? sizes.world() / sizes.pp : is_deepspeed_ ? 1 : sizes.dp;
    for (const int64_t ep :
         Divisors(has_experts ? std::gcd(model_.experts, holders) : 1, problem_.expert)) {
      method.expert_parallel = ep;
      if (is_megatron_ && has_experts && sizes.tp > 1) {
        method.expert_tensor = 1;
        AddSharding(setting);
        if (model_.feed_forward_bias) continue;  // Megatron cannot cut experts that have one.
      }
      method.expert_tensor = 0;
      if (model_.expert_feed_forward % sizes.tp == 0) AddSharding(setting);
    }
  }

  void AddSharding(Setting setting) {
    if (estimate::FindMisfit(setting.training)) return;
    const Sizes& sizes = setting.training.sizes;
    estimate::Method& method = setting.training.method;
    const int64_t replicas = sizes.dp * (is_megatron_ ? sizes.cp : 1);
    const int most = is_megatron_ || (is_deepspeed_ && sizes.pp > 1) ? 1 : 3;
    // A bf16 pipeline gets DeepSpeed's BF16_Optimizer, which sums in f32 only at stage 1.
    const int least = is_deepspeed_ && sizes.pp > 1 && problem_.dtype == v1::BF16 ? 1 : 0;
    method.keeps_gradient_copy = least > 0;
    if (least > 0) method.buffer_elements = 0;
    for (int zero = least; zero <= most; ++zero) {
      if (problem_.zero ? zero != *problem_.zero : zero > least && replicas == 1) continue;
      // Megatron's distributed optimizer holds less, and sends no more.
      if (!problem_.zero && is_megatron_ && zero == 0 && replicas > 1) continue;
      method.zero = zero;
      method.recompute = {};
      method.f32_gradients = problem_.framework == Framework::kPpc ||
                             (problem_.dtype == v1::BF16 && (is_megatron_ || sizes.pp > 1));
      method.overlaps_gradients = is_megatron_ || (is_deepspeed_ && sizes.pp == 1 && zero > 0);
      method.overlaps_weights = is_megatron_ && zero == 1;
      settings_.push_back(setting);
      const bool has_scores = setting.training.KeepsScores();
      const bool has_parts = model_.experts > 0 || model_.latent;
      if (!is_megatron_ || problem_.recomputes_all || !(has_scores || has_parts)) continue;
      // The parts that hold much and cost little to work out again.
      method.recompute = {
          .attention = has_scores,
          .latent_projection = static_cast<bool>(model_.latent),
          .norms = has_parts,
          .expert_activation = model_.experts > 0 && setting.training.device->HasFusedKernels()};
      settings_.push_back(setting);
    }
  }

  const Problem& problem_;
  const estimate::Architecture& model_;
  bool is_megatron_;
  bool is_deepspeed_;
  std::vector<Setting> settings_;
};

// The others take more memory than one of these, and gain little or nothing from end to end.
bool IsWorthTrying(const NamedSchedule& schedule) {
  return schedule.order != BreadthFirst && schedule.order != ZeroBubbleH2 &&
         schedule.order != DualPipeV;
}

bool CanRun(const Problem& problem, const NamedSchedule& schedule, const Sizes& sizes) {
  if (problem.schedule != nullptr && &schedule != problem.schedule) return false;
  if (schedule.order == OneForwardOneBackward) return true;
  if (problem.framework == Framework::kDeepSpeed) return false;
  if (problem.framework == Framework::kMegatron)
    return schedule.order == Interleaved && sizes.pp > 1 && sizes.accumulation % sizes.pp == 0;
  return problem.schedule != nullptr || (sizes.pp > 1 && IsWorthTrying(schedule));
}

// As DeepSpeed's partition method `uniform` has it.
std::vector<int> UniformSplit(int layers, int stages) {
  std::vector<int> counts(stages, layers / stages);
  std::fill_n(counts.begin(), layers % stages, layers / stages + 1);
  return counts;
}

}  // namespace

// No padding if the vocabulary is already well aligned.
int64_t VocabularyUnit(int64_t vocabulary, int64_t tensor) {
  constexpr int64_t kUsual = 128;
  for (int64_t unit = kUsual; unit >= 8; unit /= 2) {
    if (vocabulary % (unit * tensor) == 0) return unit;
  }
  return kUsual;
}

std::vector<int> EvenSplit(int64_t blocks, int stages) {
  if (blocks % stages != 0) return {};
  std::vector<int> counts(stages, static_cast<int>(blocks / stages));
  ++counts.front();
  ++counts.back();
  return counts;
}

std::vector<Setting> ListSettings(const Problem& problem) { return SettingLister(problem).List(); }

std::vector<Staging> ListStagings(const Problem& problem, const Setting& setting,
                                  std::span<const int64_t> times) {
  const Sizes& sizes = setting.training.sizes;
  const int layers = static_cast<int>(times.size());
  std::vector<Staging> stagings;
  for (int chunks = 1; chunks <= kMostChunks; ++chunks) {
    const int stages = chunks * static_cast<int>(sizes.pp);
    if (stages > layers || stages * sizes.accumulation > limits::kStageMicrobatches) break;
    std::vector<const NamedSchedule*> schedules;
    for (const NamedSchedule& each : NamedSchedules()) {
      const bool takes = each.any_chunks ? chunks > 1 : chunks == each.chunks;
      if (takes && CanRun(problem, each, sizes)) schedules.push_back(&each);
    }
    if (schedules.empty()) continue;
    const std::vector<int> even = EvenSplit(setting.model->layers(), stages);
    const std::vector<int> other = problem.framework == Framework::kDeepSpeed
                                       ? UniformSplit(layers, stages)
                                       : BalancedSplit(times, stages);
    for (const NamedSchedule* schedule : schedules) {
      if (!even.empty()) stagings.push_back({schedule, chunks, even});
      if (other != even) stagings.push_back({schedule, chunks, other});
    }
  }
  return stagings;
}

Ladder RecomputationsOf(const Problem& problem, const Setting& setting, const Staging& staging) {
  if (setting.training.method.recompute != estimate::Recomputation()) return {};
  const int all = Candidate{setting, staging}.MostBlocksInAStage();
  return {problem.recomputes_all ? all : 0, all,
          problem.framework == Framework::kDeepSpeed ? all : 1};
}

std::vector<std::string> Candidate::Stages() const {
  const std::string letters = estimate::AllLetters(*setting.model);
  std::vector<std::string> stages;
  size_t first = 0;
  for (const int count : staging.layer_counts) {
    stages.push_back(letters.substr(first, count));
    first += count;
  }
  return stages;
}

int Candidate::MostBlocksInAStage() const {
  std::vector<int> blocks = staging.layer_counts;
  --blocks.front();
  --blocks.back();
  return std::ranges::max(blocks);
}

v1::Model StartModel(const Problem& problem, const Setting& setting) {
  const auto& [shape, method, sizes, length, dtype, device, tflops] = setting.training;
  v1::Model model;
  model.set_name(shape->name);
  v1::Cluster& cluster = *model.mutable_cluster() = problem.cluster;
  cluster.set_pipeline(sizes.pp);
  cluster.set_tensor(sizes.tp);
  cluster.set_context(sizes.cp);
  cluster.set_data(sizes.dp);
  model.mutable_batch()->set_global(sizes.global_batch());
  model.mutable_batch()->set_micro(sizes.micro);
  model.mutable_batch()->set_accumulation(sizes.accumulation);
  if (problem.framework == Framework::kPpc) {
    if (method.expert_parallel > 1) cluster.set_expert(method.expert_parallel);
    cluster.set_zero(method.zero);
  } else {
    model.mutable_train_set()->set_last_batch(v1::Dataset::DROP);
  }
  return model;
}

v1::Model ModelOf(const Problem& problem, const Candidate& candidate) {
  const auto& [setting, staging, recomputed] = candidate;
  v1::Model model = StartModel(problem, setting);
  estimate::WriteTransformer(setting.training,
                             estimate::ChooseLayers(*setting.model, candidate.Stages(), recomputed),
                             model);
  model.mutable_partition()->set_stages_per_rank(staging.chunks);
  model.mutable_partition()->mutable_layers_per_stage()->Assign(staging.layer_counts.begin(),
                                                                staging.layer_counts.end());
  v1::Schedule::Kind kind{};
  if (v1::Schedule::Kind_Parse(std::string(staging.schedule->name), &kind))
    model.mutable_schedule()->set_kind(kind);
  return model;
}

}  // namespace ppc::tune
