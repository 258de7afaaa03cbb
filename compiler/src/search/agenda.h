// Which rank acts next in a simulation: a tournament tree over the ranks' times.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace ppc {

class Agenda {
 public:
  static constexpr int64_t kNever = INT64_MAX;

  explicit Agenda(int ranks)
      : leaves_(std::bit_ceil(static_cast<size_t>(ranks))), nodes_(2 * leaves_, {kNever, 0}) {}

  void Set(int rank, int64_t time) {
    size_t node = leaves_ + rank;
    nodes_[node] = {time, rank};
    for (; node > 1; node /= 2) {
      const size_t left = node & ~size_t{1};
      nodes_[node / 2] = nodes_[left + (nodes_[left + 1].time < nodes_[left].time ? 1 : 0)];
    }
  }

  int64_t TimeOf(int rank) const { return nodes_[leaves_ + rank].time; }
  bool empty() const { return nodes_[1].time == kNever; }
  // On a tie, the lowest rank.
  int next() const { return nodes_[1].rank; }

 private:
  struct Entry {
    int64_t time;
    int rank;
  };
  size_t leaves_;
  std::vector<Entry> nodes_;
};

}  // namespace ppc
