// The library's two C functions, and the calls that word diagnostics.
#include <cstdlib>
#include <cstring>

#include "calls.h"
#include "ppc/schemas/text.h"

namespace ppc::python {
namespace {

Diagnostic ReadDiagnostic(const Json& record) {
  Diagnostic diagnostic{
      .severity = record.at("severity") == "error" ? Severity::kError : Severity::kWarning,
      .code = ParseCode(record.at("code").get<std::string>()).value_or(Code::kInternalError),
      .message = record.at("message"),
      .notes = record.at("notes"),
      .help = record.at("help")};
  for (const Json& at : record.at("locations"))
    diagnostic.At({at.at("file"), at.at("line"), at.at("column"), at.at("label")});
  return diagnostic;
}

Json Render(const Json& given) {
  Diagnostics diagnostics;
  for (const Json& record : given.at("diagnostics")) diagnostics.Add(ReadDiagnostic(record));
  return RenderText(diagnostics);
}

Json ClosestWord(const Json& given) {
  return Closest(given.at("word").get<std::string>(),
                 given.at("candidates").get<std::vector<std::string>>());
}

Json Reply(std::string_view name, const char* arguments) {
  static const Calls kCalls = [] {
    Calls calls = PlanCalls();
    calls.insert({{"render", Render}, {"closest", ClosestWord}});
    return calls;
  }();
  try {
    return {{"value", kCalls.at(name)(Json::parse(arguments))}};
  } catch (const Error& error) {
    return {{"faults", Record(error.diagnostics())}};
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    return {{"faults", Record(Error(Code::kInternalError, error.what()).diagnostics())}};
  }
}

}  // namespace
}  // namespace ppc::python

// Returns an object with `value` or `faults`, for ppc_free; or null when memory has run out.
extern "C" char* ppc_call(const char* name, const char* arguments) {
  try {
    return strdup(ppc::python::Dump(ppc::python::Reply(name, arguments)).c_str());
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

extern "C" void ppc_free(char* answer) { std::free(answer); }
