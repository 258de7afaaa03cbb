#include "thread_ranks.h"

#include <mutex>
#include <set>

namespace ppc::nccl_double {
namespace {

class RunningTransports {
 public:
  void Add(Transport* transport) {
    const std::scoped_lock lock(mutex_);
    transports_.insert(transport);
    if (failed_) transport->Abort();
  }

  void Remove(Transport* transport, bool failed) {
    const std::scoped_lock lock(mutex_);
    if (failed && !std::exchange(failed_, true)) {
      for (Transport* running : transports_) running->Abort();
    }
    transports_.erase(transport);
  }

 private:
  std::mutex mutex_;
  std::set<Transport*> transports_;
  bool failed_ = false;
};

// Lets the body destroy its transport at a moment of its own choosing.
class Registered final : public Transport {
 public:
  Registered(std::unique_ptr<Transport> inner, RunningTransports& running, const Outcome& outcome)
      : inner_(std::move(inner)), running_(running), outcome_(outcome) {
    running_.Add(inner_.get());
  }
  ~Registered() override { running_.Remove(inner_.get(), !outcome_.error.empty()); }

  Communicator& Connect(const CommunicatorSpec& spec) override { return inner_->Connect(spec); }
  void Label(int64_t label) override { inner_->Label(label); }
  void Synchronize() override { inner_->Synchronize(); }
  TransportHealth Poll() override { return inner_->Poll(); }
  void Abort() override { inner_->Abort(); }

 private:
  std::unique_ptr<Transport> inner_;
  RunningTransports& running_;
  const Outcome& outcome_;
};

}  // namespace

std::vector<Outcome> Job::Run(const std::function<void(Rank&)>& body) const {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<Outcome> outcomes(world);
  RunningTransports running;
  const auto run_rank = [&](int index) {
    Outcome& outcome = outcomes[index];
    Options options = index == 0 ? first_rank : Options();
    options.log = outcome.log;
    auto transport = MakeNcclTransportOn(MakeApi(options), {store, index, world, at::kCPU, timeout},
                                         warm_up_bytes);
    Rank rank{index, world, outcome.log,
              std::make_unique<Registered>(std::move(transport), running, outcome)};
    try {
      body(rank);
    } catch (const std::exception& error) {
      outcome.error = error.what();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(world);
  for (int index = 0; index < world; ++index) threads.emplace_back(run_rank, index);
  threads.clear();
  return outcomes;
}

std::vector<Outcome> Job::RunClean(const std::function<void(Rank&)>& body) const {
  std::vector<Outcome> outcomes = Run(body);
  for (const Outcome& outcome : outcomes) {
    CHECK(Text(outcome.error) == "");
    CHECK(Text(outcome.log->fault()) == "");
  }
  return outcomes;
}

void AwaitCondition(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      FAIL_CHECK("a condition never held");
      return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace ppc::nccl_double
