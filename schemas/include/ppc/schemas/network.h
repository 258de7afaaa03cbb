// What messages and collectives cost on a cluster's links. Times are in microseconds.
#pragma once

#include <cstdint>

#include "ppc/schemas/sizes.h"

namespace ppc {

namespace v1 {
class Traffic;
}

// Numbered as in model.proto.
enum class CollectiveKind {
  kAllReduce,
  kAllGather,
  kBroadcast,
  kReduceScatter,
  kBarrier,
  kAllToAll
};

// A group of `members` ranks that lie `stride` apart. All such groups talk at the same time.
struct Peers {
  int64_t members = 1;
  int64_t stride = 1;
};
Peers PeersAlong(Axes axes, const Sizes& sizes);

struct Network {
  struct Link {
    double latency_us = 0;
    double bytes_per_second = 0;  // 0: bytes take no time
  };
  Link within_node;    // of each device
  Link between_nodes;  // of each node

  bool IsFree() const;
  // From each rank of one pipeline rank to its peer in another.
  double MessageTime(double bytes, int from, int to, const Sizes& sizes) const;
  // `bytes` is the whole tensor, or what one member sends in an all-to-all.
  double CollectiveTime(CollectiveKind kind, double bytes, Peers peers, const Sizes& sizes) const;
  // Of all its calls, whether or not compute hides them.
  double TrafficTime(const v1::Traffic& traffic, const Sizes& sizes) const;
};

}  // namespace ppc
