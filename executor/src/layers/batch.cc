#include "ppc/executor/batch.h"

#include <ATen/ops/cat.h>
#include <fmt/format.h>

#include <algorithm>

#include "layers/tensor_check.h"
#include "ppc/schemas/text.h"

namespace ppc {

using runtime::DataIndex;
using runtime::RefuseTensor;
using runtime::RowDimension;

namespace {

// Where each field's rows lie; -1 for one that all microbatches share. A model that never writes
// `b` has them first.
std::map<std::string, int> RowDimensions(const Job& job, const Fields& batch) {
  const bool names_rows =
      std::ranges::any_of(job.data, [](const TensorType& type) { return RowDimension(type) >= 0; });
  std::map<std::string, int> dimensions;
  for (const auto& [name, tensor] : batch) {
    const TensorType& type = job.data[DataIndex(job, name)];
    if (!tensor.defined() || tensor.dim() != std::ssize(type.shape)) {
      const Symbols none;
      RefuseTensor(fmt::format("the field {}", Quoted(name)), tensor, type, LookupIn(none));
    }
    dimensions[name] = names_rows || type.shape.empty() ? RowDimension(type) : 0;
  }
  return dimensions;
}

int64_t CountRows(const Fields& batch, const std::map<std::string, int>& dimensions) {
  const std::string* first = nullptr;
  int64_t rows = 0;
  for (const auto& [name, dimension] : dimensions) {
    if (dimension < 0) continue;
    const int64_t own = batch.at(name).size(dimension);
    if (first != nullptr && own != rows) {
      throw Error(Code::kShapeMismatch,
                  fmt::format("the field {} has {}, but {} has {}", Quoted(*first),
                              Count(rows, "row"), Quoted(name), own),
                  "give every field of a batch the same rows");
    }
    first = &name;
    rows = own;
  }
  if (first == nullptr && !batch.empty()) {
    throw Error(Code::kBadInput, "no field of the batch has a size `b` to cut it along",
                "make the microbatches yourself, or pass a field that has one");
  }
  return rows;
}

// It repeats the last row, since zeros need not be valid data.
at::Tensor Padded(const at::Tensor& tensor, int dimension, int64_t padding) {
  if (padding == 0) return tensor;
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape[dimension] = padding;
  return at::cat({tensor, tensor.narrow(dimension, -1, 1).expand(shape)}, dimension);
}

}  // namespace

std::vector<Microbatch> CutBatch(const Job& job, Phase phase, const Fields& batch) {
  if (phase == Phase::kEval && !job.eval) {
    throw Error(Code::kBadInput, "the plan has no evaluation program",
                "add an `eval_set` to the model and compile it again");
  }
  const Feed& feed = job.feed(phase);
  const std::map<std::string, int> dimensions = RowDimensions(job, batch);
  const int64_t rows = CountRows(batch, dimensions);
  std::vector<Microbatch> microbatches;
  for (int64_t first = 0; first < rows; first += feed.micro) {
    const int64_t count = std::min(feed.micro, rows - first);
    if (count < feed.micro && feed.last_batch == Feed::LastBatch::kDrop) break;
    Microbatch& microbatch = microbatches.emplace_back();
    microbatch.padding_rows = feed.last_batch == Feed::LastBatch::kPad ? feed.micro - count : 0;
    microbatch.symbols["b"] = count + microbatch.padding_rows;
    for (const auto& [name, dimension] : dimensions) {
      const at::Tensor& tensor = batch.at(name);
      microbatch.data[name] = dimension < 0 ? tensor
                                            : Padded(tensor.narrow(dimension, first, count),
                                                     dimension, microbatch.padding_rows);
    }
  }
  return microbatches;
}

Microbatch PadMicrobatch(const Job& job, Phase phase, Fields fields) {
  if ((phase == Phase::kTrain || job.eval) && job.feed(phase).last_batch == Feed::LastBatch::kPad) {
    std::vector<Microbatch> parts = CutBatch(job, phase, fields);
    if (parts.size() == 1) return std::move(parts[0]);
  }
  return {std::move(fields)};
}

Tensors WithoutPadding(Tensors tensors, int64_t rows, int64_t real_rows) {
  const auto has_rows = [&](const at::Tensor& each) {
    return each.dim() > 0 && each.size(0) == rows;
  };
  if (!tensors.empty() && std::ranges::none_of(tensors, has_rows)) {
    throw Error(Code::kBadInput,
                "padding cannot be kept out of the loss: its arguments do not start with the rows",
                "reshape inside the loss, or keep or drop the last batch");
  }
  for (at::Tensor& tensor : tensors) {
    if (has_rows(tensor)) tensor = tensor.narrow(0, 0, real_rows);
  }
  return tensors;
}

double CountTokens(const at::Tensor& labels, int64_t ignored) {
  return labels.ne(ignored).sum().item<double>();
}

void WeighByTokens(const Job& job, std::span<Microbatch> microbatches, const std::string& labels,
                   int64_t ignored) {
  const int rows = std::max(0, RowDimension(job.data[DataIndex(job, labels)]));
  for (Microbatch& microbatch : microbatches) {
    const auto found = microbatch.data.find(labels);
    if (found == microbatch.data.end()) continue;
    at::Tensor real = found->second;
    if (microbatch.padding_rows > 0) real = real.slice(rows, 0, -microbatch.padding_rows);
    microbatch.weight = CountTokens(real, ignored);
  }
}

}  // namespace ppc
