#include "transport/nccl/nccl_transport.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "transport/nccl/comm_stream.h"
#include "transport/nccl/nccl_communicator.h"
#include "transport/totals.h"

namespace ppc {
namespace nccl {
namespace {

// Every rank of a large job asks the one store.
constexpr std::chrono::milliseconds kStorePollInterval{5};
constexpr std::chrono::milliseconds kHealthInterval{20};
constexpr int64_t kTotalsWarmUpBytes = 16 << 10;

std::string ArrivalKey(const CommunicatorSpec& spec, int rank) {
  return fmt::format("{}/arrived/{}", spec.name, rank);
}

// Where each rank is shown one GPU, only NCCL can tell that it is the same. Its wording has
// changed.
bool ReportsSharedGpu(std::string_view error) {
  return error.find("Duplicate GPU") != std::string_view::npos ||
         error.find("using the same GPU") != std::string_view::npos;
}

// Asks the device on a thread of its own. Even a query can block on a lock of the driver, which a
// cudaFree holds while it waits for a stuck kernel, and the watchdog must stay free to abort.
class HealthMonitor {
 public:
  explicit HealthMonitor(CommStream& stream)
      : thread_([this, &stream](const std::stop_token& stop) { Run(stream, stop); }) {}

  TransportHealth latest() {
    const std::scoped_lock lock(mutex_);
    return latest_;
  }

 private:
  void Run(CommStream& stream, const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      TransportHealth health = stream.Inspect();
      std::unique_lock lock(mutex_);
      if (!health.error) health.error = latest_.error;
      latest_ = std::move(health);
      sleeper_.wait_for(lock, stop, kHealthInterval, [] { return false; });
    }
  }

  std::mutex mutex_;
  std::condition_variable_any sleeper_;
  TransportHealth latest_;
  std::jthread thread_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(std::unique_ptr<VendorApi> api, TransportContext context, int64_t warm_up_bytes)
      : context_(std::move(context)),
        warm_up_bytes_(warm_up_bytes),
        stream_(std::make_shared<CommStream>(std::move(api))) {}

  ~NcclTransport() override { stream_->Close(context_.timeout); }

  Communicator& Connect(const CommunicatorSpec& spec) override {
    const int rank = RankIn(spec);
    try {
      stream_->comms().WithDeadline(context_.timeout, [&] { Join(spec, rank); });
    } catch (const DeadlineExpired&) {
      Abort();
      throw std::runtime_error(DescribeTimeout(spec));
    } catch (const std::runtime_error& error) {
      if (!ReportsSharedGpu(error.what())) throw;
      throw std::runtime_error(
          fmt::format("{}; each rank needs its own GPU, so start fewer on a node, or, to run on "
                      "the CPU, pass device=\"cpu\"",
                      error.what()));
    }
    return communicators_.back();
  }

  void Label(int64_t label) override { stream_->Label(label); }
  void Synchronize() override { stream_->Synchronize(); }
  TransportHealth Poll() override { return monitor_.latest(); }
  void Abort() override { stream_->comms().Abort(); }

 private:
  int RankIn(const CommunicatorSpec& spec) const {
    const auto self = std::ranges::find(spec.ranks, context_.rank);
    if (self == spec.ranks.end()) {
      throw std::invalid_argument(
          fmt::format("rank {} is no member of communicator `{}`", context_.rank, spec.name));
    }
    return static_cast<int>(self - spec.ranks.begin());
  }

  void Join(const CommunicatorSpec& spec, int rank) {
    context_.store->set(ArrivalKey(spec, context_.rank), std::vector<uint8_t>{1});
    const int size = static_cast<int>(spec.ranks.size());
    const bool is_small = IsForTotals(spec);
    Comm comm = stream_->comms().Open(spec.name, size, ShareId(spec, rank), rank,
                                      is_small ? Channels::kOne : Channels::kAsNcclChooses);
    communicators_.emplace_back(*stream_, comm, spec, rank, context_.device)
        .Warm(is_small ? std::min(warm_up_bytes_, kTotalsWarmUpBytes) : warm_up_bytes_);
  }

  UniqueId ShareId(const CommunicatorSpec& spec, int rank) {
    const std::string key = spec.name + "/id";
    if (rank == 0) {
      UniqueId id = stream_->comms().NewId();
      context_.store->set(key, id);
      return id;
    }
    // A blocking get could not be aborted, and would keep the watchdog from the store.
    stream_->comms().Await([&] {
      if (context_.store->check({key})) return true;
      std::this_thread::sleep_for(kStorePollInterval);
      return false;
    });
    return context_.store->get(key);
  }

  std::string DescribeTimeout(const CommunicatorSpec& spec) const {
    std::vector<int> absent = spec.ranks;
    std::erase_if(absent,
                  [&](int rank) { return context_.store->check({ArrivalKey(spec, rank)}); });
    const std::string cause =
        absent.empty()
            ? "all members came, but NCCL could not join them; run with NCCL_DEBUG=INFO, and check "
              "NCCL_SOCKET_IFNAME"
            : fmt::format("{} {} did not come", absent.size() == 1 ? "rank" : "ranks",
                          fmt::join(absent, ", "));
    return fmt::format("rank {} could not connect communicator `{}` within {} s: {}", context_.rank,
                       spec.name, std::chrono::duration<double>(context_.timeout).count(), cause);
  }

  TransportContext context_;
  int64_t warm_up_bytes_;
  std::shared_ptr<CommStream> stream_;
  std::deque<NcclCommunicator> communicators_;
  HealthMonitor monitor_{*stream_};
};

}  // namespace
}  // namespace nccl

std::unique_ptr<Transport> MakeNcclTransportOn(std::unique_ptr<nccl::VendorApi> api,
                                               const TransportContext& context,
                                               int64_t warm_up_bytes) {
  return std::make_unique<nccl::NcclTransport>(std::move(api), context, warm_up_bytes);
}

}  // namespace ppc
