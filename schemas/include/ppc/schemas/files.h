// Reading and writing models and plans, as binary, text or JSON protobuf.
// Every call throws ppc::Error with `bad-input` when it cannot do its job.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "ppc/schemas/plan.h"
#include "ppc/schemas/source_map.h"

namespace ppc {

inline constexpr std::string_view kPlanFormat = "ppc-plan";
inline constexpr uint32_t kFormatVersion = 2;

struct ModelFile {
  v1::Model model;
  SourceMap source;
};

struct PlanFile {
  std::shared_ptr<Plan> plan;
  SourceMap source;
};

// The encoding is told by the content. A file of an earlier format version is migrated.
ModelFile ReadModel(const std::filesystem::path& path);
PlanFile ReadPlan(const std::filesystem::path& path);
// `name` stands for the file in diagnostics.
ModelFile ParseModel(std::string content, const std::string& name = "model");
PlanFile ParsePlan(std::string content, const std::string& name = "plan");
std::variant<ModelFile, PlanFile> ParseModelOrPlan(std::string content, const std::string& name);

enum class Encoding { kBinary, kText, kJson };
// By extension: .pb, .txtpb or .json.
Encoding EncodingFor(const std::filesystem::path& path);
std::string Encode(const google::protobuf::Message& message, Encoding encoding);
std::string Encode(const Plan& plan, Encoding encoding);
// These write the file whole or not at all.
void WritePlan(const Plan& plan, const std::filesystem::path& path);
void WriteMessage(const google::protobuf::Message& message, const std::filesystem::path& path);

// What a plan keeps of its model's source, and the way back.
v1::ModelSource RecordSource(const v1::Model& model, const SourceMap& source);
SourceMap ModelSourceOf(const PlanFile& file);

}  // namespace ppc
