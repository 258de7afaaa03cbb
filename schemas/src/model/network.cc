#include "ppc/schemas/network.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/job.h"
#include "ppc/v1/model.pb.h"

namespace ppc {
namespace {

// For a device that has this share of the link.
double Passage(double bytes, const Network::Link& link, double share = 1) {
  return link.bytes_per_second > 0 ? 1e6 * bytes / (link.bytes_per_second * share) : 0;
}

// Trees and recursive doubling take a step for each doubling of the members.
double Steps(int64_t members) { return std::bit_width(static_cast<uint64_t>(members - 1)); }

// The fewest members that any of the groups has on one node.
int64_t MembersOnANode(Peers peers, const Sizes& sizes) {
  if (sizes.nodes == 1) return peers.members;
  const int64_t together = std::gcd(peers.members * peers.stride, sizes.devices_per_node);
  return std::clamp<int64_t>(together / peers.stride, 1, peers.members);
}

}  // namespace

Peers PeersAlong(Axes axes, const Sizes& sizes) {
  const auto along = [&](Axes axis, int64_t size) { return (axes & axis) != 0 ? size : 1; };
  const int64_t stride = (axes & kTensorAxis) != 0    ? 1
                         : (axes & kContextAxis) != 0 ? sizes.tp
                         : (axes & kDataAxis) != 0    ? sizes.tp * sizes.cp
                                                      : sizes.tp * sizes.cp * sizes.dp;
  return {along(kTensorAxis, sizes.tp) * along(kContextAxis, sizes.cp) * sizes.ReplicasAlong(axes) *
              along(kPipelineAxis, sizes.pp),
          stride};
}

bool Network::IsFree() const {
  return std::max({within_node.latency_us, within_node.bytes_per_second, between_nodes.latency_us,
                   between_nodes.bytes_per_second}) == 0;
}

double Network::MessageTime(double bytes, int from, int to, const Sizes& sizes) const {
  const int64_t width = sizes.world() / sizes.pp;
  const int64_t first = std::min(from, to) * width;
  const int64_t last = (std::max(from, to) + 1) * width - 1;
  if (first / sizes.devices_per_node == last / sizes.devices_per_node)
    return within_node.latency_us + Passage(bytes, within_node);
  return between_nodes.latency_us + Passage(bytes, between_nodes, 1 / Real(sizes.devices_per_node));
}

double Network::CollectiveTime(CollectiveKind kind, double bytes, Peers peers,
                               const Sizes& sizes) const {
  if (peers.members < 2) return 0;
  const int64_t local = MembersOnANode(peers, sizes);
  const int64_t nodes = (peers.members + local - 1) / local;
  const double members = Real(peers.members);
  const double device_share = 1 / Real(sizes.devices_per_node);
  const double latency =
      Steps(local) * within_node.latency_us + Steps(nodes) * between_nodes.latency_us;
  if (kind == CollectiveKind::kAllToAll) {
    return latency +
           std::max(Passage(bytes * Real(local - 1) / members, within_node),
                    Passage(bytes * (1 - Real(local) / members), between_nodes, device_share));
  }
  // A ring carries all but one member's part over each of its links. The members on a node pool
  // their shares of its link.
  const double carried = kind == CollectiveKind::kBroadcast ? bytes : bytes * (1 - 1 / members);
  const double inside = local > 1 ? Passage(carried, within_node) : 0;
  const double across = nodes > 1 ? Passage(carried, between_nodes, Real(local) * device_share) : 0;
  return (kind == CollectiveKind::kAllReduce ? 2 : 1) * (latency + std::max(inside, across));
}

double Network::TrafficTime(const v1::Traffic& traffic, const Sizes& sizes) const {
  const Peers along = PeersAlong(AxesOf(static_cast<Group>(traffic.group())), sizes);
  const Peers peers{traffic.members() != 0 ? traffic.members() : along.members,
                    traffic.stride() != 0 ? traffic.stride() : along.stride};
  return std::max(1U, traffic.calls()) * CollectiveTime(static_cast<CollectiveKind>(traffic.kind()),
                                                        static_cast<double>(traffic.bytes()), peers,
                                                        sizes);
}

}  // namespace ppc
