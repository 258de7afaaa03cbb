#include <fmt/format.h>

#include "cli/commands.h"
#include "common/explanations.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

std::string Wrapped(std::string_view paragraph) {
  constexpr size_t kWidth = 90;
  std::string text;
  for (size_t cut = 0; paragraph.size() > kWidth; paragraph.remove_prefix(cut + 1)) {
    cut = paragraph.rfind(' ', kWidth);
    text += fmt::format("{}\n", paragraph.substr(0, cut));
  }
  return text + std::string(paragraph);
}

std::string Indented(std::string_view lines) {
  std::string text = "    ";
  for (const char c : lines) text += c == '\n' ? std::string("\n    ") : std::string(1, c);
  return text;
}

}  // namespace

void ExplainCommand(const std::string& code, Report& report) {
  std::vector<std::string> names(kCodeCount);
  for (int index = 0; index < kCodeCount; ++index) {
    names[index] = CodeName(static_cast<Code>(index));
  }
  if (code.empty()) {
    for (const std::string& name : names) {
      const std::string_view summary = Explain(*ParseCode(name)).summary;
      report.text += fmt::format("{:<21}{}\n", name, summary);
      report.fields["codes"].push_back({{"code", name}, {"summary", summary}});
    }
    return;
  }
  if (!ParseCode(code)) {
    const std::string closest = Closest(code, names);
    throw Error(Code::kBadInput, "there is no code " + Quoted(code),
                closest.empty() ? "`ppc explain` lists them all"
                                : fmt::format("did you mean `{}`?", closest));
  }
  const Explanation& about = Explain(*ParseCode(code));
  report.text = fmt::format("{}: {}\n\n{}\n\nBad:\n\n{}\n\nGood:\n\n{}\n", code, about.summary,
                            Wrapped(about.details), Indented(about.bad), Indented(about.good));
  report.fields = {{"code", code},
                   {"summary", about.summary},
                   {"details", about.details},
                   {"bad", about.bad},
                   {"good", about.good}};
}

}  // namespace ppc::tools
