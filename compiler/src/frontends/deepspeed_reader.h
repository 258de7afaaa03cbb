// What the readers of DeepSpeed's config share.
#pragma once

#include <algorithm>
#include <string>

#include "frontends/deepspeed_keys.h"

namespace ppc::importer {

class DeepSpeedReader {
 public:
  DeepSpeedReader(const Value& config, Importer& importer)
      : config_(config),
        importer_(importer),
        facts_(importer.facts),
        method_(importer.facts.method),
        has_pipeline_(importer.facts.pipeline.value > 1) {}

 protected:
  const Location& Where(std::string_view path) const { return config_.Find(path)->where; }

  void Unestimated(std::string_view path, const std::string& effect) {
    ChangesMemory(*config_.Find(path), effect, importer_);
  }

  [[noreturn]] void Reject(std::string_view path, const std::string& why, std::string help) const {
    Refuse(Where(path), "DeepSpeed would refuse this job: " + why, std::move(help));
  }

  // The value of a key that Accelerate or Hugging Face's Trainer would fill in, if it is "auto".
  const Value* Auto(std::string_view section, std::string_view key) const {
    const Value* object = section.empty() ? &config_ : config_.Find(section);
    if (object == nullptr) return nullptr;
    const auto found = std::ranges::find(object->members, key, &Value::key);
    return found != object->members.end() && found->text == "auto" ? &*found : nullptr;
  }

  // Of one pipeline stage and one place on the tensor axis; 0 if the cluster is not known.
  int64_t Replicas() const {
    const v1::Cluster& base = importer_.result.model.cluster();
    return facts_.nodes.Or(base.nodes()) * facts_.devices_per_node.Or(base.devices_per_node()) /
           facts_.pipeline.Or(1) / facts_.tensor.Or(1);
  }

  const Value& config_;
  Importer& importer_;
  Facts& facts_;
  estimate::Method& method_;
  bool has_pipeline_;
};

// The optimizer that DeepSpeed's engine would build, given the precision and the axes.
void ReadDeepSpeedOptimizer(const Value& config, Importer& importer);

}  // namespace ppc::importer
