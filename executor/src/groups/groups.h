// This rank's part in the groups that the plan lists.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "groups/rank_group.h"
#include "ppc/executor/transport.h"
#include "ppc/verifier/verify.h"

namespace ppc::runtime {

// Groups with the same members share a communicator, since each costs device memory.
class Groups {
 public:
  Groups(const VerifiedPlan& plan, int rank, Watchdog& watchdog, Timeline& timeline);

  // Makes the communicators, in an order that is the same on every rank.
  void Connect(Transport& transport);

  // The group of a collective that this rank's lists have.
  RankGroup& Of(const Planned& call) const { return *listed_[call.group()]; }
  // The same by its purpose, for those that have one group in all the plan's programs.
  RankGroup& For(Planned::Purpose purpose, int index = 0) const {
    return *by_purpose_.at({purpose, index});
  }
  // For the parameters of a stage: those of its experts, or the others.
  RankGroup& ForParameters(Planned::Purpose purpose, int stage, bool expert) const {
    return expert ? *of_experts_.at({purpose, stage}) : For(purpose, stage);
  }
  // It connects the group on first use.
  RankGroup& OfTrainer(const std::vector<int>& ranks, Carrier carrier, Transport& transport);
  RankGroup& pipeline() const { return *pipeline_; }
  const std::map<Group, Communicator*>& for_layers() const { return for_layers_; }

 private:
  struct Entry {
    CommunicatorSpec spec;
    std::unique_ptr<RankGroup> group;
  };

  int rank_;
  Watchdog& watchdog_;
  Timeline& timeline_;
  std::vector<Entry> entries_;
  std::vector<RankGroup*> listed_;  // by Plan::groups; null where this rank has no use for one
  std::map<std::pair<Planned::Purpose, int>, RankGroup*> by_purpose_;
  std::map<std::pair<Planned::Purpose, int>, RankGroup*> of_experts_;
  std::map<std::string, RankGroup> of_trainer_;  // by name
  RankGroup* pipeline_ = nullptr;
  std::map<Group, Communicator*> for_layers_;
};

}  // namespace ppc::runtime
