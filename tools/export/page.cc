#include "export/page.h"

#include <fmt/format.h>

namespace ppc::tools {
namespace {

constexpr std::string_view kStyles =
#include "page.css.inc"
    ;
constexpr std::string_view kHelpers =
#include "page.js.inc"
    ;

constexpr std::string_view kFrame = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>ppc</title>
<style>
{}</style>
</head>
<body>
{}<div id="tip" role="tooltip" hidden></div>
<script id="data" type="application/json">{}</script>
<script>
{}
{}</script>
</body>
</html>
)";

}  // namespace

std::string AssemblePage(std::string_view body, std::string_view script, const Json& data) {
  // With no `<` in the data, no name in it can end the script element.
  std::string text;
  for (const char c : Dump(data)) c == '<' ? text += "\\u003c" : text += c;
  return fmt::format(kFrame, kStyles, body, text, kHelpers, script);
}

}  // namespace ppc::tools
