// Adds collectives to a plan: to a rank's list, with their waits, and to the plan's tables.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ppc/schemas/plan.h"

namespace ppc {

class CollectiveWriter {
 public:
  // The plan has its model and stages. This lists the groups of its messages and its layers.
  CollectiveWriter(const Job& job, Plan& plan);

  // `index` is that of a stage, a tie or a collective of the trainer's, and otherwise 0.
  void Add(Phase phase, Planned::Purpose purpose, int index, std::vector<Op>& ops);
  void WaitFor(Phase phase, Planned::Purpose purpose, int index, std::vector<Op>& ops);
  // Waits for the collectives that are still under way. It must end each list.
  void WaitForAll(std::vector<Op>& ops);

 private:
  uint32_t GroupIndex(Axes axes, const std::vector<int>& pipeline_ranks = {},
                      std::optional<Replicas> replicas = {});
  Planned Describe(Phase phase, Planned::Purpose purpose, int index);

  const Job& job_;
  Plan& plan_;
  std::map<std::string, uint32_t> groups_;  // by their bytes
  std::map<std::tuple<Phase, Planned::Purpose, int>, uint16_t> collectives_;
  std::vector<uint16_t> under_way_;
};

}  // namespace ppc
