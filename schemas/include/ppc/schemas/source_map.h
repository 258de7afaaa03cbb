// Where each field of a model or plan was written, so that diagnostics can point at it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "ppc/schemas/diagnostic.h"

namespace ppc {

class SourceMap {
 public:
  struct Position {
    int line = 0;  // 0 where it is unknown
    int column = 0;
  };
  // Takes a field's path, such as "layers[1].inputs[0]".
  using Finder = std::function<Position(std::string_view path)>;

  SourceMap() = default;
  explicit SourceMap(std::string file, Finder finder = nullptr)
      : file_(std::move(file)), finder_(std::move(finder)) {}

  const std::string& file() const { return file_; }
  Position Exact(std::string_view path) const { return finder_ ? finder_(path) : Position{}; }
  // The place of the field, or of the nearest enclosing one that was written.
  Location Find(std::string_view path, std::string label) const;
  // The map of one field's message: "layers[0]" in the result is "`path`.layers[0]" here.
  SourceMap Within(const std::string& path) const;

 private:
  std::string file_;
  Finder finder_;
};

}  // namespace ppc
