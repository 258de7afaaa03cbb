// What the members of one collective pass in, and what each must then have.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ppc/executor/executor.h"

namespace ppc {

class CollectiveCheck {
 public:
  // `occasion` and the call's index are the same on all members, and differ between calls.
  CollectiveCheck(const CollectiveCall& call, int64_t occasion, at::Device device)
      : call_(call),
        shape_(call.shape.begin(), call.shape.end()),
        occasion_(occasion),
        device_(device) {}

  at::Tensor Of(int rank) const;
  at::Tensor ResultOn(int rank) const;

  // Makes the call as a layer would, and checks the result. `what` names it.
  void RunInLayer(Communicator& group, int rank, const std::string& what) const;

 private:
  at::Tensor RowsBetween(int from, int to, int64_t count) const;
  void ExchangeUnevenly(Communicator& group, int rank, const std::string& what) const;
  at::TensorOptions Options() const;

  const CollectiveCall& call_;
  std::vector<int64_t> shape_;
  int64_t occasion_;
  at::Device device_;
};

}  // namespace ppc
