#include "estimate/state.h"

#include <algorithm>

#include "estimate/real.h"
#include "ppc/schemas/network.h"

namespace ppc::estimate {
namespace {

using Call = v1::Collective;
using Traffic = v1::Traffic;

// Some of a rank's parameters, and the replicas that have the same.
struct Holding {
  double count = 0;
  Peers replicas;
  int64_t shards = 1;
};

class StateWriter {
 public:
  StateWriter(const Training& training, bool is_recomputed, v1::Cost& cost)
      : training_(training),
        method_(training.method),
        cost_(cost),
        weight_(training.Width()),
        gradient_(method_.f32_gradients ? 4 : weight_),
        backward_us_(cost.backward_input_us() + cost.backward_weight_us() +
                     (is_recomputed ? cost.forward_us() : 0)) {}

  void AddWhole(double count, v1::State& state) {
    state.set_weight_bytes(Whole(count * weight_));
    state.set_gradient_bytes(Whole(count * gradient_));
    state.set_optimizer_bytes(Whole(count * OptimizerBytes()));
    Hold(count * (weight_ + gradient_ + OptimizerBytes()) + 3);
    Step(count);
  }

  // `share` is its part of the compute that hides collectives.
  void AddSharded(const Holding& holding, double share) {
    const auto part = [&](int from_stage) {
      return holding.count / (method_.zero >= from_stage ? Real(holding.shards) : 1);
    };
    // In fp8 a weight also has a cast copy, and its transpose.
    Hold((method_.weights_offloaded ? 0 : part(3)) *
             (weight_ + (method_.fp8 && !method_.fp8_weights ? 2 : 0)) +
         part(2) * (gradient_ + (method_.keeps_gradient_copy ? weight_ : 0)) +
         part(1) * OptimizerBytes());
    Step(part(1));
    if (holding.replicas.members == 1) return;
    const Peers sharers{holding.shards, holding.replicas.stride};
    const double weights = holding.count * weight_;
    const double gradients = holding.count * gradient_;
    const double forward = share * cost_.forward_us();
    const double backward = share * backward_us_;
    const auto end = method_.overlaps_gradients ? Traffic::STAGE_END : Traffic::STEP_END;
    const double beside = method_.overlaps_gradients ? backward : 0;
    if (method_.zero == 0) return Talk(Call::ALL_REDUCE, end, gradients, holding.replicas, beside);
    if (method_.zero == 1) {
      Talk(Call::REDUCE_SCATTER, end, gradients, sharers, beside);
    } else {
      Talk(Call::REDUCE_SCATTER, Traffic::BACKWARD_WEIGHT, gradients, sharers,
           method_.zero == 3 ? beside / 2 : beside);
    }
    Talk(Call::ALL_REDUCE, end, gradients / Real(holding.shards),
         {holding.replicas.members / holding.shards, holding.replicas.stride * holding.shards}, 0);
    if (method_.zero < 3) {
      return Talk(Call::ALL_GATHER, Traffic::UPDATE, weights, sharers,
                  method_.overlaps_weights ? forward : 0);
    }
    Talk(Call::ALL_GATHER, Traffic::FORWARD, weights, sharers, forward);
    Talk(Call::ALL_GATHER, Traffic::BACKWARD_INPUT, weights, sharers, backward / 2);
    AddTransient(2 * weights);  // this layer's, and the next one's on their way
  }

  void AddTransient(double bytes) {
    for (v1::Memory::Pass* pass :
         {cost_.mutable_memory()->mutable_forward(), cost_.mutable_memory()->mutable_backward()}) {
      pass->set_bytes(Whole(static_cast<double>(pass->bytes()) + bytes));
    }
  }

 private:
  // The moments, and in f32 whatever is otherwise kept in 16 bits.
  double OptimizerBytes() const {
    if (method_.optimizer_offloaded) return 0;
    if (method_.optimizer_bytes > 0) return method_.optimizer_bytes;
    return 4.0 * method_.optimizer_moments + (weight_ < 4 ? 4 : 0) + (gradient_ < 4 ? 4 : 0);
  }

  void Hold(double bytes) {
    cost_.set_parameter_bytes(Whole(static_cast<double>(cost_.parameter_bytes()) + bytes));
  }

  // All state is read and written once. On the host, a parameter takes about a nanosecond.
  void Step(double count) {
    const double seconds = method_.optimizer_offloaded
                               ? count * 1e-9
                               : 2 * count * (weight_ + gradient_ + OptimizerBytes()) /
                                     training_.device->MemoryBytesPerSecond();
    cost_.set_optimizer_us(cost_.optimizer_us() + 1e6 * seconds);
  }

  void Talk(Call::Kind kind, Traffic::When when, double bytes, Peers peers, double hidden_us) {
    if (peers.members < 2) return;
    Traffic& traffic = *cost_.add_traffic();
    traffic.set_kind(kind);
    traffic.set_group(Call::DATA);
    traffic.set_when(when);
    traffic.set_bytes(Whole(bytes));
    traffic.set_members(peers.members);
    traffic.set_stride(peers.stride);
    traffic.set_hidden_us(hidden_us);
  }

  const Training& training_;
  const Method& method_;
  v1::Cost& cost_;
  double weight_;  // bytes for each parameter
  double gradient_;
  double backward_us_;
};

}  // namespace

void WriteState(const Training& training, const Parameters& parameters, bool is_recomputed,
                v1::Cost& cost) {
  const Method& method = training.method;
  const Sizes& sizes = training.sizes;
  const int64_t expert_grid = training.ExpertTensor() * method.expert_parallel;
  const double dense = parameters.split / Real(sizes.tp) + parameters.whole;
  const double experts = parameters.expert / Real(expert_grid);
  StateWriter writer(training, is_recomputed, cost);
  if (method.framework == Framework::kPpc) {
    writer.AddWhole(dense, *cost.mutable_state());
    if (experts > 0) writer.AddWhole(experts, *cost.mutable_expert_state());
    return;
  }
  const int64_t devices = sizes.world() / sizes.pp;
  const int64_t copies =
      method.shard > 0 ? std::max<int64_t>(1, sizes.dp * sizes.cp / method.shard) : 1;
  for (const auto& [count, stride] : {std::pair{dense, sizes.tp}, {experts, expert_grid}}) {
    const int64_t replicas = std::max<int64_t>(1, devices / stride);
    if (count > 0) {
      writer.AddSharded({count, {replicas, stride}, std::max<int64_t>(1, replicas / copies)},
                        count / (dense + experts));
    }
  }
  if ((method.framework == Framework::kDeepSpeed || method.under_deepspeed) && method.zero > 0) {
    const double all = Real(training.model->layers()) * dense / Real(sizes.pp);
    // One bucket fills while the other is reduced.
    const double buckets = method.overlaps_gradients && method.zero < 3 ? 2 : 1;
    writer.AddTransient(buckets * std::min(method.buffer_elements, all) * training.Width());
  }
}

}  // namespace ppc::estimate
