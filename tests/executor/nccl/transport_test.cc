// The NCCL transport when all goes well.
#include <atomic>

#include "thread_ranks.h"
#include "transport/totals.h"

namespace ppc::nccl_double {
namespace {

using Tensors = std::vector<at::Tensor>;

TEST_CASE("messages of any type arrive whole and in order") {
  const auto message = [](int k) -> Tensors {
    const at::Tensor counting = at::arange(k, k + 5);
    return {counting.to(at::kBFloat16), counting.gt(3), counting, Filled(1 << 20, k)};
  };
  Job{}.RunClean([&](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    std::vector<Tensors> buffers;
    std::vector<std::unique_ptr<Transfer>> transfers;
    for (int k = 0; k < 3; ++k) {
      buffers.push_back(message(rank.index == 0 ? k : 100));
      transfers.push_back(rank.index == 0 ? all.Send(buffers[k], 1) : all.Receive(buffers[k], 0));
    }
    for (int k = 2; k >= 0; --k) {
      transfers[k]->Wait();
      for (int i = 0; i < 4; ++i) CHECK(buffers[k][i].equal(message(k)[i]));
    }
  });
}

TEST_CASE("collectives give the right values in every type") {
  Job{.world = 3}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    for (const at::ScalarType type :
         {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble, at::kLong, at::kInt, at::kByte}) {
      const at::Tensor base = at::arange(6, type);
      const auto mine = [&] { return base.mul(rank.index + 1); };
      const at::Tensor sum = mine(), max = mine(), copy = mine();
      const at::Tensor whole = Filled(3, 0, type), part = Filled(2, 0, type);
      all.AllReduce(sum, Reduction::kSum)->Wait();
      all.AllReduce(max, Reduction::kMax)->Wait();
      all.Broadcast(copy, 1)->Wait();
      all.AllGather(whole, Filled(1, rank.index, type))->Wait();
      all.ReduceScatter(part, mine())->Wait();
      CHECK(sum.equal(base.mul(6)));
      CHECK(max.equal(base.mul(3)));
      CHECK(copy.equal(base.mul(2)));
      CHECK(whole.equal(base.narrow(0, 0, 3)));
      CHECK(part.equal(base.mul(6).narrow(0, 2 * rank.index, 2)));
    }
  });
}

TEST_CASE("overlapping groups count their members for themselves") {
  Job{.world = 4}.RunClean([](Rank& rank) {
    const at::Tensor value = Filled(1, 1 << rank.index);
    std::vector<Communicator*> groups;
    for (const std::vector<int>& members : {std::vector{0, 1}, {2, 3}, {0, 2}, {1, 3}}) {
      if (members[0] != rank.index && members[1] != rank.index) continue;
      const std::string name = std::to_string(members[0]) + "+" + std::to_string(members[1]);
      groups.push_back(&rank.transport->Connect({.name = name, .ranks = members}));
      CHECK(members.at(groups.back()->rank()) == rank.index);
    }
    for (Communicator* group : groups) group->AllReduce(value, Reduction::kSum)->Wait();
    CHECK(value.equal(Filled(1, 15)));
  });
}

TEST_CASE("the host runs ahead of its transfers, and Poll names the oldest") {
  std::atomic<bool> receiver_is_ahead = false;
  Job{}.RunClean([&](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const Tensors buffers = {Filled(4, rank.index), Filled(4, rank.index)};
    if (rank.index == 1) AwaitCondition([&] { return receiver_is_ahead.load(); });
    for (int k = 0; k < 2; ++k) {
      rank.transport->Label(70 + k);
      (rank.index == 0 ? all.Receive({&buffers[k], 1}, 1) : all.Send({&buffers[k], 1}, 0))->Wait();
    }
    if (rank.index == 0) {
      AwaitCondition([&] { return rank.transport->Poll().oldest_unfinished == 70; });
      receiver_is_ahead = true;
    }
    rank.transport->Synchronize();
    AwaitCondition([&] { return !rank.transport->Poll().oldest_unfinished; });
    CHECK(buffers[1].equal(Filled(4, 1)));
  });
}

TEST_CASE("compute on other memory goes on while a transfer is stuck") {
  std::atomic<bool> computed = false;
  Job{}.RunClean([&](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const Tensors halves = Filled(8, 1).chunk(2);
    if (rank.index == 1) AwaitCondition([&] { return computed.load(); });
    const auto transfer = all.AllReduce(halves[0], Reduction::kSum);
    halves[1].add_(4);
    computed = true;
    transfer->Wait();
    CHECK(halves[0].add(halves[1]).equal(Filled(4, 7)));
  });
}

TEST_CASE("a transfer keeps its tensors until it is waited for, and no longer") {
  Job{}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    at::Tensor tensor = Filled(4, 1);
    const auto memory = tensor.storage().getWeakStorageImpl();
    const auto transfer = all.AllReduce(std::exchange(tensor, {}), Reduction::kSum);
    CHECK_FALSE(memory.expired());
    transfer->Wait();
    CHECK(memory.expired());
  });
}

TEST_CASE("after Connect, a step connects nothing and holds the host once") {
  constexpr int kSteps = 200;
  Job{.world = 3}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    CHECK(rank.log->channels_connected == 4);
    const int host_waits = rank.log->host_waits;
    const at::Tensor buffer = Filled(4, 0);
    for (int step = 0; step < kSteps; ++step) {
      if (rank.index > 0) all.Receive({&buffer, 1}, rank.index - 1)->Wait();
      buffer.add_(1);
      if (rank.index < 2) all.Send({&buffer, 1}, rank.index + 1)->Wait();
      all.Broadcast(buffer, 2)->Wait();
      rank.transport->Synchronize();
    }
    CHECK(buffer.equal(Filled(4, 3 * kSteps)));
    CHECK(rank.log->channels_connected == 4);
    CHECK(rank.log->host_waits == host_waits + kSteps);
    CHECK(rank.log->events_created <= 1 + 3);  // The compute mark, and a step's transfers.
  });
}

TEST_CASE("after Connect, a collective of any size finds its buffers") {
  Job{.world = 3, .warm_up_bytes = 1 << 18}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const int connected = rank.log->algorithms_connected;
    CHECK(connected == 3 * 3 + 1);
    for (const int64_t count : {1, 1000, 100'000}) {
      const at::Tensor whole = Filled(3 * count, 1), part = Filled(count, 0);
      all.AllReduce(whole, Reduction::kSum)->Wait();
      all.ReduceScatter(part, whole)->Wait();
      all.AllGather(whole, part)->Wait();
      all.Broadcast(whole, 1)->Wait();
      CHECK(whole.equal(Filled(3 * count, 9)));
    }
    CHECK(rank.log->algorithms_connected == connected);
  });
}

TEST_CASE("the communicator for totals has one channel, and connects nothing for large sizes") {
  Job{.warm_up_bytes = 1 << 18}.RunClean([](Rank& rank) {
    Communicator& totals = rank.ConnectAll(kTotalsName);
    totals.AllReduce(Filled(64, 1, at::kDouble), Reduction::kSum)->Wait();
    CHECK(rank.log->algorithms_connected == 3 * 2 + 1);
    CHECK(rank.log->comms_with_one_channel == 1);
    rank.ConnectAll();
    CHECK(rank.log->comms_with_one_channel == 1);
  });
}

TEST_CASE("closing lets traffic end, and aborts nothing") {
  const std::vector<Outcome> outcomes = Job{}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const at::Tensor buffer = Filled(1 << 20, rank.index);
    if (rank.index == 1) {
      all.Send({&buffer, 1}, 0)->Wait();
      return rank.transport.reset();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    all.Receive({&buffer, 1}, 1)->Wait();
    CHECK(buffer.equal(Filled(1 << 20, 1)));
  });
  for (const Outcome& outcome : outcomes) CHECK(outcome.log->comms_aborted == 0);
}

// Each operation's buffers are computed on just before it, and again just after.
void UseEveryOperation(Rank& rank) {
  Communicator& all = rank.ConnectAll();
  const at::Tensor part = Filled(2, 1);
  const at::Tensor whole = Filled(4, 1);
  const int peer = 1 - rank.index;
  const std::vector<std::function<std::unique_ptr<Transfer>()>> operations = {
      [&] { return peer == 1 ? all.Send({&part, 1}, peer) : all.Receive({&part, 1}, peer); },
      [&] { return peer == 0 ? all.Send({&part, 1}, peer) : all.Receive({&part, 1}, peer); },
      [&] { return all.AllReduce(part, Reduction::kSum); },
      [&] { return all.Broadcast(part, 0); },
      [&] { return all.AllGather(whole, part); },
      [&] { return all.ReduceScatter(part, whole); }};
  for (const auto& issue : operations) {
    issue()->Wait();
    part.add_(1);
    whole.add_(1);
  }
  rank.transport->Synchronize();
}

TEST_CASE("removing any one event wait is caught") {
  const int waits = Job{}.RunClean(UseEveryOperation)[0].log->stream_waits;
  REQUIRE(waits == 2 * (5 + 6));  // Two for each transfer, five of which warm the channels.
  for (int dropped = 0; dropped < waits; ++dropped) {
    CAPTURE(dropped);
    const Job job{.first_rank = {.drops_wait = [&](int index) { return index == dropped; }}};
    const Outcome outcome = job.Run(UseEveryOperation)[0];
    CHECK(Text(outcome.error) == doctest::Contains("unordered access"));
  }
}

}  // namespace
}  // namespace ppc::nccl_double
