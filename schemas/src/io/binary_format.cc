#include "io/binary_format.h"

#include <fmt/format.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <map>
#include <vector>

namespace ppc {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

class Surveyor {
 public:
  explicit Surveyor(std::string_view bytes)
      : input_(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size())) {}

  WireSurvey Run(const pb::Descriptor& type) {
    survey_.well_formed = Walk(LayoutOf(type));
    return survey_;
  }

 private:
  // A table by field number: looking up descriptors would take longer than the parse.
  struct Layout {
    struct Field {
      unsigned wire_types = 0;  // one bit for each that the field may come in
      const Layout* nested = nullptr;
    };
    std::string name;
    std::vector<Field> fields;
  };

  const Layout& LayoutOf(const pb::Descriptor& type) {
    const auto [entry, is_new] = layouts_.try_emplace(&type);
    Layout& layout = entry->second;
    for (int i = 0; is_new && i < type.field_count(); ++i) {
      const pb::FieldDescriptor& field = *type.field(i);
      layout.name = std::string(type.name());
      layout.fields.resize(std::max<size_t>(layout.fields.size(), field.number() + 1));
      layout.fields[field.number()] = {
          1U << Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field.type())) |
              (field.is_packable() ? 1U << Wire::WIRETYPE_LENGTH_DELIMITED : 0),
          field.message_type() ? &LayoutOf(*field.message_type()) : nullptr};
    }
    return layout;
  }

  bool Walk(const Layout& layout) {
    while (input_.BytesUntilLimit() > 0) {
      const uint32_t tag = input_.ReadTag();
      const size_t number = Wire::GetTagFieldNumber(tag);
      const Wire::WireType wire_type = Wire::GetTagWireType(tag);
      const Layout::Field field =
          number < layout.fields.size() ? layout.fields[number] : Layout::Field{};
      const bool known = (field.wire_types >> wire_type & 1) != 0;
      if (!known && survey_.unknown_field.empty()) {
        survey_.unknown_field = fmt::format("field {} of {}", number, layout.name);
      }
      if (wire_type == Wire::WIRETYPE_LENGTH_DELIMITED) ++survey_.parts;
      const bool read =
          known && field.nested ? WalkNested(*field.nested) : Wire::SkipField(&input_, tag);
      if (!read) return false;
    }
    return true;
  }

  bool WalkNested(const Layout& layout) {
    int length = 0;
    if (!input_.ReadVarintSizeAsInt(&length) || length > input_.BytesUntilLimit()) return false;
    const auto outer = input_.PushLimit(length);
    const bool whole = Walk(layout);
    input_.PopLimit(outer);
    return whole;
  }

  pb::io::CodedInputStream input_;
  std::map<const pb::Descriptor*, Layout> layouts_;
  WireSurvey survey_;
};

}  // namespace

WireSurvey SurveyWire(std::string_view bytes, const pb::Descriptor& type) {
  return Surveyor(bytes).Run(type);
}

}  // namespace ppc
