#include "model/analyze_traffic.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ppc/schemas/limits.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"
#include "ppc/v1/model.pb.h"

namespace ppc {
namespace {

// A Cluster or a Network.Link.
template <typename Given>
Network::Link ReadLink(const Given& given, const Location& where, Diagnostics& out) {
  CheckTime(given.latency_us(), "latency_us", where, out);
  if (std::isnan(given.bytes_per_second()) || given.bytes_per_second() < 0) {
    out.Error(Code::kBadInput, fmt::format("bytes_per_second is {}", given.bytes_per_second()))
        .At(where)
        .Help("give a positive rate, or leave it unset");
  }
  return {given.latency_us(), given.bytes_per_second()};
}

Network ReadNetwork(const v1::Cluster& cluster, const Location& where, Diagnostics& out) {
  const Network::Link any = ReadLink(cluster, where, out);
  if (!cluster.has_network())
    return {any, {any.latency_us, any.bytes_per_second * cluster.devices_per_node()}};
  if (any.latency_us != 0 || any.bytes_per_second != 0) {
    out.Error(Code::kBadInput, "the cluster has `network`, and latency_us or bytes_per_second too")
        .At(where)
        .Help("keep `network` alone, which describes all links");
  }
  return {ReadLink(cluster.network().within_node(), where, out),
          ReadLink(cluster.network().between_nodes(), where, out)};
}

bool CheckTraffic(const v1::Cost& cost, const Location& where, Diagnostics& out) {
  const auto refuse = [&](std::string message, std::string help) {
    out.Error(Code::kBadInput, std::move(message)).At(where).Help(std::move(help));
  };
  CheckTime(cost.optimizer_us(), "optimizer_us", where, out);
  if (cost.traffic_size() > limits::kLayerDeclarations) {
    refuse(fmt::format("{} entries of `traffic` are past the limit of {}", cost.traffic_size(),
                       limits::kLayerDeclarations),
           "join those that are alike, with `calls`");
  }
  for (const v1::Traffic& traffic : cost.traffic()) {
    if (out.Has(Code::kBadInput)) break;
    CheckTime(traffic.hidden_us(), "hidden_us", where, out);
    if (!v1::Collective::Kind_IsValid(traffic.kind()) ||
        !v1::Collective::Group_IsValid(traffic.group()) ||
        !v1::Traffic::When_IsValid(traffic.when())) {
      refuse("the layer's traffic has a number that is none of its field's values",
             "write the value by name; docs/model-format.md lists them");
    }
    if (std::max(traffic.members(), traffic.stride()) > limits::kWorldSize) {
      refuse(fmt::format(
                 "the layer's traffic is among {} ranks, {} apart, which is past the limit of {}",
                 traffic.members(), traffic.stride(), Grouped(limits::kWorldSize)),
             "correct `members` and `stride`, or leave them out");
    }
  }
  return !out.Has(Code::kBadInput);
}

// Sizes that depend on the rank or the step are not bounded here, and count as empty.
double Price(const CollectiveSpec& call, const Job& job) {
  const Peers peers = PeersAlong(AxesOf(call.group), job.sizes);
  const Expr size = call.tensor ? call.tensor->Bytes() : Expr(0);
  bool is_bounded = std::ranges::all_of(size.Names(), [&](const std::string& name) {
    return name == "b" || job.FindSymbol(name) != nullptr;
  });
  size.ForEach([&](const Expr& part) { is_bounded &= part.kind() != Expr::Kind::kOnRank; });
  const double bytes =
      static_cast<double>(is_bounded ? job.Largest(size, Phase::kTrain) : 0) *
      static_cast<double>(call.kind == CollectiveKind::kAllGather ? peers.members : 1);
  return job.network.CollectiveTime(call.kind, bytes, peers, job.sizes);
}

void AddTraffic(const v1::Traffic& traffic, const Job& job, Overhead& overhead) {
  const int64_t time = Nanoseconds(job.network.TrafficTime(traffic, job.sizes));
  const int64_t cover = Nanoseconds(traffic.hidden_us());
  if (traffic.when() == v1::Traffic::STAGE_END) {
    overhead.reduction += time;
    overhead.reduction_cover += cover;
  } else if (traffic.when() == v1::Traffic::UPDATE) {
    overhead.update += time;
    overhead.update_cover += cover;
  } else {
    (traffic.when() == v1::Traffic::STEP_END ? overhead.closing
                                             : overhead.waits[traffic.when()][traffic.group()]) +=
        std::max<int64_t>(0, time - cover);
  }
}

// The plan's own gathers, scatters and reductions, and the optimizer's share of its step.
void AddState(const v1::Cost& cost, const Job& job, Overhead& overhead) {
  const Sizes& sizes = job.sizes;
  double state_bytes = 0;
  double own_bytes = 0;
  for (const bool expert : {false, true}) {
    const v1::State& state = expert ? cost.expert_state() : cost.state();
    const auto price = [&](CollectiveKind kind, double bytes, Peers peers) {
      return bytes == 0 ? 0 : Nanoseconds(job.network.CollectiveTime(kind, bytes, peers, sizes));
    };
    const Replicas sharded = sizes.ShardedOver(expert);
    const Replicas copied = sizes.CopiedOver(expert);
    const Peers sharers{sharded.count, sharded.stride * sizes.cp * sizes.tp};
    const auto gradients = static_cast<double>(state.gradient_bytes());
    const auto shards = static_cast<double>(sharded.count);
    overhead.gather +=
        price(CollectiveKind::kAllGather, static_cast<double>(state.weight_bytes()), sharers);
    overhead.scatter += price(CollectiveKind::kReduceScatter, gradients, sharers);
    overhead.reduction +=
        price(CollectiveKind::kAllReduce, gradients / shards,
              {copied.count * sizes.cp, sizes.tp * (sizes.cp > 1 ? 1 : copied.stride)});
    state_bytes += gradients;
    own_bytes += gradients / shards;
  }
  overhead.optimizer =
      Nanoseconds(cost.optimizer_us() * (state_bytes > 0 ? own_bytes / state_bytes : 1));
}

}  // namespace

bool CheckTime(double microseconds, std::string_view field, const Location& where,
               Diagnostics& out) {
  if (microseconds >= 0 && microseconds <= limits::kMicroseconds) return true;
  out.Error(Code::kBadInput, fmt::format("{} is {}", field, microseconds))
      .At(where)
      .Help(fmt::format("give a time from 0 to {:.0e} microseconds", limits::kMicroseconds));
  return false;
}

void AnalyzeTraffic(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out) {
  job.network = ReadNetwork(model.cluster(), source.Find("cluster", "cluster"), out);
  job.message_parts = model.estimate().scatters_messages() ? job.sizes.tp : 1;
  const bool has_links = !job.network.IsFree();
  for (int i = 0; i < model.layers_size(); ++i) {
    const v1::Cost& cost = model.layers(i).cost();
    LayerSpec& layer = job.layers[i];
    if (!CheckTraffic(cost, LocateLayer(source, i, layer.name), out)) return;
    Overhead& overhead = layer.overhead;
    AddState(cost, job, overhead);
    for (const v1::Traffic& traffic : cost.traffic()) AddTraffic(traffic, job, overhead);
    // An all-to-all's own size is only a limit, so `traffic` may say what it usually carries.
    const bool states_exchanges =
        std::ranges::count(cost.traffic(), v1::Collective::ALL_TO_ALL, &v1::Traffic::kind) > 0;
    for (const CollectiveSpec& call : layer.collectives) {
      if (!has_links || !job.MayRunInLayer(call)) continue;
      if (states_exchanges && call.kind == CollectiveKind::kAllToAll) continue;
      overhead.waits[static_cast<int>(call.pass)][static_cast<int>(call.group)] +=
          Nanoseconds(Price(call, job));
    }
    layer.work.forward += overhead.WaitIn(Pass::kForward);
    layer.work.backward_input += overhead.WaitIn(Pass::kBackwardInput);
    layer.work.backward_weight += overhead.WaitIn(Pass::kBackwardWeight);
  }
  for (const CollectiveSpec& call : job.collectives) {
    // One that has a condition is taken to be rare.
    if (has_links && call.phase == Phase::kTrain && call.when.SameAs(1))
      job.trainer_time += Nanoseconds(Price(call, job));
  }
}

}  // namespace ppc
