// The devices of a Megatron job, from its launcher, Slurm or its log, and its axes.
#include <fmt/format.h>

#include "frontends/megatron_job.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// Without a launcher, each task of Slurm is one rank.
void ReadSlurmDevices(MegatronJob& job) {
  Fact& per_node = job.facts.devices_per_node;
  const std::string gpus =
      job.FirstOf({"srun-gpus-per-node", "srun-gres", "sbatch-gpus-per-node", "sbatch-gres"});
  const std::string text = job.Text(gpus).value_or("");  // such as gpu:a100:8
  const int64_t devices = ParseInteger(text.substr(text.rfind(':') + 1)).value_or(0);
  const std::string name = job.FirstOf(
      {"srun-ntasks", "srun-ntasks-per-node", "sbatch-ntasks", "sbatch-ntasks-per-node"});
  if (name.empty()) {
    if (devices > 0 && devices <= kLargestSize)
      job.importer.Learn(per_node, devices, job.Where(gpus));
    return;
  }
  const int64_t tasks = job.Required(name);
  const int64_t nodes = name.ends_with("per-node")
                            ? 1
                            : job.Integer(job.FirstOf({"srun-nodes", "sbatch-nodes"})).value_or(0);
  if (nodes == 0 || tasks % nodes != 0) {
    Refuse(job.Where(name), "the script does not spread Slurm's tasks evenly over its nodes",
           "give --nodes and --devices-per-node");
  }
  if (tasks == nodes && devices != 1) {
    Refuse(job.Where(name),
           "Slurm starts one task on a node, and ppc cannot tell how many ranks that task starts",
           "give --devices-per-node");
  }
  job.importer.Learn(per_node, tasks / nodes, job.Where(name));
}

// A log, or mpirun, gives the number of ranks but not how they lie on the nodes.
void ReadWorldSize(MegatronJob& job, const std::string& name) {
  Facts& facts = job.facts;
  const int64_t world = job.Required(name);
  const Location where = job.Where(name);
  const int64_t per_node = facts.devices_per_node.Or(
      facts.nodes ? 0 : job.importer.result.model.cluster().devices_per_node());
  if (per_node == 0 && !facts.nodes) {
    Refuse(where,
           fmt::format("the job has {}, but no input says how many are on a node",
                       Count(world, "rank")),
           "give --devices-per-node");
  }
  if (facts.nodes.from_option && facts.devices_per_node.from_option) {
    if (facts.nodes.value * per_node != world)
      job.importer.Assume(fmt::format("--nodes and --devices-per-node replace the {} of {}",
                                      Count(world, "rank"), where.file));
    return;
  }
  const int64_t nodes = facts.nodes.Or(std::max<int64_t>(1, per_node == 0 ? 1 : world / per_node));
  const bool fills_nodes = per_node == 0 || nodes * per_node == world;
  if (world % nodes != 0 || !(fills_nodes || (nodes == 1 && world < per_node))) {
    Refuse(where,
           fmt::format("the job's {} do not fill {}", Count(world, "rank"),
                       per_node == 0 ? Count(nodes, "equal node")
                                     : Count(nodes, "node") + " of " + Count(per_node, "device")),
           "check --devices-per-node, or give --nodes too for another cluster",
           Code::kWorldSizeMismatch);
  }
  facts.nodes = {nodes, where};
  facts.devices_per_node = {world / nodes, where};
}

void ReadLauncher(MegatronJob& job) {
  Facts& facts = job.facts;
  const ImportRequest& request = job.importer.request;
  if (!request.hostfile.empty() &&
      !(facts.nodes.from_option && facts.devices_per_node.from_option)) {
    if (const std::string name = job.FirstOf({"include", "exclude"}); !name.empty())
      job.CannotModel(name, "it picks some of the hostfile's devices",
                      "give --nodes and --devices-per-node");
  }
  if (!facts.nodes.from_option && job.Has("standalone") && !job.Has("nnodes")) {
    job.importer.Learn(facts.nodes, 1, job.Where("standalone"));
  } else {
    job.Learn(facts.nodes, {"nnodes", "num-nodes", "srun-nodes", "sbatch-nodes"});
  }
  job.Learn(facts.devices_per_node, {"nproc-per-node", "num-gpus", "num-accelerators"});
  if (const std::string world = job.FirstOf({"world-size", "np"}); !world.empty())
    return ReadWorldSize(job, world);
  if (!facts.devices_per_node) ReadSlurmDevices(job);
  if (!facts.nodes && job.importer.result.model.cluster().nodes() == 0 &&
      job.names().contains("nproc-per-node")) {
    facts.nodes = {1, job.Where("nproc-per-node")};
    job.importer.Assume("there is one node, as torchrun has without --nnodes (--nodes)");
  }
}

// Each of these flags is harmless where it repeats a size.
void RequireValue(MegatronJob& job, const std::string& name, int64_t size,
                  std::string_view reason) {
  if (job.Integer(name).value_or(size) != size)
    job.CannotModel(name, reason, "check the job with `ppc dry-run`");
}

}  // namespace

void ReadMegatronCluster(MegatronJob& job) {
  Facts& facts = job.facts;
  ReadLauncher(job);
  job.Learn(facts.pipeline, {"pipeline-model-parallel-size"});
  job.Learn(facts.tensor, {"tensor-model-parallel-size"});
  job.Learn(facts.context, {"context-parallel-size"});
  job.Learn(facts.expert, {"expert-model-parallel-size"});
  constexpr std::string_view kShards = "ppc does not shard weights beyond the tensor axis";
  if (job.Has("tensor-parallel-num-weight-shards")) {
    RequireValue(job, "tensor-parallel-num-weight-shards",
                 job.Integer("tensor-model-parallel-size").value_or(1), kShards);
  }
  if (job.Has("expert-tensor-parallel-num-weight-shards")) {
    RequireValue(job, "expert-tensor-parallel-num-weight-shards",
                 job.Integer("expert-tensor-parallel-size").value_or(job.TensorAxis()), kShards);
  }
  if (job.Has("inprocess-restart")) {
    RequireValue(job, "inprocess-active-world-size",
                 facts.nodes.value * facts.devices_per_node.value, "ppc keeps no ranks in reserve");
  }
}

}  // namespace ppc::importer
