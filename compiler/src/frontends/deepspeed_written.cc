#include "frontends/deepspeed_written.h"

#include <fmt/format.h>

#include "frontends/file_kind.h"

namespace ppc::importer {
namespace {

// Scripts often fill these in from the date, a path or the environment.
bool IsHarmless(std::string_view key) {
  return IsAmong(
      key, {"eps", "gradient_clipping", "group", "job_name", "lr", "nvme_path", "output_file",
            "output_path", "project", "steps_per_print", "team", "total_num_steps", "warmup_max_lr",
            "warmup_min_lr", "warmup_num_steps", "weight_decay"});
}

// The key of the value in which `json` ends, or "".
std::string_view OpenKey(std::string_view json) {
  const size_t colon = json.rfind("\":");
  if (colon == std::string_view::npos || colon == 0 ||
      json.find_first_of(",}\n", colon) != std::string_view::npos)
    return "";
  const size_t start = json.rfind('"', colon - 1) + 1;
  return json.substr(start, colon - start);
}

// With a digit for each unknown value that is harmless. The doubts of the others go into `doubts`.
std::string JsonOf(const ShellText& text, std::set<int>& doubts) {
  constexpr size_t kLongestLine = 1000;
  // The lines before it, so that an error points into the script.
  std::string json(text.empty() ? 0 : std::max(text[0].line - 1, 0), '\n');
  bool in_doubt = false;
  for (const ShellChar& each : text) {
    if (each.doubt == 0) {
      in_doubt &= each.c == ' ';  // Spaces part the values that the branches give.
      if (!in_doubt) json += each.c;
      continue;
    }
    if (!std::exchange(in_doubt, true)) json += '1';
    const size_t near = json.size() - std::min(json.size(), kLongestLine);
    if (!IsHarmless(OpenKey(std::string_view(json).substr(near)))) doubts.insert(each.doubt);
  }
  return json;
}

[[noreturn]] void AskFor(const ShellScript& script, const std::set<int>& doubts) {
  const ShellChar first = *std::ranges::find_if(
      *script.deepspeed_config, [&](ShellChar each) { return doubts.contains(each.doubt); });
  std::set<std::string> variables;
  for (const int doubt : doubts) variables.merge(script.doubts[doubt].variables);
  Refuse(script.Place(first),
         "the config that the script writes for DeepSpeed is not known without running it: " +
             script.doubts[first.doubt].reason,
         variables.empty() ? "give the config that a run of this script wrote, with --deepspeed"
                           : "give " + SetOptions(variables));
}

// A member of `one` that `other` lacks or has with another value; or null.
const Value* FirstDifference(const Value& one, const Value& other) {
  for (size_t i = 0; i < one.members.size(); ++i) {
    const Value& member = one.members[i];
    if (IsHarmless(member.key)) continue;
    const auto theirs = one.kind == Value::Kind::kArray
                            ? other.members.begin() + std::min(i, other.members.size())
                            : std::ranges::find(other.members, member.key, &Value::key);
    if (theirs == other.members.end() || theirs->kind != member.kind ||
        (theirs->text != member.text &&
         (!ParseReal(member.text) || ParseReal(member.text) != ParseReal(theirs->text))))
      return &member;
    if (const Value* inner = FirstDifference(member, *theirs)) return inner;
  }
  return nullptr;
}

}  // namespace

std::optional<Value> ReadWrittenConfig(const ShellScript& script, Importer& importer) {
  if (!script.deepspeed_config) return std::nullopt;
  const ShellText& text = *script.deepspeed_config;
  const std::string& given = importer.request.deepspeed;
  std::set<int> doubts;
  std::string json = JsonOf(text, doubts);
  if (!doubts.empty()) {
    // A variable settles it, and a file that is left from another run must not.
    const bool can_be_given = std::ranges::none_of(
        doubts, [&](int doubt) { return script.doubts[doubt].variables.empty(); });
    if (given.empty() || can_be_given) AskFor(script, doubts);
    importer.Assume(fmt::format(
        "`{}` is the config that the script writes, and is not left from another run", given));
    return std::nullopt;
  }
  Value written = ParseHjson(std::move(json), script.files[text.empty() ? 0 : text[0].file]);
  if (given.empty()) return written;
  const Value file = RequireDeepSpeedConfig(given);
  const Value* difference = FirstDifference(written, file);
  if (difference == nullptr) difference = FirstDifference(file, written);
  if (difference == nullptr) return written;
  Refuse(
      difference->where,
      fmt::format("the script writes its own config for DeepSpeed, and `{}` differs from it in {}",
                  given, difference->where.label),
      "leave out --deepspeed; or, to check that file instead, give --ignore-flag "
      "deepspeed-config");
}

}  // namespace ppc::importer
