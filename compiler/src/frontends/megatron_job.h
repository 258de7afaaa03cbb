// The flags of one Megatron job, from its script or its log, and the readers that share them.
#pragma once

#include <set>

#include "frontends/script_flags.h"

namespace ppc::importer {

// As ScriptFlags, but a flag that --ignore-flag names is absent.
class MegatronJob {
 public:
  MegatronJob(ScriptFlags flags, bool is_log, Importer& importer);

  bool Has(const std::string& name);
  std::optional<std::string> Text(const std::string& name);
  std::vector<std::string> Values(const std::string& name);
  std::optional<int64_t> Integer(const std::string& name, int64_t least = 1);
  int64_t Required(const std::string& name);
  std::optional<double> Real(const std::string& name);
  // The value in lower case, which must be one of `choices`. The first is the default.
  std::string Choice(const std::string& name, std::initializer_list<std::string_view> choices);
  // In lower case, or "" if the flag is absent or the script leaves its value open.
  std::string Hint(const std::string& name);
  // The first of these flags that is there, or "".
  std::string FirstOf(std::initializer_list<const char*> names);
  // Reads the first of these flags that is there. An option spares it from having to be known.
  void Learn(Fact& fact, std::initializer_list<const char*> names);

  Location Where(const std::string& name) const { return flags_.Where(name); }
  const ScriptFlags& script() const { return flags_; }
  // Every flag that the job may have, in a branch or not.
  const std::set<std::string>& names() const { return names_; }
  const std::set<std::string>& ignored() const { return ignored_; }
  bool is_log() const { return is_log_; }
  // Whether it has flags that only Megatron-DeepSpeed, or Megatron-LM before megatron-core, takes.
  bool IsLegacy() const;
  // Whether a base model's layers stand in for those that the flags would give.
  bool HasDeclaredLayers() const;
  int64_t TensorAxis() const;
  int64_t PipelineAxis() const;

  // For a job that Megatron itself would not start.
  [[noreturn]] void Reject(const std::string& name, const std::string& why, std::string help,
                           Code code = Code::kBadInput) const;
  // For a job that Megatron runs, but that ppc has no model of.
  [[noreturn]] void CannotModel(const std::string& name, std::string_view reason,
                                std::string_view remedy) const;

  Importer& importer;
  Facts& facts;

 private:
  ScriptFlags flags_;
  std::set<std::string> names_;
  std::set<std::string> ignored_;
  bool is_log_;
};

// These fill the facts, in this order. Each throws ppc::Error.
void ReadMegatronCluster(MegatronJob& job);
void ReadMegatronBatch(MegatronJob& job);
void ReadMegatronModel(MegatronJob& job);
void ReadMegatronMethod(MegatronJob& job);
void ReadMegatronStages(MegatronJob& job);

// The rows of the embedding. `configured` are those of the Hugging Face config, or 0.
int64_t MegatronVocabulary(MegatronJob& job, int64_t configured, bool flags_describe_model);
// A flag's list of one 0 or 1 for each layer, written in Python, such as ([0]*3+[1]*58).
std::vector<bool> LayerPattern(MegatronJob& job, const std::string& name, int64_t layers);

}  // namespace ppc::importer
