#include "model/analyze_shards.h"

#include <fmt/format.h>

#include <set>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/v1/model.pb.h"

namespace ppc {
namespace {

WideInt Total(const v1::State& state) {
  return WideInt{state.weight_bytes()} + state.gradient_bytes() + state.optimizer_bytes();
}

// Returns the bytes that a rank no longer holds throughout.
int64_t ShareOut(const v1::State& state, const Sizes& sizes, bool expert, WholeBytes& whole) {
  const int64_t shards = sizes.ShardedOver(expert).count;
  if (shards == 1) return 0;
  const int64_t weights = Saturate(state.weight_bytes());
  const int64_t gradients = Saturate(state.gradient_bytes());
  whole.weights += weights;
  whole.gradients += gradients;
  whole.gradient_shards += CeilDivide(gradients, shards);
  const auto spared = [&](int64_t bytes) { return bytes - CeilDivide(bytes, shards); };
  return spared(Saturate(state.optimizer_bytes())) + spared(gradients) +
         (sizes.zero == 3 ? spared(weights) : 0);
}

bool CheckParts(WideInt parts, bool has_state, int64_t bytes, const Job& job, const Location& where,
                Diagnostics& out) {
  if (parts > bytes) {
    out.Error(Code::kBadInput,
              fmt::format("the state takes {} bytes, which is more than the parameter_bytes of "
                          "which it is a part",
                          Saturate(parts)))
        .At(where)
        .Help("count those bytes in parameter_bytes too");
    return false;
  }
  if (job.sizes.zero == 0 || bytes == 0 || has_state) return true;
  out.Error(Code::kBadInput,
            "cluster.zero is set, but nothing says which of these parameter_bytes it shards")
      .At(where)
      .Help("add state { weight_bytes: ... gradient_bytes: ... optimizer_bytes: ... } beside them");
  return false;
}

// A rank counts a tie once by taking its bytes out of its layers', so it must shrink as they do.
void CheckTiesAreParts(const v1::Model& model, const SourceMap& source, const Job& job,
                       Diagnostics& out) {
  std::vector<WideInt> tied(job.layers.size());
  for (const TieSpec& tie : job.ties) {
    for (const int layer : std::set(tie.layers.begin(), tie.layers.end())) {
      tied[layer] += tie.parameter_bytes;
    }
  }
  for (int i = 0; i < model.layers_size(); ++i) {
    if (tied[i] <= job.layers[i].work.parameter_bytes) continue;
    out.Error(Code::kBadInput, "once sharded, the layer's ties take more than the layer")
        .At(LocateLayer(source, i, job.layers[i].name))
        .Help("give each tie the part of the layer's `state` that is for it");
  }
}

}  // namespace

void AnalyzeShards(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out) {
  for (int i = 0; i < model.layers_size(); ++i) {
    const v1::Cost& cost = model.layers(i).cost();
    LayerSpec& layer = job.layers[i];
    job.has_experts |= cost.has_expert_state() && job.sizes.ep > 1;
    int64_t& bytes = layer.work.parameter_bytes;
    if (!CheckParts(Total(cost.state()) + Total(cost.expert_state()),
                    cost.has_state() || cost.has_expert_state(), bytes, job,
                    LocateLayer(source, i, layer.name), out)) {
      return;
    }
    bytes -= ShareOut(cost.state(), job.sizes, /*expert=*/false, layer.whole);
    bytes -= ShareOut(cost.expert_state(), job.sizes, /*expert=*/true, layer.whole);
  }
  for (int i = 0; i < model.ties_size(); ++i) {
    const v1::Tie& tie = model.ties(i);
    int64_t& bytes = job.ties[i].parameter_bytes;
    if (!CheckParts(Total(tie.state()), tie.has_state(), bytes, job, LocateTie(source, i), out)) {
      return;
    }
    WholeBytes in_its_layers;
    bytes -= ShareOut(tie.state(), job.sizes, /*expert=*/false, in_its_layers);
  }
  if (job.sizes.zero > 0) CheckTiesAreParts(model, source, job, out);
}

}  // namespace ppc
