// Looks over binary protobuf before it is parsed, so that nothing is dropped or blown up unseen.
#pragma once

#include <google/protobuf/descriptor.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace ppc {

struct WireSurvey {
  bool well_formed = true;
  int64_t parts = 0;          // messages and strings, each of which costs memory once parsed
  std::string unknown_field;  // the first one, such as "field 9 of Layer"
};

WireSurvey SurveyWire(std::string_view bytes, const google::protobuf::Descriptor& type);

}  // namespace ppc
