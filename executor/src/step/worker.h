// Everything that one rank keeps from step to step.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "faults/watchdog.h"
#include "gradients/gradients.h"
#include "groups/groups.h"
#include "groups/timeline.h"
#include "layers/stage.h"
#include "ppc/executor/executor.h"

namespace ppc::runtime {

// The receive buffers, in one allocation. Training and evaluation share it.
class Slots {
 public:
  Slots(const Plan& plan, int pp_rank, at::Device device);

  // Holds only this phase's slots, since that is what the memory proof counts.
  void Use(Phase phase);
  // Enlarges the phase's slots to at least these bytes each, and keeps them so. What they hold is
  // lost, so no receive may be under way.
  void Enlarge(Phase phase, std::span<const int64_t> bytes);

  const at::Tensor& arena() const { return arena_; }
  // Tensors of these types in the slot's memory. To autograd they are unrelated.
  Tensors View(Phase phase, int slot, const Tuple& types, const Symbols& symbols) const;

 private:
  std::vector<int64_t> offsets_[2];  // by phase; the last is the total
  at::Tensor arena_;
};

struct Worker {
  // Runs the start-up handshake.
  Worker(VerifiedPlan verified, const Rendezvous& rendezvous, const LayerFactory& make_layer,
         ExecutorOptions settings);

  const Job& job() const { return plan.job(); }
  const RankProgram& program(Phase phase) const;
  void Warn(const std::string& text) const;

  // Waits until the device is idle, so that its memory can be read.
  void Synchronize();
  // These two block the host, and return the result on the CPU.
  at::Tensor AllReduceNow(RankGroup& group, const at::Tensor& values, Reduction reduction);
  at::Tensor AllGatherNow(RankGroup& group, const at::Tensor& values);

  // Whether this rank's loss and metrics count. The ranks of a tensor or context group all have the
  // same, so the first speaks for them.
  bool ReportsLoss() const;
  // Whether the host can read a tensor without waiting for a device.
  bool HostReads() const { return options.device.is_cpu() && !options.treat_as_gpu; }

  const VerifiedPlan plan;
  const ExecutorOptions options;
  const std::string prefix;  // of this executor's keys in the store
  Rendezvous rendezvous;
  const Position position;
  Timeline timeline;
  std::unique_ptr<Transport> transport;  // outlives the watchdog, which may abort it
  Watchdog watchdog;
  std::optional<Groups> groups;
  std::optional<LayerCalls> layer_calls;
  std::map<int, Stage> stages;
  std::optional<Gradients> gradients;
  std::optional<Slots> slots;
  std::set<int> stages_warned_of;

 private:
  void Start(const LayerFactory& make_layer);
  void CheckJob() const;
  void CompareOptions();
};

}  // namespace ppc::runtime
