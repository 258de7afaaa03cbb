// What the importers learn of a job, each value with the place that gave it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "estimate/architecture.h"
#include "estimate/method.h"
#include "frontends/hjson.h"
#include "ppc/compiler/import.h"

namespace ppc::importer {

// A number from the inputs. Its location's label is its name there.
struct Fact {
  int64_t value = 0;  // 0 where nothing gave it
  Location where;
  bool from_option = false;

  explicit operator bool() const { return value != 0; }
  int64_t Or(int64_t fallback) const { return value != 0 ? value : fallback; }
};

using estimate::Architecture;
using estimate::Block;

struct Facts {
  Fact nodes, devices_per_node, pipeline, tensor, context, expert;
  Fact global_batch, micro_batch, accumulation;
  Fact samples, sequence_length, vocabulary;
  Fact dtype;        // a v1::DType
  Fact saved_dtype;  // likewise: that of the weights, by the Hugging Face config
  std::optional<v1::Dataset::LastBatch> last_batch;
  std::optional<Architecture> architecture;
  estimate::Method method;

  // From Megatron: each stage as in a layout string, such as "Ett".
  std::vector<std::string> stages;
  Location stages_where;
  Fact microbatch_group;
  Fact optimizer_copies;  // Each is sharded over its own part of the data axis.
  // The batches that come before the global one: those of a schedule, or of a ramp.
  std::vector<Fact> scheduled_batches;
  Fact ramp_start;
  int64_t ramp_increment = 0;
  bool rounds_batch_down = false;  // to a whole number of microbatches

  std::optional<Value> written_config;        // DeepSpeed's, if the launch script writes it
  std::optional<Location> open_accumulation;  // where DeepSpeed's config has "auto" for it
};

// One import in progress. The readers throw ppc::Error at the first fault.
struct Importer {
  const ImportRequest& request;
  Import& result;
  Facts facts;

  // Records a file's value. An option wins over it, and another file must agree with it.
  void Learn(Fact& fact, int64_t value, const Location& where);
  void NotModelled(const Location& where, const std::string& consequence);
  void Assume(std::string assumption) { result.assumed.push_back(std::move(assumption)); }
  bool HasDeepSpeedConfig() const { return !request.deepspeed.empty() || facts.written_config; }
};

// No size that an importer reads may be larger.
inline constexpr int64_t kLargestSize = INT32_MAX;

[[noreturn]] void Refuse(const Location& where, std::string message, std::string help,
                         Code code = Code::kBadInput);
// Throws if a model has more layers than ppc takes.
void CheckLayerCount(int64_t layers, const Location& where);
// A file as UTF-8 with "\n" line ends.
std::string ReadText(const std::string& path);
// A whole number in decimal digits, and nothing else.
std::optional<int64_t> ParseInteger(std::string_view text);
// Likewise a finite number, which may have a point and an exponent.
std::optional<double> ParseReal(std::string_view text);
std::string_view Trimmed(std::string_view text);
// The parts of `text` between any of the separators, without the empty ones.
std::vector<std::string_view> Pieces(std::string_view text, std::string_view separators);

void ReadHuggingFaceConfig(const std::string& path, Importer& importer);
void ReadDeepSpeedConfig(Importer& importer);
void ReadHostfile(const std::string& path, Importer& importer);
void ReadMegatronFlags(const std::string& file_or_flags, Importer& importer);

}  // namespace ppc::importer
