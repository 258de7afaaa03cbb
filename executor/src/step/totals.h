// The sum over the world that ends a call. All such messages have one size, so ranks that make
// different calls get an error and not garbage.
#pragma once

#include <ATen/core/Tensor.h>

#include <bitset>
#include <cstdint>
#include <memory>
#include <vector>

#include "step/worker.h"

namespace ppc::runtime {

class Totals {
 public:
  // What may have happened on some rank, and all must know of.
  enum Event {
    kDrewRandom,
    kSentZeros,   // in place of a gradient
    kHasHooks,    // on a parameter
    kComputesOn,  // after these totals, so the other events may be yet to come
    kEventCount
  };
  using Events = std::bitset<kEventCount>;

  struct Terms {
    at::Tensor pair;         // two doubles on the device; undefined for zeros
    uint32_t arguments = 0;  // a digest that must be the same on all ranks
    Events events;
    MetricSource metrics;
  };
  struct Sums {
    double first;
    double second;
    Events events;
    std::vector<double> metrics;
  };

  // Starts the sum.
  Totals(Worker& worker, Call::Kind kind, const Terms& terms);
  void Wait() { transfer_->Wait(); }
  // Call it after the wait, and Worker::Synchronize.
  Sums Read() const;

  // All of that, blocking the host.
  static Sums SumNow(Worker& worker, Call::Kind kind, const Terms& terms);

 private:
  Call::Kind kind_;
  uint32_t arguments_;
  int world_;
  at::Tensor values_;
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace ppc::runtime
