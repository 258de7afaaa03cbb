// The calls that the NCCL transport makes on CUDA and NCCL, for one device.
//
// Each method is one vendor call and holds no logic, so that the same transport code runs on GPUs
// and on the CPU double of the tests. A call that fails throws std::runtime_error.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ppc/executor/transport.h"

namespace ppc::nccl {

// Opaque handles.
using Stream = struct StreamHandle*;
using Event = struct EventHandle*;
using Comm = struct CommHandle*;
using UniqueId = std::vector<uint8_t>;

// The elements that a collective reduces.
struct Elements {
  size_t count = 0;
  c10::ScalarType type = c10::ScalarType::Byte;
};

// Each of a communicator's channels takes a block of threads, and megabytes for each connection.
enum class Channels { kOne, kAsNcclChooses };

class VendorApi {
 public:
  virtual ~VendorApi() = default;

  // CUDA. Any thread may call these.
  virtual Stream CurrentStream() = 0;
  virtual Stream CreateStream() = 0;
  virtual void DestroyStream(Stream stream) noexcept = 0;
  virtual Event CreateEvent() = 0;
  virtual void DestroyEvent(Event event) noexcept = 0;
  virtual void EventRecord(Event event, Stream stream) = 0;
  virtual void StreamWaitEvent(Stream stream, Event event) = 0;
  virtual bool EventQuery(Event event) = 0;

  // NCCL. One thread at a time may call these.
  //
  // Communicators are non-blocking: after CommInitRank, CommFinalize or GroupEnd, nothing else may
  // be done with the communicator, or with a stream that the group named, until CommIsReady.
  virtual UniqueId GetUniqueId() = 0;
  // Whether the kernels of all communicators start in the order of their calls, whatever their
  // streams.
  virtual bool OrdersLaunches() = 0;
  virtual Comm CommInitRank(int size, const UniqueId& id, int rank, Channels channels) = 0;
  // Throws the communicator's asynchronous error, if it has one.
  virtual bool CommIsReady(Comm comm) = 0;
  virtual void CommFinalize(Comm comm) = 0;
  virtual void CommDestroy(Comm comm) noexcept = 0;
  // Ends the communicator's kernels, waits for them, and frees it. In a group, GroupEnd waits for
  // the kernels, but this still waits for the communicator's call that is in progress.
  virtual void CommAbort(Comm comm) noexcept = 0;

  virtual void GroupStart() = 0;
  virtual void GroupEnd() = 0;

  // Messages travel as bytes, since NCCL has no type for bool.
  virtual void Send(const void* data, size_t bytes, int peer, Comm comm, Stream stream) = 0;
  virtual void Recv(void* data, size_t bytes, int peer, Comm comm, Stream stream) = 0;
  virtual void Broadcast(void* data, size_t bytes, int root, Comm comm, Stream stream) = 0;
  virtual void AllGather(const void* part, void* whole, size_t part_bytes, Comm comm,
                         Stream stream) = 0;
  virtual void AllReduce(void* data, Elements elements, Reduction reduction, Comm comm,
                         Stream stream) = 0;
  virtual void ReduceScatter(const void* whole, void* part, Elements part_elements, Comm comm,
                             Stream stream) = 0;
};

}  // namespace ppc::nccl
