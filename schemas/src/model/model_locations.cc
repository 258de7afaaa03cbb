#include "ppc/schemas/model_locations.h"

#include <fmt/format.h>

#include "ppc/schemas/text.h"

namespace ppc {

Location LayerPlace(const SourceMap& source, int layer, const std::string& name) {
  return source.Find(fmt::format("layers[{}]", layer), "layer " + Quoted(name));
}

Location MemberPlace(const SourceMap& source, int layer, const std::string& name, Side side,
                     int member) {
  const std::string_view noun = side == Side::kInput ? "input" : "output";
  return source.Find(fmt::format("layers[{}].{}s[{}]", layer, noun, member),
                     fmt::format("{} {} of layer {}", noun, member, Quoted(name)));
}

Location DataPlace(const SourceMap& source, int index, const std::string& name) {
  return source.Find(fmt::format("data[{}]", index), "data field " + Quoted(name));
}

Location TiePlace(const SourceMap& source, int index) {
  return source.Find(fmt::format("ties[{}]", index), fmt::format("tie {}", index));
}

Location CollectivePlace(const SourceMap& source, int index, const std::string& name) {
  return source.Find(fmt::format("collectives[{}]", index), "collective " + Quoted(name));
}

Location AssumptionPlace(const SourceMap& source, int index) {
  return source.Find(fmt::format("assume[{}]", index), fmt::format("assumption {}", index));
}

}  // namespace ppc
