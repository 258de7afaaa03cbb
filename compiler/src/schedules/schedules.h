// The named schedules. Each is one file that turns a shape into a compute order, for any number of
// microbatches. To add one, declare it here and give it a row in registry.cc.
#pragma once

#include <span>
#include <string_view>

#include "simulate/pipeline.h"

namespace ppc {

struct Shape {
  int ranks = 1;
  int chunks = 1;  // stages on each rank
  int microbatches = 1;
};

ActionLists BreadthFirst(const Shape& shape);
ActionLists OneForwardOneBackward(const Shape& shape);
ActionLists ZeroBubbleH1(const Shape& shape);
ActionLists ZeroBubbleH2(const Shape& shape);
ActionLists Interleaved(const Shape& shape);
ActionLists InterleavedZeroBubble(const Shape& shape);
ActionLists ZeroBubbleV(const Shape& shape);
ActionLists VHalf(const Shape& shape);
ActionLists VMin(const Shape& shape);
ActionLists DualPipeV(const Shape& shape);

struct NamedSchedule {
  std::string_view name;  // in Schedule.Kind
  Placement placement;
  int chunks;       // what it needs, or what it takes when nothing says otherwise
  bool any_chunks;  // whether it takes other numbers too
  ActionLists (*order)(const Shape&);

  bool Takes(int chunk_count, Placement on) const {
    return on == placement && (any_chunks || chunk_count == chunks);
  }
};
std::span<const NamedSchedule> NamedSchedules();
const NamedSchedule* FindSchedule(std::string_view name);

// The forwards of an evaluation step, on any placement.
ActionLists EvaluationOrder(const Pipeline& pipeline);

}  // namespace ppc
