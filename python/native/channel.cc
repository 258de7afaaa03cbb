#include "channel.h"

#include <fmt/format.h>

namespace ppc::python {
namespace {

using Start = std::function<std::unique_ptr<Transfer>(Communicator&)>;

Communicator& OfLayers(const Executor& executor, Group group) {
  const LayerGroups& groups = executor.layer_groups();
  if (groups.contains(group)) return *groups.at(group);
  throw Error(
      Code::kCollectiveMismatch,
      fmt::format("a layer starts a collective over the {} group, in which the plan has none",
                  GroupName(group)),
      "make the same calls for every microbatch, whatever its data");
}

void Run(const Channel& channel, const Start& start, Carrier carrier = Carrier::kOwn) {
  const std::shared_ptr<Executor> executor = channel.executor.lock();
  if (!executor) {
    throw Error(Code::kBadInput, "the pipeline was closed, so its ranks can no longer communicate",
                "use its parameters before pipe.close(), or take pipe.full_state_dict()");
  }
  if (const Group* group = std::get_if<Group>(&channel.members)) {
    return Unlocked([&] { start(OfLayers(*executor, *group))->Wait(); });
  }
  const auto& between = std::get<Channel::BetweenSteps>(channel.members);
  WithoutGil([&] {
    executor->Communicate(between.ranks, between.of_plan ? Carrier::kOfPlan : carrier,
                          [&](Communicator& group) { start(group)->Wait(); });
  });
}

}  // namespace

void BindChannel(py::module_& module) {
  py::class_<Channel>(module, "Channel", py::module_local())
      .def("all_reduce",
           [](const Channel& channel, py::handle values, bool takes_largest) {
             Run(channel, [&, tensor = Unwrap(values)](Communicator& group) {
               return group.AllReduce(tensor, takes_largest ? Reduction::kMax : Reduction::kSum);
             });
           })
      .def("broadcast",
           [](const Channel& channel, py::handle values, int root) {
             Run(channel, [&, tensor = Unwrap(values)](Communicator& group) {
               return group.Broadcast(tensor, root);
             });
           })
      .def("all_gather",
           [](const Channel& channel, py::handle whole, py::handle part) {
             Run(channel, [to = Unwrap(whole), from = Unwrap(part)](Communicator& group) {
               return group.AllGather(to, from);
             });
           })
      .def("reduce_scatter",
           [](const Channel& channel, py::handle part, py::handle whole) {
             Run(channel, [to = Unwrap(part), from = Unwrap(whole)](Communicator& group) {
               return group.ReduceScatter(to, from);
             });
           })
      .def("all_to_all", [](const Channel& channel, py::handle received,
                            const std::vector<int64_t>& received_counts, py::handle sent,
                            const std::vector<int64_t>& sent_counts) {
        const auto start = [&, to = Unwrap(received), from = Unwrap(sent)](Communicator& group) {
          return group.AllToAll(to, received_counts, from, sent_counts);
        };
        Run(channel, start, Carrier::kOwnWithAllToAll);
      });
}

}  // namespace ppc::python
