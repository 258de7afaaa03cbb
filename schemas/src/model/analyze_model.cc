// Checks a model's declarations one by one, and builds the Job from them.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "model/analyze_collectives.h"
#include "model/analyze_memory.h"
#include "model/analyze_shards.h"
#include "model/analyze_traffic.h"
#include "model/resolve_sizes.h"
#include "model/scope.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/job.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using Tensors = google::protobuf::RepeatedPtrField<v1::Tensor>;

// Keeps every sum of times or bytes over a step far from overflow.
constexpr int64_t kLargestTotal = int64_t{1} << 60;

int64_t Clamped(uint64_t value) { return static_cast<int64_t>(std::min<uint64_t>(value, kMaxInt)); }

class Analyzer {
 public:
  Analyzer(const v1::Model& model, const SourceMap& source, Diagnostics& out)
      : model_(model), source_(source), out_(out) {}

  std::optional<Job> Run() {
    const bool world_known = ResolveCluster(model_.cluster(), source_, job_.sizes, out_);
    const bool rows_known = ResolveBatch(model_.batch(), world_known, source_, job_.sizes, out_);
    if (!CountsWithinLimits()) return std::nullopt;
    ReadSymbols();
    ReadAssumptions();
    ReadData();
    ReadLayers();
    ReadTies();
    ReadCollectives();
    ReadLimits();
    CheckCapture();
    job_.is_captured = model_.has_capture();
    job_.train = ReadFeed(model_.train_set(), "train_set", job_.sizes.micro);
    if (model_.has_eval_set()) {
      job_.eval = ReadFeed(model_.eval_set(), "eval_set", job_.sizes.eval_micro);
    }
    if (!rows_known || out_.Has(Code::kBadInput)) return std::nullopt;
    if (!world_known) ForgetWhatNeedsTheWorld();
    AnalyzeTraffic(model_, source_, job_, out_);
    AllowForRecomputation();
    const WideInt itemized = AnalyzeMemory(model_, source_, job_, out_);
    if (out_.Has(Code::kBadInput) || !TotalsWithinLimits(itemized)) return std::nullopt;
    AnalyzeShards(model_, source_, job_, out_);
    if (out_.Has(Code::kBadInput)) return std::nullopt;
    return std::move(job_);
  }

 private:
  void Refuse(const Location& where, std::string message, std::string help) {
    out_.Error(Code::kBadInput, std::move(message)).At(where).Help(std::move(help));
  }

  bool AtMost(int64_t count, int64_t limit, std::string_view things, const Location& where) {
    if (count <= limit) return true;
    Refuse(where,
           fmt::format("{} {} are past the limit of {}", Grouped(count), things, Grouped(limit)),
           "check the number; docs/model-format.md lists the limits");
    return false;
  }

  void RequireKnown(bool known, std::string_view field, const Location& where) {
    if (known) return;
    Refuse(where, fmt::format("`{}` has a number that is none of its values", field),
           "write the value by name; docs/model-format.md lists them");
  }

  bool CountsWithinLimits() {
    int64_t copies = 0;
    for (const v1::Layer& layer : model_.layers()) copies += std::max(1U, layer.repeat());
    const auto at_most = [&](int64_t count, int64_t limit, std::string_view field,
                             std::string_view things) {
      return AtMost(count, limit, things, source_.Find(field, std::string(field)));
    };
    return at_most(copies, limits::kLayers, "layers", "layers, counting repeats,") &&
           at_most(model_.symbols_size(), limits::kSymbols, "symbols", "symbols") &&
           at_most(model_.assume_size(), limits::kDeclarations, "assume", "assumptions") &&
           at_most(model_.ties_size(), limits::kDeclarations, "ties", "ties") &&
           at_most(model_.collectives_size(), limits::kDeclarations, "collectives", "collectives");
  }

  void ReadSymbols() {
    for (int i = 0; i < model_.symbols_size(); ++i) {
      const v1::Symbol& symbol = model_.symbols(i);
      const std::string name = Quoted(symbol.name());
      const Location where = source_.Find(fmt::format("symbols[{}]", i), "symbol " + name);
      SyntaxError ignored;
      const std::optional<Expr> parsed = ParseExpression(symbol.name(), ignored);
      if (!parsed || parsed->kind() != Expr::Kind::kName || parsed->name() != symbol.name()) {
        Refuse(where, name + " is not a usable name for a symbol",
               "use letters, digits and underscores, and do not start with a digit");
      } else if (IsBuiltInName(symbol.name()) || job_.FindSymbol(symbol.name()) != nullptr) {
        Refuse(where,
               fmt::format("{} is {}", name,
                           IsBuiltInName(symbol.name()) ? "built in" : "declared twice"),
               "rename or remove this symbol");
      } else if (symbol.min() > symbol.max()) {
        Refuse(where,
               fmt::format("{} has no values: its min is {} and its max is {}", name, symbol.min(),
                           symbol.max()),
               "give both min and max, with min no larger");
      }
      RequireKnown(v1::Symbol::Varies_IsValid(symbol.varies()), "varies", where);
      job_.symbols.push_back(
          {symbol.name(), {symbol.min(), symbol.max()}, static_cast<Varies>(symbol.varies())});
      if (symbol.has_typical()) ReadTypical(symbol, where);
    }
  }

  void ReadTypical(const v1::Symbol& symbol, const Location& where) {
    const std::string name = Quoted(symbol.name());
    if (symbol.typical() < symbol.min() || symbol.typical() > symbol.max()) {
      return Refuse(where,
                    fmt::format("the typical value of {} is {}, which is not from {} to {}", name,
                                symbol.typical(), symbol.min(), symbol.max()),
                    "give a value within the symbol's range");
    }
    if (symbol.varies() != v1::Symbol::BY_MICROBATCH) {
      return Refuse(where, name + " has a typical value, but does not vary by microbatch",
                    "add `varies: BY_MICROBATCH`, or remove `typical`");
    }
    job_.symbols.back().typical = symbol.typical();
    for (const auto& [field, limit] :
         {std::pair{"memory_bytes", model_.cluster().memory_bytes()},
          {"activation_limit_bytes", model_.schedule().activation_limit_bytes()}}) {
      if (limit == 0 || model_.has_estimate()) continue;  // An estimate claims no proof.
      Refuse(where,
             fmt::format("{} cannot be proved, since {} has only a typical size", field, name),
             fmt::format("give {0} its true largest size as `max`, and no `typical` (in Python, "
                         "with ppc.Dim in dynamic=); or leave out {1}",
                         name, field));
    }
  }

  void ReadAssumptions() {
    for (int i = 0; i < model_.assume_size(); ++i) {
      const std::string& text = model_.assume(i);
      const Location where = LocateAssumption(source_, i);
      const auto condition = AnalyzeExpression(text, Scope::kAssumptions, job_, where, out_);
      if (!condition) continue;
      const auto fits = [&](Scope scope) {
        return std::ranges::all_of(condition->Names(),
                                   [&](const auto& name) { return Allows(scope, name, job_); });
      };
      job_.assumptions.push_back(
          {text, *condition, fits(Scope::kLayers), fits(Scope::kCollectives)});
      if (fits(Scope::kLayers) || fits(Scope::kCollectives)) continue;
      Refuse(where, Quoted(text) + " mixes values of a microbatch with values of a rank or step",
             "an assumption may use what layers may, or what collectives may; split it in two");
    }
  }

  template <typename Locator>
  Tuple ReadTuple(const Tensors& tensors, Locator locate) {
    Tuple tuple;
    if (tensors.empty() ||
        !AtMost(tensors.size(), limits::kTupleMembers, "tensors in one list", locate(0))) {
      return tuple;
    }
    for (int i = 0; i < tensors.size(); ++i) {
      const auto type = AnalyzeTensor(tensors[i], Scope::kLayers, job_, locate(i), out_);
      tuple.push_back(type.value_or(TensorType{.name = tensors[i].name()}));
    }
    return tuple;
  }

  void ReadData() {
    const auto locate = [&](int i) { return LocateData(source_, i, model_.data(i).name()); };
    job_.data = ReadTuple(model_.data(), locate);
    for (int i = 0; i < std::ssize(job_.data); ++i) {
      const std::string& name = job_.data[i].name;
      if (!name.empty() && std::ranges::count(data_names_, name) == 0) {
        data_names_.push_back(name);
        continue;
      }
      data_names_.emplace_back();
      Refuse(locate(i),
             name.empty() ? "a data field has no name" : Quoted(name) + " is declared twice",
             "give each data field its own name, for layers to read it by");
    }
  }

  void ReadLayers() {
    if (model_.layers().empty()) {
      return Refuse(source_.Find("layers", ""), "the model has no layers",
                    "declare them in order; docs/model-format.md has an example");
    }
    int first_copy = 0;
    for (int i = 0; i < model_.layers_size(); ++i) {
      const v1::Layer& layer = model_.layers(i);
      LayerSpec spec{.name = layer.name().empty() ? fmt::format("#{}", i) : layer.name(),
                     .first_copy = first_copy,
                     .repeat = static_cast<int>(std::max(1U, layer.repeat())),
                     .recompute = layer.recompute()};
      spec.inputs = ReadTuple(layer.inputs(), [&](int m) {
        return LocateMember(source_, i, spec.name, Side::kInput, m);
      });
      spec.outputs = ReadTuple(layer.outputs(), [&](int m) {
        return LocateMember(source_, i, spec.name, Side::kOutput, m);
      });
      const Location where = LocateLayer(source_, i, spec.name);
      for (const std::string& name : layer.reads()) {
        spec.reads.push_back(Resolve(name, data_names_, "data field", where));
      }
      spec.work = ReadCost(layer, where);
      if (AtMost(layer.limits_size(), limits::kLayerDeclarations, "limits in one layer", where) &&
          AtMost(layer.collectives_size(), limits::kLayerDeclarations, "collectives in one layer",
                 where)) {
        ReadLimitsAndCollectives(i, spec);
      }
      first_copy += spec.repeat;
      layer_names_.push_back(spec.name);
      job_.layers.push_back(std::move(spec));
    }
    CheckEnds();
  }

  void ReadLimitsAndCollectives(int index, LayerSpec& spec) {
    const v1::Layer& layer = model_.layers(index);
    for (int i = 0; i < layer.limits_size(); ++i) {
      const Location where = LocateInLayer(source_, index, spec.name, "limits", i);
      const auto condition =
          AnalyzeExpression(layer.limits(i).condition(), Scope::kLayers, job_, where, out_);
      spec.limits.push_back({condition.value_or(1), layer.limits(i).reason()});
    }
    for (int i = 0; i < layer.collectives_size(); ++i) {
      const Location where = LocateInLayer(source_, index, spec.name, "collectives", i);
      spec.collectives.push_back(
          AnalyzeCollective(layer.collectives(i), i, Scope::kLayerCollectives, job_, where, out_));
    }
  }

  int Resolve(const std::string& name, const std::vector<std::string>& names, std::string_view noun,
              const Location& where) {
    const auto uses = std::ranges::count(names, name);
    if (uses == 1) return static_cast<int>(std::ranges::find(names, name) - names.begin());
    if (out_.Flooded(Code::kBadInput)) return 0;
    if (uses > 1) {
      Refuse(where, fmt::format("more than one {} is named {}", noun, Quoted(name)),
             "rename one of them");
      return 0;
    }
    const std::string closest = Closest(name, names);
    Refuse(where, fmt::format("there is no {} {}", noun, Quoted(name)),
           closest.empty() ? "declare it, or correct the name"
                           : fmt::format("did you mean {}?", Quoted(closest)));
    return 0;
  }

  void CheckEnds() {
    const LayerSpec& first = job_.layers.front();
    if (!first.inputs.empty()) {
      Refuse(LocateMember(source_, 0, first.name, Side::kInput, 0),
             "the first layer has inputs, but no layer comes before it",
             "declare them as `data`, and name them in the layer's `reads`");
    }
    const LayerSpec& last = job_.layers.back();
    if (last.outputs.size() != 1 || !last.outputs[0].shape.empty() ||
        !IsFloating(last.outputs[0].dtype)) {
      Refuse(LocateLayer(source_, model_.layers_size() - 1, last.name),
             "the last layer's only output must be the loss, a floating-point scalar",
             "write outputs { name: \"loss\" dtype: F32 requires_grad: true }");
    }
  }

  Work ReadCost(const v1::Layer& layer, const Location& where) {
    constexpr int64_t kDefaultTime = 1'000'000;
    if (!layer.has_cost()) return {kDefaultTime, kDefaultTime, kDefaultTime};
    const v1::Cost& cost = layer.cost();
    const auto nanoseconds = [&](double microseconds, std::string_view field) -> int64_t {
      return CheckTime(microseconds, field, where, out_) ? Nanoseconds(microseconds) : 0;
    };
    if (!cost.has_memory() && cost.weight_grad_bytes() > cost.activation_bytes()) {
      Refuse(where, "weight_grad_bytes is larger than activation_bytes, of which it is a part",
             "count those bytes in activation_bytes too");
    }
    return {nanoseconds(cost.forward_us(), "forward_us"),
            nanoseconds(cost.backward_input_us(), "backward_input_us"),
            nanoseconds(cost.backward_weight_us(), "backward_weight_us"),
            Clamped(cost.activation_bytes()),
            Clamped(cost.weight_grad_bytes()),
            Clamped(cost.parameter_bytes())};
  }

  void ReadTies() {
    for (int i = 0; i < model_.ties_size(); ++i) {
      const v1::Tie& tie = model_.ties(i);
      const Location where = LocateTie(source_, i);
      if (!AtMost(tie.layers_size(), limits::kDeclarations, "layers in one tie", where)) continue;
      TieSpec spec;
      for (const std::string& name : tie.layers()) {
        spec.layers.push_back(Resolve(name, layer_names_, "layer", where));
      }
      if (tie.layers().empty()) {
        Refuse(where, "the tie names no layers", "list the layers that share the parameter");
      }
      spec.parameter =
          AnalyzeTensor(tie.parameter(), Scope::kSizes, job_, where, out_).value_or(TensorType{});
      job_.ties.push_back(std::move(spec));
    }
  }

  void ReadCollectives() {
    for (int i = 0; i < model_.collectives_size(); ++i) {
      const v1::Collective& given = model_.collectives(i);
      const Location where = LocateCollective(source_, i, NameOf(given, i));
      job_.collectives.push_back(
          AnalyzeCollective(given, i, Scope::kCollectives, job_, where, out_));
      if (given.phase() == v1::Collective::EVAL && !model_.has_eval_set()) {
        Refuse(where, "the collective runs in evaluation, but the model has no eval_set",
               "add eval_set { samples: ... }, or remove the collective");
      }
    }
  }

  void ReadLimits() {
    job_.memory_bytes = Clamped(model_.cluster().memory_bytes());
    job_.activation_limit_bytes = Clamped(model_.schedule().activation_limit_bytes());
    RequireKnown(v1::Schedule::Kind_IsValid(model_.schedule().kind()), "kind",
                 source_.Find("schedule", "schedule"));
    RequireKnown(v1::Partition::Placement_IsValid(model_.partition().placement()), "placement",
                 source_.Find("partition", "partition"));
  }

  void CheckCapture() {
    const v1::DType autocast = model_.capture().autocast();
    if (autocast == v1::DTYPE_UNSET || autocast == v1::F16 || autocast == v1::BF16) return;
    Refuse(source_.Find("capture", "capture"), "`autocast` is not a 16-bit floating-point type",
           "write F16 or BF16, or leave it unset");
  }

  Feed ReadFeed(const v1::Dataset& dataset, const std::string& field, int64_t micro) {
    const Location where = source_.Find(field, field);
    RequireKnown(v1::Dataset::LastBatch_IsValid(dataset.last_batch()), "last_batch", where);
    RequireKnown(v1::Dataset::Sharding_IsValid(dataset.sharding()), "sharding", where);
    AtMost(Clamped(dataset.samples()), kLargestTotal, "samples", where);
    return {Clamped(dataset.samples()),
            static_cast<Feed::LastBatch>(dataset.last_batch()),
            dataset.sharding() == v1::Dataset::EXACT,
            job_.sizes.dp,
            micro,
            job_.sizes.accumulation};
  }

  // Remainders and rank positions on a guessed world would give false alarms.
  void ForgetWhatNeedsTheWorld() {
    job_.collectives.clear();
    for (LayerSpec& layer : job_.layers) layer.collectives.clear();
    std::erase_if(job_.assumptions, [](const Assumption& each) { return !each.for_layers; });
    job_.train.last_batch = Feed::LastBatch::kDrop;
    if (job_.eval) job_.eval->last_batch = Feed::LastBatch::kDrop;
  }

  void AllowForRecomputation() {
    for (LayerSpec& layer : job_.layers) {
      if (!layer.recompute) continue;
      Work& work = layer.work;
      const int64_t kept =
          std::min(work.activation_bytes, job_.PayloadBytes(layer.inputs, Phase::kTrain));
      work.transient_bytes = work.activation_bytes - kept;
      work.activation_bytes = kept;
      work.backward_input += work.forward;
      Overhead& overhead = layer.overhead;
      overhead.recomputation = work.forward - overhead.WaitIn(Pass::kForward);
      auto& [forward, backward_input, backward_weight] = overhead.waits;
      std::ranges::transform(forward, backward_input, backward_input.begin(), std::plus());
    }
  }

  bool TotalsWithinLimits(WideInt held) {
    WideInt time = 0;
    WideInt parameters = 0;
    for (const LayerSpec& layer : job_.layers) {
      const Work& work = layer.work;
      const Overhead& overhead = layer.overhead;
      time += WideInt{work.forward + work.backward_input + work.backward_weight +
                      3 * overhead.gather + overhead.scatter + overhead.reduction +
                      overhead.closing + overhead.optimizer + overhead.update} *
              layer.repeat;
      held += (WideInt{work.activation_bytes} + work.transient_bytes) * layer.repeat;
      parameters += WideInt{work.parameter_bytes} * layer.repeat;
    }
    if (std::max(time, held) * job_.sizes.accumulation + parameters <= kLargestTotal) return true;
    Refuse(source_.Find("layers", "layers"),
           "the costs of one step add up to more than 2^60 nanoseconds or bytes",
           "times are in microseconds and sizes in bytes, for one microbatch; check the units");
    return false;
  }

  const v1::Model& model_;
  const SourceMap& source_;
  Diagnostics& out_;
  Job job_;
  std::vector<std::string> data_names_;
  std::vector<std::string> layer_names_;
};

}  // namespace

std::optional<Job> AnalyzeModel(const v1::Model& model, const SourceMap& source, Diagnostics& out) {
  return Analyzer(model, source, out).Run();
}

}  // namespace ppc
