// The vendor calls on the real libraries. No other file includes their headers.
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "transport/nccl/nccl_transport.h"

namespace ppc {
namespace nccl {
namespace {

// The release that PyTorch 2.11 brings. The calls below all exist in 2.22, but that keeps a
// non-blocking call's state in one place for each thread, which a second communicator overwrites.
constexpr int kOldestVersion = NCCL_VERSION(2, 28, 0);

// Several times a gradient bucket, and large enough that NCCL chooses by bandwidth.
constexpr int64_t kWarmUpBytes = int64_t{128} << 20;

void Check(cudaError_t result, std::string_view call) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Or LibTorch would blame its next kernel.
  throw std::runtime_error(fmt::format("{} failed: {}", call, cudaGetErrorString(result)));
}

void Check(ncclResult_t result, std::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  throw std::runtime_error(fmt::format("{} failed: {}{}{}", call, ncclGetErrorString(result),
                                       detail.empty() ? "" : ": ", detail));
}

cudaStream_t Native(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }
cudaEvent_t Native(Event event) { return reinterpret_cast<cudaEvent_t>(event); }
ncclComm_t Native(Comm comm) { return reinterpret_cast<ncclComm_t>(comm); }

ncclRedOp_t Native(Reduction reduction) { return reduction == Reduction::kMax ? ncclMax : ncclSum; }

ncclDataType_t Native(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
      return ncclFloat32;
    case c10::kHalf:
      return ncclFloat16;
    case c10::kBFloat16:
      return ncclBfloat16;
    case c10::kDouble:
      return ncclFloat64;
    case c10::kLong:
      return ncclInt64;
    case c10::kInt:
      return ncclInt32;
    case c10::kChar:
      return ncclInt8;
    case c10::kByte:
      return ncclUint8;
    default:
      throw std::logic_error(fmt::format("NCCL has no type for {}", c10::toString(type)));
  }
}

// Every call that depends on the thread's current device sets it, since the watchdog and the
// autograd engine call from threads of their own.
class CudaApi final : public VendorApi {
 public:
  explicit CudaApi(c10::Device device) : device_(device) {}

  Stream CurrentStream() override {
    const c10::Stream current = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device_);
    return static_cast<Stream>(current.native_handle());
  }

  // Non-blocking, or the default stream would wait for it. At the highest priority, so that a
  // transfer does not queue behind the blocks of a long compute kernel.
  Stream CreateStream() override {
    const c10::DeviceGuard guard(device_);
    int lowest = 0;
    int highest = 0;
    Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
          "cudaStreamCreateWithPriority");
    return reinterpret_cast<Stream>(stream);
  }

  void DestroyStream(Stream stream) noexcept override {
    Quietly([&] { Check(cudaStreamDestroy(Native(stream)), "cudaStreamDestroy"); });
  }

  Event CreateEvent() override {
    const c10::DeviceGuard guard(device_);
    cudaEvent_t event = nullptr;
    Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return reinterpret_cast<Event>(event);
  }

  void DestroyEvent(Event event) noexcept override {
    Quietly([&] { Check(cudaEventDestroy(Native(event)), "cudaEventDestroy"); });
  }

  void EventRecord(Event event, Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(cudaEventRecord(Native(event), Native(stream)), "cudaEventRecord");
  }

  void StreamWaitEvent(Stream stream, Event event) override {
    const c10::DeviceGuard guard(device_);
    Check(cudaStreamWaitEvent(Native(stream), Native(event), 0), "cudaStreamWaitEvent");
  }

  bool EventQuery(Event event) override {
    const c10::DeviceGuard guard(device_);
    const cudaError_t result = cudaEventQuery(Native(event));
    if (result == cudaErrorNotReady) {
      cudaGetLastError();
      return false;
    }
    Check(result, "cudaEventQuery");
    return true;
  }

  // NCCL reads the variable once in a process, so it must have been set before any other use.
  bool OrdersLaunches() override {
    const char* implicit = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return implicit != nullptr && std::string_view(implicit) == "1";
  }

  UniqueId GetUniqueId() override {
    const c10::DeviceGuard guard(device_);
    ncclUniqueId id;
    Check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return {std::begin(id.internal), std::end(id.internal)};
  }

  Comm CommInitRank(int size, const UniqueId& id, int rank, Channels channels) override {
    ncclUniqueId native_id;
    if (id.size() != sizeof(native_id.internal)) {
      throw std::runtime_error("the store holds no NCCL id; do all ranks use the same transport?");
    }
    std::memcpy(native_id.internal, id.data(), id.size());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (channels == Channels::kOne) config.maxCTAs = 1;
    const c10::DeviceGuard guard(device_);
    // LibTorch's guard may put off the switch to a device that has no context yet.
    Check(cudaSetDevice(device_.index()), "cudaSetDevice");
    ncclComm_t comm = nullptr;
    Check(ncclCommInitRankConfig(&comm, size, native_id, rank, &config), "ncclCommInitRankConfig");
    return reinterpret_cast<Comm>(comm);
  }

  bool CommIsReady(Comm comm) override {
    ncclResult_t state = ncclSuccess;
    Check(ncclCommGetAsyncError(Native(comm), &state), "ncclCommGetAsyncError");
    Check(state, "an NCCL operation");
    return state == ncclSuccess;
  }

  void CommFinalize(Comm comm) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclCommFinalize(Native(comm)), "ncclCommFinalize");
  }

  void CommDestroy(Comm comm) noexcept override {
    Quietly([&] { Check(ncclCommDestroy(Native(comm)), "ncclCommDestroy"); });
  }

  void CommAbort(Comm comm) noexcept override {
    Quietly([&] { Check(ncclCommAbort(Native(comm)), "ncclCommAbort"); });
  }

  void GroupStart() override { Check(ncclGroupStart(), "ncclGroupStart"); }

  void GroupEnd() override {
    const c10::DeviceGuard guard(device_);
    Check(ncclGroupEnd(), "ncclGroupEnd");
  }

  void Send(const void* data, size_t bytes, int peer, Comm comm, Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclSend(data, bytes, ncclUint8, peer, Native(comm), Native(stream)), "ncclSend");
  }

  void Recv(void* data, size_t bytes, int peer, Comm comm, Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclRecv(data, bytes, ncclUint8, peer, Native(comm), Native(stream)), "ncclRecv");
  }

  void Broadcast(void* data, size_t bytes, int root, Comm comm, Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclBroadcast(data, data, bytes, ncclUint8, root, Native(comm), Native(stream)),
          "ncclBroadcast");
  }

  void AllGather(const void* part, void* whole, size_t part_bytes, Comm comm,
                 Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclAllGather(part, whole, part_bytes, ncclUint8, Native(comm), Native(stream)),
          "ncclAllGather");
  }

  void AllReduce(void* data, Elements elements, Reduction reduction, Comm comm,
                 Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclAllReduce(data, data, elements.count, Native(elements.type), Native(reduction),
                        Native(comm), Native(stream)),
          "ncclAllReduce");
  }

  void ReduceScatter(const void* whole, void* part, Elements part_elements, Comm comm,
                     Stream stream) override {
    const c10::DeviceGuard guard(device_);
    Check(ncclReduceScatter(whole, part, part_elements.count, Native(part_elements.type), ncclSum,
                            Native(comm), Native(stream)),
          "ncclReduceScatter");
  }

 private:
  // For the calls that free something: they follow the error that matters, and must not hide it.
  template <typename Call>
  void Quietly(const Call& call) const noexcept {
    try {
      const c10::DeviceGuard guard(device_);
      call();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "ppc: warning: while closing the NCCL transport, %s\n", error.what());
    }
  }

  c10::Device device_;
};

void RequireAbortableNccl() {
  int version = 0;
  Check(ncclGetVersion(&version), "ncclGetVersion");
  if (version < kOldestVersion) {
    throw std::runtime_error(fmt::format("NCCL {}.{} is too old; load 2.28 or newer",
                                         version / 10000, version / 100 % 100));
  }
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::string_view(blocking) == "1") {
    throw std::runtime_error(
        "NCCL_COMM_BLOCKING=1 lets NCCL wait for a peer beyond any deadline; unset it");
  }
}

// Returns the device with its index filled in.
c10::Device RequireGpu(c10::Device device) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(fmt::format(
        "cannot use `{}`: {}; run on a machine with a GPU and its driver, or on the CPU",
        device.str(), cudaGetErrorString(result)));
  }
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    throw std::runtime_error(fmt::format(
        "cannot use `{}`: this LibTorch is a CPU build; build against a CUDA one (docs/gpu.md)",
        device.str()));
  }
  if (device.index() >= count) {
    throw std::runtime_error(
        fmt::format("cannot use `{}`: this process sees {} GPUs; check CUDA_VISIBLE_DEVICES and "
                    "the ranks a node",
                    device.str(), count));
  }
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
}

}  // namespace
}  // namespace nccl

std::unique_ptr<Transport> MakeNcclTransport(const TransportContext& context) {
  if (!context.device.is_cuda()) {
    throw std::invalid_argument(
        fmt::format("NCCL moves CUDA tensors, but the device is `{}`", context.device.str()));
  }
  nccl::RequireAbortableNccl();
  TransportContext resolved = context;
  resolved.device = nccl::RequireGpu(context.device);
  return MakeNcclTransportOn(std::make_unique<nccl::CudaApi>(resolved.device), resolved,
                             nccl::kWarmUpBytes);
}

}  // namespace ppc
