#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace ppc::fuzz {

inline void Require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "does not hold: %s\n", what);
  std::abort();
}

inline std::string Bytes(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace ppc::fuzz
