#include <algorithm>
#include <stdexcept>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "faults/watchdog.h"

namespace ppc::runtime {
namespace {

// A wait in the store itself could not be ended early, so this one polls.
class PollingStore : public c10d::PrefixStore {
 public:
  PollingStore(const std::string& prefix, c10::intrusive_ptr<c10d::Store> store,
               const Watchdog& watchdog)
      : PrefixStore(prefix, std::move(store)), stopping_(watchdog.StopSignal()) {}

  void wait(const std::vector<std::string>& keys) override {
    constexpr std::chrono::microseconds kLongestPause(100'000);
    std::chrono::microseconds pause(200);
    while (true) {
      if (stopping_()) throw std::runtime_error("the job has stopped");
      if (check(keys)) return;
      std::this_thread::sleep_for(pause);
      pause = std::min(pause + pause / 4, kLongestPause);
    }
  }

  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds&) override {
    wait(keys);
  }

  std::vector<uint8_t> get(const std::string& key) override {
    wait({key});
    return PrefixStore::get(key);
  }

  std::vector<std::vector<uint8_t>> multiGet(const std::vector<std::string>& keys) override {
    wait(keys);
    return PrefixStore::multiGet(keys);
  }

 private:
  std::function<bool()> stopping_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> WatchedStore(const std::string& prefix,
                                             c10::intrusive_ptr<c10d::Store> store,
                                             const Watchdog& watchdog) {
  return c10::make_intrusive<PollingStore>(prefix, std::move(store), watchdog);
}

}  // namespace ppc::runtime
