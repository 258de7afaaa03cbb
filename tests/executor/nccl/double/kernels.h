// NCCL's operations, under the weakest promises that NCCL makes: messages match in order and have
// no tags, nothing is buffered, and a collective holds every member until all have entered it.
// Where NCCL would hang or corrupt data on a mismatch, these record a fault as well.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device.h"
#include "links.h"
#include "log.h"
#include "transport/nccl/vendor_api.h"

namespace ppc::nccl_double {

struct Operation {
  enum Kind { kSend, kRecv, kBroadcast, kAllGather, kAllReduce, kReduceScatter };

  bool is_message() const { return kind == kSend || kind == kRecv; }
  Links::Lane lane() const { return kind == kSend ? Links::kSend : Links::kReceive; }

  Kind kind = kSend;
  int peer = 0;  // or the root
  std::span<const std::byte> input;
  std::span<std::byte> output;
  c10::ScalarType type = c10::ScalarType::Byte;
  Reduction reduction = Reduction::kSum;
};

std::vector<Access> AccessesOf(std::span<const Operation> group);

// Runs messages only, or collectives only. Returns when all have ended or the links are aborted.
void RunGroup(std::span<const Operation> group, Links& links, Log& log);

}  // namespace ppc::nccl_double
