// The module's entry point, and diagnostics on their way to and from Python.
#include "bindings.h"
#include "ppc/schemas/text.h"

namespace ppc::python {
namespace {

py::object PythonClass(const char* name) {
  return py::module_::import("ppc._base.errors").attr(name);
}

// A message may quote a file's bytes, which need not be UTF-8.
py::str Text(const std::string& text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

py::object ToPython(const Diagnostic& diagnostic) {
  py::list locations;
  for (const Location& at : diagnostic.locations) {
    locations.append(PythonClass("Location")(Text(at.label), Text(at.file), at.line, at.column));
  }
  py::dict witness;
  for (const auto& [name, value] : diagnostic.witness) witness[Text(name)] = value;
  py::list notes;
  for (const std::string& note : diagnostic.notes) notes.append(Text(note));
  return PythonClass("Diagnostic")(CodeName(diagnostic.code), Text(diagnostic.message),
                                   Text(diagnostic.help), py::tuple(locations), py::tuple(notes),
                                   witness,
                                   diagnostic.severity == Severity::kError ? "error" : "warning");
}

std::string Field(py::handle record, const char* name) {
  return record.attr(name).cast<std::string>();
}

Diagnostic FromPython(py::handle record) {
  Diagnostic diagnostic{
      .severity = Field(record, "severity") == "error" ? Severity::kError : Severity::kWarning,
      .code = ParseCode(Field(record, "code")).value_or(Code::kInternalError),
      .message = Field(record, "message"),
      .notes = record.attr("notes").cast<std::vector<std::string>>(),
      .help = Field(record, "help")};
  for (const py::handle at : record.attr("locations")) {
    diagnostic.At({Field(at, "file"), at.attr("line").cast<int>(), at.attr("column").cast<int>(),
                   Field(at, "label")});
  }
  return diagnostic;
}

std::string Render(const py::iterable& records) {
  Diagnostics diagnostics;
  for (const py::handle record : records) diagnostics.Add(FromPython(record));
  return RenderText(diagnostics);
}

void Translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    RaiseInPython(error);
  }
}

}  // namespace

py::list ToPython(const Diagnostics& diagnostics) {
  py::list records;
  for (const Diagnostic& diagnostic : diagnostics.all()) records.append(ToPython(diagnostic));
  return records;
}

void RaiseInPython(const Error& error, std::optional<int> culprit) {
  const py::object type = PythonClass("Error");
  py::set_error(type, type(ToPython(error.diagnostics()), culprit));
}

void BindDiagnostics(py::module_& module) {
  py::register_local_exception_translator(Translate);
  module.def("render", Render);
  module.def("closest", [](const std::string& word, const std::vector<std::string>& candidates) {
    return Closest(word, candidates);
  });
}

}  // namespace ppc::python

PYBIND11_MODULE(_native, module) {
  ppc::python::BindDiagnostics(module);
  ppc::python::BindPlans(module);
  ppc::python::BindTypes(module);
  ppc::python::BindExecutor(module);
}
