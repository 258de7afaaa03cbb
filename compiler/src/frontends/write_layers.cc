#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>

#include "estimate/transformer.h"
#include "frontends/assembly.h"
#include "ppc/schemas/model_sizes.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// Writes `value` for each use of a name in an expression. Returns whether there was one.
bool Substitute(std::string& expression, const std::string& name, int64_t value) {
  const auto in_name = [&](size_t at) {
    return at < expression.size() &&
           (std::isalnum(static_cast<unsigned char>(expression[at])) != 0 || expression[at] == '_');
  };
  bool found = false;
  for (size_t at = 0; at < expression.size(); ++at) {
    const size_t start = at;
    while (in_name(at)) ++at;
    if (at == start || expression.compare(start, at - start, name) != 0) continue;
    const std::string number = std::to_string(value);
    expression.replace(start, at - start, number);
    at = start + number.size();
    found = true;
  }
  return found;
}

class LayerWriter {
 public:
  LayerWriter(const Sizes& sizes, const Device& device, Importer& importer)
      : sizes_(sizes),
        device_(device),
        importer_(importer),
        request_(importer.request),
        facts_(importer.facts),
        model_(importer.result.model) {}

  void Run() {
    if (facts_.samples) model_.mutable_train_set()->set_samples(facts_.samples.value);
    if (facts_.last_batch) model_.mutable_train_set()->set_last_batch(*facts_.last_batch);
    const bool fixed_rows = CheckLastBatchOnDeepSpeed();
    facts_.architecture ? Generate(fixed_rows) : AdaptBase(fixed_rows);
    WritePartition();
  }

 private:
  // DeepSpeed's pipeline sizes its receive buffers once, from the first microbatch.
  bool HasFixedBuffers() const {
    return !request_.deepspeed.empty() && !request_.dynamic_shape && sizes_.pp > 1;
  }

  // Returns whether a later microbatch is known to be shorter than the buffers.
  bool CheckLastBatchOnDeepSpeed() {
    const v1::Dataset& data = model_.train_set();
    if (!HasFixedBuffers() || sizes_.micro == 1 || data.last_batch() != v1::Dataset::KEEP)
      return false;
    const Feed feed{
        .samples = static_cast<int64_t>(std::min<uint64_t>(data.samples(), INT64_MAX / 2)),
        .exact_shares = data.sharding() == v1::Dataset::EXACT,
        .replicas = sizes_.dp,
        .micro = sizes_.micro,
        .accumulation = sizes_.accumulation};
    const int64_t rows = feed.samples == 0 ? 0 : feed.Share(0) % sizes_.micro;
    if (feed.samples != 0 && (rows == 0 || feed.Share(0) < sizes_.micro)) return false;
    const auto first = rows == 0 ? std::nullopt : feed.FirstWith(rows);
    Diagnostic& warning = importer_.result.diagnostics.Warning(
        Code::kShapeMismatch,
        first ? fmt::format("DeepSpeed would send {} into a buffer for {}, at step {}",
                            Count(rows, "row"), sizes_.micro, first->step)
              : "DeepSpeed's pipeline fails on a short last batch, and without --samples the proof "
                "cannot tell if there is one");
    warning.At({request_.deepspeed})
        .Help(
            "set \"dataloader_drop_last\": true, or build the PipelineModule with "
            "dynamic_shape=True and give --dynamic-shape");
    if (first)
      warning.With({{"b", rows}, {"step", first->step}, {"microbatch", first->microbatch}});
    return first.has_value();
  }

  int64_t SequenceLength() {
    if (facts_.sequence_length) return facts_.sequence_length.value;
    const int64_t longest = facts_.architecture->longest_sequence;
    const int64_t length = std::min<int64_t>(longest == 0 ? INT64_MAX : longest, 4096);
    importer_.Assume(fmt::format("sequences have {} tokens (--seq-len)", Grouped(length)));
    return length;
  }

  // A framework trains in f32 unless it is told otherwise. transformers loads a model as it was
  // saved.
  v1::DType Precision() {
    if (facts_.dtype) return static_cast<v1::DType>(facts_.dtype.value);
    if (facts_.method.framework != Framework::kPpc || !facts_.saved_dtype) {
      importer_.Assume("training is in f32, since nothing turns on f16 or bf16 (--dtype)");
      return v1::F32;
    }
    const auto saved = static_cast<v1::DType>(facts_.saved_dtype.value);
    importer_.Assume(fmt::format(
        "training is in {}, in which the config says that the model was saved (--dtype)",
        v1::DType_Name(saved)));
    return saved;
  }

  void Generate(bool fixed_rows) {
    Architecture shape = *facts_.architecture;
    const estimate::Training training{&shape,      facts_.method, sizes_,         SequenceLength(),
                                      Precision(), &device_,      request_.tflops};
    if (shape.longest_sequence == 0) shape.longest_sequence = training.sequence_length;
    if (const std::optional<estimate::Misfit> misfit = estimate::FindMisfit(training)) {
      Refuse(misfit->code == Code::kWorldSizeMismatch ? facts_.expert.where : shape.where,
             misfit->message, misfit->help, misfit->code);
    }
    if (!model_.layers().empty()) {
      importer_.Assume(
          fmt::format("the layers of {} replace those of the base model", shape.where.file));
      model_.mutable_partition()->clear_layers_per_stage();
    }
    if (model_.name().empty()) model_.set_name(shape.name);
    estimate::WriteTransformer(
        training, estimate::ChooseLayers(shape, Stages(), facts_.method.recompute.blocks), model_,
        fixed_rows ? std::to_string(sizes_.micro) : "b");
    importer_.result.parameters = estimate::CountParameters(shape);
    ListAssumptions(training);
    WarnOfTypes(training);
  }

  void WarnOfTypes(const estimate::Training& training) {
    const bool lacks_fp8 = training.method.fp8 && !device_.HasFp8();
    if (!lacks_fp8 && (training.dtype != v1::BF16 || device_.HasBf16())) return;
    importer_.result.diagnostics
        .Warning(Code::kBadInput, fmt::format("the job trains in {}, which the {} does not have",
                                              lacks_fp8 ? "fp8" : "bf16", device_.name))
        .Help("give the --device that the job runs on, or change its precision");
  }

  void ListAssumptions(const estimate::Training& training) {
    const estimate::Method& method = facts_.method;
    importer_.Assume(
        fmt::format("only the hidden states pass between stages, and attention keeps {}",
                    training.KeepsScores() ? "its score matrix" : "no score matrix"));
    if (model_.cluster().memory_bytes() == 0)
      importer_.Assume("there is no memory limit (--device, --memory-gib)");
    if (facts_.architecture->experts > 0)
      importer_.Assume("tokens are spread evenly over the experts");
    if (method.framework != Framework::kPpc) return;
    if (sizes_.tp > 1 && !method.sequence_parallel)
      importer_.Assume("sequence parallelism is off (--sequence-parallel)");
    if (sizes_.dp > 1 && !request_.zero && sizes_.zero == 0)
      importer_.Assume(
          "there is no ZeRO, or distributed optimizer: each replica holds all state (--zero)");
  }

  std::vector<std::string> Stages() const {
    if (facts_.stages.empty()) return {estimate::AllLetters(*facts_.architecture)};
    if (!facts_.stages.front().starts_with('E') || !facts_.stages.back().ends_with('L')) {
      Refuse(facts_.stages_where,
             "the layout's first or last stage is empty, so it has no data to start from or no "
             "loss to end with",
             "remove the `|` before E or after L", Code::kBadPartition);
    }
    return facts_.stages;
  }

  // Any layer may start a stage, so each one's inputs get the size of the buffer.
  bool FixInputs(const std::string& name, int64_t value) {
    bool found = false;
    for (v1::Layer& layer : *model_.mutable_layers()) {
      for (v1::Tensor& tensor : *layer.mutable_inputs()) {
        for (std::string& size : *tensor.mutable_shape()) found |= Substitute(size, name, value);
      }
    }
    if (found)
      importer_.Assume(fmt::format(
          "each layer's inputs have `{}` fixed at {}, as in DeepSpeed's buffers (--dynamic-shape)",
          name, value));
    return found;
  }

  void CheckSymbolsOnDeepSpeed() {
    for (const v1::Symbol& symbol : model_.symbols()) {
      if (symbol.min() >= symbol.max()) continue;
      if (symbol.varies() == v1::Symbol::BY_STEP) {
        importer_.NotModelled(
            {.file = request_.base->source.file(), .label = Quoted(symbol.name())},
            "if it changes a shape between stages, DeepSpeed's pipeline needs "
            "reset_activation_shape() before that step");
      } else if (symbol.varies() == v1::Symbol::BY_MICROBATCH &&
                 FixInputs(std::string(symbol.name()), symbol.max())) {
        importer_.result.diagnostics
            .Warning(Code::kShapeMismatch,
                     fmt::format("{} varies by microbatch, but DeepSpeed sizes its buffers once",
                                 Quoted(symbol.name())))
            .At({request_.deepspeed})
            .Help(
                "pad to one size, or build the PipelineModule with dynamic_shape=True and give "
                "--dynamic-shape");
      }
    }
  }

  // These shape generated layers, but declared ones say for themselves what they are.
  void ListWhatLeavesBaseAlone() {
    const auto list = [&](Location where, const char* consequence) {
      if (where.file.empty()) where.file = "command line";
      importer_.NotModelled(where, consequence);
    };
    if (facts_.sequence_length)
      list(facts_.sequence_length.where, "the base model's layers keep their shapes and costs");
    if (request_.dynamic_shape)
      list({.label = "--dynamic-shape"},
           "the base model's layers keep their shapes, so a fixed size stays fixed");
    const v1::Cluster& base = request_.base->model.cluster();
    for (const auto& [axis, before] :
         {std::pair{&facts_.tensor, base.tensor()}, {&facts_.context, base.context()}}) {
      if (*axis && axis->value != std::max<int64_t>(1, before))
        list(axis->where,
             "the base model's layers keep their costs, and shapes change only where they use "
             "`tp` or `cp`");
    }
  }

  void AdaptBase(bool fixed_rows) {
    if (model_.layers().empty())
      Refuse({}, "no input gives the model's layers",
             "add --hf-config, --megatron, or a --model that declares them");
    Diagnostics ignored;
    const std::optional<Sizes> before = ResolveSizes(request_.base->model, SourceMap(), ignored);
    CheckEstimatesHold(before);
    if (fixed_rows) FixInputs("b", sizes_.micro);
    if (HasFixedBuffers()) CheckSymbolsOnDeepSpeed();
    ListWhatLeavesBaseAlone();
    ScaleCosts(before);
    if (ShardsAnew(before)) ForgetPeaks();
    if (facts_.dtype) Cast(static_cast<v1::DType>(facts_.dtype.value));
    if (request_.recompute) {
      for (v1::Layer& layer : *model_.mutable_layers()) layer.set_recompute(true);
    } else if (facts_.method.recompute != estimate::Recomputation()) {
      importer_.NotModelled(
          {.file = request_.base->source.file(), .label = "recomputation"},
          "the base model's layers say whether they are recomputed; --recompute marks all");
    }
  }

  // A cost is for one microbatch of the base model's size.
  void ScaleCosts(const std::optional<Sizes>& before) {
    const v1::Model& base = request_.base->model;
    const int64_t micro = before ? before->micro : static_cast<int64_t>(base.batch().micro());
    if (micro <= 0 || micro == sizes_.micro ||
        std::ranges::none_of(base.layers(), &v1::Layer::has_cost))
      return;
    const double factor = static_cast<double>(sizes_.micro) / static_cast<double>(micro);
    const auto scaled = [&](uint64_t bytes) {
      return static_cast<uint64_t>(std::min(9e18, std::ceil(static_cast<double>(bytes) * factor)));
    };
    for (v1::Layer& layer : *model_.mutable_layers()) {
      if (!layer.has_cost()) continue;
      v1::Cost& cost = *layer.mutable_cost();
      cost.set_forward_us(cost.forward_us() * factor);
      cost.set_backward_input_us(cost.backward_input_us() * factor);
      cost.set_backward_weight_us(cost.backward_weight_us() * factor);
      cost.set_activation_bytes(scaled(cost.activation_bytes()));
      cost.set_weight_grad_bytes(scaled(cost.weight_grad_bytes()));
      for (v1::Traffic& traffic : *cost.mutable_traffic()) {
        traffic.set_hidden_us(traffic.hidden_us() * factor);
        if (traffic.group() != v1::Collective::DATA) traffic.set_bytes(scaled(traffic.bytes()));
      }
    }
    ForgetPeaks();
    importer_.Assume(fmt::format("the base model's times and activations scale from {} to {}",
                                 Count(micro, "row"), sizes_.micro));
  }

  // They are for one rank's part of each layer, and another framework's for its shard of the state.
  void CheckEstimatesHold(const std::optional<Sizes>& before) const {
    const v1::Model& base = request_.base->model;
    if (!base.has_estimate() || base.has_capture() || !before) return;
    const bool has_state = base.layers(0).cost().has_state();
    if (before->tp == sizes_.tp && before->cp == sizes_.cp && before->ep == sizes_.ep &&
        (has_state || before->dp == sizes_.dp))
      return;
    Refuse({request_.base->source.file()}, "the base model's costs were estimated for other axes",
           "import the job again from its own files, with the new sizes");
  }

  // The bytes of a shard count its padding, which depends on their number.
  bool ShardsAnew(const std::optional<Sizes>& before) const {
    return before &&
           (before->ep != sizes_.ep || (sizes_.zero > 0 && before->shard != sizes_.shard));
  }

  // They were traced for other rows, types or shards, and would now prove nothing.
  void ForgetPeaks() {
    model_.clear_estimate();
    for (v1::Layer& layer : *model_.mutable_layers()) {
      if (!layer.cost().has_memory()) continue;
      v1::Cost& cost = *layer.mutable_cost();
      cost.clear_memory();
      cost.set_activation_bytes(std::max(cost.activation_bytes(), cost.weight_grad_bytes()));
    }
  }

  // The frameworks cast the whole module. Where the layers declare several dtypes, casting them
  // here could hide a real mismatch, so they are left alone.
  void Cast(v1::DType dtype) {
    std::vector<v1::Tensor*> tensors;
    for (v1::Layer& layer : *model_.mutable_layers()) {
      for (v1::Tensor& tensor : *layer.mutable_inputs()) tensors.push_back(&tensor);
      if (&layer == &model_.layers(model_.layers_size() - 1)) continue;  // The loss stays.
      for (v1::Tensor& tensor : *layer.mutable_outputs()) tensors.push_back(&tensor);
    }
    for (v1::Tie& tie : *model_.mutable_ties()) tensors.push_back(tie.mutable_parameter());
    std::erase_if(tensors, [](const v1::Tensor* tensor) {
      return tensor->dtype() < v1::F32 || tensor->dtype() > v1::F64;
    });
    std::set<v1::DType> declared;
    for (const v1::Tensor* tensor : tensors) declared.insert(tensor->dtype());
    if (declared.empty() || declared == std::set{dtype}) return;
    const std::string name(v1::DType_Name(dtype));
    if (declared.size() > 1) {
      Location where = facts_.dtype.where;
      if (where.file.empty()) where.file = "command line";
      return importer_.NotModelled(
          where,
          fmt::format(
              "the base model declares several floating-point dtypes, and none was changed to {}",
              name));
    }
    for (v1::Tensor* tensor : tensors) tensor->set_dtype(dtype);
    ForgetPeaks();
    importer_.Assume(fmt::format(
        "the floating-point tensors between the base model's layers become {}, at the same costs",
        name));
  }

  void WritePartition() {
    if (!request_.layers_per_stage.empty()) {
      model_.mutable_partition()->clear_stages_per_rank();
      model_.mutable_partition()->mutable_layers_per_stage()->Assign(
          request_.layers_per_stage.begin(), request_.layers_per_stage.end());
    } else if (!facts_.stages.empty()) {
      WriteMegatronPartition();
    } else if (!request_.deepspeed.empty() && sizes_.pp > 1 &&
               model_.partition().layers_per_stage().empty()) {
      importer_.Assume(
          "the layers are split by time; DeepSpeed's own split, which it logs at start, may need "
          "more memory (--layers-per-stage)");
    }
  }

  // A base model may have the decoder layers alone, with the ends as part of them.
  void WriteMegatronPartition() {
    int64_t declared = 0;
    int64_t decoders = 0;
    for (const v1::Layer& layer : model_.layers()) declared += std::max(1U, layer.repeat());
    for (const std::string& stage : facts_.stages) decoders += std::ranges::count(stage, 't');
    if (!facts_.architecture && declared != decoders && declared != decoders + 2) {
      Refuse(facts_.stages_where,
             fmt::format("--num-layers is {}, but the base model has {}", decoders,
                         Count(declared, "layer")),
             "declare that many, or two more for the embedding and the head", Code::kBadPartition);
    }
    v1::Partition& partition = *model_.mutable_partition();
    partition.Clear();
    partition.set_stages_per_rank(facts_.stages.size() / sizes_.pp);
    for (const std::string& stage : facts_.stages) {
      partition.add_layers_per_stage(facts_.architecture    ? std::max<size_t>(1, stage.size())
                                     : declared == decoders ? std::ranges::count(stage, 't')
                                                            : stage.size());
    }
    model_.mutable_schedule()->set_kind(
        partition.stages_per_rank() > 1 ? v1::Schedule::INTERLEAVED : v1::Schedule::ONE_F_ONE_B);
  }

  const Sizes& sizes_;
  const Device& device_;
  Importer& importer_;
  const ImportRequest& request_;
  const Facts& facts_;
  v1::Model& model_;
};

}  // namespace

void WriteLayers(const Sizes& sizes, const Device& device, Importer& importer) {
  LayerWriter(sizes, device, importer).Run();
}

}  // namespace ppc::importer
