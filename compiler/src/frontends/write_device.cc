#include <fmt/format.h>

#include <algorithm>

#include "frontends/assembly.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

constexpr double kGibibyte = 1 << 30;

void WriteLimit(const Device* named, Importer& importer) {
  v1::Model& model = importer.result.model;
  v1::Cluster& cluster = *model.mutable_cluster();
  const bool is_estimated = importer.facts.architecture || model.has_estimate();
  if (importer.request.memory_gib > 0) {
    cluster.set_memory_bytes(static_cast<uint64_t>(importer.request.memory_gib * kGibibyte));
    if (is_estimated) model.mutable_estimate()->clear_device_bytes();
    return;
  }
  // With an open symbol no peak can be proved, but the device still gives the speeds.
  if (named == nullptr || std::ranges::any_of(model.symbols(), &v1::Symbol::has_typical)) return;
  const auto whole = static_cast<int64_t>(named->memory_gib * kGibibyte);
  cluster.set_memory_bytes(named->UsableBytes());
  if (is_estimated) model.mutable_estimate()->set_device_bytes(whole);
  importer.Assume(fmt::format(
      "tensors get {} of the device's {}, beside CUDA, NCCL and fragmentation (--memory-gib)",
      ByteSize(named->UsableBytes()), ByteSize(whole)));
}

// A base model's own links hold, unless an option says otherwise.
void WriteLinks(const Device& device, Importer& importer) {
  v1::Cluster& cluster = *importer.result.model.mutable_cluster();
  const double gbps = importer.request.internode_gbps;
  if (gbps == 0 && (cluster.has_network() || cluster.bytes_per_second() != 0)) return;
  *cluster.mutable_network() = device.Links(cluster.devices_per_node(), gbps);
  if (cluster.latency_us() != 0)
    cluster.mutable_network()->mutable_between_nodes()->set_latency_us(cluster.latency_us());
  cluster.clear_latency_us();
  cluster.clear_bytes_per_second();
  if (gbps == 0 && cluster.nodes() > 1) {
    importer.Assume(fmt::format("each node's network carries {:.0f} Gb/s (--internode-gbps)",
                                device.network_gbps * cluster.devices_per_node()));
  }
}

}  // namespace

const Device& WriteDevice(Importer& importer) {
  const ImportRequest& request = importer.request;
  const Device* named = FindDevice(request.device);
  if (named == nullptr && !request.device.empty()) {
    Refuse({}, fmt::format("ppc does not know the device {}", Quoted(request.device)),
           fmt::format("give {}; or describe it with --memory-gib and --tflops",
                       JoinWords(DeviceNames(), "or")));
  }
  const Device& device = named != nullptr ? *named : *FindDevice("h100");
  const bool needs_speeds = importer.facts.architecture || request.internode_gbps > 0;
  if (named == nullptr && needs_speeds) {
    importer.Assume(fmt::format("{} are those of an h100 (--device)",
                                request.tflops > 0 ? "memory and links" : "speeds"));
  }
  WriteLimit(named, importer);
  if (named != nullptr || needs_speeds) WriteLinks(device, importer);
  return device;
}

}  // namespace ppc::importer
