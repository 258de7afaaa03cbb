// Any file is refused or compiled as a model, and the compiler's lists never draw a fault.
#include "ppc/compiler/compile.h"
#include "ppc/verifier/verify.h"
#include "require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using ppc::Code;
  ppc::ModelFile file;
  try {
    file = ppc::ParseModel(ppc::fuzz::Bytes(data, size));
  } catch (const ppc::Error& error) {
    ppc::fuzz::Require(error.diagnostics().ExitStatus() == 2, "a refusal is bad input");
    return 0;
  }
  ppc::Diagnostics ignored;
  const std::optional<ppc::Job> job = ppc::AnalyzeModel(file.model, file.source, ignored);
  if (job && job->sizes.accumulation * job->copy_count() > 500) return 0;  // legal, but slow
  ppc::Compilation compiled = ppc::Compile(file);
  ppc::fuzz::Require(!compiled.diagnostics.Has(Code::kInternalError),
                     "the compiler finds no fault in itself");
  if (!compiled.diagnostics.ok()) return 0;
  const ppc::Diagnostics faults =
      ppc::Verify(std::move(compiled.file), {.solver_limit = 20'000}).diagnostics;
  for (const Code code : {Code::kUnmatchedSend, Code::kUnmatchedRecv, Code::kCrossedMessages,
                          Code::kDeadlock, Code::kBadDataflow, Code::kBadPartition}) {
    ppc::fuzz::Require(!faults.Has(code), "the compiler's lists are sound");
  }
  return 0;
}
