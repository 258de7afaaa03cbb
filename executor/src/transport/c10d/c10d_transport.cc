#include "ppc/executor/c10d_transport.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sched.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "ppc/executor/launch.h"

namespace ppc {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;
using Lock = std::unique_lock<std::mutex>;

// Lets another thread end a wait. Gloo needs the help: its waits cannot be polled, and one for a
// message that is half received outlasts even the connection.
struct Waits {
  std::mutex mutex;
  std::condition_variable changed;
  bool aborted = false;
  c10d::Work* message = nullptr;  // the one being waited for
  int running_collectives = 0;

  void ThrowIfAborted() const {
    if (aborted) throw std::runtime_error("the transport was aborted");
  }
};

class Messages : public Transfer {
 public:
  Messages(std::vector<Work> works, Waits& waits) : works_(std::move(works)), waits_(waits) {}

  void Wait() override {
    for (const Work& work : works_) {
      Watch(work.get());
      try {
        work->wait();
      } catch (...) {
        Watch(nullptr);
        throw;
      }
    }
    Watch(nullptr);
  }

 private:
  void Watch(c10d::Work* work) {
    const Lock lock(waits_.mutex);
    waits_.message = waits_.aborted ? nullptr : work;
    waits_.ThrowIfAborted();
  }

  std::vector<Work> works_;
  Waits& waits_;
};

class GlooCollective : public Transfer {
 public:
  GlooCollective(Work work, const std::shared_ptr<Waits>& waits, std::function<void()> then)
      : work_(std::move(work)), waits_(*waits), then_(std::move(then)) {
    {
      const Lock lock(waits_.mutex);
      ++waits_.running_collectives;
    }
    work_->getFuture()->addCallback([waits, done = done_](c10::ivalue::Future&) {
      const Lock lock(waits->mutex);
      *done = true;
      --waits->running_collectives;
      waits->changed.notify_all();
    });
  }

  void Wait() override {
    {
      Lock lock(waits_.mutex);
      waits_.changed.wait(lock, [&] { return *done_ || waits_.aborted; });
      waits_.ThrowIfAborted();
    }
    work_->wait();
    // Gloo's thread reports the end before it lets go of the work, and so of a whole bucket.
    while (work_.use_count() > 1) {
      std::this_thread::yield();
      const Lock lock(waits_.mutex);
      waits_.ThrowIfAborted();
    }
    if (then_) then_();
  }

 private:
  Work work_;
  Waits& waits_;
  std::function<void()> then_;
  std::shared_ptr<bool> done_ = std::make_shared<bool>(false);
};

auto MakeGlooDevice() {
  const std::string interfaces = ProcessEnvironment("GLOO_SOCKET_IFNAME").value_or("");
  return interfaces.empty() ? c10d::ProcessGroupGloo::createDefaultDevice()
                            : c10d::ProcessGroupGloo::createDeviceForInterface(
                                  interfaces.substr(0, interfaces.find(',')));
}

// Gloo's I/O thread spins while another thread holds a connection's lock, as one does to post a
// message. If it takes that thread's core, it spins for a whole time slice. A thread of SCHED_BATCH
// has the same share of the CPU, but takes no core on waking, and the I/O thread inherits that.
auto StartGlooDevice() {
  const auto start = [] {
    const sched_param no_priority{};
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &no_priority);
    return MakeGlooDevice();
  };
  return std::async(std::launch::async, start).get();
}

// Backends differ in the dtypes that they move.
at::Tensor AsBytes(const at::Tensor& tensor) { return tensor.view({-1}).view(at::kByte); }

class C10dCommunicator : public Communicator {
 public:
  C10dCommunicator(c10::intrusive_ptr<c10d::Backend> backend, std::shared_ptr<Waits> waits)
      : backend_(std::move(backend)),
        waits_(std::move(waits)),
        is_gloo_(backend_->getBackendName() == c10d::GLOO_BACKEND_NAME) {}

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors, int peer) override {
    return Post(&c10d::Backend::send, tensors, peer);
  }

  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors, int peer) override {
    return Post(&c10d::Backend::recv, tensors, peer);
  }

  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override {
    return Collective(StartAllReduce(tensor, reduction));
  }

  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{AsBytes(tensor)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    return Collective(backend_->broadcast(tensors, options));
  }

  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    at::Tensor output = AsBytes(whole);
    at::Tensor input = AsBytes(part);
    if (!is_gloo_) return Collective(backend_->_allgather_base(output, input));
    // Gloo's own gathers into a second tensor of the whole size.
    const at::Tensor parts = output.view({size(), -1});
    if (!IsOwnPart(part, whole)) parts[rank()].copy_(input);
    std::vector<Work> works;
    for (int turn = 1; turn < size(); ++turn) {
      const int from = (rank() + size() - turn) % size();
      std::vector<at::Tensor> arriving{parts[from]};
      std::vector<at::Tensor> leaving{parts[rank()]};
      works.push_back(backend_->recv(arriving, from, kGatherTag));
      works.push_back(backend_->send(leaving, (rank() + turn) % size(), kGatherTag));
    }
    return std::make_unique<Messages>(std::move(works), *waits_);
  }

  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part,
                                          const at::Tensor& whole) override {
    at::Tensor output = part;
    at::Tensor input = whole;
    if (!is_gloo_) return Collective(backend_->_reduce_scatter_base(output, input));
    // Gloo's own does the same, behind a wait that cannot be ended.
    if (IsOwnPart(part, whole)) return AllReduce(whole, Reduction::kSum);
    const at::Tensor sum = whole.clone();
    return Collective(
        StartAllReduce(sum, Reduction::kSum),
        [part, own = sum.narrow(0, rank() * part.numel(), part.numel())] { part.copy_(own); });
  }

  std::unique_ptr<Transfer> AllToAll(const at::Tensor& received, at::IntArrayRef received_counts,
                                     const at::Tensor& sent, at::IntArrayRef sent_counts) override {
    const auto in_bytes = [&](at::IntArrayRef counts) {
      std::vector<int64_t> bytes = counts.vec();
      for (int64_t& each : bytes) each *= sent.element_size();
      return bytes;
    };
    at::Tensor output = AsBytes(received);
    at::Tensor input = AsBytes(sent);
    std::vector<int64_t> output_bytes = in_bytes(received_counts);
    std::vector<int64_t> input_bytes = in_bytes(sent_counts);
    return Collective(backend_->alltoall_base(output, input, output_bytes, input_bytes));
  }

  void Abort() {
    backend_->abort();
    if (is_gloo_) CloseGlooConnections();
  }

  // Gloo's destructor joins its threads, and one may be stuck for good.
  void Leak() { (void)backend_.release(); }

 private:
  static constexpr int kUnusedTag = 1;
  static constexpr int kGatherTag = 2;

  bool IsOwnPart(const at::Tensor& part, const at::Tensor& whole) const {
    return part.is_alias_of(whole) &&
           part.storage_offset() == whole.storage_offset() + rank() * part.numel();
  }

  template <typename Method>
  std::unique_ptr<Transfer> Post(Method method, std::span<const at::Tensor> tensors, int peer) {
    std::vector<Work> works;
    works.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      std::vector<at::Tensor> one{tensor};
      works.push_back((*backend_.*method)(one, peer, /*tag=*/0));
    }
    return std::make_unique<Messages>(std::move(works), *waits_);
  }

  Work StartAllReduce(const at::Tensor& tensor, Reduction reduction) {
    std::vector<at::Tensor> tensors{tensor};
    c10d::AllreduceOptions options;
    options.reduceOp = reduction == Reduction::kSum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
    return backend_->allreduce(tensors, options);
  }

  std::unique_ptr<Transfer> Collective(Work work, std::function<void()> then = nullptr) {
    if (!is_gloo_) return std::make_unique<Messages>(std::vector<Work>{std::move(work)}, *waits_);
    return std::make_unique<GlooCollective>(std::move(work), waits_, std::move(then));
  }

  // Gloo has no abort, but a wait that times out closes all the connections of its backend.
  void CloseGlooConnections() {
    std::vector<at::Tensor> nothing{at::empty({1}, at::kByte)};
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      try {
        backend_->recv(nothing, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is closed now
      }
    }
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::shared_ptr<Waits> waits_;
  bool is_gloo_;
};

class C10dTransport : public Transport {
 public:
  C10dTransport(TransportContext context, BackendFactory make_backend)
      : context_(std::move(context)), make_backend_(std::move(make_backend)) {}

  ~C10dTransport() override {
    Lock lock(waits_->mutex);
    if (!waits_->changed.wait_for(lock, std::chrono::milliseconds(500),
                                  [&] { return waits_->running_collectives == 0; })) {
      for (const auto& communicator : communicators_) communicator->Leak();
    }
  }

  Communicator& Connect(const CommunicatorSpec& spec) override {
    const int rank = std::ranges::find(spec.ranks, context_.rank) - spec.ranks.begin();
    auto backend = MakeBackend(c10::make_intrusive<c10d::PrefixStore>(spec.name, context_.store),
                               rank, std::ssize(spec.ranks));
    // The watchdog keeps the deadline. Gloo's own would also count a reduction's time in the
    // background.
    if (backend->getBackendName() == c10d::GLOO_BACKEND_NAME) {
      backend->setTimeout(std::chrono::days(20));
    }
    Communicator& communicator = Add(std::move(backend));
    for (const int peer : spec.peers) Warm(communicator, peer);
    return communicator;
  }

  void Synchronize() override {
    if (context_.device.is_cpu()) return;
    const c10::impl::VirtualGuardImpl device(context_.device.type());
    device.synchronizeStream(device.getStream(context_.device));
  }

  TransportHealth Poll() override { return {}; }

  void Abort() override {
    {
      const Lock lock(waits_->mutex);
      waits_->aborted = true;
      if (waits_->message != nullptr && context_.device.is_cpu()) waits_->message->abort();
      waits_->changed.notify_all();
    }
    for (const auto& communicator : communicators_) communicator->Abort();
  }

 private:
  // Nothing ends Gloo's wait for a dead peer to connect, so after an abort it is left behind.
  c10::intrusive_ptr<c10d::Backend> MakeBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                int rank, int size) {
    std::packaged_task task([=, make = make_backend_, device = context_.device] {
      const c10::DeviceGuard on_device(device);
      return make(store, rank, size);
    });
    auto backend = task.get_future();
    std::thread(std::move(task)).detach();
    while (backend.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      const Lock lock(waits_->mutex);
      waits_->ThrowIfAborted();
    }
    return backend.get();
  }

  Communicator& Add(c10::intrusive_ptr<c10d::Backend> backend) {
    const Lock lock(waits_->mutex);
    waits_->ThrowIfAborted();
    return *communicators_.emplace_back(
        std::make_unique<C10dCommunicator>(std::move(backend), waits_));
  }

  // A backend may connect on first use. Peers come in ascending order, so the pairs form no cycle.
  void Warm(Communicator& communicator, int peer) const {
    const at::Tensor byte = at::zeros({1}, at::dtype(at::kByte).device(context_.device));
    for (const bool upward : {true, false}) {
      const bool sends = upward == (communicator.rank() < peer);
      (sends ? communicator.Send({&byte, 1}, peer) : communicator.Receive({&byte, 1}, peer))
          ->Wait();
    }
  }

  TransportContext context_;
  BackendFactory make_backend_;
  std::shared_ptr<Waits> waits_ = std::make_shared<Waits>();
  std::vector<std::unique_ptr<C10dCommunicator>> communicators_;  // fixed once aborted
};

}  // namespace

std::unique_ptr<Transport> MakeC10dTransport(const TransportContext& context,
                                             BackendFactory make_backend) {
  return std::make_unique<C10dTransport>(context, std::move(make_backend));
}

std::unique_ptr<Transport> MakeGlooTransport(const TransportContext& context) {
  using Gloo = c10d::ProcessGroupGloo;
  if (!context.device.is_cpu()) throw std::invalid_argument("Gloo sends only from the CPU");
  // All communicators share one network device, and so one I/O thread.
  const auto device = StartGlooDevice();
  return MakeC10dTransport(
      context, [device, timeout = context.timeout](const auto& store, int rank, int size) {
        auto options = Gloo::Options::create(timeout);
        options->devices = {device};
        return c10::intrusive_ptr<c10d::Backend>(
            c10::make_intrusive<Gloo>(store, rank, size, std::move(options)));
      });
}

}  // namespace ppc
