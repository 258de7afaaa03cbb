#include "export/layouts_page.h"

#include "export/page.h"

namespace ppc::tools {
namespace {

constexpr std::string_view kBody =
#include "layouts.html.inc"
    ;
constexpr std::string_view kScript =
#include "layouts.js.inc"
    ;

}  // namespace

std::string LayoutsPage(const Json& report) { return AssemblePage(kBody, kScript, report); }

}  // namespace ppc::tools
