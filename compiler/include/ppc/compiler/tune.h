// Searches for the layouts of a transformer that train fastest on a cluster, by the estimates.
// Nothing here proves them: ppc::Tune does.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ppc/compiler/framework.h"
#include "ppc/compiler/import.h"

namespace ppc {

struct TuneRequest {
  // The config, the cluster and the batch. An axis, a ZeRO stage, a microbatch size or a schedule
  // that it gives is kept.
  ImportRequest job;
  Framework framework = Framework::kPpc;
  int count = 5;            // No two of them have the same axes.
  bool exhaustive = false;  // Simulate every layout, to check what is otherwise pruned.
};

struct FoundLayout {
  v1::Model model;  // with all its sizes, its partition and its schedule
  int64_t expert = 1;
  int zero = 0;
  bool sequence_parallel = false;
  std::string recompute;  // "none", "selective", "full", or such as "2 of 5" blocks in a stage
  int64_t step_time = 0;  // in nanoseconds
  double ideal_time = 0;  // what the model's FLOPs take at the devices' peak

  // How the framework is told. Only one is given.
  std::string call;    // of ppc.parallelize, unless it cannot run the layout
  std::string flags;   // Megatron's
  std::string config;  // DeepSpeed's, as JSON
  // What `ppc import` needs beside those and the cluster, to give this job back.
  std::string import_options;
  std::vector<std::string> remarks;  // what the user's own code must do
};

struct LayoutSearch {
  Diagnostics diagnostics;
  std::vector<FoundLayout> layouts;  // the fastest first
  int64_t parameters = 0;
  int64_t simulated = 0;  // the layouts that no bound ruled out
  std::vector<std::string> assumed;
  std::vector<std::string> not_modelled;
};

LayoutSearch FindLayouts(const TuneRequest& request);

}  // namespace ppc
