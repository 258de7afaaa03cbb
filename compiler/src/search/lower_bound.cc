// A rank must do all its work, cannot start before its first input, and has to idle twice:
// - until its first gradient returns, it can run only the forwards that fit in memory;
// - after its last forward, that microbatch must still travel the rest of the chain, while the
//   rank has only the work left that its memory holds.
// Under very tight limits, the time for which each microbatch must be held binds instead.
#include "search/lower_bound.h"

#include <algorithm>
#include <numeric>

#include "ppc/schemas/arithmetic.h"

namespace ppc {
namespace {

struct Holding {
  int64_t bytes;
  int64_t time;
};

// The most time that `room` bytes can stand for, with up to `count` of each holding. Allowing a
// fraction of the last one keeps it an upper bound.
int64_t MostTime(std::vector<Holding> holdings, int64_t count, int64_t room) {
  std::erase_if(holdings, [](const Holding& each) { return each.time == 0; });
  std::ranges::sort(holdings, [](const Holding& x, const Holding& y) {
    return WideInt{x.time} * y.bytes > WideInt{y.time} * x.bytes;
  });
  int64_t unit = 0;
  for (const Holding& each : holdings) unit = std::gcd(unit, each.bytes);
  if (unit > 0) room -= room % unit;
  int64_t time = 0;
  for (const Holding& each : holdings) {
    if (each.bytes * count > room) return time + Saturate(WideInt{each.time} * room / each.bytes);
    time += each.time * count;
    room -= each.bytes * count;
  }
  return time;
}

int64_t RankBound(const Chain& chain, const std::vector<int>& stages, int64_t limit) {
  const int64_t count = chain.microbatches;
  std::vector<Holding> forwards;
  std::vector<Holding> backwards;
  int64_t busy = 0;
  int64_t one_microbatch = 0;
  WideInt byte_time = 0;
  for (const int stage : stages) {
    const Task& forward = chain.tasks[chain.Forward(stage)];
    const Task& input = chain.tasks[chain.InputGradient(stage)];
    const Task& weight = chain.tasks[chain.WeightGradient(stage)];
    if (one_microbatch + forward.rise > limit) return kNoLimit;
    one_microbatch += forward.change;
    busy += (forward.duration + input.duration + weight.duration) * count;
    byte_time += (WideInt{forward.change} * chain.Lifespan(stage) +
                  WideInt{std::min(forward.change, -weight.change)} * weight.duration) *
                 count;
    forwards.push_back({forward.change, forward.duration});
    backwards.insert(backwards.end(), {{forward.change, input.duration + weight.duration},
                                       {-weight.change, weight.duration}});
  }
  const int64_t start = chain.tasks[chain.Forward(stages.front())].earliest;
  const int64_t first_gradient = chain.tasks[chain.InputGradient(stages.back())].earliest;
  const int64_t idle_before =
      std::max<int64_t>(0, first_gradient - start - MostTime(forwards, count, limit));
  const Task& last_forward = chain.tasks[chain.Forward(stages.back())];
  const Task& final_task = chain.tasks[chain.WeightGradient(0)];
  const int64_t journey =
      final_task.earliest + final_task.duration - last_forward.earliest - last_forward.duration;
  int64_t all_backwards = 0;
  for (size_t i = 0; i < backwards.size(); i += 2) all_backwards += backwards[i].time * count;
  const int64_t idle_after =
      std::max<int64_t>(0, journey - std::min(all_backwards, MostTime(backwards, count, limit)));
  // The two waits are different stretches of time only if a gradient must precede the last forward.
  const int64_t idle =
      one_microbatch * count > limit ? idle_before + idle_after : std::max(idle_before, idle_after);
  return start + std::max(busy + idle, limit > 0 ? Saturate(byte_time / limit) : 0);
}

}  // namespace

std::vector<int64_t> RankBounds(const Chain& chain, const Limits& limits) {
  std::vector<int64_t> bounds(chain.ranks);
  for (int rank = 0; rank < chain.ranks; ++rank) {
    bounds[rank] = RankBound(chain, chain.stages_of[rank], limits[rank]);
  }
  return bounds;
}

}  // namespace ppc
