#include "frontends/facts.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {

void Importer::Learn(Fact& fact, int64_t value, const Location& where) {
  if (!fact) fact = {value, where};
  if (fact.value == value) return;
  const auto show = [&](int64_t number) {
    return &fact == &facts.dtype ? std::string(v1::DType_Name(static_cast<v1::DType>(number)))
                                 : std::to_string(number);
  };
  if (fact.from_option) {
    return Assume(fmt::format("{} {} replaces the {} that {} gives in {}", fact.where.label,
                              show(fact.value), show(value), where.label, where.file));
  }
  Diagnostics diagnostics;
  diagnostics
      .Error(Code::kBadInput, fmt::format("{} gives {}, but {} gives {}", where.label, show(value),
                                          fact.where.label, show(fact.value)))
      .At(where)
      .At(fact.where)
      .Help("make the two agree, or choose with an option of `ppc import`");
  throw Error(std::move(diagnostics));
}

void Importer::NotModelled(const Location& where, const std::string& consequence) {
  const std::string line = where.line > 0 ? fmt::format(":{}", where.line) : "";
  result.not_modelled.push_back(
      fmt::format("{} ({}{}): {}", where.label, where.file, line, consequence));
}

void Refuse(const Location& where, std::string message, std::string help, Code code) {
  Diagnostics diagnostics;
  Diagnostic& error = diagnostics.Error(code, std::move(message)).Help(std::move(help));
  if (!where.file.empty()) error.At(where);
  throw Error(std::move(diagnostics));
}

void CheckLayerCount(int64_t layers, const Location& where) {
  if (layers <= limits::kLayers) return;
  Refuse(
      where,
      fmt::format("{} layers are past the limit of {}", Grouped(layers), Grouped(limits::kLayers)),
      "check the number");
}

std::string ReadText(const std::string& path) {
  constexpr int64_t kFileBytes = int64_t{4} << 20;
  return DecodeText(ReadFile(path, kFileBytes), path);
}

std::optional<int64_t> ParseInteger(std::string_view text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> ParseReal(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number))
    return std::nullopt;
  return number;
}

std::vector<std::string_view> Pieces(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != std::string_view::npos;) {
    const size_t end = std::min(text.size(), text.find_first_of(separators, at));
    pieces.push_back(text.substr(at, end - at));
    at = end;
  }
  return pieces;
}

std::string_view Trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\v\f";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

}  // namespace ppc::importer
