// Proves that the ranks of a plan agree. docs/proofs.md says what that covers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/files.h"
#include "ppc/schemas/job.h"
#include "ppc/verifier/options.h"

namespace ppc {

struct Verdict;

// A plan that was proved under the STRICT semantics. Only Verify can make one. Copies are cheap.
class VerifiedPlan {
 public:
  const Plan& plan() const { return *plan_; }
  const Job& job() const { return *job_; }
  // Plan.types, parsed.
  const std::vector<Tuple>& types() const { return *types_; }
  // 16 hexadecimal digits, the same whichever file or encoding the plan came from.
  std::string Digest() const;

 private:
  friend Verdict Verify(PlanFile file, const VerifyOptions& options);
  VerifiedPlan(std::shared_ptr<const Plan> plan, Job job, std::vector<Tuple> types);

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<const Job> job_;
  std::shared_ptr<const std::vector<Tuple>> types_;
};

struct Verdict : Findings {
  std::optional<VerifiedPlan> plan;    // when it was proved under STRICT
  std::shared_ptr<const Plan> judged;  // whatever the verdict, for showing its faults
};

// Move the file in: a plan that someone else still holds is copied, so that it cannot change after
// its proof.
Verdict Verify(PlanFile file, const VerifyOptions& options = {});

// The faults of types and collectives in a model that could not be compiled to a plan.
Diagnostics VerifyDeclarations(const ModelFile& model, const VerifyOptions& options = {});

// Reads and verifies a plan, or throws ppc::Error with all its faults.
VerifiedPlan LoadVerifiedPlan(const std::filesystem::path& path);

}  // namespace ppc
