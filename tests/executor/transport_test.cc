// The CPU transport by itself: its two routes, its limits, and its abort.
#include <sched.h>

#include <filesystem>
#include <fstream>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "ppc/executor/c10d_transport.h"
#include "precompiled.h"
#include "ranks.h"

namespace ppc::test {
namespace {

using namespace std::chrono_literals;

void OnTwoRanks(const std::function<void(Transport&, Communicator&)>& body) {
  CheckAllPassed(RunAsProcesses(2, [&](const Rank& rank) {
    const int own = rank.rendezvous.rank;
    const auto transport = MakeCpuTransport({rank.rendezvous.store, own, 2, at::kCPU, 60s});
    body(*transport, transport->Connect({"pair", {0, 1}, {1 - own}}));
    rank.rendezvous.store->set(fmt::format("done/{}", own), std::string("yes"));
    if (own == 0) rank.rendezvous.store->wait({"done/1"});
  }));
}

// Of every seven, one fills much of a ring, and one is too large for shared memory.
Tensors Message(int number) {
  const int size = number % 7 == 6 ? 300'000 : number % 7 == 3 ? 200'000 : 1;
  return {at::arange(size + number, at::kInt) + number, at::full({3}, number % 2, at::kBool)};
}

TEST_CASE("messages keep their order over both routes, with many more open than a ring holds") {
  constexpr int kCount = 200;
  OnTwoRanks([](Transport&, Communicator& pair) {
    std::vector<Tensors> buffers;
    std::vector<std::unique_ptr<Transfer>> transfers;
    if (pair.rank() == 1) std::this_thread::sleep_for(100ms);
    for (int number = 0; number < kCount; ++number) {
      Tensors& message = buffers.emplace_back(Message(number));
      if (pair.rank() == 1) std::ranges::for_each(message, &at::Tensor::zero_);
      transfers.push_back(pair.rank() == 0 ? pair.Send(message, 1) : pair.Receive(message, 0));
    }
    // The sender must get here though no receive has been waited for.
    pair.AllReduce(at::ones({1}), Reduction::kSum)->Wait();
    for (int number = kCount - 1; number >= 0; --number) transfers[number]->Wait();
    for (int number = 0; number < kCount; ++number) {
      Expect(std::ranges::equal(buffers[number], Message(number), &at::Tensor::equal));
    }
  });
}

TEST_CASE("shared memory has no name left once the ranks are connected") {
  OnTwoRanks([](Transport&, Communicator& pair) {
    pair.AllReduce(at::ones({1}), Reduction::kSum)->Wait();
    std::ifstream maps("/proc/self/maps");
    int mailboxes = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.find("/ppc-") == std::string::npos || line.find("/shm/") == std::string::npos)
        continue;
      ExpectContains(line, "(deleted)");
      ++mailboxes;
    }
    Expect(mailboxes == 2);
  });
}

TEST_CASE("Gloo's I/O thread takes no core on waking, and the caller's thread is as it was") {
  OnTwoRanks([](Transport&, Communicator&) {
    int found = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      if (name != "gloo_tcp_loop") continue;
      Expect(sched_getscheduler(std::stoi(task.path().filename())) == SCHED_BATCH);
      ++found;
    }
    Expect(found == 1, "Gloo has one I/O thread");
    Expect(sched_getscheduler(0) == SCHED_OTHER);
  });
}

TEST_CASE("a small message of the wrong size is an error") {
  OnTwoRanks([](Transport&, Communicator& pair) {
    const Tensors message{at::zeros({2 + pair.rank()})};
    if (pair.rank() == 0) return pair.Send(message, 1)->Wait();
    ExpectThrow<std::exception>([&] { pair.Receive(message, 0)->Wait(); },
                                "a message of 8 bytes met a receive of 12");
  });
}

TEST_CASE("an abort ends a wait on either route, and one for a collective") {
  for (const int number : {0, 6, -1}) {
    OnTwoRanks([&](Transport& transport, Communicator& pair) {
      if (pair.rank() == 0) return;
      const auto transfer = number < 0 ? pair.AllReduce(at::ones({1}), Reduction::kSum)
                                       : pair.Receive(Message(number), 0);
      const std::jthread watchdog([&] {
        std::this_thread::sleep_for(50ms);
        transport.Abort();
      });
      ExpectThrow<std::exception>([&] { transfer->Wait(); }, "aborted");
    });
  }
}

TEST_CASE("an abort ends the wait for a peer that never connects") {
  CheckAllPassed(RunAsProcesses(1, [](const Rank& rank) {
    const auto transport =
        MakeC10dTransport({rank.rendezvous.store, 0, 2}, [](const auto&, int, int) {
          std::this_thread::sleep_for(1h);
          return c10::intrusive_ptr<c10d::Backend>();
        });
    const std::jthread watchdog([&] { transport->Abort(); });
    ExpectThrow<std::exception>([&] { transport->Connect({"pair", {0, 1}}); }, "aborted");
  }));
}

}  // namespace
}  // namespace ppc::test
