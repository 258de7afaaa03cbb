#include "step/worker.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "gradients/buffers.h"
#include "groups/handshake.h"
#include "layers/tensor_check.h"
#include "ppc/schemas/arithmetic.h"
#include "step/totals.h"

namespace ppc::runtime {
namespace {

int64_t Aligned(int64_t bytes) { return CeilDivide(bytes, kSlotAlignment) * kSlotAlignment; }

// A write to a dead peer, by a transport or the store, must be an error and not the end of the
// process. A handler of the trainer's own stays.
void IgnoreBrokenPipes() {
  struct sigaction present{};
  sigaction(SIGPIPE, nullptr, &present);
  if (present.sa_handler == SIG_DFL) std::signal(SIGPIPE, SIG_IGN);
}

ExecutorOptions Checked(ExecutorOptions options) {
  if (options.timeout.count() <= 0 || options.startup_timeout.count() <= 0 ||
      options.bucket_bytes <= 0 || options.first_step < 1 || !options.transport) {
    throw Error(Code::kBadInput, "an option of the executor is out of range",
                "the timeouts, bucket_bytes and first_step must be positive, and a transport set");
  }
  if (options.count_size < 0 || options.metric_size < 0) {
    throw Error(Code::kBadInput, "count_size or metric_size is negative", "give 0 for none");
  }
  if (options.device.is_cpu()) options.device = at::kCPU;
  if (!options.device.is_cpu() && !options.device.has_index()) {
    options.device = at::empty({0}, options.device).device();
  }
  return options;
}

Rendezvous Checked(Rendezvous rendezvous) {
  if (!rendezvous.store || rendezvous.rank < 0 || rendezvous.rank >= rendezvous.world) {
    throw Error(Code::kBadInput,
                fmt::format("the rendezvous has {} store, and rank {} in a world of {}",
                            rendezvous.store ? "a" : "no", rendezvous.rank, rendezvous.world),
                "take it from ppc::Connect, or fill in all of its fields");
  }
  return rendezvous;
}

// With a connection of its own, which the trainer's use of the store cannot hold up.
Rendezvous ForWatchdog(Rendezvous rendezvous, const std::string& prefix, bool supervised) {
  if (supervised) return {c10::make_intrusive<c10d::HashStore>(), rendezvous.rank, 1};
  rendezvous.store =
      c10::make_intrusive<c10d::PrefixStore>(prefix + "/faults", rendezvous.store->clone());
  return rendezvous;
}

}  // namespace

Slots::Slots(const Plan& plan, int pp_rank, at::Device device) {
  for (const Phase phase : {Phase::kTrain, Phase::kEval}) {
    const std::vector<RankProgram>& program =
        plan.program(phase == Phase::kTrain ? Role::kTrain : Role::kEval);
    std::vector<int64_t>& offsets = offsets_[static_cast<int>(phase)];
    offsets.push_back(0);
    if (program.empty()) continue;
    for (const uint64_t bytes : program[pp_rank].slot_bytes) {
      offsets.push_back(SaturatingAdd(offsets.back(), Aligned(static_cast<int64_t>(bytes))));
    }
  }
  arena_ = at::empty({offsets_[0].back()}, at::dtype(at::kByte).device(device));
}

void Slots::Use(Phase phase) {
  const int64_t bytes = offsets_[static_cast<int>(phase)].back();
  if (arena_.numel() == bytes) return;
  const at::TensorOptions options = arena_.options();
  arena_.reset();
  arena_ = at::empty({bytes}, options);
}

void Slots::Enlarge(Phase phase, std::span<const int64_t> bytes) {
  std::vector<int64_t>& offsets = offsets_[static_cast<int>(phase)];
  std::vector<int64_t> larger = {0};
  for (size_t slot = 0; slot < bytes.size(); ++slot) {
    const int64_t room = std::max(offsets[slot + 1] - offsets[slot], Aligned(bytes[slot]));
    larger.push_back(SaturatingAdd(larger.back(), room));
  }
  offsets = std::move(larger);
  Use(phase);
}

Tensors Slots::View(Phase phase, int slot, const Tuple& types, const Symbols& symbols) const {
  const std::vector<int64_t>& offsets = offsets_[static_cast<int>(phase)];
  int64_t offset = offsets[slot];
  Tensors tensors;
  tensors.reserve(types.size());
  for (const TensorType& type : types) {
    const std::vector<int64_t> shape = ShapeOf(type, symbols);
    tensors.push_back(at::for_blob(static_cast<char*>(arena_.data_ptr()) + offset, shape)
                          .deleter([keep_alive = arena_](void*) {})
                          .options(arena_.options().dtype(ScalarTypeOf(type.dtype)))
                          .target_device(arena_.device())
                          .make_tensor());
    offset += Aligned(static_cast<int64_t>(tensors.back().nbytes()));
  }
  if (offset > offsets[slot + 1]) {
    throw Error(Code::kInternalError, fmt::format("a message does not fit slot {}", slot));
  }
  return tensors;
}

Worker::Worker(VerifiedPlan verified, const Rendezvous& where, const LayerFactory& make_layer,
               ExecutorOptions settings)
    : plan(std::move(verified)),
      options(Checked(std::move(settings))),
      prefix(ClaimPrefix(Checked(where), options.startup_timeout, options.interrupted)),
      rendezvous(where),
      position(job().sizes.PositionOf(where.rank)),
      timeline(plan.plan(), options.trace, options.device),
      watchdog(ForWatchdog(where, prefix, options.supervised),
               {options.timeout, options.startup_timeout, options.interrupted, position.dp_rank}) {
  try {
    Start(make_layer);
  } catch (...) {
    watchdog.Report(std::current_exception());
    throw;
  }
}

void Worker::Start(const LayerFactory& make_layer) {
  const c10::DeviceGuard on_device(options.device);
  const int rank = rendezvous.rank;
  const c10::intrusive_ptr<c10d::Store> store = rendezvous.store;
  rendezvous.store = WatchedStore(prefix, store, watchdog);
  IgnoreBrokenPipes();
  Handshake handshake(rendezvous, watchdog);
  handshake.Admit(*store, prefix);
  try {
    handshake.ComparePlans(plan.Digest());
  } catch (const RunError& error) {
    // A faster rank may have refused the job already. All ranks give that refusal its own code.
    if (error.cause() == RunError::Cause::kRankFailed) CheckJob();
    throw;
  }
  CheckJob();
  if (!handshake.ConnectToNextRank()) {
    Warn("the next rank cannot be reached directly, so its death may show only at the timeout");
  }

  for (int index = 0; index < static_cast<int>(plan.plan().stages.size()); ++index) {
    const v1::Stage& stage = plan.plan().stages[index];
    if (stage.rank() != position.pp_rank) continue;
    stages.try_emplace(index, job(), stage, make_layer, options.device);
  }
  groups.emplace(plan, rank, watchdog, timeline);
  gradients.emplace(job(), stages, *groups, rank, options.device);
  gradients->Prepare(options.bucket_bytes, handshake);
  layer_calls.emplace(job(), rank, groups->for_layers());
  RankGroup& replicas = job().sizes.zero > 0
                            ? groups->For(Planned::WEIGHTS)
                            : groups->For(Planned::GRADIENTS, stages.begin()->first);
  const Buffers buffers(stages, replicas, handshake);
  slots.emplace(plan.plan(), position.pp_rank, options.device);
  handshake.AwaitAll();
  handshake.ConfineToLoopback();

  transport = options.transport({WatchedStore(prefix + "/transport", store, watchdog), rank,
                                 rendezvous.world, options.device, options.startup_timeout});
  watchdog.Watch(*transport);
  groups->Connect(*transport);
  CompareOptions();
  gradients->StartFromFirstCopy(options.broadcast_parameters);
  if (options.broadcast_parameters) buffers.Broadcast(options.device, [&] { Synchronize(); });
  // No rank returns from the constructor unless all can.
  Totals::SumNow(*this, Call::Kind::kStartup, {});
  watchdog.EndCall();
}

void Worker::CheckJob() const {
  Diagnostics faults;
  CheckWorldSize(job().sizes, rendezvous.world, SourceMap(), faults);
  if (!faults.ok()) throw Error(std::move(faults));
  if (options.rehearsal) return;
  if (job().sizes.cp > 1) {
    throw Error(Code::kBadInput,
                fmt::format("the plan has context parallelism (cluster.context is {}), which the "
                            "executor does not run",
                            job().sizes.cp),
                "set cluster.context to 1; `ppc run` can rehearse the plan as it is");
  }
  if (job().sizes.ep > 1 && !job().has_experts) {
    throw Error(
        Code::kBadInput,
        fmt::format("the plan has expert parallelism (cluster.expert is {}), but no layer "
                    "has experts",
                    job().sizes.ep),
        "give those layers a cost.expert_state, and set Parameter::expert on their experts");
  }
}

// These set the sizes of messages, and whether some are sent at all.
void Worker::CompareOptions() {
  const auto compare = [&](RankGroup& group, const char* name, int64_t value) {
    const at::Tensor all = AllGatherNow(group, at::full({1}, value, at::kLong));
    const int64_t* values = all.const_data_ptr<int64_t>();
    for (int i = 1; i < group.size(); ++i) {
      if (values[i] == values[0]) continue;
      throw Error(Code::kBadInput,
                  fmt::format("ranks disagree on {}: rank {} has {}, but rank {} has {}", name,
                              group.ranks()[0], values[0], group.ranks()[i], values[i]),
                  "make the executor with the same options and the same loss on these ranks");
    }
  };
  compare(groups->For(Planned::LOSS), "metric_size", options.metric_size);
  compare(groups->For(Planned::LOSS), "treat_as_gpu", options.treat_as_gpu ? 1 : 0);
  compare(groups->For(Planned::WEIGHTS), "count_size", options.count_size);
}

const RankProgram& Worker::program(Phase phase) const {
  return plan.plan().program(phase == Phase::kTrain ? Role::kTrain : Role::kEval)[position.pp_rank];
}

void Worker::Warn(const std::string& text) const {
  if (options.warn) return options.warn(text);
  fmt::print(stderr, "warning: rank {}: {}\n", rendezvous.rank, text);
}

void Worker::Synchronize() {
  watchdog.Guard([&] {
    transport->Synchronize();
    // An aborted NCCL kernel passes on stale data, so a peer's abort can look like success here.
    if (watchdog.StopSignal()()) throw std::runtime_error("the job is stopping");
  });
}

at::Tensor Worker::AllReduceNow(RankGroup& group, const at::Tensor& values, Reduction reduction) {
  if (group.size() == 1) return values;
  const at::Tensor result = values.to(options.device, values.scalar_type(), false, /*copy=*/true);
  group.AllReduce(result, reduction)->Wait();
  Synchronize();
  return result.cpu();
}

at::Tensor Worker::AllGatherNow(RankGroup& group, const at::Tensor& values) {
  if (group.size() == 1) return values.unsqueeze(0);
  const at::Tensor part = values.to(options.device);
  const at::Tensor whole = part.new_empty({group.size() * part.numel()});
  group.AllGather(whole, part)->Wait();
  Synchronize();
  return whole.cpu().view({group.size(), part.numel()});
}

bool Worker::ReportsLoss() const {
  return stages.contains(static_cast<int>(plan.plan().stages.size()) - 1) &&
         position.tp_rank == 0 && position.cp_rank == 0;
}

}  // namespace ppc::runtime
