// All that the estimates need to know of a job.
#pragma once

#include "estimate/architecture.h"
#include "estimate/method.h"
#include "ppc/compiler/devices.h"
#include "ppc/schemas/sizes.h"

namespace ppc::estimate {

struct Training {
  const Architecture* model = nullptr;
  Method method;
  Sizes sizes;
  int64_t sequence_length = 0;
  v1::DType dtype = v1::BF16;
  const Device* device = nullptr;
  double tflops = 0;  // what matrix products sustain; 0: the device's share of its peak

  double Width() const { return dtype == v1::F32 ? 4 : 2; }  // of an activation or a weight
  double PeakFlops() const {
    return 1e12 * (dtype == v1::F32 ? device->single_tflops : device->half_tflops);
  }
  double SustainedFlops() const {
    return tflops > 0 ? tflops * 1e12 : device->share_of_peak * PeakFlops();
  }
  int64_t ExpertTensor() const {
    return method.expert_tensor != 0 ? method.expert_tensor : sizes.tp;
  }
  bool KeepsScores() const {
    return method.score_matrix || (IsFused() && !device->HasFusedKernels());
  }
  // Megatron fuses norms, activations and the loss. Other trainers run them as PyTorch modules.
  bool IsFused() const { return method.framework == Framework::kMegatron; }
};

}  // namespace ppc::estimate
