// What one rank does and holds for one layer and one microbatch. docs/estimates.md has the method.
#pragma once

#include <vector>

#include "estimate/training.h"

namespace ppc::estimate {

// Times are in microseconds, and leave out the collectives.
struct Passes {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;

  // Bytes, besides the layer's input and output.
  double held = 0;
  double held_for_weights = 0;
  double forward_transient = 0;
  double backward_transient = 0;

  std::vector<v1::Traffic> traffic;
  double flops = 0;  // of all three passes, with nothing recomputed
};

Passes PassesOfEmbedding(const Training& training);
// One that is recomputed `whole` recomputes no parts besides.
Passes PassesOfBlock(const Training& training, const Block& block, bool whole);
Passes PassesOfPrediction(const Training& training);
Passes PassesOfHead(const Training& training);

// Of one step, over all ranks, with nothing recomputed.
double StepFlops(const Training& training);

}  // namespace ppc::estimate
