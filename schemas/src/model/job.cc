#include "ppc/schemas/job.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/v1/model.pb.h"

namespace ppc {
namespace {

// Visits each layer that has any of these copies, with how many it has.
template <typename Visit>
void ForEachRun(const Job& job, int first_copy, int count, Visit visit) {
  for (int copy = first_copy; copy < first_copy + count;) {
    const LayerSpec& layer = job.LayerOf(copy);
    const int copies = std::min(first_copy + count, layer.first_copy + layer.repeat) - copy;
    visit(layer, copies);
    copy += copies;
  }
}

}  // namespace

Axes AxesOf(Group group) {
  constexpr Axes kAxes[] = {kAllAxes,      kDataAxis,    kTensorAxis,
                            kPipelineAxis, kContextAxis, kExpertAxis};
  return kAxes[static_cast<int>(group)];
}

std::string GroupName(Group group) {
  return std::string(v1::Collective::Group_Name(static_cast<int>(group)));
}

int64_t Nanoseconds(double microseconds) {
  return std::llround(std::min(microseconds, limits::kMicroseconds) * 1000);
}

void Overhead::Add(const Overhead& other, int64_t copies) {
  for (size_t pass = 0; pass < waits.size(); ++pass) {
    for (size_t group = 0; group < waits[pass].size(); ++group)
      waits[pass][group] += other.waits[pass][group] * copies;
  }
  for (const auto field : {&Overhead::recomputation, &Overhead::gather, &Overhead::scatter,
                           &Overhead::reduction, &Overhead::reduction_cover, &Overhead::closing,
                           &Overhead::optimizer, &Overhead::update, &Overhead::update_cover}) {
    this->*field += other.*field * copies;
  }
}

int64_t Overhead::WaitIn(Pass pass) const {
  const auto& by_group = waits[static_cast<int>(pass)];
  return std::reduce(by_group.begin(), by_group.end());
}

std::string CollectiveSpec::KindTitle() const {
  constexpr std::string_view kKinds[] = {"all-reduce",     "all-gather", "broadcast",
                                         "reduce-scatter", "barrier",    "all-to-all"};
  return fmt::format("the {}", kKinds[static_cast<int>(kind)]);
}

std::string CollectiveSpec::Title() const { return KindTitle() + " " + Quoted(name); }

std::vector<Expr> CollectiveSpec::Expressions() const {
  std::vector<Expr> all = tensor ? tensor->shape : std::vector<Expr>{};
  all.push_back(when);
  if (root) all.push_back(*root);
  return all;
}

std::vector<Phase> Job::phases() const {
  if (eval) return {Phase::kTrain, Phase::kEval};
  return {Phase::kTrain};
}

const SymbolSpec* Job::FindSymbol(const std::string& name) const {
  const auto found = std::ranges::find(symbols, name, &SymbolSpec::name);
  return found == symbols.end() ? nullptr : &*found;
}

bool Job::HasOpenSymbols() const {
  return std::ranges::any_of(symbols,
                             [](const SymbolSpec& each) { return each.typical.has_value(); });
}

int Job::LayerIndexOf(int copy) const {
  const auto after = std::ranges::upper_bound(layers, copy, {}, &LayerSpec::first_copy);
  return static_cast<int>(after - layers.begin()) - 1;
}

Work Job::WorkOf(int first_copy, int count) const {
  Work total;
  ForEachRun(*this, first_copy, count, [&](const LayerSpec& layer, int copies) {
    for (const auto field :
         {&Work::forward, &Work::backward_input, &Work::backward_weight, &Work::activation_bytes,
          &Work::weight_grad_bytes, &Work::parameter_bytes}) {
      total.*field += layer.work.*field * copies;
    }
    total.transient_bytes = std::max(total.transient_bytes, layer.work.transient_bytes);
  });
  return total;
}

Overhead Job::OverheadOf(int first_copy, int count) const {
  Overhead total;
  ForEachRun(*this, first_copy, count,
             [&](const LayerSpec& layer, int copies) { total.Add(layer.overhead, copies); });
  return total;
}

bool Job::Holds(const TieSpec& tie, int first_copy, int count) const {
  return std::ranges::any_of(tie.layers, [&](int index) {
    const LayerSpec& layer = layers[index];
    return layer.first_copy < first_copy + count && first_copy < layer.first_copy + layer.repeat;
  });
}

Box Job::CostedRanges(Interval rows) const {
  Box box = {{"b", rows}};
  for (const SymbolSpec& symbol : symbols) box[symbol.name] = symbol.CostedRange();
  return box;
}

int64_t Job::Largest(const Expr& expr, Phase phase) const {
  std::vector<Expr> conditions;
  for (const Assumption& assumption : assumptions) {
    if (assumption.for_layers) conditions.push_back(assumption.condition);
  }
  int64_t largest = 0;
  for (const Interval rows : feed(phase).Rows()) {
    largest = std::max(largest, Maximize(expr, CostedRanges(rows), conditions));
  }
  return largest;
}

int64_t Job::PayloadBytes(const Tuple& tuple, Phase phase) const {
  std::vector<Expr> sizes;
  for (const TensorType& member : tuple) sizes.push_back(member.Bytes());
  return Largest(SumOf(sizes), phase);
}

int64_t Job::TransferTime(int64_t payload_bytes, int from, int to) const {
  const auto bytes = static_cast<double>(payload_bytes);
  return Nanoseconds(
      network.MessageTime(bytes / static_cast<double>(message_parts), from, to, sizes) +
      network.CollectiveTime(CollectiveKind::kAllGather, bytes, {message_parts}, sizes));
}

std::set<Group> Job::LayerGroups() const {
  std::set<Group> groups = {Group::kTensor};
  for (const LayerSpec& layer : layers) {
    for (const CollectiveSpec& collective : layer.collectives) groups.insert(collective.group);
  }
  return groups;
}

bool Job::MayRunInLayer(const CollectiveSpec& call) const {
  return !call.when.SameAs(0) && (sizes.pp == 1 || (AxesOf(call.group) & kPipelineAxis) == 0);
}

bool Job::LayersSpanReplicas(Phase phase) const {
  return std::ranges::any_of(layers, [&](const LayerSpec& layer) {
    return std::ranges::any_of(layer.collectives, [&](const CollectiveSpec& each) {
      return each.RunsIn(phase) && SpansReplicasInLayer(each);
    });
  });
}

// It adds zeros to a sum, and the rows that it deals out come back to it alone.
bool Job::AllowsFillers(Phase phase) const {
  const auto is_neutral = [&](const CollectiveSpec& each) {
    return !each.RunsIn(phase) || !SpansReplicasInLayer(each) ||
           each.kind == CollectiveKind::kAllReduce || each.kind == CollectiveKind::kAllToAll ||
           each.kind == CollectiveKind::kBarrier;
  };
  return std::ranges::all_of(layers, [&](const LayerSpec& layer) {
    return std::ranges::all_of(layer.collectives, is_neutral);
  });
}

bool Job::ChecksCallsIn(Group group) const {
  return is_captured || std::ranges::any_of(layers, [&](const LayerSpec& layer) {
           return std::ranges::count(layer.collectives, group, &CollectiveSpec::group) > 0;
         });
}

bool Job::NeedsEpilogue(Phase phase) const {
  for (const CollectiveSpec& collective : collectives) {
    if (collective.phase != phase) continue;
    for (const std::string& name : AllOf(collective.Expressions()).Names()) {
      if (FindSymbol(name) != nullptr) return true;
    }
  }
  return false;
}

bool Job::EpilogueSpansWorld(Phase phase, int64_t step) const {
  if (phase == Phase::kTrain) return true;
  bool reaches_out = false;
  for (const CollectiveSpec& collective : collectives) {
    if (collective.phase != phase) continue;
    reaches_out |= (AxesOf(collective.group) & kDataAxis) != 0;
    AllOf(collective.Expressions()).ForEach([&](const Expr& part) {
      reaches_out |= part.kind() == Expr::Kind::kOnRank;
    });
  }
  return reaches_out && eval->AllReplicasTake(step);
}

}  // namespace ppc
