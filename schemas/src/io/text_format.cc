#include "io/text_format.h"

#include <fmt/format.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <mutex>

#include "base/utf8.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

namespace pb = google::protobuf;

constexpr int kDeepestNesting = 32;

class FirstError : public pb::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view text) override {
#else
  void AddError(int line, int column, const std::string& text) override {
#endif
    if (message.empty()) {
      position = {line + 1, column + 1};
      message = std::string(text);
    }
  }

  SourceMap::Position position;
  std::string message;
};

// Protobuf puts the names that an error is about in double quotes.
std::vector<std::string> QuotedWords(const std::string& message) {
  std::vector<std::string> words;
  for (size_t open = message.find('"'); open != std::string::npos;) {
    const size_t close = message.find('"', open + 1);
    if (close == std::string::npos) break;
    words.push_back(message.substr(open + 1, close - open - 1));
    open = message.find('"', close + 1);
  }
  return words;
}

// The tokenizer counts bytes, and takes a tab to the next multiple of 8.
int ColumnAfter(char c, int column) { return c == '\t' ? (column + 7) / 8 * 8 + 1 : column + 1; }

// Turns the tokenizer's columns into counts of characters.
class Columns {
 public:
  Columns() = default;
  explicit Columns(std::string_view text) {
    Shift here{{1, 1}};
    for (const char c : text) {
      auto& [line, column] = here.from;
      const int width = ColumnAfter(c, column) - column;
      const int excess = width - (ContinuesCharacter(c) ? 0 : 1);
      column += width;
      here.excess += excess;
      if (excess != 0) shifts_.push_back(here);
      if (c == '\n') here = {{line + 1, 1}};
    }
  }

  SourceMap::Position InCharacters(SourceMap::Position position) const {
    const auto after = std::ranges::upper_bound(shifts_, std::pair(position.line, position.column),
                                                {}, &Shift::from);
    if (after != shifts_.begin() && after[-1].from.first == position.line)
      position.column -= after[-1].excess;
    return position;
  }

 private:
  struct Shift {
    std::pair<int, int> from;  // line and column
    int excess = 0;
  };
  std::vector<Shift> shifts_;
};

Location LocationOf(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  return {.line = 1 + static_cast<int>(std::ranges::count(before, '\n')),
          .column = 1 + CountCharacters(before.substr(before.rfind('\n') + 1))};
}

size_t OffsetOf(std::string_view text, SourceMap::Position position) {
  size_t offset = 0;
  for (int line = 1; line < position.line && offset < text.size(); ++line) {
    offset = std::min(text.find('\n', offset), text.size() - 1) + 1;
  }
  for (int column = 1; column < position.column && offset < text.size(); ++offset) {
    column = ColumnAfter(text[offset], column);
  }
  return offset;
}

// Protobuf reports a bad name at the token after it; people look for the name.
void PointAt(const std::string& word, std::string_view text, size_t reported, Location& location) {
  const size_t start = text.rfind(word, reported);
  if (start != std::string_view::npos) location = LocationOf(text, start);
}

// The error names only the field, and several messages have an enum field of one name.
void FindEnums(const pb::Descriptor& type, const std::string& field_name,
               std::vector<const pb::EnumDescriptor*>& found) {
  for (int i = 0; i < type.field_count(); ++i) {
    const pb::FieldDescriptor& field = *type.field(i);
    if (field.message_type() != nullptr) FindEnums(*field.message_type(), field_name, found);
    if (field.enum_type() != nullptr && field.name() == field_name &&
        std::ranges::count(found, field.enum_type()) == 0) {
      found.push_back(field.enum_type());
    }
  }
}

std::vector<std::string> ValueNames(const pb::EnumDescriptor& type) {
  std::vector<std::string> names;
  for (int i = 0; i < type.value_count(); ++i) {
    std::string name(type.value(i)->name());
    if (!name.ends_with("_UNSET")) names.push_back(std::move(name));
  }
  return names;
}

std::string Suggest(const std::string& name, const std::vector<std::string>& choices) {
  const std::string closest = Closest(name, choices);
  if (!closest.empty()) return fmt::format("did you mean `{}`?", closest);
  return "write " + JoinWords(choices, "or");
}

std::string GeneralHelp(std::string_view text, const FirstError& error) {
  const std::string_view rest = text.substr(OffsetOf(text, error.position));
  if (rest.find_first_not_of(" \t\n") == std::string_view::npos) {
    return "the file ends too early: it was cut short, or a `}` is missing";
  }
  if (rest.starts_with("\xE2\x80")) return "retype the curly quotes or dashes as plain ones";
  if (rest.starts_with("//") || rest.starts_with("/*")) return "comments start with `#`";
  if (rest.starts_with("=")) return "write `name: value`";
  if (error.message.starts_with("Expected string")) {
    return "names and expressions go in quotes, as in shape: [\"b\", \"8\"]";
  }
  if (error.message.starts_with("Expected integer")) {
    return "write a whole number from 0 in plain digits, without quotes";
  }
  return "this is the Protobuf text format; docs/model-format.md has an example";
}

Diagnostic Explain(const FirstError& error, const std::string& text, const pb::Descriptor& root) {
  Diagnostic diagnostic{.message = error.message.substr(0, 300)};
  if (diagnostic.message.ends_with('.')) diagnostic.message.pop_back();
  const size_t offset = OffsetOf(text, error.position);
  Location location = error.position.line > 0 ? LocationOf(text, offset) : Location{};
  const std::vector<std::string> words = QuotedWords(error.message);
  const pb::Descriptor* type =
      words.size() == 2 ? root.file()->pool()->FindMessageTypeByName(words[0]) : nullptr;
  if (type != nullptr && error.message.find("no field named") != std::string::npos) {
    diagnostic.message =
        fmt::format("{} has no field {}", std::string(type->name()), Quoted(words[1]));
    diagnostic.help = SuggestField(words[1], *type);
    PointAt(words[1], text, offset, location);
  } else if (words.size() == 2 && error.message.starts_with("Unknown enumeration value")) {
    std::vector<const pb::EnumDescriptor*> enums;
    FindEnums(root, words[1], enums);
    std::vector<std::string> choices;
    for (const auto* each : enums) {
      std::ranges::copy(ValueNames(*each), std::back_inserter(choices));
    }
    diagnostic.message = fmt::format("{} is not a value of `{}`", Quoted(words[0]), words[1]);
    diagnostic.help = Suggest(words[0], choices);
    PointAt(words[0], text, offset, location);
  } else {
    diagnostic.help = GeneralHelp(text, error);
  }
  return diagnostic.At(std::move(location));
}

// The length of the comment, string, name, number or other character that starts `text`.
size_t TokenLength(std::string_view text) {
  if (text[0] == '#') return std::min(text.find('\n'), text.size());
  size_t end = 1;
  if (text[0] == '"' || text[0] == '\'') {
    while (end < text.size() && text[end] != text[0]) end += text[end] == '\\' ? 2 : 1;
    return std::min(end + 1, text.size());
  }
  const auto in_word = [&](size_t at) {
    const bool signs_exponent =
        at > 0 && (text[at] == '-' || text[at] == '+') && (text[at - 1] | ' ') == 'e';
    return std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_' ||
           text[at] == '.' || signs_exponent;
  };
  while (in_word(0) && end < text.size() && in_word(end)) ++end;
  return end;
}

// Protobuf reads 012 as octal, which is 10, where people mean 12. Up to 07 the two agree.
std::optional<Diagnostic> FindLeadingZero(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const std::string_view token = text.substr(at, TokenLength(text.substr(at)));
    at += token.size();
    const size_t first = token.find_first_not_of('0');
    if (first == 0 || first == std::string_view::npos) continue;
    const std::string_view plain = token.substr(first);
    if (plain[0] < '1' || plain[0] > '9' || (plain.size() == 1 && plain[0] < '8')) continue;
    return Diagnostic{
        .message = Quoted(token) + " starts with a zero, which makes it octal in this format",
        .locations = {LocationOf(text, at - token.size())},
        .help = "write " + Quoted(plain)};
  }
  return std::nullopt;
}

// Follows a path such as "layers[1].inputs[0]" down the tree.
SourceMap::Position Locate(const pb::TextFormat::ParseInfoTree* tree, const pb::Descriptor* type,
                           std::string_view path) {
  while (tree != nullptr && type != nullptr) {
    const std::string_view step = path.substr(0, path.find('.'));
    const size_t bracket = std::min(step.find('['), step.size());
    const pb::FieldDescriptor* field = type->FindFieldByName(std::string(step.substr(0, bracket)));
    if (field == nullptr) break;
    int index = field->is_repeated() ? 0 : -1;
    if (index == 0 && bracket < step.size()) {
      std::from_chars(step.data() + bracket + 1, step.data() + step.size(), index);
    }
    if (step.size() == path.size()) {
// Its replacement is missing from the older versions of Protobuf.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
      const pb::TextFormat::ParseLocation found = tree->GetLocation(field, index);
#pragma GCC diagnostic pop
      return {found.line + 1, found.column + 1};
    }
    tree = tree->GetTreeForNested(field, index);
    type = field->message_type();
    path.remove_prefix(step.size() + 1);
  }
  return {};
}

}  // namespace

std::string SuggestField(const std::string& name, const pb::Descriptor& type) {
  std::vector<std::string> names;
  names.reserve(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) names.emplace_back(type.field(i)->name());
  return Suggest(name, names);
}

std::string SuggestValue(const std::string& name, const pb::EnumDescriptor& type) {
  return Suggest(name, ValueNames(type));
}

std::optional<Diagnostic> ParseTextFormat(const std::string& text, UnknownFields unknown,
                                          pb::Message& message) {
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(kDeepestNesting);
  parser.AllowUnknownField(unknown == UnknownFields::kSkip);
  const bool parsed = parser.ParseFromString(text, &message);
  std::optional<Diagnostic> octal = FindLeadingZero(text);
  if (parsed || (octal && octal->locations[0].line <= error.position.line)) return octal;
  return Explain(error, text, *message.GetDescriptor());
}

SourceMap::Finder TextFinder(std::string text, const pb::Message& prototype) {
  struct State {
    std::string text;
    std::once_flag parsed;
    pb::TextFormat::ParseInfoTree tree;
    Columns columns;
  };
  auto state = std::make_shared<State>();
  state->text = std::move(text);
  return [state, &prototype](std::string_view path) {
    std::call_once(state->parsed, [&] {
      pb::TextFormat::Parser parser;
      parser.WriteLocationsTo(&state->tree);
      const std::unique_ptr<pb::Message> scratch(prototype.New());
      state->columns = Columns(state->text);
      if (parser.ParseFromString(state->text, scratch.get())) state->text = {};
    });
    return state->columns.InCharacters(Locate(&state->tree, prototype.GetDescriptor(), path));
  };
}

}  // namespace ppc
