#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace ppc {

inline bool ContinuesCharacter(char byte) { return (byte & 0xC0) == 0x80; }

// Columns count these, not bytes.
inline int CountCharacters(std::string_view text) {
  return static_cast<int>(std::ssize(text) - std::ranges::count_if(text, ContinuesCharacter));
}

// The length of the UTF-8 character that starts `text`, or 0 if it is not a valid one.
inline size_t Utf8Length(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  if (byte(0) < 0x80) return 1;
  if (byte(0) < 0xC2 || byte(0) > 0xF4) return 0;
  const size_t length = byte(0) < 0xE0 ? 2 : byte(0) < 0xF0 ? 3 : 4;
  if (text.size() < length) return 0;
  char32_t point = byte(0) & (0x7F >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xC0) != 0x80) return 0;
    point = point << 6 | (byte(i) & 0x3F);
  }
  const bool overlong = (length == 3 && point < 0x800) || (length == 4 && point < 0x10000);
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  return overlong || surrogate || point > 0x10FFFF ? 0 : length;
}

}  // namespace ppc
