#include "frontends/hugging_face_python.h"

#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>

#include "frontends/child_process.h"
#include "frontends/facts.h"
#include "frontends/hugging_face_script.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

using End = ChildResult::End;
using Kind = Value::Kind;

// `python -c` would import from the working folder, which may hold a downloaded model's code.
constexpr std::string_view kStart =
    "import sys; sys.path[:] = filter(None, sys.path); exec(sys.argv.pop())";
constexpr std::string_view kOtherWay = "declare the layers in a model and give --model";

std::string JsonString(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    const bool is_special = c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ';
    json += is_special ? fmt::format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  }
  return json + '"';
}

// Python gets what ppc read, since the file may be a pipe, or in a form that only ppc takes.
std::string ToJson(const Value& value) {
  if (value.kind == Kind::kNull) return "null";
  if (value.kind == Kind::kString) return JsonString(value.text);
  if (value.kind != Kind::kArray && value.kind != Kind::kObject) return value.text;
  const bool is_object = value.kind == Kind::kObject;
  std::string json;
  for (const Value& member : value.members) {
    if (!json.empty()) json += ',';
    if (is_object) json += JsonString(member.key) + ':';
    json += ToJson(member);
  }
  return is_object ? '{' + json + '}' : '[' + json + ']';
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::vector<std::string> Interpreters() {
  if (const std::string chosen = Variable("PPC_PYTHON"); !chosen.empty()) return {chosen};
  std::vector<std::string> all = {"python3", "python"};
  std::error_code absent;
  if (std::filesystem::exists(BuildPython(), absent)) all.emplace_back(BuildPython());
  return all;
}

std::chrono::seconds TimeLimit() {
  const std::string text = Variable("PPC_PYTHON_TIMEOUT");
  const int64_t seconds = text.empty() ? 120 : ParseInteger(text).value_or(0);
  if (seconds < 1 || seconds > kLargestSize)
    Refuse({}, fmt::format("PPC_PYTHON_TIMEOUT cannot be {}", Quoted(text)),
           "set it to a whole number of seconds");
  return std::chrono::seconds(seconds);
}

std::string HowItFailed(const ChildResult& child) {
  if (child.end == End::kNotStarted) return "cannot be started";
  const std::string_view errors = Trimmed(child.errors);
  const std::string_view last = errors.substr(errors.rfind('\n') + 1, 300);
  return fmt::format("ended with {} {} and no answer{}",
                     child.end == End::kKilled ? "signal" : "status", child.status,
                     last.empty() ? "" : fmt::format(" ({})", Printable(last)));
}

// A wrapper of Python may print lines of its own first.
std::optional<Value> FindAnswer(const ChildResult& child) {
  const std::string_view output = Trimmed(child.output);
  const std::string_view last = output.substr(output.rfind('\n') + 1);
  if (child.end != End::kExited || child.status != 0 || !last.starts_with("{\""))
    return std::nullopt;
  return ParseHjson(std::string(last), "Python's answer");
}

[[noreturn]] void RefuseAsTransformersDid(const Value& answer, const Value& config) {
  const std::string kind = answer.String("refused").value_or("");
  const std::string detail = answer.String("detail").value_or("");
  const std::string library = "transformers " + answer.String("version").value_or("");
  if (kind == "unknown") {
    Refuse(config.Find("model_type")->where,
           fmt::format("neither ppc nor {} knows the model type {}", library, Quoted(detail)),
           fmt::format("check its spelling, run `pip install --upgrade transformers`, or {}",
                       kOtherWay));
  }
  if (kind == "remote") {
    Refuse(config.Find("model_type")->where,
           fmt::format("{} is not in {}: it needs the model's own code, which ppc never runs",
                       Quoted(detail), library),
           fmt::format("a newer transformers may have it; or else {}", kOtherWay));
  }
  Refuse(config.where,
         fmt::format("{} cannot be read with {}: {}", Quoted(config.where.file), Trimmed(library),
                     Printable(detail)),
         fmt::format("correct the config, or {}", kOtherWay));
}

}  // namespace

Value DescribeInPython(const Value& config, int64_t vocabulary, const std::string& why) {
  const std::string request =
      fmt::format(R"({{"config": {}, "vocabulary": {}}})", ToJson(config), vocabulary);
  const std::chrono::seconds limit = TimeLimit();
  std::vector<std::string> failures;
  for (const std::string& python : Interpreters()) {
    const ChildResult child =
        RunChild({python, "-c", std::string(kStart), DescriberScript()}, request, limit);
    if (child.end == End::kTimedOut) {
      Refuse(config.where,
             fmt::format("{} did not build the model in {}", Quoted(python),
                         Count(limit.count(), "second")),
             "check the config's sizes, or set PPC_PYTHON_TIMEOUT to more seconds");
    }
    std::optional<Value> answer = FindAnswer(child);
    if (answer && answer->Find("refused") == nullptr) return std::move(*answer);
    if (answer && answer->String("refused") != "missing") RefuseAsTransformersDid(*answer, config);
    failures.push_back(fmt::format(
        "{} {}", Quoted(python),
        answer ? "has no " + answer->String("detail").value_or("") : HowItFailed(child)));
  }
  Refuse(config.Find("model_type")->where,
         fmt::format("{}, so it needs Python with PyTorch and transformers, but {}", why,
                     JoinWords(failures, "and")),
         "run `pip install torch transformers`, or set PPC_PYTHON to a Python that has them");
}

}  // namespace ppc::importer
