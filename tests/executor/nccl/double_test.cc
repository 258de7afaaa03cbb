// The double catches what it claims to: each case breaks one rule on purpose.
#include <ATen/ops/cat.h>

#include <atomic>

#include "thread_ranks.h"

namespace ppc::nccl_double {
namespace {

using doctest::Contains;
using namespace std::chrono_literals;

// Returns the fault, if any, when rank 0 runs `meanwhile` during a send or a receive.
doctest::String FaultDuring(bool sending, const std::function<void(const at::Tensor&)>& meanwhile) {
  const auto outcomes = Job{}.Run([&](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const at::Tensor buffer = Filled(4, 1);
    const int peer = 1 - rank.index;
    const auto transfer = sending == (rank.index == 0) ? all.Send({&buffer, 1}, peer)
                                                       : all.Receive({&buffer, 1}, peer);
    // Even a transfer that has ended is unordered until it is waited for.
    std::this_thread::sleep_for(2ms);
    if (rank.index == 0) meanwhile(buffer);
    transfer->Wait();
    rank.transport->Synchronize();
  });
  return Text(outcomes[0].log->fault());
}

TEST_CASE("compute may read a buffer that is being sent, and nothing more") {
  const auto reads = [](const at::Tensor& buffer) { buffer.sum(); };
  const auto writes = [](const at::Tensor& buffer) { buffer[3].zero_(); };
  const auto reads_in_list = [](const at::Tensor& buffer) { at::cat({buffer, buffer}); };
  const auto views = [](const at::Tensor& buffer) {
    buffer.view({2, 2}).t().detach().new_zeros(1);
  };
  CHECK(FaultDuring(true, reads) == "");
  CHECK(FaultDuring(true, writes) ==
        "unordered access: aten::zero_ writes 4 bytes on the compute stream, and no event puts it "
        "after ncclSend reads 16 bytes on the communication stream");
  CHECK(FaultDuring(false, reads) == Contains("aten::sum reads 16 bytes"));
  CHECK(FaultDuring(false, reads_in_list) == Contains("aten::cat reads"));
  CHECK(FaultDuring(false, views) == "");
}

TEST_CASE("freeing a buffer in flight is a fault") {
  const auto frees = [](const at::Tensor& buffer) { buffer.storage().set_data_ptr({}); };
  CHECK(FaultDuring(true, frees) == Contains("freeing a tensor writes 16 bytes"));
}

TEST_CASE("sizes must match") {
  const auto outcomes = Job{}.Run([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const at::Tensor buffer = Filled(1 + rank.index, 0);
    const auto transfer =
        rank.index == 0 ? all.Send({&buffer, 1}, 1) : all.Receive({&buffer, 1}, 0);
    AwaitCondition([&] { return !rank.log->fault().empty(); });
  });
  for (const Outcome& outcome : outcomes) {
    CHECK(Text(outcome.log->fault()) ==
          "size mismatch: a send of 4 bytes meets a receive of 8 bytes");
  }
}

TEST_CASE("collectives must match, even in a type of the same width") {
  const auto outcomes = Job{}.Run([](Rank& rank) {
    const at::Tensor buffer = Filled(1, 0, rank.index == 0 ? at::kFloat : at::kInt);
    const auto transfer = rank.ConnectAll().AllReduce(buffer, Reduction::kSum);
    AwaitCondition([&] { return !rank.log->fault().empty(); });
  });
  CHECK(Text(outcomes[0].log->fault()) ==
        Contains("but member 1 runs ncclAllReduce of 4 bytes of Int"));
}

TEST_CASE("nothing is buffered, so two ranks that both send first are stuck") {
  Job{}.RunClean([](Rank& rank) {
    Communicator& all = rank.ConnectAll();
    const at::Tensor out = Filled(1, 0, at::kByte), in = Filled(1, 0, at::kByte);
    rank.transport->Label(1);
    const auto send = all.Send({&out, 1}, 1 - rank.index);
    rank.transport->Label(2);
    const auto receive = all.Receive({&in, 1}, 1 - rank.index);
    std::this_thread::sleep_for(100ms);
    AwaitCondition([&] { return rank.transport->Poll().oldest_unfinished == 1; });
  });
}

// A communicator of one, on the vendor calls themselves.
class Bare {
 public:
  Bare() { AwaitReady(); }
  ~Bare() {
    api->CommAbort(comm);
    api->DestroyStream(stream);
  }

  void AwaitReady() const {
    AwaitCondition([&] { return api->CommIsReady(comm); });
  }

  void Broadcast() {
    api->GroupStart();
    api->Broadcast(&word, sizeof(word), 0, comm, stream);
    api->GroupEnd();
  }

  std::shared_ptr<Log> log = std::make_shared<Log>();
  std::unique_ptr<nccl::VendorApi> api = MakeApi({.log = log});
  nccl::Stream stream = api->CreateStream();
  nccl::Comm comm = api->CommInitRank(1, api->GetUniqueId(), 0, nccl::Channels::kOne);
  int word = 0;
};

TEST_CASE_FIXTURE(Bare, "a communicator must be polled between two groups") {
  Broadcast();
  AwaitReady();
  Broadcast();
  CHECK_THROWS_WITH(Broadcast(), Contains("in progress"));
}

TEST_CASE_FIXTURE(Bare, "two threads must not be inside NCCL at once") {
  api->GroupStart();
  const std::jthread watchdog([&] { CHECK_THROWS(api->CommIsReady(comm)); });
  AwaitCondition([&] { return log->fault() == "two threads are inside NCCL at once"; });
  api->GroupEnd();
}

TEST_CASE("handles must be freed") {
  const auto log = std::make_shared<Log>();
  auto api = MakeApi({.log = log});
  nccl::Event event = api->CreateEvent();
  api.reset();
  CHECK(Text(log->fault()) == Contains("leaked"));
  MakeApi({.log = log})->DestroyEvent(event);
}

}  // namespace
}  // namespace ppc::nccl_double
