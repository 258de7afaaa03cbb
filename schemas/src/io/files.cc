#include "ppc/schemas/files.h"

#include <fmt/format.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <map>

#include "io/migration.h"
#include "io/plan_message.h"
#include "io/text_format.h"
#include "ppc/schemas/action.h"
#include "ppc/schemas/explanation.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

namespace fs = std::filesystem;
namespace pb = google::protobuf;

// Room for the operations, and for all that a model file of the largest size can hold.
constexpr int64_t kMostParts = limits::kOperations + limits::kModelFileBytes / 8;

// Its parts share one arena, which makes a million operations cheap.
template <typename Message>
std::shared_ptr<Message> NewOnArena() {
  pb::ArenaOptions options;
  options.max_block_size = 1 << 20;
  const auto arena = std::make_shared<pb::Arena>(options);
  return {arena, Message::default_instance().New(arena.get())};
}

// Ends early once what was parsed from it is past any plan's size: two bytes can make a message.
class BoundedInput : public pb::io::CopyingInputStream {
 public:
  BoundedInput(std::string_view bytes, const pb::Arena& arena) : bytes_(bytes), arena_(arena) {}

  bool exceeded() const { return arena_.SpaceAllocated() > kMostParsedBytes; }
  int Read(void* buffer, int size) override {
    const size_t count = exceeded() ? 0 : bytes_.copy(static_cast<char*>(buffer), size);
    bytes_.remove_prefix(count);
    return static_cast<int>(count);
  }

 private:
  static constexpr uint64_t kMostParsedBytes = kMostParts * (sizeof(v1::Op) + 3 * sizeof(void*));
  std::string_view bytes_;
  const pb::Arena& arena_;
};

// A file's content, to be parsed as a model or as a plan.
class Input {
 public:
  Input(std::string content, std::string name, std::string_view wanted)
      : content_(std::move(content)), name_(std::move(name)), wanted_(wanted) {
    if (HasControlCharacters(content_)) return;
    content_ = DecodeText(content_, name_);
    const size_t first = content_.find_first_not_of(" \t\n");
    if (first == std::string::npos) Fail("is empty", fmt::format("give a {} file", wanted_));
    encoding_ = content_[first] == '{' ? Encoding::kJson : Encoding::kText;
    const auto opens = [](char c) { return c == '{' || c == '<'; };
    if (std::ranges::count_if(content_, opens) > kMostParts) RefuseAsHuge();
  }

  // Returns the first fault. What came before it is in `message`.
  std::optional<Diagnostic> Parse(pb::Message& message, UnknownFields unknown) const {
    if (encoding_ == Encoding::kText) return ParseTextFormat(content_, unknown, message);
    return encoding_ == Encoding::kJson ? ParseJson(message, unknown) : ParseBinary(message);
  }

  // For a file that does not parse: what it says of itself, where that can be read.
  template <typename Message>
  std::shared_ptr<Message> Skim() const {
    const auto message = NewOnArena<Message>();
    Parse(*message, UnknownFields::kSkip);
    return message;
  }

  bool IsScheduleCsv() const { return LooksLikeScheduleCsv(content_); }

  void RefuseIfNewer(uint32_t version) const {
    if (version <= kFormatVersion) return;
    Fail(fmt::format("has format version {}, but this ppc reads versions up to {}", version,
                     kFormatVersion),
         "upgrade ppc");
  }

  SourceMap TakeSource(const pb::Message& prototype) {
    if (encoding_ != Encoding::kText) return SourceMap(name_);
    return SourceMap(name_, TextFinder(std::move(content_), prototype));
  }

  [[noreturn]] void Fail(std::string_view predicate, std::string help) const {
    Throw(About(predicate, std::move(help)));
  }

  [[noreturn]] void Throw(Diagnostic diagnostic) const {
    diagnostic.locations[0].file = name_;
    Diagnostics diagnostics;
    diagnostics.Add(std::move(diagnostic));
    throw Error(std::move(diagnostics));
  }

 private:
  Diagnostic About(std::string_view predicate, std::string help) const {
    return {.message = fmt::format("`{}` {}", name_, predicate),
            .locations = {Location{}},
            .help = std::move(help)};
  }

  std::optional<Diagnostic> ParseJson(pb::Message& message, UnknownFields unknown) const {
    pb::util::JsonParseOptions options;
    options.ignore_unknown_fields = unknown == UnknownFields::kSkip;
    const auto status = pb::util::JsonStringToMessage(content_, &message, options);
    if (status.ok()) return std::nullopt;
    return About(
        "cannot be read: " + std::string(status.message()).substr(0, 300),
        "this is Protobuf's JSON, with no comments; docs/model-format.md lists the fields");
  }

  std::optional<Diagnostic> ParseBinary(pb::Message& message) const {
    BoundedInput bounded(content_, *message.GetArena());
    pb::io::CopyingInputStreamAdaptor input(&bounded);
    const bool parsed = message.ParseFromZeroCopyStream(&input);
    if (bounded.exceeded()) RefuseAsHuge();
    if (!parsed) {
      if (name_.ends_with(".txtpb") || name_.ends_with(".json")) DecodeText(content_, name_);
      return About(fmt::format("is cut short or damaged, is text in another encoding than UTF-8, "
                               "or is not a ppc {}",
                               wanted_),
                   "write or copy the file again, and save text as UTF-8");
    }
    const size_t size = message.ByteSizeLong();
    message.DiscardUnknownFields();
    if (message.ByteSizeLong() == size) return std::nullopt;
    return About(fmt::format("is damaged, or is not a ppc {}: it has unknown fields", wanted_),
                 fmt::format("check that it is a {} that this release of ppc wrote", wanted_));
  }

  [[noreturn]] void RefuseAsHuge() const {
    Fail(fmt::format("is past the limit of {} operations", Grouped(limits::kOperations)),
         "use fewer stages or microbatches");
  }

  std::string content_;
  std::string name_;
  std::string_view wanted_;
  Encoding encoding_ = Encoding::kBinary;
};

std::string EncodeText(const pb::Message& message) {
  // One line for each operation keeps a plan readable, and its diffs small.
  class OneLine : public pb::TextFormat::FastFieldValuePrinter {
   public:
    OneLine() { printer_.SetSingleLineMode(true); }
    void PrintMessageStart(const pb::Message&, int, int, bool,
                           pb::TextFormat::BaseTextGenerator* out) const override {
      out->PrintLiteral(" { ");
    }
    bool PrintMessageContent(const pb::Message& content, int, int, bool,
                             pb::TextFormat::BaseTextGenerator* out) const override {
      std::string line;
      const bool printed = printer_.PrintToString(content, &line);
      out->PrintString(line);
      return printed;
    }

   private:
    pb::TextFormat::Printer printer_;
  };
  pb::TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  printer.SetUseShortRepeatedPrimitives(true);
  for (const pb::FieldDescriptor* field :
       {v1::RankProgram::descriptor()->FindFieldByName("ops"),
        v1::Plan::descriptor()->FindFieldByName("stages"),
        v1::Plan::descriptor()->FindFieldByName("groups"),
        v1::Plan::descriptor()->FindFieldByName("collectives"),
        v1::ModelSource::descriptor()->FindFieldByName("places")}) {
    printer.RegisterFieldValuePrinter(field, new OneLine);  // The printer owns it.
  }
  std::string text;
  if (!printer.PrintToString(message, &text)) {
    throw Error(Code::kInternalError, "cannot print text");
  }
  return text;
}

void RecordPositions(const pb::Message& message, const std::string& prefix, const SourceMap& source,
                     v1::ModelSource& record) {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    // Diagnostics point at whole declarations, and at the model's own fields.
    if (field->message_type() == nullptr && !prefix.empty()) continue;
    const bool repeated = field->is_repeated();
    for (int i = 0; i < (repeated ? reflection.FieldSize(message, field) : 1); ++i) {
      const std::string path =
          prefix + std::string(field->name()) + (repeated ? fmt::format("[{}]", i) : "");
      const SourceMap::Position position = source.Exact(path);
      if (position.line > 0) {
        v1::ModelSource::Position& place = *record.add_places();
        place.set_path(path);
        place.set_line(position.line);
        place.set_column(position.column);
      }
      if (field->message_type() == nullptr) continue;
      RecordPositions(repeated ? reflection.GetRepeatedMessage(message, field, i)
                               : reflection.GetMessage(message, field),
                      path + ".", source, record);
    }
  }
}

// A plan has the way to its model from the folder that it was written to. It may have moved since.
std::string FindModelFile(const fs::path& recorded, const fs::path& plan) {
  fs::path downwards;
  for (const fs::path& part : recorded) {
    if (part != "..") downwards /= part;
  }
  const fs::path folder = plan.parent_path();
  std::error_code absent;
  for (const fs::path& path : {folder / recorded, downwards, folder / recorded.filename()}) {
    if (!fs::is_regular_file(path, absent)) continue;
    return path.is_absolute() ? fs::weakly_canonical(path, absent) : fs::proximate(path, absent);
  }
  return recorded;
}

void WriteWithinLimit(const fs::path& path, const std::string& content) {
  if (std::ssize(content) > limits::kPlanFileBytes) {
    throw Error(Code::kBadInput,
                fmt::format("`{}` would be past the limit of {}", path.string(),
                            ByteSize(limits::kPlanFileBytes)),
                "write it as binary, with the extension .pb");
  }
  WriteFile(path, content);
}

}  // namespace

ModelFile ParseModel(std::string content, const std::string& name) {
  Input input(std::move(content), name, "model");
  const auto model = NewOnArena<v1::Model>();
  if (std::optional<Diagnostic> fault = input.Parse(*model, UnknownFields::kRefuse)) {
    if (input.Skim<v1::Plan>()->format() == kPlanFormat) {
      input.Fail("is a plan, not a model", "give the model; to check a plan, use `ppc verify`");
    }
    if (input.IsScheduleCsv()) {
      input.Fail("is a schedule, not a model",
                 "check it with `ppc verify`, or use it with `ppc compile MODEL --schedule FILE`");
    }
    input.RefuseIfNewer(input.Skim<v1::Model>()->version());
    input.Throw(std::move(*fault));
  }
  input.RefuseIfNewer(model->version());
  if (model->ByteSizeLong() == 0) input.Fail("is empty", "give a model file");
  return {*model, input.TakeSource(v1::Model::default_instance())};
}

PlanFile ParsePlan(std::string content, const std::string& name) {
  Input input(std::move(content), name, "plan");
  auto message = NewOnArena<v1::Plan>();
  if (std::optional<Diagnostic> fault = input.Parse(*message, UnknownFields::kRefuse)) {
    message.reset();
    const auto skimmed = input.Skim<v1::Plan>();
    if (skimmed->format() != kPlanFormat && input.Skim<v1::Model>()->layers_size() > 0) {
      input.Fail("is a model, not a plan",
                 "run `ppc compile` on it, which verifies it and writes the plan");
    }
    input.RefuseIfNewer(skimmed->version());
    input.Throw(std::move(*fault));
  }
  if (message->format() != kPlanFormat || message->version() == 0) {
    input.Fail("is not a ppc plan: it lacks the format marker or version",
               "give a file that `ppc compile` wrote");
  }
  input.RefuseIfNewer(std::max(message->version(), message->model().version()));
  if (!message->complete()) {
    input.Fail("is cut short: it lacks the final `complete: true`", "compile or copy it again");
  }
  PlanFile file{std::make_shared<Plan>(FromMessage(*message)),
                input.TakeSource(v1::Plan::default_instance())};
  if (message->version() == 1) MigrateFromVersion1(file);
  return file;
}

std::variant<ModelFile, PlanFile> ParseModelOrPlan(std::string content, const std::string& name) {
  // The marker as a field's value: after its tag and length in binary, or its name in text.
  for (size_t at = 0; (at = content.find(kPlanFormat, at)) != std::string::npos; ++at) {
    const std::string_view before = std::string_view(content).substr(0, at);
    const std::string_view name_end =
        before.substr(0, before.find_last_not_of("\"': \t\r\n\xC2\xA0") + 1);
    if (before.ends_with("\xA2\x06\x08") || name_end.ends_with("format")) {
      return ParsePlan(std::move(content), name);
    }
  }
  if (std::ssize(content) > limits::kModelFileBytes) return ParsePlan(std::move(content), name);
  return ParseModel(std::move(content), name);
}

ModelFile ReadModel(const std::filesystem::path& path) {
  return ParseModel(ReadFile(path, limits::kModelFileBytes), path.string());
}

PlanFile ReadPlan(const std::filesystem::path& path) {
  return ParsePlan(ReadFile(path, limits::kPlanFileBytes), path.string());
}

Encoding EncodingFor(const std::filesystem::path& path) {
  const std::string extension = Lowered(path.extension().string());
  if (extension == ".pb") return Encoding::kBinary;
  if (extension == ".txtpb") return Encoding::kText;
  if (extension == ".json") return Encoding::kJson;
  throw Error(Code::kBadInput, fmt::format("cannot tell how to write `{}`", path.string()),
              "end the name in .pb (binary), .txtpb (text) or .json");
}

std::string Encode(const pb::Message& message, Encoding encoding) {
  if (encoding == Encoding::kBinary) return message.SerializeAsString();
  if (encoding == Encoding::kText) return EscapeInvisible(EncodeText(message));
  pb::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string text;
  const auto status = pb::util::MessageToJsonString(message, &text, options);
  if (!status.ok()) throw Error(Code::kInternalError, std::string(status.message()));
  return EscapeInvisible(text);
}

std::string Encode(const Plan& plan, Encoding encoding) {
  if (encoding == Encoding::kBinary) return SerializePlan(plan);
  const auto message = NewOnArena<v1::Plan>();
  ToMessage(plan, *message);
  return Encode(*message, encoding);
}

void WriteMessage(const pb::Message& message, const std::filesystem::path& path) {
  WriteWithinLimit(path, Encode(message, EncodingFor(path)));
}

void WritePlan(const Plan& plan, const std::filesystem::path& path) {
  WriteWithinLimit(path, Encode(plan, EncodingFor(path)));
}

v1::ModelSource RecordSource(const v1::Model& model, const SourceMap& source) {
  v1::ModelSource record;
  record.set_file(Printable(std::filesystem::path(source.file()).filename().string()));
  RecordPositions(model, "", source, record);
  return record;
}

SourceMap ModelSourceOf(const PlanFile& file) {
  // A text plan may have been edited, so its own lines are the ones to trust.
  const v1::ModelSource& record = file.plan->source;
  if (record.places().empty() || file.source.Exact("model").line > 0) {
    return file.source.Within("model");
  }
  auto places = std::make_shared<std::map<std::string, SourceMap::Position, std::less<>>>();
  for (const v1::ModelSource::Position& place : record.places()) {
    (*places)[place.path()] = {static_cast<int>(place.line()), static_cast<int>(place.column())};
  }
  return SourceMap(FindModelFile(record.file(), file.source.file()),
                   [places](std::string_view path) {
                     const auto found = places->find(path);
                     return found == places->end() ? SourceMap::Position{} : found->second;
                   });
}

constexpr Explanation about::kBadInput = {
    "A file or an argument cannot be used",
    "A file is missing, empty, cut short, of the wrong kind or past a limit; a field or an "
    "expression is misspelt; a size can be negative, overflow or divide by zero; or the "
    "assumptions cannot hold. Nothing is proved about such input. The exit status is 2.",
    R"(data { name: "x" dtype: F32 shape: ["b", "seq"] })",
    R"(symbols { name: "seq" min: 1 max: 2048 }
data { name: "x" dtype: F32 shape: ["b", "seq"] })"};

}  // namespace ppc
