// The start of a step: the ranks pool what they know of its microbatches, and check it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "step/shared_values.h"
#include "step/symbol_rules.h"
#include "step/worker.h"

namespace ppc::runtime {

struct AgreedStep {
  int64_t number = 1;
  int64_t count = 0;                           // of the microbatches that the trainer gave
  std::vector<AgreedMicrobatch> microbatches;  // one for each of the plan's, some with no rows
  Symbols symbols;                             // the BY_STEP ones that have a value
  double weight = 0;                           // of this replica; after WEIGHTS, of all
  std::optional<double> total_weight;
  double loss_scale = 1;
  // From the generator of the replica's first rank; after WEIGHTS, from that of rank 0.
  uint64_t random_key = 0;
  // Whether this replica's evaluation pass has ended; after ROWS, whether that of each one has.
  bool has_ended = false;
};

class Prologue {
 public:
  explicit Prologue(Worker& worker);

  // PROLOGUE.
  AgreedStep Agree(const Call& call, std::span<const Microbatch> given, const StepOptions& options);
  // WEIGHTS. Returns the sums of the counts.
  std::vector<double> SumWeights(AgreedStep& step, const std::vector<double>& counts);
  // ROWS. A replica that skipped a microbatch would leave the others waiting in a layer, so it gets
  // a filler.
  void CompareRows(AgreedStep& step, Phase phase);

 private:
  // The offers have these fields, one for each symbol, a block for each microbatch, and then a
  // digest for each field of the data in each microbatch.
  enum StepField { kIsTraining, kStep, kCount, kTotalWeight, kLossScale, kRandomKey, kStepFields };
  // A block has these, and one for each symbol.
  enum MicrobatchField { kRows, kPadding, kWeight, kMicrobatchFields };

  int64_t Block(int64_t microbatch) const;
  int64_t SymbolField(int symbol, int64_t microbatch) const;
  int64_t DigestField(int64_t data, int64_t microbatch) const;
  std::string FieldName(int64_t field) const;
  bool IsReal(int64_t field) const;

  void OfferStep(const Call& call, int64_t count, const StepOptions& options,
                 SharedValues& offers) const;
  void OfferMicrobatch(int index, const Microbatch& microbatch, SharedValues& offers) const;
  void OfferSizes(int index, const std::string& name, const at::Tensor& tensor,
                  SharedValues& offers) const;
  at::Tensor WithDigests(std::span<const Microbatch> given, SharedValues& offers) const;
  void Settle(const at::Tensor& own, const SharedValues& merged, bool real) const;
  void CompareData(const at::Tensor& own, const SharedValues& merged) const;
  AgreedMicrobatch Read(int index, Phase phase, const SharedValues& offers) const;
  void TakeData(const Fields& given, AgreedMicrobatch& microbatch) const;
  void CheckRowsFit(int index, std::span<const int64_t> rows, Phase phase) const;
  void LendData(int lender, AgreedMicrobatch lent, AgreedMicrobatch& own, Phase phase) const;
  void TakeStrided(int field, AgreedMicrobatch& microbatch) const;

  Worker& worker_;
  const Job& job_;
  SymbolRules rules_;
  std::vector<const Stage::LocalLayer*> readers_;  // by data field: a layer here that reads it
};

}  // namespace ppc::runtime
