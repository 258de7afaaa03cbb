#include "gradients/stage_shards.h"

#include <algorithm>

namespace ppc::runtime {

void StageShards::Add(size_t layer, ShardSet& set) {
  if (std::ranges::count(layers_[layer], &set) == 0) layers_[layer].push_back(&set);
}

std::span<ShardSet* const> StageShards::After(size_t layer) const {
  const size_t turn = InTurn(layer) + 1;
  if (turn == layers_.size()) return {};
  return layers_[InTurn(turn)];
}

void StageShards::StartGather(bool keeps, bool backward) {
  gather_ = keeps ? Gather::kKeeping : Gather::kBrief;
  backward_ = backward;
  for (ShardSet* set : layers_[InTurn(0)]) set->StartGather();
}

void StageShards::Enter(size_t layer) {
  if (gather_ == Gather::kNone) return;
  for (ShardSet* set : layers_[layer]) {
    set->StartGather();
    set->FinishGather();
    if (gather_ == Gather::kKeeping) set->Keep();
  }
  for (ShardSet* set : After(layer)) set->StartGather();
}

void StageShards::Leave(size_t layer) {
  for (ShardSet* set : layers_[layer]) {
    if (std::ranges::count(After(layer), set) == 0) set->Release();
  }
  if (!scatters_) return;
  FinishScatter();
  for (ShardSet* set : layers_[layer]) set->StartScatter();
  scattering_ = layer;
}

void StageShards::FinishScatter() {
  if (!scattering_) return;
  for (ShardSet* set : layers_[*scattering_]) set->FinishScatter();
  scattering_.reset();
}

void StageShards::TakeAllTurns() {
  for (size_t turn = 0; turn < layers_.size(); ++turn) {
    Enter(InTurn(turn));
    Leave(InTurn(turn));
  }
}

void StageShards::EndPass() {
  gather_ = Gather::kNone;
  scatters_ = false;
}

void StageShards::Release() {
  for (const std::vector<ShardSet*>& sets : layers_) {
    for (ShardSet* set : sets) {
      set->LetGo();
      set->Release();
    }
  }
}

}  // namespace ppc::runtime
