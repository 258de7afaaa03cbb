// A recorded run as a Program, with its posts matched.
//
// The log of a rank that hung or died is only the start of what it would have done. Such a rank is
// given, after its last event, a *supposed* partner for each post that others aimed at it. So none
// of those counts as unmatched, and a hang that happened shows as a cycle in the wait graph.
#pragma once

#include <map>

#include "core/wait_graph.h"
#include "ppc/schemas/trace.h"
#include "ppc/verifier/options.h"

namespace ppc {

class TraceProgram {
 public:
  TraceProgram(const TracedRun& run, Semantics semantics, bool dry = false);
  TraceProgram(const TraceProgram&) = delete;  // The program's callbacks point here.
  TraceProgram& operator=(const TraceProgram&) = delete;

  const TracedRun& run() const { return run_; }
  const Program& program() const { return program_; }
  const Matching& matching() const { return matching_; }

  // Event n of a rank is its item n.
  ItemId ItemOf(int rank, uint32_t event) const { return program_.begin(rank) + event; }
  bool IsSupposed(ItemId id) const;
  // These two are not for supposed items.
  const TraceEvent& EventOf(ItemId id) const;
  const TracedCall& CallOf(ItemId id) const { return run_.calls[EventOf(id).call]; }

  // The posts that meet this one: its partner, or all of its collective call.
  std::span<const ItemId> Meeting(ItemId id) const;
  // Whether a group really ran on streams, as on NCCL.
  bool RanOnNccl(int group) const;
  // Whether NCCL's rules apply: not to the Gloo groups of a job that really ran on NCCL.
  bool FollowsNccl(int group) const;
  // Those of ProcessGroupNCCL's mappings that the job may have.
  std::vector<Mapping> Mappings() const;

  // Adds the source line of an item to a diagnostic, with the calls that led there.
  void PointAt(ItemId id, Diagnostic& diagnostic) const;

 private:
  uint32_t Communicator(const TracedCall& call);
  uint32_t Signature(const TracedCall& call);
  Item Lower(const RankLog& log, uint32_t index);
  void Suppose(std::vector<std::vector<Item>>& lists);
  void SeparateStreams();
  std::string Describe(int rank, const Item& item) const;
  Location Locate(int rank, const Item& item) const;

  const TracedRun& run_;
  Semantics semantics_;
  bool ran_on_nccl_;
  Program program_;
  Matching matching_;
  std::map<std::pair<int, int64_t>, uint32_t> communicators_;  // by group and tag
  std::map<std::tuple<std::string, int, std::string, int64_t>, uint32_t> signatures_;
  std::vector<std::vector<uint32_t>> supposed_;  // by rank: the call that each supposed item meets
  std::vector<uint32_t> call_of_;                // by item: into Matching::collectives
};

}  // namespace ppc
