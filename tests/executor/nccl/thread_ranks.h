// Runs a few ranks as threads, each with a device of the double.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "executor/nccl/double/nccl_double.h"
#include "transport/nccl/nccl_transport.h"

// LibTorch has a macro of this name too.
#undef CHECK
#include <doctest/doctest.h>

namespace ppc::nccl_double {

struct Rank {
  int index;
  int world;
  std::shared_ptr<Log> log;
  std::unique_ptr<Transport> transport;

  // Of all ranks, with a channel between every two.
  Communicator& ConnectAll(const std::string& name = "all") const {
    CommunicatorSpec spec{.name = name};
    for (int rank = 0; rank < world; ++rank) {
      spec.ranks.push_back(rank);
      if (rank != index) spec.peers.push_back(rank);
    }
    return transport->Connect(spec);
  }
};

struct Outcome {
  std::string error;  // what the rank threw
  std::shared_ptr<Log> log = std::make_shared<Log>();
};

struct Job {
  int world = 2;
  std::chrono::milliseconds timeout = std::chrono::seconds(20);
  Options first_rank;
  int64_t warm_up_bytes = 0;

  // As the executor's watchdog would, it aborts the other ranks when one throws.
  std::vector<Outcome> Run(const std::function<void(Rank&)>& body) const;
  // Checks that no rank throws, and that the double finds no fault.
  std::vector<Outcome> RunClean(const std::function<void(Rank&)>& body) const;
};

// Fails the test if it does not come true within 20 s.
void AwaitCondition(const std::function<bool()>& condition);

inline at::Tensor Filled(int64_t count, double value, at::ScalarType type = at::kFloat) {
  return at::full({count}, value, type);
}

// In a type that doctest prints, and can compare with doctest::Contains.
inline doctest::String Text(const std::string& text) { return text.c_str(); }

}  // namespace ppc::nccl_double
