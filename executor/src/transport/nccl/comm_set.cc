#include "transport/nccl/comm_set.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <thread>
#include <utility>

namespace ppc::nccl {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A launch ends within this time, and a sleep would multiply its cost.
constexpr auto kSpinTime = 300us;

// Later sleeps grow with the wait, so that they add at most about 1% to it.
void Pause(Clock::duration waited) {
  if (waited < kSpinTime) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 100, 5ms));
  }
}

}  // namespace

UniqueId CommSet::NewId() {
  const auto lock = EnterNccl();
  return api_.GetUniqueId();
}

Comm CommSet::Open(std::string name, int size, const UniqueId& id, int rank, Channels channels) {
  auto lock = EnterNccl();
  Comm comm = last_called_ = api_.CommInitRank(size, id, rank, channels);
  entries_.push_back({std::move(name), comm});
  lock.unlock();
  AwaitReady(comm);
  return comm;
}

void CommSet::Launch(Comm comm, c10::function_ref<void()> calls) {
  {
    const auto lock = EnterNccl();
    last_called_ = comm;
    api_.GroupStart();
    try {
      calls();
    } catch (...) {
      api_.GroupEnd();  // An open group would swallow this thread's later calls, aborts included.
      throw;
    }
    api_.GroupEnd();
  }
  AwaitReady(comm);
}

void CommSet::Await(c10::function_ref<bool()> done) {
  const Clock::time_point start = Clock::now();
  while (true) {
    // In this order: an abort or an error also ends the kernels, and spoils their results.
    const bool finished = done();
    {
      const auto lock = EnterNccl();
      CheckAll();
    }
    if (finished) return;
    const Clock::time_point now = Clock::now();
    if (deadline_ && now > *deadline_) throw DeadlineExpired();
    Pause(now - start);
  }
}

void CommSet::WithDeadline(std::chrono::milliseconds timeout, c10::function_ref<void()> action) {
  deadline_ = Clock::now() + timeout;
  const auto reset = c10::make_scope_exit([&] { deadline_.reset(); });
  action();
}

std::optional<std::string> CommSet::FindError() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return std::nullopt;
  try {
    CheckAll();
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void CommSet::ThrowIfAborted() const {
  if (aborted_) throw std::runtime_error("the NCCL transport was aborted");
}

void CommSet::Close() {
  auto lock = EnterNccl();
  for (const Entry& entry : entries_) api_.CommFinalize(entry.comm);
  lock.unlock();
  Await([&] {
    const auto lock = EnterNccl();
    return std::ranges::all_of(entries_, [&](const Entry& entry) { return IsReady(entry); });
  });
  lock.lock();
  for (const Entry& entry : std::exchange(entries_, {})) api_.CommDestroy(entry.comm);
}

void CommSet::Abort() noexcept {
  aborted_ = true;
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) return;
  // An abort first joins the thread on which NCCL makes the communicator's last call. The driver
  // can hold that thread until another communicator's kernel ends, so those are told to stop
  // before.
  std::ranges::stable_partition(entries_,
                                [&](const Entry& entry) { return entry.comm != last_called_; });
  // One by one, an abort would wait for kernels that are stuck behind another communicator's.
  try {
    api_.GroupStart();
    for (const Entry& entry : std::exchange(entries_, {})) api_.CommAbort(entry.comm);
    api_.GroupEnd();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ppc: warning: while aborting the NCCL transport, %s\n", error.what());
  }
}

std::unique_lock<std::mutex> CommSet::EnterNccl() {
  ThrowIfAborted();  // Also before the lock, which an abort holds for as long as it takes.
  std::unique_lock lock(mutex_);
  ThrowIfAborted();
  return lock;
}

bool CommSet::IsReady(const Entry& entry) {
  try {
    return api_.CommIsReady(entry.comm);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("on communicator `{}`, {}", entry.name, error.what()));
  }
}

void CommSet::CheckAll() {
  for (const Entry& entry : entries_) IsReady(entry);
}

void CommSet::AwaitReady(Comm comm) {
  Await([&] {
    const auto lock = EnterNccl();
    return IsReady(*std::ranges::find(entries_, comm, &Entry::comm));
  });
}

}  // namespace ppc::nccl
