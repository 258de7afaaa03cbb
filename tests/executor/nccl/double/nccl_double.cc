#include "nccl_double.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <random>
#include <set>
#include <stdexcept>
#include <utility>

#include "device.h"
#include "kernels.h"
#include "tensor_watch.h"
#include "transport/nccl/nccl_transport.h"

namespace ppc::nccl {

struct StreamHandle {
  size_t index;
};

struct EventHandle {
  nccl_double::Device::Clock point{};
  bool on_compute_stream = false;
};

struct CommHandle {
  struct Group {
    Stream stream = nullptr;
    std::vector<nccl_double::Operation> operations;
  };

  CommHandle(std::string id, int size, int rank) : links(std::move(id), size, rank) {}

  nccl_double::Links links;
  // A call on a non-blocking communicator has returned, but not yet taken effect. It takes more
  // than one poll, so that code which does not wait fails every time.
  bool in_progress = true;
  int polls = 0;
  std::optional<Group> unlaunched;
  nccl_double::Device::Clock last_kernel{};
  bool finalized = false;
  std::set<std::pair<int, int>> algorithms;  // those connected, by kind and class of size
};

}  // namespace ppc::nccl

namespace ppc::nccl_double {
namespace {

using nccl::Comm;
using nccl::Elements;
using nccl::Event;
using nccl::Stream;

std::span<const std::byte> In(const void* data, size_t bytes) {
  return {static_cast<const std::byte*>(data), bytes};
}
std::span<std::byte> Out(void* data, size_t bytes) {
  return {static_cast<std::byte*>(data), bytes};
}
size_t BytesOf(Elements elements) { return elements.count * c10::elementSize(elements.type); }

// Stands for NCCL's tuning, which has one algorithm for a broadcast and several for the others.
std::pair<int, int> AlgorithmOf(const Operation& operation) {
  const size_t bytes = std::max(operation.input.size(), operation.output.size());
  if (operation.kind == Operation::kBroadcast) return {operation.kind, 0};
  return {operation.kind, bytes < 4096 ? 0 : bytes < 65536 ? 1 : 2};
}

class DoubleApi final : public nccl::VendorApi {
 public:
  explicit DoubleApi(Options options)
      : options_(std::move(options)), log_(options_.log ? options_.log : std::make_shared<Log>()) {
    WatchTensors(device_);
  }

  ~DoubleApi() override {
    if (log_->live_handles != 0) log_->Fault("a stream, event or communicator was leaked");
    if (options_.log || log_->fault().empty()) return;
    fmt::print(stderr, "the NCCL double found a fault: {}\n", log_->fault());
    std::abort();
  }

  Stream CurrentStream() override { return &compute_stream_; }
  Stream CreateStream() override { return New<nccl::StreamHandle>(device_->CreateStream()); }
  void DestroyStream(Stream stream) noexcept override { Delete(stream); }

  Event CreateEvent() override {
    ++log_->events_created;
    return New<nccl::EventHandle>();
  }
  void DestroyEvent(Event event) noexcept override { Delete(event); }

  void EventRecord(Event event, Stream stream) override {
    *event = {device_->Now(stream->index), stream == &compute_stream_};
  }

  void StreamWaitEvent(Stream stream, Event event) override {
    const int index = log_->stream_waits++;
    if (options_.drops_wait && options_.drops_wait(index)) return;
    device_->StreamWait(stream->index, event->point);
  }

  // The answer orders nothing here, or a watchdog's poll could hide a missing wait by chance.
  bool EventQuery(Event event) override {
    if (options_.on_query) options_.on_query();
    if (event->on_compute_stream) {
      event->on_compute_stream = false;
      ++log_->host_waits;
    }
    return device_->Reached(event->point);
  }

  nccl::UniqueId GetUniqueId() override {
    std::random_device random;
    const std::string id = fmt::format("ppc-nccl-double-{}-{:x}{:x}", getpid(), random(), random());
    return {id.begin(), id.end()};
  }

  bool OrdersLaunches() override {
    return options_.launch_order != LaunchOrder::kNone || options_.claims_order;
  }

  Comm CommInitRank(int size, const nccl::UniqueId& id, int rank,
                    nccl::Channels channels) override {
    const auto inside = Enter();
    if (channels == nccl::Channels::kOne) ++log_->comms_with_one_channel;
    return *unaborted_.insert(New<nccl::CommHandle>(std::string(id.begin(), id.end()), size, rank))
                .first;
  }

  bool CommIsReady(Comm comm) override {
    const auto inside = Enter();
    if (const std::string fault = log_->fault(); !fault.empty()) throw std::runtime_error(fault);
    if (comm->in_progress && ++comm->polls > 2 && TryFinishCall(*comm)) comm->in_progress = false;
    return !comm->in_progress;
  }

  void CommFinalize(Comm comm) override {
    const auto inside = Enter();
    BeginCall(*comm);
    comm->finalized = true;
  }

  void CommDestroy(Comm comm) noexcept override {
    const auto inside = Enter();
    if (!comm->finalized || comm->in_progress) {
      log_->Fault("ncclCommDestroy may block for ever unless ncclCommFinalize has ended");
      comm->links.Abort();
    }
    Reclaim(comm);
  }

  void CommAbort(Comm comm) noexcept override {
    const auto inside = Enter();
    ++log_->comms_aborted;
    unaborted_.erase(comm);
    const auto has_kernel = [&](Comm other) { return !device_->Reached(other->last_kernel); };
    if (comm->unlaunched && std::ranges::any_of(unaborted_, has_kernel)) {
      log_->Fault("ncclCommAbort waits for a launch, which may wait for a kernel not yet aborted");
    }
    comm->links.Abort();
    if (group_depth_ == 0) return Reclaim(comm);
    aborted_in_group_.push_back(comm);
  }

  void GroupStart() override {
    Enter().release();
    ++group_depth_;
  }

  void GroupEnd() override {
    const std::unique_lock inside(nccl_mutex_, std::adopt_lock);
    if (--group_depth_ > 0) return;
    for (Comm comm : std::exchange(aborted_in_group_, {})) Reclaim(comm);
    if (Comm comm = std::exchange(group_comm_, nullptr)) Submit(*comm, std::exchange(group_, {}));
  }

  void Send(const void* data, size_t bytes, int peer, Comm comm, Stream stream) override {
    Add(comm, stream, {.kind = Operation::kSend, .peer = peer, .input = In(data, bytes)});
  }

  void Recv(void* data, size_t bytes, int peer, Comm comm, Stream stream) override {
    Add(comm, stream, {.kind = Operation::kRecv, .peer = peer, .output = Out(data, bytes)});
  }

  void Broadcast(void* data, size_t bytes, int root, Comm comm, Stream stream) override {
    Add(comm, stream, {Operation::kBroadcast, root, In(data, bytes), Out(data, bytes)});
  }

  void AllGather(const void* part, void* whole, size_t bytes, Comm comm, Stream stream) override {
    Add(comm, stream,
        {Operation::kAllGather, 0, In(part, bytes), Out(whole, bytes * comm->links.size())});
  }

  void AllReduce(void* data, Elements elements, Reduction reduction, Comm comm,
                 Stream stream) override {
    const size_t bytes = BytesOf(elements);
    Add(comm, stream,
        {Operation::kAllReduce, 0, In(data, bytes), Out(data, bytes), elements.type, reduction});
  }

  void ReduceScatter(const void* whole, void* part, Elements elements, Comm comm,
                     Stream stream) override {
    const size_t bytes = BytesOf(elements);
    Add(comm, stream,
        {Operation::kReduceScatter, 0, In(whole, bytes * comm->links.size()), Out(part, bytes),
         elements.type});
  }

 private:
  using Group = nccl::CommHandle::Group;

  template <typename Handle, typename... Arguments>
  Handle* New(Arguments... arguments) {
    auto* handle = new Handle{std::move(arguments)...};
    ++log_->live_handles;
    return handle;
  }

  template <typename Handle>
  void Delete(Handle* handle) {
    --log_->live_handles;
    delete handle;
  }

  std::unique_lock<std::recursive_mutex> Enter() {
    std::unique_lock inside(nccl_mutex_, std::try_to_lock);
    if (!inside) {
      log_->Fault("two threads are inside NCCL at once");
      inside.lock();
    }
    return inside;
  }

  void Require(bool condition, const char* rule) {
    if (condition) return;
    log_->Fault(rule);
    throw std::runtime_error(rule);
  }

  void BeginCall(nccl::CommHandle& comm) {
    Require(!comm.in_progress, "a communicator is used while its last call is in progress");
    Require(!comm.finalized, "a communicator is used after ncclCommFinalize");
    comm.in_progress = true;
    comm.polls = 0;
  }

  void Add(Comm comm, Stream stream, const Operation& operation) {
    const auto inside = Enter();
    Require(group_depth_ > 0, "the double takes operations only inside a group");
    Require(stream != &compute_stream_, "an operation would hold up the compute stream");
    Require(operation.peer >= 0 && operation.peer < comm->links.size() &&
                !(operation.is_message() && operation.peer == comm->links.rank()),
            "the peer is no other member of the communicator");
    Require(group_comm_ == nullptr || (group_comm_ == comm && group_.stream == stream &&
                                       group_.operations[0].is_message() == operation.is_message()),
            "a group mixes communicators, streams, or messages and collectives");
    group_comm_ = comm;
    group_.stream = stream;
    group_.operations.push_back(operation);
  }

  void Submit(nccl::CommHandle& comm, Group group) {
    BeginCall(comm);
    for (const Operation& operation : group.operations) {
      if (operation.is_message() && comm.links.Greet(operation.peer, operation.lane())) {
        ++log_->channels_connected;
      }
      if (!operation.is_message() && comm.algorithms.insert(AlgorithmOf(operation)).second) {
        ++log_->algorithms_connected;
      }
    }
    comm.unlaunched = std::move(group);
  }

  bool TryFinishCall(nccl::CommHandle& comm) {
    if (comm.finalized) return device_->Reached(comm.last_kernel);
    if (!comm.unlaunched) return comm.links.TryConnect();
    if (options_.holds_launch && options_.holds_launch()) return false;
    // The first use of a channel waits for the peer's host.
    const auto is_connected = [&](const Operation& operation) {
      return !operation.is_message() || comm.links.IsGreeted(operation.peer, operation.lane());
    };
    if (!std::ranges::all_of(comm.unlaunched->operations, is_connected)) return false;
    const Group group = *std::exchange(comm.unlaunched, std::nullopt);
    comm.last_kernel = device_->Launch(
        group.stream->index, AccessesOf(group.operations),
        [group, &comm, log = log_] { RunGroup(group.operations, comm.links, *log); });
    return true;
  }

  void Reclaim(Comm comm) {
    device_->HostWait(comm->last_kernel);
    unaborted_.erase(comm);
    Delete(comm);
  }

  Options options_;
  std::shared_ptr<Log> log_;
  std::shared_ptr<Device> device_ = std::make_shared<Device>(log_, options_.launch_order);
  nccl::StreamHandle compute_stream_{Device::kCompute};

  std::recursive_mutex nccl_mutex_;  // Held throughout a group. It is there to be found taken.
  int group_depth_ = 0;
  Comm group_comm_ = nullptr;
  Group group_;
  std::vector<Comm> aborted_in_group_;
  std::set<Comm> unaborted_;
};

}  // namespace

std::unique_ptr<nccl::VendorApi> MakeApi(Options options) {
  return std::make_unique<DoubleApi>(std::move(options));
}

std::unique_ptr<Transport> MakeTransport(const TransportContext& context) {
  return MakeNcclTransportOn(MakeApi(), context, /*warm_up_bytes=*/0);
}

}  // namespace ppc::nccl_double
