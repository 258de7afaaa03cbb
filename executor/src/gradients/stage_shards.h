// Carries out a stage's gathers and scatters, a layer at a time; see PlannedCollective.GATHER.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "gradients/shard_set.h"
#include "layers/stage.h"

namespace ppc::runtime {

class StageShards : public LayerTurns {
 public:
  explicit StageShards(size_t layers) : layers_(layers) {}

  void Add(size_t layer, ShardSet& set);

  // These two go along with the next pass, whose direction the gather must know.
  void StartGather(bool keeps, bool backward);
  void StartScatter() { scatters_ = true; }
  void FinishScatter();
  void Release();

  void BeginPass(bool backward) { backward_ = backward; }
  void Enter(size_t layer) override;
  void Leave(size_t layer) override;
  // In place of a pass that this replica has no microbatch for.
  void TakeAllTurns();
  void EndPass();

 private:
  enum class Gather { kNone, kBrief, kKeeping };

  size_t InTurn(size_t turn) const { return backward_ ? layers_.size() - 1 - turn : turn; }
  std::span<ShardSet* const> After(size_t layer) const;

  std::vector<std::vector<ShardSet*>> layers_;  // Several may have one set.
  bool backward_ = false;
  Gather gather_ = Gather::kNone;
  bool scatters_ = false;
  std::optional<size_t> scattering_;  // a layer
};

}  // namespace ppc::runtime
