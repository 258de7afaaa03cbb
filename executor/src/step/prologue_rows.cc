// The prologue's ROWS: the replicas compare their microbatches, and lend each other fillers.
#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/text.h"
#include "step/prologue.h"

namespace ppc::runtime {
namespace {

// The rows of an all-to-all are only a bound.
bool CallsNeedEqualRows(const Job& job) {
  const auto uses_rows = [&](const CollectiveSpec& call) {
    std::vector<Expr> shared = call.Expressions();
    if (call.kind == CollectiveKind::kAllToAll) shared.erase(shared.begin());
    return job.SpansReplicasInLayer(call) && AllOf(shared).Names().contains("b");
  };
  return std::ranges::any_of(job.layers, [&](const LayerSpec& layer) {
    return std::ranges::any_of(layer.collectives, uses_rows);
  });
}

}  // namespace

void Prologue::CompareRows(AgreedStep& step, Phase phase) {
  RankGroup& replicas = worker_.groups->For(Planned::ROWS);
  SharedValues own(Block(std::ssize(step.microbatches)));
  own.Offer(kCount, step.has_ended ? 0 : 1);
  for (const auto& [name, value] : step.symbols) {
    own.Offer(kStepFields + SymbolIndex(job_, name), value);
  }
  for (const AgreedMicrobatch& microbatch : step.microbatches) {
    own.Offer(Block(microbatch.index) + kRows, microbatch.IsSkipped(phase) ? 0 : microbatch.rows);
    for (const auto& [name, value] : microbatch.symbols) {
      if (name != "b") own.Offer(SymbolField(SymbolIndex(job_, name), microbatch.index), value);
    }
  }
  const at::Tensor gathered = worker_.AllGatherNow(replicas, own.words());
  for (int64_t field = kStepFields; field < Block(0); ++field) {
    Unanimous(gathered, field, replicas.ranks(), [&] { return FieldName(field); });
  }
  const SharedValues all(gathered);
  const auto in = [&](int64_t replica, int64_t field) {
    return all.Get(replica * own.size() + field);
  };
  for (int replica = 0; replica < replicas.size(); ++replica) {
    step.has_ended &= in(replica, kCount) == 0;
  }
  const bool layers_talk = job_.LayersSpanReplicas(phase);
  for (int index = 0; index < std::ssize(step.microbatches); ++index) {
    std::vector<int64_t> rows(replicas.size());
    for (int i = 0; i < replicas.size(); ++i) rows[i] = *in(i, Block(index) + kRows);
    const auto lender = std::ranges::find_if(rows, std::identity()) - rows.begin();
    step.microbatches[index].idle_everywhere = lender == replicas.size();
    if (!layers_talk || lender == replicas.size()) continue;
    CheckRowsFit(index, rows, phase);
    if (std::ranges::all_of(rows, std::identity())) continue;
    AgreedMicrobatch lent{.index = index,
                          .rows = rows[lender],
                          .real_rows = rows[lender],
                          .symbols = {{"b", rows[lender]}},
                          .filler = true};
    for (int i = 0; i < std::ssize(job_.symbols); ++i) {
      if (const auto value = in(lender, SymbolField(i, index))) {
        lent.symbols[job_.symbols[i].name] = *value;
      }
    }
    LendData(static_cast<int>(lender), std::move(lent), step.microbatches[index], phase);
  }
}

// The proof relied on equal rows only where the dataset promises them.
void Prologue::CheckRowsFit(int index, std::span<const int64_t> rows, Phase phase) const {
  if (std::ranges::min(rows) == std::ranges::max(rows)) return;
  const bool need_equal = job_.feed(phase).SharesAreEqual() && CallsNeedEqualRows(job_);
  const bool fills = job_.AllowsFillers(phase);
  const auto first = std::ranges::find_if(rows, [&](int64_t each) { return each > 0 || !fills; });
  for (auto other = rows.begin(); other != rows.end(); ++other) {
    const bool one_is_empty = (*first == 0) != (*other == 0);
    if (*first == *other || (one_is_empty ? fills : !need_equal)) continue;
    throw Error(
        Code::kCollectiveMismatch,
        fmt::format("the layers have collectives across replicas, but microbatch {} runs with {} "
                    "in replica {}, and with {} in replica {}",
                    index, Count(*first, "row"), first - rows.begin(), *other,
                    other - rows.begin()),
        "give every replica the same rows; a microbatch that weighs nothing counts as none");
  }
}

// Made-up data could give NaN, which a weight of zero would not keep out of the gradients.
void Prologue::LendData(int lender, AgreedMicrobatch lent, AgreedMicrobatch& own,
                        Phase phase) const {
  RankGroup& replicas = worker_.groups->For(Planned::ROWS);
  lent.data.resize(job_.data.size());
  for (size_t field = 0; field < job_.data.size(); ++field) {
    if (readers_[field] == nullptr) continue;
    const TensorType& type = job_.data[field];
    lent.data[field] =
        replicas.rank() == lender
            ? own.data[field].contiguous()
            : at::empty(ShapeOf(type, lent.symbols),
                        at::dtype(ScalarTypeOf(type.dtype)).device(worker_.options.device));
    replicas.Broadcast(lent.data[field], lender)->Wait();
  }
  if (own.IsSkipped(phase)) own = std::move(lent);
}

}  // namespace ppc::runtime
