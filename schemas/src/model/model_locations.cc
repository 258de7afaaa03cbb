#include "ppc/schemas/model_locations.h"

#include <fmt/format.h>

#include "ppc/schemas/text.h"

namespace ppc {

Location LocateLayer(const SourceMap& source, int layer, const std::string& name) {
  return source.Find(fmt::format("layers[{}]", layer), "layer " + Quoted(name));
}

Location LocateMember(const SourceMap& source, int layer, const std::string& name, Side side,
                      int member) {
  const std::string_view noun = side == Side::kInput ? "input" : "output";
  return source.Find(fmt::format("layers[{}].{}s[{}]", layer, noun, member),
                     fmt::format("{} {} of layer {}", noun, member, Quoted(name)));
}

Location LocateInLayer(const SourceMap& source, int layer, const std::string& name,
                       std::string_view field, int index) {
  return source.Find(
      fmt::format("layers[{}].{}[{}]", layer, field, index),
      fmt::format("{} {} of layer {}", field.substr(0, field.size() - 1), index, Quoted(name)));
}

Location LocateData(const SourceMap& source, int index, const std::string& name) {
  return source.Find(fmt::format("data[{}]", index), "data field " + Quoted(name));
}

Location LocateTie(const SourceMap& source, int index) {
  return source.Find(fmt::format("ties[{}]", index), fmt::format("tie {}", index));
}

Location LocateCollective(const SourceMap& source, int index, const std::string& name) {
  return source.Find(fmt::format("collectives[{}]", index), "collective " + Quoted(name));
}

Location LocateAssumption(const SourceMap& source, int index) {
  return source.Find(fmt::format("assume[{}]", index), fmt::format("assumption {}", index));
}

}  // namespace ppc
