// The batch of a Megatron job, which may grow as it trains.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "frontends/megatron_job.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

constexpr char kSchedule[] = "step-batch-size-schedule";
constexpr char kRamp[] = "rampup-batch-size";
constexpr char kDecrease[] = "decrease-batch-size-if-needed";

// Such as 250B. Negative if it is no such number.
double ScaledNumber(std::string_view text) {
  const size_t suffix =
      text.empty() ? std::string::npos : std::string_view("kmbt").find(Lowered(text).back());
  const double number =
      ParseReal(text.substr(0, text.size() - (suffix == std::string::npos ? 0 : 1))).value_or(-1);
  return std::floor(suffix == std::string::npos ? number : number * std::pow(1e3, suffix + 1));
}

void ReadSchedule(MegatronJob& job) {
  for (const char* other : {"global-batch-size", kDecrease, kRamp}) {
    if (job.Has(other))
      job.Reject(other, fmt::format("--{} excludes --{}", kSchedule, other),
                 "remove one of the two", Code::kBatchMismatch);
  }
  const Location where = job.Where(kSchedule);
  std::map<double, int64_t> batch_from;
  for (const std::string& value : job.Values(kSchedule)) {
    for (const std::string_view entry : Pieces(value, ",")) {
      const size_t colon = entry.find(':');
      const double threshold = ScaledNumber(entry.substr(0, colon));
      const double batch = colon == std::string::npos ? 0 : ScaledNumber(entry.substr(colon + 1));
      if (threshold < 0 || batch < 1 || batch > kLargestSize ||
          !batch_from.emplace(threshold, static_cast<int64_t>(batch)).second) {
        Refuse(where, fmt::format("{} is no new entry of a batch schedule", Quoted(entry)),
               "write TOKENS:BATCH for each threshold, as in \"0:768 250B:1536\"");
      }
    }
  }
  if (!batch_from.contains(0))
    job.Reject(kSchedule, "the batch schedule has no entry for the start", "add one, as 0:BATCH");
  const int64_t last = batch_from.rbegin()->second;
  job.importer.Learn(job.facts.global_batch, last, where);
  if (job.facts.global_batch.value != last) return;  // An option replaces the whole schedule.
  for (const auto& [threshold, batch] : batch_from)
    job.facts.scheduled_batches.push_back({batch, where});
}

void ReadRamp(MegatronJob& job) {
  const Location where = job.Where(kRamp);
  std::vector<int64_t> numbers;
  for (std::string value : job.Values(kRamp)) {
    std::erase(value, '_');
    numbers.push_back(ParseInteger(value).value_or(-1));
  }
  if (numbers.size() != 3 || std::min(numbers[0], numbers[1]) < 1 ||
      std::max(numbers[0], numbers[1]) > kLargestSize || numbers[2] < 0) {
    Refuse(where, where.label + " must have three whole numbers",
           "write the first batch, its increment and the samples of the ramp, as in 16 16 300000");
  }
  job.facts.ramp_start = {numbers[0], where};
  job.facts.ramp_increment = numbers[1];
}

}  // namespace

void ReadMegatronBatch(MegatronJob& job) {
  Facts& facts = job.facts;
  job.Learn(facts.micro_batch, {"micro-batch-size"});
  if (job.Has(kSchedule)) ReadSchedule(job);
  job.Learn(facts.global_batch, {"global-batch-size"});
  if (job.Has(kRamp)) ReadRamp(job);
  facts.rounds_batch_down = job.Has(kDecrease);
  job.Learn(facts.samples, {"train-samples"});
  job.Learn(facts.sequence_length, {"seq-length", "encoder-seq-length"});
  if (!facts.last_batch) facts.last_batch = v1::Dataset::DROP;  // as its samplers do
}

}  // namespace ppc::importer
