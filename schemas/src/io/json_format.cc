// Protobuf parses the JSON, but knows no places. A light scan beside the schema supplies them.
#include <fmt/format.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/util/json_util.h>

#include <map>
#include <mutex>

#include "base/utf8.h"
#include "io/text_format.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

namespace pb = google::protobuf;

using Places = std::map<std::string, SourceMap::Position, std::less<>>;

// Looks only at brackets, commas and strings, so it takes any text.
class JsonScanner {
 public:
  JsonScanner(std::string_view text, const pb::Descriptor& root, Places* places)
      : text_(text), root_(root), places_(places) {}

  // Returns the first fault that it can name.
  std::optional<Diagnostic> Scan() {
    for (; at_ < text_.size() && !fault_; ++at_) {
      const char c = text_[at_];
      if (c == '\n') {
        ++line_;
        line_start_ = at_ + 1;
      }
      if (c == '{' || c == '[') Open(c == '[');
      if (c == '/' || c == '#') Fault("JSON has no comments", "remove it, or use the text format");
      if (open_.empty()) continue;
      if (c == '"') ReadString();
      if (c == ',') NextMember(open_.back());
      if (c == '}' || c == ']') open_.pop_back();
    }
    if (!fault_ && !open_.empty()) {
      Fault("the file ends inside a JSON value", "it was cut short, or a bracket is missing");
    }
    return fault_;
  }

 private:
  struct Scope {
    std::string path;
    const pb::Descriptor* type = nullptr;        // of an object
    const pb::FieldDescriptor* field = nullptr;  // that the current value belongs to
    int index = -1;                              // in an array
    bool wants_key = false;
    std::vector<const pb::FieldDescriptor*> seen;

    std::string ValuePath() const {
      if (index >= 0) return fmt::format("{}[{}]", path, index);
      return path + (path.empty() ? "" : ".") + (field ? std::string(field->name()) : "?");
    }
  };

  void Open(bool is_array) {
    if (open_.size() > 32) return Fault("the JSON nests too deeply", "check that it is a ppc file");
    Scope scope{.type = &root_, .index = is_array ? 0 : -1, .wants_key = !is_array};
    if (!open_.empty()) {
      Record();
      scope.path = open_.back().ValuePath();
      scope.field = open_.back().field;
      scope.type = scope.field ? scope.field->message_type() : nullptr;
    }
    open_.push_back(std::move(scope));
  }

  static void NextMember(Scope& scope) {
    scope.wants_key = scope.index < 0;
    if (!scope.wants_key) ++scope.index;
  }

  void ReadString() {
    size_t end = at_ + 1;
    while (end < text_.size() && text_[end] != '"') end += text_[end] == '\\' ? 2 : 1;
    const std::string word(text_.substr(at_ + 1, end - at_ - 1));
    Scope& scope = open_.back();
    if (end < text_.size()) {
      if (std::exchange(scope.wants_key, false)) {
        ReadKey(word, scope);
      } else if (const auto* values = scope.field ? scope.field->enum_type() : nullptr;
                 values != nullptr && values->FindValueByName(word) == nullptr) {
        Fault(fmt::format("{} is not a value of `{}`", Quoted(word),
                          std::string(scope.field->name())),
              SuggestValue(word, *values));
      }
    }
    Record();
    line_start_ += word.size() - CountCharacters(word);
    at_ = std::min(end, text_.size() - 1);
  }

  void ReadKey(const std::string& key, Scope& scope) {
    scope.field = nullptr;
    if (scope.type == nullptr) return;
    scope.field = scope.type->FindFieldByName(key);
    if (scope.field == nullptr) scope.field = scope.type->FindFieldByCamelcaseName(key);
    if (scope.field == nullptr) {
      Fault(fmt::format("{} has no field {}", std::string(scope.type->name()), Quoted(key)),
            SuggestField(key, *scope.type));
    } else if (std::ranges::count(scope.seen, scope.field) > 0) {
      Fault(Quoted(key) + " is given twice", "keep one of the two");
    }
    scope.seen.push_back(scope.field);
  }

  SourceMap::Position Here() const { return {line_, static_cast<int>(at_ - line_start_) + 1}; }

  void Record() {
    if (places_ != nullptr) places_->emplace(open_.back().ValuePath(), Here());
  }

  void Fault(std::string message, std::string help) {
    fault_ = Diagnostic{.message = std::move(message), .help = std::move(help)};
    fault_->At({.line = Here().line, .column = Here().column});
  }

  std::string_view text_;
  const pb::Descriptor& root_;
  Places* places_;
  size_t at_ = 0;
  size_t line_start_ = 0;
  int line_ = 1;
  std::vector<Scope> open_;
  std::optional<Diagnostic> fault_;
};

// Protobuf varies the spaces in its messages on purpose.
std::string SingleSpaced(std::string_view text) {
  std::string result;
  for (const char c : text.substr(0, 300)) {
    const bool space = c == ' ' || c == '\n';
    if (!space || (!result.empty() && result.back() != ' ')) result += space ? ' ' : c;
  }
  return result;
}

}  // namespace

std::optional<Diagnostic> ParseJsonFormat(const std::string& text, UnknownFields unknown,
                                          pb::Message& message) {
  if (unknown == UnknownFields::kRefuse) {
    if (auto fault = JsonScanner(text, *message.GetDescriptor(), nullptr).Scan()) return fault;
  }
  pb::util::JsonParseOptions options;
  options.ignore_unknown_fields = unknown == UnknownFields::kSkip;
  const auto status = pb::util::JsonStringToMessage(text, &message, options);
  if (status.ok()) return std::nullopt;
  Diagnostic diagnostic{.message = SingleSpaced(std::string(status.message())),
                        .help = "this is Protobuf's JSON; docs/model-format.md lists the fields"};
  Location location;
  if (const size_t near = diagnostic.message.find("near "); near != std::string::npos) {
    char* rest = nullptr;
    location.line = static_cast<int>(std::strtol(&diagnostic.message[near + 5], &rest, 10));
    if (*rest == ':') location.column = static_cast<int>(std::strtol(rest + 1, nullptr, 10));
  }
  return diagnostic.At(std::move(location));
}

SourceMap::Finder JsonFinder(std::string text, const pb::Message& prototype) {
  struct State {
    std::string text;
    std::once_flag scanned;
    Places places;
  };
  auto state = std::make_shared<State>();
  state->text = std::move(text);
  return [state, &prototype](std::string_view path) {
    std::call_once(state->scanned, [&] {
      JsonScanner(state->text, *prototype.GetDescriptor(), &state->places).Scan();
    });
    const auto found = state->places.find(path);
    return found == state->places.end() ? SourceMap::Position{} : found->second;
  };
}

}  // namespace ppc
