#include "search/partition.h"

#include <algorithm>
#include <numeric>

namespace ppc {
namespace {

// earliest[s]: the first layer at which stage s may start, if no later stage is to exceed `bound`.
std::vector<int> EarliestStarts(const std::vector<int64_t>& before, int stages, int64_t bound) {
  std::vector<int> earliest(stages + 1, static_cast<int>(before.size()) - 1);
  for (int stage = stages - 1; stage >= 0; --stage) {
    earliest[stage] = static_cast<int>(
        std::ranges::lower_bound(before, before[earliest[stage + 1]] - bound) - before.begin());
  }
  return earliest;
}

int64_t SmallestBound(const std::vector<int64_t>& before, int stages) {
  int64_t longest = 0;
  for (size_t i = 1; i < before.size(); ++i) longest = std::max(longest, before[i] - before[i - 1]);
  int64_t low = std::max(longest, before.back() / stages);
  int64_t high = before.back() / stages + longest;
  while (low < high) {
    const int64_t middle = std::midpoint(low, high);
    // The answer is some stage's time, so the range can move on to the nearest such.
    const std::vector<int> starts = EarliestStarts(before, stages, middle);
    int64_t slowest = 0;
    int64_t next = INT64_MAX;
    for (int stage = 0; stage < stages; ++stage) {
      const int64_t end = before[starts[stage + 1]];
      slowest = std::max(slowest, end - before[starts[stage]]);
      if (starts[stage] > 0) next = std::min(next, end - before[starts[stage] - 1]);
    }
    if (starts[0] == 0) {
      high = slowest;
    } else {
      low = next;
    }
  }
  return low;
}

}  // namespace

std::vector<int64_t> LayerTimes(const Job& job) {
  std::vector<int64_t> times;
  for (const LayerSpec& layer : job.layers) {
    times.insert(times.end(), layer.repeat,
                 layer.work.forward + layer.work.backward_input + layer.work.backward_weight);
  }
  return times;
}

std::vector<int> BalancedSplit(std::span<const int64_t> times, int stages) {
  const int layers = static_cast<int>(times.size());
  std::vector<int64_t> before(layers + 1);  // the time of all layers before each
  std::partial_sum(times.begin(), times.end(), before.begin() + 1);
  if (before.back() == 0) std::iota(before.begin(), before.end(), 0);
  const int64_t bound = SmallestBound(before, stages);
  const std::vector<int> earliest = EarliestStarts(before, stages, bound);
  std::vector<int> counts;
  for (int stage = 0, start = 0; stage < stages; start += counts[stage++]) {
    // The cut nearest to an equal share of what is left. On a tie the earlier stage gets less,
    // since it holds more microbatches at once.
    const int64_t target = before[start] + (before.back() - before[start]) / (stages - stage);
    const int last = layers - (stages - stage - 1);
    int cut = std::max(start + 1, earliest[stage + 1]);
    for (int next = cut + 1;
         next <= last && before[next] - before[start] <= bound && before[next - 1] < target;
         ++next) {
      if (std::abs(before[next] - target) < std::abs(before[cut] - target)) cut = next;
    }
    counts.push_back(cut - start);
  }
  return counts;
}

}  // namespace ppc
