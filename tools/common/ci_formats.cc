#include "common/ci_formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "common/explanations.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

std::string_view Level(const Diagnostic& diagnostic) {
  return diagnostic.severity == Severity::kError ? "error" : "warning";
}

std::string FullText(const Diagnostic& diagnostic) {
  std::string text = Printable(diagnostic.message);
  for (const Location& location : diagnostic.locations) {
    if (!location.label.empty()) text += "\nat " + Printable(location.label);
  }
  for (const std::string& note : diagnostic.notes) text += "\n" + Printable(note);
  return diagnostic.help.empty() ? text : text + "\nhelp: " + Printable(diagnostic.help);
}

template <typename Predicate>
std::string PercentEncoded(std::string_view text, Predicate needs_escape) {
  std::string encoded;
  for (const unsigned char c : text) {
    encoded += needs_escape(c) ? fmt::format("%{:02X}", c) : std::string(1, static_cast<char>(c));
  }
  return encoded;
}

Json SarifLocation(const Location& location) {
  const std::string path = PercentEncoded(location.file, [](unsigned char c) {
    return c >= 0x80 || (!std::isalnum(c) && std::string_view("/-._~").find(static_cast<char>(c)) ==
                                                 std::string_view::npos);
  });
  Json physical = {
      {"artifactLocation", {{"uri", path.starts_with('/') ? "file://" + path : path}}}};
  if (location.line > 0) {
    physical["region"] = {{"startLine", location.line},
                          {"startColumn", std::max(1, location.column)}};
  }
  Json result = {{"physicalLocation", physical}};
  if (!location.label.empty()) result["message"] = {{"text", location.label}};
  return result;
}

Json SarifResult(const Diagnostic& diagnostic) {
  Json result = {{"ruleId", CodeName(diagnostic.code)},
                 {"ruleIndex", static_cast<int>(diagnostic.code)},
                 {"level", Level(diagnostic)},
                 {"message", {{"text", FullText(diagnostic)}}}};
  for (const Location& location : diagnostic.locations) {
    if (location.file.empty()) continue;
    Json entry = SarifLocation(location);
    if (!result.contains("locations")) {
      result["locations"].push_back(entry);
      continue;
    }
    entry["id"] = result["relatedLocations"].size();
    result["relatedLocations"].push_back(entry);
  }
  if (!diagnostic.witness.empty()) result["properties"]["witness"] = ToJson(diagnostic)["witness"];
  return result;
}

}  // namespace

Json ToSarif(const Diagnostics& diagnostics) {
  Json rules = Json::array();
  for (int index = 0; index < kCodeCount; ++index) {
    const Explanation& explanation = Explain(static_cast<Code>(index));
    rules.push_back({{"id", CodeName(explanation.code)},
                     {"shortDescription", {{"text", explanation.summary}}},
                     {"fullDescription", {{"text", explanation.details}}}});
  }
  Json results = Json::array();
  for (const Diagnostic& diagnostic : diagnostics.all()) results.push_back(SarifResult(diagnostic));
  const Json driver = {{"name", "ppc"}, {"version", PPC_VERSION}, {"rules", rules}};
  return {{"version", "2.1.0"},
          {"runs", Json::array({{{"tool", {{"driver", driver}}}, {"results", results}}})}};
}

std::string ToGithubAnnotations(const Diagnostics& diagnostics) {
  const auto in_data = [](unsigned char c) { return c == '%' || c < ' '; };
  const auto in_property = [&](unsigned char c) { return in_data(c) || c == ':' || c == ','; };
  std::string text;
  for (const Diagnostic& diagnostic : diagnostics.all()) {
    std::string place;
    if (!diagnostic.locations.empty() && !diagnostic.locations[0].file.empty()) {
      const Location& location = diagnostic.locations[0];
      place = fmt::format("file={},", PercentEncoded(location.file, in_property));
      if (location.line > 0) {
        place += fmt::format("line={},col={},", location.line, location.column);
      }
    }
    text += fmt::format("::{} {}title={}::{}\n", Level(diagnostic), place,
                        CodeName(diagnostic.code), PercentEncoded(FullText(diagnostic), in_data));
  }
  return text;
}

}  // namespace ppc::tools
