// Any CSV is refused or judged, and a sound compute order lowers to a schedule that passes STRICT.
#include "ppc/compiler/lower_schedule.h"
#include "ppc/verifier/verify_schedule.h"
#include "require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using ppc::Semantics;
  try {
    const ppc::ScheduleTable table = ppc::ParseScheduleCsv(ppc::fuzz::Bytes(data, size));
    if (int64_t{table.stages} * table.microbatches > 10'000) return 0;  // legal, but slow
    bool stronger_passed = false;
    for (const Semantics semantics :
         {Semantics::kStrict, Semantics::kStreams, Semantics::kPosted}) {
      const bool passed = ppc::VerifySchedule(table, {semantics}).diagnostics.ok();
      ppc::fuzz::Require(passed || !stronger_passed,
                         "what passes one semantics passes the weaker ones");
      stronger_passed = passed;
    }
    if (table.HasCommunication() ||
        !ppc::VerifyComputeOrder(table, ppc::Runtime::kTorch).diagnostics.ok()) {
      return 0;
    }
    ppc::fuzz::Require(
        ppc::VerifySchedule(ppc::LowerSchedule(table), {Semantics::kStrict}).diagnostics.ok(),
        "the lowered schedule passes");
  } catch (const ppc::Error& error) {
    ppc::fuzz::Require(error.diagnostics().ExitStatus() == 2, "a refusal is bad input");
  }
  return 0;
}
