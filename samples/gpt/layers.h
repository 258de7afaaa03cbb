// The layers that gpt.txtpb declares.
#pragma once

#include "ppc/executor/layer.h"

namespace gpt {

// Takes the context length and the width from the job.
ppc::LayerFactory Layers(const ppc::Job& job, at::Device device);

}  // namespace gpt
