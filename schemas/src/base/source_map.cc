#include "ppc/schemas/source_map.h"

namespace ppc {

Location SourceMap::Find(std::string_view path, std::string label) const {
  while (!path.empty()) {
    if (const Position found = Exact(path); found.line > 0) {
      return {file_, found.line, found.column, std::move(label)};
    }
    const size_t cut = path.find_last_of(".[");
    path = path.substr(0, cut == std::string_view::npos ? 0 : cut);
  }
  return {file_, 0, 0, std::move(label)};
}

SourceMap SourceMap::Within(const std::string& path) const {
  return SourceMap(file_, [outer = *this, prefix = path + "."](std::string_view inner) {
    return outer.Exact(prefix + std::string(inner));
  });
}

}  // namespace ppc
