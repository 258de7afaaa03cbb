// What the importers learn of a job, each value with the place that gave it.
#pragma once

#include <optional>
#include <string>
#include <vector>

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

// A decoder-only transformer.
struct Architecture {
  std::string name;
  Location where;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_size = 0;
  int64_t feed_forward = 0;
  int64_t vocabulary = 0;
  int64_t longest_sequence = 0;
  int64_t attention_window = 0;  // 0: the whole sequence
  bool learned_positions = false;
  bool gated = false;
  bool tied = false;
  bool norm_bias = false;
  bool query_key_norm = false;
  bool query_key_value_bias = false;
  bool output_bias = false;
  bool feed_forward_bias = false;
  int64_t experts = 0;  // 0 for a dense model
  int64_t experts_per_token = 0;
  int64_t shared_feed_forward = 0;  // of the expert that every token passes
};

// What one parameter costs beside its weight.
struct TrainingState {
  int sharding = 0;  // the ZeRO stage: optimizer state from 1, gradients from 2, weights at 3
  int optimizer_moments = 2;
  bool f32_gradients = false;
  bool optimizer_offloaded = false;
  int64_t expert_parallel = 1;
};

struct Facts {
  Fact nodes, devices_per_node, pipeline, tensor, context;
  Fact global_batch, micro_batch, accumulation;
  Fact samples, sequence_length;
  Fact dtype;  // a v1::DType
  std::optional<v1::Dataset::LastBatch> last_batch;
  std::optional<Architecture> architecture;
  TrainingState state;
  bool recompute = false;
  bool sequence_parallel = false;

  // From Megatron: each stage as in a layout string, such as "Ett".
  std::vector<std::string> stages;
  Location stages_where;
  Fact microbatch_group;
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
};

// No size that an importer reads may be larger.
inline constexpr int64_t kLargestSize = INT32_MAX;

[[noreturn]] void Refuse(const Location& where, std::string message, std::string help,
                         Code code = Code::kBadInput);
// A file as UTF-8 with "\n" line ends.
std::string ReadText(const std::string& path);
// A whole number in decimal digits, and nothing else.
std::optional<int64_t> ParseInteger(std::string_view text);
std::string_view Trimmed(std::string_view text);

void ReadHuggingFaceConfig(const std::string& path, Importer& importer);
void ReadDeepSpeedConfig(const std::string& path, Importer& importer);
void ReadHostfile(const std::string& path, Importer& importer);
void ReadMegatronFlags(const std::string& file_or_flags, Importer& importer);

}  // namespace ppc::importer
