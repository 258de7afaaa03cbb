// Holds the layers to the collectives that they list. The proof covers those alone, and any other
// call would hang, or meet the wrong one.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ppc/executor/layer.h"

namespace ppc::runtime {

// One that a layer lists, with its values in one microbatch.
struct ListedCall {
  const LayerSpec* layer;
  const CollectiveSpec* spec;
  int64_t elements = 0;
  std::optional<int> root;  // within the group
  bool may_wait = false;    // for the second half of a split backward pass
};
using ListedCalls = std::list<ListedCall>;

class LayerCalls {
 public:
  LayerCalls(const Job& job, int rank, const LayerGroups& groups);
  ~LayerCalls();
  LayerCalls(const LayerCalls&) = delete;
  LayerCalls& operator=(const LayerCalls&) = delete;

  // For the layers.
  const LayerGroups& groups() const { return checked_; }

  // Adds those that this rank makes.
  void List(const LayerSpec& layer, Phase phase, Pass pass, const Symbols& symbols, bool may_wait,
            ListedCalls& calls) const;

  // Runs `body`, which must make just these calls. Returns those that may wait, and have.
  template <typename Body>
  ListedCalls During(ListedCalls calls, Pass pass, bool filler, const Body& body) {
    pass_ = {std::move(calls), {}, pass, filler};
    body();
    return EndPass();
  }

 private:
  class CheckedGroup;
  struct Made {
    Group group;
    CollectiveKind kind;
    const at::Tensor* tensor;  // what this member passes in; null for the counts of an all-to-all
    std::optional<int> root = {};
  };
  struct RunningPass {
    ListedCalls due;
    ListedCalls waiting;
    Pass pass;
    bool filler;
  };

  static bool Matches(const Made& made, const ListedCall& listed);
  void Check(const Made& made);
  ListedCalls EndPass();

  const Job& job_;
  int rank_;
  std::vector<std::unique_ptr<CheckedGroup>> owned_;
  LayerGroups checked_;
  std::optional<RunningPass> pass_;
};

}  // namespace ppc::runtime
