#include "worker.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "handshake.h"
#include "ppc/schemas/arithmetic.h"
#include "tensor_check.h"

namespace ppc::runtime {
namespace {

// Two terms, a count of callers for each kind of call, and the sum of the arguments' digests.
constexpr int64_t kTotalsSize = 2 + static_cast<int>(Call::Kind::kTrace) + 1 + 1;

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
Rendezvous ForWatchdog(Rendezvous rendezvous, const std::string& prefix) {
  rendezvous.store =
      c10::make_intrusive<c10d::PrefixStore>(prefix + "/faults", rendezvous.store->clone());
  return rendezvous;
}

}  // namespace

Slots::Slots(const v1::Plan& plan, int pp_rank, at::Device device) {
  for (const Phase phase : {Phase::kTrain, Phase::kEval}) {
    const v1::Program& program = phase == Phase::kTrain ? plan.train() : plan.eval();
    std::vector<int64_t>& offsets = offsets_[static_cast<int>(phase)];
    offsets.push_back(0);
    if (program.ranks().empty()) continue;
    for (const uint64_t bytes : program.ranks(pp_rank).slot_bytes()) {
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
      prefix(ClaimPrefix(Checked(where))),
      rendezvous(where),
      position(job().sizes.PositionOf(where.rank)),
      tracer(options.trace, options.device),
      watchdog(ForWatchdog(where, prefix),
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
  CheckJob();
  Handshake handshake(rendezvous, watchdog);
  handshake.ComparePlans(plan.Digest());
  if (!handshake.TieLifelines()) {
    Warn("the next rank cannot be reached directly, so its death may show only at the timeout");
  }

  for (int index = 0; index < plan.plan().stages_size(); ++index) {
    const v1::Stage& stage = plan.plan().stages(index);
    if (stage.rank() != position.pp_rank) continue;
    stages.try_emplace(index, job(), stage, make_layer, options.device);
  }
  groups.emplace(plan, rank, watchdog, tracer);
  gradients.emplace(job(), stages, *groups, rank, options.device);
  for (GradientReduction* reduction : gradients->reductions()) {
    reduction->Prepare(options.bucket_bytes, handshake);
  }
  slots.emplace(plan.plan(), position.pp_rank, options.device);
  handshake.AwaitAll();

  transport = options.transport({WatchedStore(prefix + "/transport", store, watchdog), rank,
                                 rendezvous.world, options.device, options.startup_timeout});
  watchdog.Watch(*transport);
  groups->Connect(*transport);
  for (GradientReduction* reduction : gradients->reductions()) {
    if (options.broadcast_parameters) reduction->BroadcastParameters();
  }
  // No rank returns from the constructor unless all can.
  AllReduceNow(groups->totals(), at::zeros({kTotalsSize}, at::kDouble), Reduction::kSum);
  watchdog.EndCall();
}

void Worker::CheckJob() const {
  Diagnostics faults;
  CheckWorldSize(job().sizes, rendezvous.world, SourceMap(), faults);
  if (!faults.ok()) throw Error(std::move(faults));
  if (job().sizes.cp > 1 && !options.rehearsal) {
    throw Error(Code::kBadInput,
                fmt::format("the plan has context parallelism (cluster.context is {}), which the "
                            "executor does not run",
                            job().sizes.cp),
                "set cluster.context to 1; `ppc run` can rehearse the plan as it is");
  }
}

const v1::RankProgram& Worker::program(Phase phase) const {
  return (phase == Phase::kTrain ? plan.plan().train() : plan.plan().eval())
      .ranks(position.pp_rank);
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

Worker::Totals Worker::StartTotals(Call::Kind kind, const at::Tensor& terms, uint32_t arguments) {
  const at::Tensor values = terms.new_zeros({kTotalsSize});
  values.narrow(0, 0, 2).copy_(terms);
  values[2 + static_cast<int>(kind)].fill_(1);
  if (arguments != 0) values[kTotalsSize - 1].fill_(static_cast<double>(arguments));
  return {kind, arguments, values, groups->totals().AllReduce(values, Reduction::kSum)};
}

std::pair<double, double> Worker::ReadTotals(const Totals& totals) const {
  const at::Tensor values = totals.values.cpu();
  const double* sums = values.const_data_ptr<double>();
  const auto callers = static_cast<int>(sums[2 + static_cast<int>(totals.kind)]);
  if (callers != rendezvous.world) {
    throw Error(Code::kCollectiveMismatch,
                fmt::format("only {} of {} ranks made this call; the others made another", callers,
                            rendezvous.world),
                "call TrainStep, ClipGradients and FinishEval in the same order on every rank");
  }
  if (sums[kTotalsSize - 1] != static_cast<double>(totals.arguments) * callers) {
    throw Error(Code::kCollectiveMismatch, "the ranks made this call with different arguments",
                "give every rank the same largest norm and loss scale");
  }
  return {sums[0], sums[1]};
}

}  // namespace ppc::runtime
