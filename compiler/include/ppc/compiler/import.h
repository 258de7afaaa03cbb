// Builds a model from the files that a DeepSpeed or Megatron job already has.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ppc/compiler/devices.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/files.h"

namespace ppc {

// The values here override the files, and the files override the base model. 0 and "" are unset.
struct ImportRequest {
  std::optional<ModelFile> base;
  std::string hf_config;
  std::string deepspeed;
  std::string hostfile;
  std::string megatron;                          // a script, a log, or the flags themselves
  std::map<std::string, std::string> variables;  // for Megatron's script
  std::vector<std::string> ignored_flags;        // of Megatron; they count as absent

  int64_t nodes = 0;
  int64_t devices_per_node = 0;
  int64_t pipeline = 0;
  int64_t tensor = 0;
  int64_t context = 0;
  int64_t expert = 0;
  std::optional<int> zero;
  int64_t global_batch = 0;
  int64_t micro_batch = 0;
  int64_t accumulation = 0;
  int64_t samples = 0;
  int64_t sequence_length = 0;
  int64_t vocabulary = 0;
  std::vector<uint32_t> layers_per_stage;
  std::string dtype;       // "f32", "f16" or "bf16"
  std::string last_batch;  // as in model.proto, in either case
  std::string schedule;    // likewise
  std::string device;      // one of Devices()
  double memory_gib = 0;
  double tflops = 0;          // sustained, not peak
  double internode_gbps = 0;  // of each node
  bool sequence_parallel = false;
  bool recompute = false;
  bool dynamic_shape = false;  // DeepSpeed's PipelineModule was given dynamic_shape=True
};

struct Import {
  Diagnostics diagnostics;
  v1::Model model;                        // complete unless there is an error
  int64_t parameters = 0;                 // of the layers, if they were generated
  std::vector<std::string> assumed;       // what no input stated
  std::vector<std::string> not_modelled;  // what the inputs state, but the model leaves out
};

Import ImportModel(const ImportRequest& request);

}  // namespace ppc
