// How the executor uses a device's streams, as the double sees it.
#include <algorithm>
#include <vector>

#include "executor/nccl/double/nccl_double.h"
#include "executor/trial.h"
#include "transport/nccl/nccl_transport.h"

// LibTorch has a macro of this name too.
#undef CHECK
#include <doctest/doctest.h>

namespace ppc::test {
namespace {

auto OnDouble(const nccl_double::Options& options) {
  return [options](ExecutorOptions& executor) {
    executor.transport = [options](const TransportContext& context) {
      return MakeNcclTransportOn(nccl_double::MakeApi(options), context, /*warm_up_bytes=*/0);
    };
  };
}

// Makes each forward pass of the pipeline, but not of the reference, note the counter.
auto NoteAtEachLayer(const std::atomic<int>& counter, std::vector<int>& notes) {
  return [&](int, Layer& layer, at::Device) {
    Then(layer, [&](const LayerCall& call, Tensors&) {
      if (call.step > 0) notes.push_back(counter);
    });
  };
}

TEST_CASE("a step connects nothing, and holds the host only in its prologue and once at its end") {
  for (const std::string schedule : {"ONE_F_ONE_B", "ZB_V"}) {
    INFO(schedule);
    const auto log = std::make_shared<nccl_double::Log>();
    std::vector<int> host_waits;
    const Design design{.dp = 2,
                        .schedule = schedule,
                        .accumulation = 8,
                        .tied = true,
                        .edit_layer = NoteAtEachLayer(log->host_waits, host_waits)};
    const auto body = [&](Trial& trial) {
      const int channels = log->channels_connected;
      const int before = log->host_waits;
      trial.ExpectStepMatches(FullBatches(design));
      // One for the replica to agree on the step, and one to sum the weights of the replicas.
      Expect(std::ranges::count(host_waits, before + 2) == std::ssize(host_waits));
      Expect(!host_waits.empty() && log->host_waits == before + 3);
      Expect(log->channels_connected == channels);
      Expect(log->fault().empty(), log->fault());
    };
    OnAllRanks(design, body, OnDouble({.log = log}));
  }
}

TEST_CASE("a step fails if compute does not wait for an activation") {
  const auto log = std::make_shared<nccl_double::Log>();
  std::vector<int> stream_waits;
  int dropped = -1;
  const Design design{.edit_layer = NoteAtEachLayer(log->stream_waits, stream_waits)};
  const auto body = [&](Trial& trial) {
    const int before = log->stream_waits;
    trial.Train(FullBatches(design));
    // In the next step, the last wait before stage 1's first forward pass.
    if (trial.rank() == 1) dropped = log->stream_waits + (stream_waits.front() - 1 - before);
    ExpectThrow<RunError>([&] { trial.Train(FullBatches(design)); }, "unordered access");
  };
  OnAllRanks(design, body,
             OnDouble({.log = log, .drops_wait = [&](int index) { return index == dropped; }}));
}

TEST_CASE("a sharded step is right under each order of launch that NCCL may keep") {
  using nccl_double::LaunchOrder;
  for (const LaunchOrder order : {LaunchOrder::kNone, LaunchOrder::kSerial}) {
    const Design design{.dp = 2, .zero = 3, .schedule = "ZB_V", .tied = true};
    OnAllRanks(
        design, [&](Trial& trial) { trial.ExpectStepMatches(FullBatches(design)); },
        OnDouble({.launch_order = order}));
  }
}

TEST_CASE("groups have streams of their own, which would be a fault without an order of launch") {
  const Design design{.dp = 2, .zero = 3};
  const auto body = [&](Trial& trial) {
    ExpectThrow<RunError>([&] { trial.Train(FullBatches(design)); }, "unordered launch");
  };
  OnAllRanks(design, body,
             OnDouble({.log = std::make_shared<nccl_double::Log>(),
                       .launch_order = nccl_double::LaunchOrder::kNone,
                       .claims_order = true}));
}

}  // namespace
}  // namespace ppc::test
