#include "common/ci_formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "common/explanations.h"
#include "common/paths.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

std::string_view Level(const Diagnostic& diagnostic) {
  return diagnostic.severity == Severity::kError ? "error" : "warning";
}

// Some locations name no file, but a thing such as "the imported model".
bool IsInFile(const Location& location) {
  std::error_code absent;
  return !location.file.empty() &&
         (location.line > 0 || std::filesystem::exists(location.file, absent));
}

// Where CI can show a diagnostic, the main place first. Only a usage error has none.
std::vector<Location> PlacesOf(const Diagnostic& diagnostic, const std::string& input) {
  std::vector<Location> places;
  std::ranges::copy_if(diagnostic.locations, std::back_inserter(places), IsInFile);
  if (places.empty() && !input.empty()) places.push_back({input});
  if (places.empty() && !diagnostic.locations.empty() && !diagnostic.locations[0].file.empty())
    places.push_back(diagnostic.locations[0]);
  for (Location& place : places) place.file = RepositoryPath(place.file);
  return places;
}

// GitHub shows only the main place, so the text gives the lines of the others.
std::string FullText(const Diagnostic& diagnostic) {
  std::string text = Printable(diagnostic.message);
  for (const Location& location : diagnostic.locations) {
    std::string words = location.label;
    if (location.line > 0 && &location != diagnostic.locations.data()) {
      words = fmt::format("{}:{}{}{}", RepositoryPath(location.file), location.line,
                          words.empty() ? "" : ", ", words);
    }
    if (!words.empty()) text += "\nat " + Printable(words);
  }
  for (const std::string& note : diagnostic.notes) text += "\n" + Printable(note);
  return diagnostic.help.empty() ? text : text + "\nhelp: " + Printable(diagnostic.help);
}

template <typename Predicate>
std::string PercentEncoded(std::string_view text, Predicate needs_escape) {
  std::string encoded;
  for (const char c : text) {
    encoded +=
        needs_escape(c) ? fmt::format("%{:02X}", static_cast<unsigned char>(c)) : std::string(1, c);
  }
  return encoded;
}

// In SARIF, {0} is a placeholder and [text](target) a link.
Json SarifMessage(std::string_view text) {
  const bool looks_like_link = text.find("](") != std::string_view::npos;
  std::string escaped;
  for (const char c : text) {
    if (c == '{' || c == '}') escaped += c;
    if (looks_like_link && (c == '[' || c == ']' || c == '\\')) escaped += '\\';
    escaped += c;
  }
  return {{"text", escaped}};
}

Json SarifLocation(const Location& place) {
  const std::string path = PercentEncoded(place.file, [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) == 0 &&
           std::string_view("/-._~").find(c) == std::string_view::npos;
  });
  // GitHub requires a region, so a fault of a whole file is shown at its start.
  const Json physical = {
      {"artifactLocation", {{"uri", path.starts_with('/') ? "file://" + path : path}}},
      {"region",
       {{"startLine", std::max(1, place.line)}, {"startColumn", std::max(1, place.column)}}}};
  Json location = {{"physicalLocation", physical}};
  if (!place.label.empty()) location["message"] = SarifMessage(Printable(place.label));
  return location;
}

Json SarifResult(const Diagnostic& diagnostic, const std::vector<Location>& places) {
  Json result = {{"ruleId", CodeName(diagnostic.code)},
                 {"ruleIndex", static_cast<int>(diagnostic.code)},
                 {"level", Level(diagnostic)},
                 {"message", SarifMessage(FullText(diagnostic))},
                 {"locations", Json::array({SarifLocation(places[0])})}};
  for (size_t id = 1; id < places.size(); ++id) {
    result["relatedLocations"].emplace_back(SarifLocation(places[id]))["id"] = id;
  }
  if (!diagnostic.witness.empty()) result["properties"]["witness"] = ToJson(diagnostic)["witness"];
  return result;
}

Json SarifRules() {
  Json rules = Json::array();
  for (int index = 0; index < kCodeCount; ++index) {
    const auto code = static_cast<Code>(index);
    const Explanation& about = Explain(code);
    const std::string help =
        fmt::format("{}\n\nBad:\n{}\n\nGood:\n{}", about.details, about.bad, about.good);
    rules.push_back({{"id", CodeName(code)},
                     {"shortDescription", SarifMessage(about.summary)},
                     {"fullDescription", SarifMessage(about.details)},
                     {"help", SarifMessage(help)}});
  }
  return rules;
}

}  // namespace

Json ToSarif(const Report& report) {
  Json results = Json::array();
  Json invocation = {{"executionSuccessful", true}};
  for (const Diagnostic& diagnostic : report.diagnostics.all()) {
    if (const std::vector<Location> places = PlacesOf(diagnostic, report.input); !places.empty()) {
      results.push_back(SarifResult(diagnostic, places));
      continue;
    }
    // GitHub refuses a log that has a result without a location.
    invocation["executionSuccessful"] = false;
    invocation["toolExecutionNotifications"].push_back(
        {{"level", Level(diagnostic)}, {"message", SarifMessage(FullText(diagnostic))}});
  }
  const Json driver = {{"name", "ppc"}, {"version", PPC_VERSION}, {"rules", SarifRules()}};
  const Json run = {{"tool", {{"driver", driver}}},
                    {"invocations", Json::array({invocation})},
                    {"columnKind", "unicodeCodePoints"},
                    {"results", results}};
  return {{"$schema", "https://json.schemastore.org/sarif-2.1.0.json"},
          {"version", "2.1.0"},
          {"runs", Json::array({run})}};
}

std::string ToGithubAnnotations(const Report& report) {
  // The runner decodes these and no others.
  const auto in_data = [](char c) { return c == '%' || c == '\r' || c == '\n'; };
  const auto in_property = [&](char c) { return in_data(c) || c == ':' || c == ','; };
  std::string text;
  for (const Diagnostic& diagnostic : report.diagnostics.all()) {
    std::string where;
    if (const std::vector<Location> places = PlacesOf(diagnostic, report.input); !places.empty()) {
      const Location& place = places[0];
      where = fmt::format("file={},", PercentEncoded(place.file, in_property));
      if (place.line > 0)
        where += fmt::format("line={},col={},", place.line, std::max(1, place.column));
    }
    text += fmt::format("::{} {}title={}::{}\n", Level(diagnostic), where,
                        CodeName(diagnostic.code), PercentEncoded(FullText(diagnostic), in_data));
  }
  return text;
}

}  // namespace ppc::tools
