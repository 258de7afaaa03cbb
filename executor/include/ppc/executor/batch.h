// The data of one step.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ppc/executor/layer.h"

namespace ppc {

// By their names in Model.data.
using Fields = std::map<std::string, at::Tensor>;

// A rank needs only the fields that its layers read. The rest here may come from any one rank of
// the replica; ranks that state the same thing must agree.
struct Microbatch {
  Fields data;
  // `b` and the other symbols are read from the data, wherever a size is just their name. Those
  // that cannot be read go here.
  Symbols symbols;
  // What its loss is a mean over, such as a count of tokens. Unset: its real rows.
  std::optional<double> weight;
  int64_t padding_rows = 0;  // at its end; they weigh nothing
};

// Cuts one replica's batch into microbatches. A short last one is kept, dropped or padded, as the
// phase's dataset declares.
std::vector<Microbatch> CutBatch(const Job& job, Phase phase, const Fields& batch);

// One microbatch of the trainer's own making, padded if it is short and the dataset says so.
Microbatch PadMicrobatch(const Job& job, Phase phase, Fields fields);

// For tensors with no declared type: cuts the padding from each that starts with `rows`.
Tensors WithoutPadding(Tensors tensors, int64_t rows, int64_t real_rows);

// The labels other than `ignored`.
double CountTokens(const at::Tensor& labels, int64_t ignored = -100);

// Weighs each microbatch that has the field `labels` by its elements other than `ignored`,
// leaving out rows that are padding.
void WeighByTokens(const Job& job, std::span<Microbatch> microbatches, const std::string& labels,
                   int64_t ignored = -100);

}  // namespace ppc
