// The layouts that a framework can run: first the settings that decide each layer's cost, and then
// for each the ways to cut the layers into stages and to order them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "estimate/transformer.h"
#include "ppc/compiler/tune.h"
#include "schedules/schedules.h"

namespace ppc::tune {

struct Problem {
  estimate::Architecture model;
  Framework framework = Framework::kPpc;
  v1::Cluster cluster;  // its nodes, its memory limit and its links
  int64_t global_batch = 0;
  int64_t sequence_length = 0;
  v1::DType dtype = v1::BF16;
  const Device* device = nullptr;
  double tflops = 0;

  // What the user has chosen; 0 and null leave it open.
  int64_t pipeline = 0;
  int64_t tensor = 0;
  int64_t context = 0;
  int64_t expert = 0;
  int64_t micro = 0;
  std::optional<int> zero;
  const NamedSchedule* schedule = nullptr;
  bool recomputes_all = false;
};

struct Setting {
  std::shared_ptr<const estimate::Architecture> model;  // Megatron may pad the vocabulary.
  estimate::Training training;
};
// Those of ppc that differ only in their ZeRO stage follow each other, in its order.
std::vector<Setting> ListSettings(const Problem& problem);

struct Staging {
  const NamedSchedule* schedule = nullptr;
  int chunks = 1;
  std::vector<int> layer_counts;  // with the embedding and the head
};
// `times` has each layer's, for one microbatch.
std::vector<Staging> ListStagings(const Problem& problem, const Setting& setting,
                                  std::span<const int64_t> times);

// The first and the last number of blocks in a stage that may be recomputed, and the step between.
struct Ladder {
  int first = 0;
  int last = 0;
  int step = 1;
};
Ladder RecomputationsOf(const Problem& problem, const Setting& setting, const Staging& staging);

struct Candidate {
  Setting setting;
  Staging staging;
  int recomputed = 0;

  std::vector<std::string> Stages() const;  // each as in a Megatron layout
  int MostBlocksInAStage() const;
};

// With its cluster and its batch, but no layers.
v1::Model StartModel(const Problem& problem, const Setting& setting);
v1::Model ModelOf(const Problem& problem, const Candidate& candidate);

// The multiple, for each tensor rank, to which Megatron is told to pad the vocabulary.
int64_t VocabularyUnit(int64_t vocabulary, int64_t tensor);
// Each stage has as many blocks, and the ends have the embedding and the head besides. Empty if
// the stages cannot share the blocks equally.
std::vector<int> EvenSplit(int64_t blocks, int stages);

}  // namespace ppc::tune
