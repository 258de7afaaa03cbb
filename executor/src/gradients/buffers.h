// The layers' untrained state, which all replicas must start from alike.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>

#include "groups/groups.h"
#include "groups/handshake.h"
#include "layers/stage.h"

namespace ppc::runtime {

class Buffers {
 public:
  // Checks that all members of the group have buffers of the same types.
  Buffers(const std::map<int, Stage>& stages, RankGroup& group, Handshake& handshake);

  // Gives them the values of the group's first member. `synchronize` waits for the device.
  void Broadcast(at::Device device, const std::function<void()>& synchronize) const;

 private:
  RankGroup& group_;
  Tensors tensors_;  // all strided
};

}  // namespace ppc::runtime
