// Any file is refused or judged as a plan, and a proved plan can be simulated and written again.
#include "ppc/compiler/simulate.h"
#include "ppc/verifier/verify.h"
#include "require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ppc::PlanFile file;
  try {
    file = ppc::ParsePlan(ppc::fuzz::Bytes(data, size));
  } catch (const ppc::Error& error) {
    ppc::fuzz::Require(error.diagnostics().ExitStatus() == 2, "a refusal is bad input");
    return 0;
  }
  if (file.plan->model.batch().accumulation() > 1000) return 0;  // legal, but slow
  const ppc::Verdict verdict = ppc::Verify(std::move(file), {.solver_limit = 20'000});
  ppc::fuzz::Require(verdict.plan.has_value() == verdict.diagnostics.ok(),
                     "the verdict is one thing or the other");
  if (!verdict.plan) return 0;
  const ppc::Simulation simulation = ppc::Simulate(verdict.plan->plan());
  ppc::fuzz::Require(simulation.issued_time >= simulation.busy, "a proved plan can be played");
  const ppc::Verdict again =
      ppc::Verify(ppc::ParsePlan(ppc::Encode(verdict.plan->plan(), ppc::Encoding::kText)),
                  {.solver_limit = 20'000});
  ppc::fuzz::Require(!again.plan || again.plan->Digest() == verdict.plan->Digest(),
                     "the digest survives a change of encoding");
  return 0;
}
