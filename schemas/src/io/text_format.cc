#include "io/text_format.h"

#include <fmt/format.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <charconv>
#include <mutex>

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
      const int excess = width - CountCharacters({&c, 1});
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

std::string Suggest(const std::string& name, std::vector<std::string> choices) {
  std::erase_if(choices, [](const std::string& each) { return each.ends_with("_UNSET"); });
  const std::string closest = Closest(name, choices);
  if (!closest.empty()) return fmt::format("did you mean `{}`?", closest);
  return "write " + JoinWords(choices, "or");
}

// Follows Protobuf's tokens beside the schema, for the slips that its parser accepts, or reports
// with no remedy.
class SlipFinder {
 public:
  explicit SlipFinder(const pb::Descriptor& root) : open_{{&root}} {}

  std::optional<Diagnostic> Find(const std::string& text) {
    pb::io::ArrayInputStream input(text.data(), static_cast<int>(text.size()));
    FirstError ignored;
    Tokenizer tokens(&input, &ignored);
    tokens.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
    tokens.set_allow_f_after_float(true);
    std::optional<Diagnostic> slip;
    while (!slip && tokens.Next()) slip = Check(tokens.current(), tokens.previous().text);
    if (!slip && open_.size() > 1) {
      slip = Slip("the file ends too early", "it was cut short, or a `}` is missing");
    }
    if (slip) slip->At({.line = tokens.current().line + 1, .column = tokens.current().column + 1});
    return slip;
  }

 private:
  using Tokenizer = pb::io::Tokenizer;
  struct Scope {
    const pb::Descriptor* type;  // null after a fault that the parser reports
    const pb::FieldDescriptor* field = nullptr;
    bool in_list = false;
  };

  static Diagnostic Slip(std::string message, std::string help) {
    return {.message = std::move(message), .help = std::move(help)};
  }

  std::optional<Diagnostic> Check(const Tokenizer::Token& token, const std::string& previous) {
    const std::string& word = token.text;
    Scope& scope = open_.back();
    if (word == "/" || word == "=" || word == "\xE2") {
      return Slip("this character cannot stand here",
                  "write `name: value` with plain quotes and dashes, and start comments with `#`");
    }
    if (word == "[" || word == "]") scope.in_list = word == "[";
    if (word == "{" || word == "<") {
      open_.push_back({scope.field != nullptr ? scope.field->message_type() : nullptr});
    } else if ((word == "}" || word == ">") && open_.size() > 1) {
      open_.pop_back();
    } else if (token.type != Tokenizer::TYPE_SYMBOL && scope.type != nullptr) {
      const bool is_value = scope.in_list || previous == ":" || previous == "-";
      if (is_value && scope.field != nullptr) return CheckValue(token, *scope.field);
      if (token.type == Tokenizer::TYPE_IDENTIFIER) return FindField(word, scope);
    }
    return std::nullopt;
  }

  static std::optional<Diagnostic> FindField(const std::string& name, Scope& scope) {
    scope.field = scope.type->FindFieldByName(name);
    if (scope.field != nullptr) return std::nullopt;
    std::vector<std::string> names(scope.type->field_count());
    for (int i = 0; i < std::ssize(names); ++i) names[i] = scope.type->field(i)->name();
    return Slip(fmt::format("{} has no field {}", std::string(scope.type->name()), Quoted(name)),
                Suggest(name, names));
  }

  static std::optional<Diagnostic> CheckValue(const Tokenizer::Token& token,
                                              const pb::FieldDescriptor& field) {
    const std::string& word = token.text;
    const pb::EnumDescriptor* values = field.enum_type();
    const bool unknown = values != nullptr && token.type != Tokenizer::TYPE_INTEGER &&
                         values->FindValueByName(word) == nullptr;
    const bool takes_string = field.type() == pb::FieldDescriptor::TYPE_STRING;
    if (unknown || takes_string != (token.type == Tokenizer::TYPE_STRING)) {
      std::vector<std::string> names(unknown ? values->value_count() : 0);
      for (int i = 0; i < std::ssize(names); ++i) names[i] = values->value(i)->name();
      return Slip(fmt::format("{} is not a value of `{}`", Quoted(word), std::string(field.name())),
                  unknown ? Suggest(word, names)
                          : R"(names and expressions go in quotes, as in shape: ["b", "8"], and )"
                            "numbers do not");
    }
    // Protobuf reads 012 as octal, which is 10, where people mean 12. Up to 07 the two agree.
    const std::string plain = word.substr(std::min(word.find_first_not_of('0'), word.size() - 1));
    if (plain == word || plain[0] < '1' || plain[0] > '9' || (plain.size() == 1 && plain < "8")) {
      return std::nullopt;
    }
    return Slip(Quoted(word) + " starts with a zero, which makes it octal in this format",
                "write " + Quoted(plain));
  }

  std::vector<Scope> open_;
};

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

std::optional<Diagnostic> ParseTextFormat(const std::string& text, UnknownFields unknown,
                                          pb::Message& message) {
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(kDeepestNesting);
  parser.AllowUnknownField(unknown == UnknownFields::kSkip);
  const bool parsed = parser.ParseFromString(text, &message);
  std::optional<Diagnostic> fault = SlipFinder(*message.GetDescriptor()).Find(text);
  if (!parsed && (!fault || fault->locations[0].line > error.position.line)) {
    fault = {.message = error.message.substr(0, 300),
             .locations = {{.line = error.position.line, .column = error.position.column}},
             .help = "this is the Protobuf text format; docs/model-format.md has an example"};
  }
  if (!fault) return fault;
  Location& where = fault->locations[0];
  where.column = Columns(text).InCharacters({where.line, where.column}).column;
  return fault;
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
