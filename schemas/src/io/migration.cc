// In version 1 an operation's kind implied its group, and a collective had no wait.
#include "io/migration.h"

#include <fmt/format.h>

#include <charconv>
#include <map>

#include "ppc/schemas/collective_writer.h"

namespace ppc {
namespace {

// By a list's path, such as "train.ranks[0].ops": where each operation stood in the file.
using Origins = std::map<std::string, std::vector<int>, std::less<>>;

// Returns false for an operation that stays as it is.
bool Rewrite(const Op& op, Phase phase, const Job& job, const Plan& plan, CollectiveWriter& writer,
             std::vector<Op>& ops) {
  constexpr Planned::Purpose kPurposes[] = {Planned::PROLOGUE, Planned::WEIGHTS, Planned::GRADIENTS,
                                            Planned::TIE,      Planned::LOSS,    Planned::NORM,
                                            Planned::EPILOGUE, Planned::TRAINER};
  const int number = int{op.kind} - v1::Op::PROLOGUE;
  if (number < 0 || number >= std::ssize(kPurposes)) return false;
  const Planned::Purpose purpose = kPurposes[number];
  const size_t count = plan.IndexCount(job, purpose);
  Op others = op;
  const uint16_t index =
      std::exchange(purpose == Planned::GRADIENTS ? others.stage : others.index, 0);
  if (index >= count || others != Op{op.kind} || (phase == Phase::kEval && !job.eval)) return false;
  writer.Add(phase, purpose, index, ops);
  return true;
}

// So that diagnostics still point at the lines of a text file.
SourceMap WithOrigins(SourceMap source, Origins origins) {
  const std::string file = source.file();
  return SourceMap(
      file, [source = std::move(source), origins = std::move(origins)](std::string_view path) {
        const size_t bracket = path.rfind('[');
        const auto list = origins.find(path.substr(0, bracket));
        if (list == origins.end()) return source.Exact(path);
        size_t index = 0;
        std::from_chars(path.data() + bracket + 1, path.data() + path.size(), index);
        return source.Exact(fmt::format("{}[{}]", list->first, list->second.at(index)));
      });
}

}  // namespace

void MigrateFromVersion1(PlanFile& file) {
  Plan& plan = *file.plan;
  Diagnostics ignored;
  const std::optional<Job> job = AnalyzeModel(plan.model, SourceMap(), ignored);
  if (!job) return;
  plan.model.set_version(kFormatVersion);
  CollectiveWriter writer(*job, plan);
  Origins origins;
  for (const Role role : kRoles) {
    for (size_t rank = 0; rank < plan.program(role).size(); ++rank) {
      std::vector<Op>& ops = plan.program(role)[rank].ops;
      std::vector<int>& origin = origins[fmt::format("{}.ranks[{}].ops", RoleName(role), rank)];
      const std::vector<Op> old = std::exchange(ops, {});
      for (int index = 0; index < std::ssize(old); ++index) {
        if (!Rewrite(old[index], PhaseOf(role), *job, plan, writer, ops)) {
          ops.push_back(old[index]);
          // Its index is not one into the new table.
          if (ops.back().kind >= Op::kCollective) ops.back().index = UINT16_MAX;
        }
        if (index + 1 == std::ssize(old)) writer.WaitForAll(ops);
        origin.resize(ops.size(), index);
      }
    }
  }
  file.source = WithOrigins(std::move(file.source), std::move(origins));
}

}  // namespace ppc
