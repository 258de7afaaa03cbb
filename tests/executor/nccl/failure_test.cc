// The NCCL transport when a peer, the network or the caller fails.
#include <atomic>
#include <stdexcept>

#include "thread_ranks.h"

namespace ppc::nccl_double {
namespace {

using doctest::Contains;
using namespace std::chrono_literals;

// Rank 0 runs `body`, while rank 1 is connected but does nothing.
Outcome WithFrozenPeer(const Job& job, const std::function<void(Rank&, Communicator&)>& body) {
  std::atomic<bool> done = false;
  const auto outcomes = job.Run([&](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    if (rank.index == 1) return AwaitCondition([&] { return done.load(); });
    const std::shared_ptr<void> release_peer(nullptr, [&](void*) { done = true; });
    body(rank, all);
  });
  CHECK(Text(outcomes[0].error) == "");
  return outcomes[0];
}

std::jthread AbortOnceStuck(Transport& transport) {
  return std::jthread([&transport] {
    AwaitCondition([&] { return transport.Poll().oldest_unfinished.has_value(); });
    transport.Abort();
  });
}

TEST_CASE("an abort ends a blocked wait, and every later call throws") {
  const Outcome outcome = WithFrozenPeer({}, [](Rank& rank, Communicator& all) {
    const at::Tensor first = Filled(4, 0), second = Filled(4, 0);
    all.Receive({&first, 1}, 1)->Wait();
    const auto later = all.Receive({&second, 1}, 1);
    const std::jthread watchdog = AbortOnceStuck(*rank.transport);
    CHECK_THROWS_WITH(rank.transport->Synchronize(), Contains("aborted"));
    CHECK_THROWS_WITH(later->Wait(), Contains("aborted"));
    CHECK_THROWS_WITH((void)all.Send({&first, 1}, 1), Contains("aborted"));
    CHECK_THROWS_WITH(rank.ConnectAll("another"), Contains("aborted"));
  });
  CHECK(Text(outcome.log->fault()) == "");
  CHECK(outcome.log->comms_aborted == 1);
}

TEST_CASE("an abort ends kernels that are stuck behind another communicator's") {
  std::atomic<bool> done = false;
  Job{}.RunClean([&](Rank& rank) {
    Communicator& older = rank.ConnectAll("older");
    Communicator& newer = rank.ConnectAll("newer");
    if (rank.index == 1) return AwaitCondition([&] { return done.load(); });
    const auto stuck = newer.AllReduce(Filled(1, 0), Reduction::kSum);
    const auto behind = older.AllReduce(Filled(1, 0), Reduction::kSum);
    rank.transport->Abort();
    AwaitCondition([&] { return !rank.transport->Poll().oldest_unfinished; });
    done = true;
  });
}

TEST_CASE("an abort ends a stuck kernel before it waits for the launch that this holds up") {
  for (const bool older_is_stuck : {false, true}) {
    std::atomic<bool> queue_is_full = false;
    std::atomic<bool> is_held = false;
    const auto holds_launch = [&] { return is_held = queue_is_full.load(); };
    std::atomic<bool> done = false;
    Job{.first_rank = {.holds_launch = holds_launch}}.RunClean([&](Rank& rank) {
      Communicator& older = rank.ConnectAll("older");
      Communicator& newer = rank.ConnectAll("newer");
      if (rank.index == 1) return AwaitCondition([&] { return done.load(); });
      const auto stuck = (older_is_stuck ? older : newer).AllReduce(Filled(1, 0), Reduction::kSum);
      queue_is_full = true;
      const std::jthread watchdog([&] {
        AwaitCondition([&] { return is_held.load(); });
        rank.transport->Abort();
        done = true;
      });
      CHECK_THROWS_WITH((void)(older_is_stuck ? newer : older).Broadcast(Filled(1, 0), 0),
                        Contains("aborted"));
    });
  }
}

TEST_CASE("an asynchronous error reaches both the watchdog and a blocked wait") {
  WithFrozenPeer({}, [](Rank& rank, Communicator& all) {
    const at::Tensor buffer = Filled(4, 0);
    all.Receive({&buffer, 1}, 1)->Wait();
    CHECK_FALSE(rank.transport->Poll().error);
    rank.log->Fault("the link is down");
    CHECK_THROWS_WITH(rank.transport->Synchronize(), "on communicator `all`, the link is down");
    AwaitCondition(
        [&] { return rank.transport->Poll().error == "on communicator `all`, the link is down"; });
    rank.transport->Abort();
  });
}

TEST_CASE("a kernel's fault reaches the watchdog") {
  std::atomic<bool> faulted = false;
  const auto on_query = [&] {
    if (faulted) throw std::runtime_error("an illegal memory access");
  };
  WithFrozenPeer({.first_rank = {.on_query = on_query}}, [&](Rank& rank, Communicator& all) {
    const auto transfer = all.AllReduce(Filled(1, 0), Reduction::kSum);
    faulted = true;
    AwaitCondition([&] { return rank.transport->Poll().error == "an illegal memory access"; });
  });
}

TEST_CASE("a driver that blocks a query holds up neither Poll nor Abort") {
  std::atomic<bool> locked = false;
  std::atomic<bool> entered = false;
  const auto on_query = [&] {
    if (locked) entered = true;
    AwaitCondition([&] { return !locked; });
  };
  WithFrozenPeer({.first_rank = {.on_query = on_query}}, [&](Rank& rank, Communicator& all) {
    const auto transfer = all.AllReduce(Filled(1, 0), Reduction::kSum);
    locked = true;
    AwaitCondition([&] { return entered.load(); });
    CHECK_FALSE(rank.transport->Poll().error);
    rank.transport->Abort();
    CHECK(rank.log->comms_aborted == 1);
    locked = false;
  });
}

TEST_CASE("a dropped transfer keeps its tensors until its kernel has been ended") {
  const Outcome outcome = WithFrozenPeer({}, [](Rank& rank, Communicator& all) {
    at::Tensor tensor = Filled(4, 1);
    const auto memory = tensor.storage().getWeakStorageImpl();
    (void)all.AllReduce(std::exchange(tensor, {}), Reduction::kSum);
    CHECK_FALSE(memory.expired());
    rank.transport.reset();
    CHECK(memory.expired());
  });
  CHECK(Text(outcome.log->fault()) == "");
  CHECK(outcome.log->comms_aborted == 1);
}

TEST_CASE("a transfer may outlive its transport") {
  const Outcome outcome = WithFrozenPeer({}, [](Rank& rank, Communicator& all) {
    const auto transfer = all.AllReduce(Filled(1, 0), Reduction::kSum);
    rank.transport.reset();
    CHECK_THROWS_WITH(transfer->Wait(), Contains("aborted"));
  });
  CHECK(Text(outcome.log->fault()) == "");
}

TEST_CASE("closing gives up on a frozen peer at the deadline") {
  const Outcome outcome = WithFrozenPeer({.timeout = 1500ms}, [](Rank& rank, Communicator& all) {
    const at::Tensor buffer = Filled(4, 0);
    all.Send({&buffer, 1}, 1)->Wait();
    rank.transport.reset();
  });
  CHECK(Text(outcome.log->fault()) == "");
  CHECK(outcome.log->comms_aborted == 1);
}

TEST_CASE("Connect names the ranks that did not come") {
  const auto error_of = [](int present) {
    return Text(Job{.world = 3, .timeout = 100ms}
                    .Run([&](Rank& rank) {
                      if (rank.index == present) rank.ConnectAll("data");
                    })[present]
                    .error);
  };
  CHECK(error_of(0) ==
        "rank 0 could not connect communicator `data` within 0.1 s: ranks 1, 2 did not come");
  CHECK(error_of(1) == Contains("ranks 0, 2 did not come"));
}

TEST_CASE("Connect reports members that came but could not be joined") {
  // Rank 1 does not list rank 0 in turn, so their channel never connects.
  const auto outcomes = Job{.timeout = 1500ms}.Run([](Rank& rank) {
    rank.transport->Connect(
        {.name = "pipe", .ranks = {0, 1}, .peers = std::vector<int>(1 - rank.index, 1)});
  });
  CHECK(Text(outcomes[0].error + outcomes[1].error) == Contains("all members came"));
}

TEST_CASE("an abort ends a Connect") {
  const auto outcomes = Job{}.Run([](Rank& rank) {
    if (rank.index == 1) return static_cast<void>(rank.ConnectAll());
    std::this_thread::sleep_for(20ms);
    throw std::runtime_error("rank 0 fails at start-up");
  });
  CHECK(Text(outcomes[1].error) == Contains("aborted"));
}

TEST_CASE("bad arguments are refused before they reach NCCL") {
  Job{}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const at::Tensor four = Filled(4, 1);
    const at::Tensor strided = four.slice(0, 0, 4, 2);
    const at::Tensor elsewhere = four.to(at::kMeta);
    CHECK_THROWS_WITH((void)all.Send({&four, 1}, rank.index), Contains("has no channel"));
    CHECK_THROWS_WITH((void)all.Receive({&four, 1}, 2), Contains("no channel to member 2"));
    CHECK_THROWS_WITH((void)all.Broadcast(four, 2), Contains("the members are 0 to 1"));
    CHECK_THROWS_WITH((void)all.Broadcast(strided, 0), Contains("not contiguous"));
    CHECK_THROWS_WITH((void)all.Broadcast(elsewhere, 0), Contains("is on `meta`"));
    CHECK_THROWS_WITH((void)all.AllReduce(four.gt(0), Reduction::kMax), Contains("reduce Bool"));
    CHECK_THROWS_WITH((void)all.AllGather(four, four), Contains("2 parts of 4 x Float"));
    CHECK_THROWS_WITH((void)all.ReduceScatter(Filled(2, 0, at::kInt), four), Contains("2 x Int"));
    CHECK_THROWS_WITH(rank.transport->Connect({"others", {5, 6}}), Contains("is no member"));

    const auto transfer = all.AllReduce(four, Reduction::kSum);
    transfer->Wait();
    CHECK_THROWS_WITH(transfer->Wait(), Contains("twice"));
    CHECK(four.equal(Filled(4, 2)));
  });
}

}  // namespace
}  // namespace ppc::nccl_double
