#include <fmt/format.h>

#include "frontends/assembly.h"
#include "ppc/schemas/model_sizes.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// What the inputs call a batch size: the key, the flag of Megatron, and the option.
struct BatchName {
  std::string_view field, deepspeed, megatron, option;
};
constexpr BatchName kGlobal = {"batch.global", "train_batch_size", "--global-batch-size",
                               "--global-batch"};
constexpr BatchName kMicro = {"batch.micro", "train_micro_batch_size_per_gpu", "--micro-batch-size",
                              "--micro-batch"};
constexpr BatchName kAccumulation = {"batch.accumulation", "gradient_accumulation_steps", "",
                                     "--accumulation"};

std::string NameOf(const BatchName& name, const ImportRequest& request) {
  if (!request.deepspeed.empty()) return Quoted(name.deepspeed);
  return Quoted(!request.megatron.empty() && !name.megatron.empty() ? name.megatron : name.option);
}

void WriteCluster(Importer& importer) {
  const Facts& facts = importer.facts;
  v1::Cluster& cluster = *importer.result.model.mutable_cluster();
  const std::string before = cluster.SerializeAsString();
  cluster.set_nodes(facts.nodes.Or(cluster.nodes()));
  cluster.set_devices_per_node(facts.devices_per_node.Or(cluster.devices_per_node()));
  cluster.set_pipeline(facts.pipeline.Or(cluster.pipeline()));
  cluster.set_tensor(facts.tensor.Or(cluster.tensor()));
  cluster.set_context(facts.context.Or(cluster.context()));
  if (cluster.SerializeAsString() != before) cluster.clear_data();  // It is what remains.
  // A log states the axes that a script leaves at 1, and both are to give one model.
  if (facts.architecture && !importer.request.megatron.empty()) {
    cluster.set_pipeline(std::max(1U, cluster.pipeline()));
    cluster.set_tensor(std::max(1U, cluster.tensor()));
    cluster.set_context(std::max(1U, cluster.context()));
  }
  // Another framework shards by itself, so its layers' costs say what a rank holds.
  if (facts.method.framework == Framework::kPpc) {
    cluster.set_expert(facts.expert.Or(cluster.expert()));
    cluster.set_zero(importer.request.zero.value_or(cluster.zero()));
  } else if (facts.architecture) {
    cluster.clear_expert();
    cluster.clear_zero();
    cluster.clear_shard();
  }
  if (cluster.nodes() == 0 || cluster.devices_per_node() == 0) {
    Refuse({},
           fmt::format("no input gives the number of {}, and the world size is never guessed",
                       cluster.nodes() == 0 ? "nodes" : "devices on a node"),
           "give --nodes and --devices-per-node, or --hostfile");
  }
  if (cluster.pipeline() == 0 && importer.request.megatron.empty())
    importer.Assume("there is one pipeline stage (--stages)");
}

// An option for one size changes that size, and leaves one of the base model's others. In a
// framework's files, one size alone means one microbatch.
void WriteLoneSize(Importer& importer, v1::Batch& batch) {
  const Facts& facts = importer.facts;
  const ImportRequest& request = importer.request;
  if (facts.open_accumulation) {
    Refuse(*facts.open_accumulation,
           "`gradient_accumulation_steps` is \"auto\", so the training's arguments choose it",
           "give it with --accumulation");
  }
  const bool is_micro = static_cast<bool>(facts.micro_batch);
  const uint64_t other = is_micro ? batch.global() : batch.micro();
  const uint64_t accumulation = batch.accumulation();
  const bool keeps = request.deepspeed.empty() && request.megatron.empty();
  batch.set_global(is_micro && keeps ? other : facts.global_batch.value);
  batch.set_micro(!is_micro && keeps ? other : facts.micro_batch.value);
  batch.set_accumulation(keeps && other == 0 ? accumulation : 0);
  if (other == 0 && accumulation == 0) return;
  if (!keeps) {
    return importer.Assume(fmt::format(
        "a step has one microbatch, since only {} is given; the base model's batch is not used "
        "(--accumulation)",
        NameOf(is_micro ? kMicro : kGlobal, request)));
  }
  const BatchName& kept = other == 0 ? kAccumulation : is_micro ? kGlobal : kMicro;
  importer.Assume(fmt::format("the base model's {} of {} holds ({})", kept.field,
                              other == 0 ? accumulation : other, kept.option));
}

// The base model's sizes count only where the other inputs cannot settle the batch.
void WriteStatedBatch(Importer& importer) {
  const Facts& facts = importer.facts;
  const ImportRequest& request = importer.request;
  v1::Batch& batch = *importer.result.model.mutable_batch();
  if (!facts.accumulation && !facts.global_batch != !facts.micro_batch) {
    WriteLoneSize(importer, batch);
  } else if (facts.global_batch || facts.micro_batch) {
    batch.set_global(facts.global_batch.value);
    batch.set_micro(facts.micro_batch.value);
    batch.set_accumulation(facts.accumulation.value);
  } else if (facts.accumulation) {
    batch.set_accumulation(facts.accumulation.value);
    if (batch.micro() != 0) batch.clear_global();
  }
  if (batch.global() != 0 || batch.micro() != 0) return;
  Refuse(
      {request.deepspeed},
      fmt::format("the batch sizes cannot be resolved: {} or {} is needed", NameOf(kMicro, request),
                  NameOf(kGlobal, request)),
      fmt::format(
          "{}give --micro-batch, with --global-batch or --accumulation",
          request.deepspeed.empty() ? "" : "\"auto\" counts as unset; write a number there, or "));
}

// As Megatron does under --decrease-batch-size-if-needed.
void RoundBatchDown(Importer& importer) {
  v1::Model& model = importer.result.model;
  v1::Model axes;
  *axes.mutable_cluster() = model.cluster();
  axes.mutable_batch()->set_micro(model.batch().micro());
  Diagnostics ignored;  // They come again with the whole batch.
  const std::optional<Sizes> sizes = ResolveSizes(axes, SourceMap(), ignored);
  const uint64_t stated = model.batch().global();
  const uint64_t rounded = sizes ? stated - stated % sizes->global_batch() : stated;
  if (rounded == stated || rounded == 0) return;
  model.mutable_batch()->set_global(rounded);
  importer.Assume(fmt::format("--decrease-batch-size-if-needed rounds the batch of {} down to {}",
                              stated, rounded));
}

void ReplaceAll(std::string& text, std::string_view from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
}

// The model's checks speak of its fields, but the user wrote keys and flags.
[[noreturn]] void ThrowInUsersTerms(const Diagnostics& faults, const Importer& importer) {
  const Facts& facts = importer.facts;
  Diagnostics out;
  for (Diagnostic fault : faults.all()) {
    const bool of_batch = fault.code == Code::kBatchMismatch;
    std::erase_if(fault.locations, [](const Location& where) { return where.file.empty(); });
    for (const Fact* fact :
         of_batch ? std::vector{&facts.global_batch, &facts.micro_batch, &facts.accumulation}
                  : std::vector{&facts.pipeline, &facts.tensor, &facts.context, &facts.nodes,
                                &facts.devices_per_node}) {
      if (!fact->where.file.empty() && fault.code != Code::kBadInput) fault.At(fact->where);
    }
    for (const BatchName& name : {kGlobal, kMicro, kAccumulation})
      ReplaceAll(fault.help, name.field, NameOf(name, importer.request));
    for (const char* axis : {"pipeline", "tensor", "context", "data"})
      ReplaceAll(fault.help, fmt::format("cluster.{}", axis), fmt::format("the {} axis", axis));
    out.Add(std::move(fault));
  }
  const v1::Batch& batch = importer.result.model.batch();
  if (out.Has(Code::kBatchMismatch) && (batch.micro() == 0 || batch.accumulation() == 0)) {
    std::string open = batch.micro() == 0 ? "a microbatch's size" : "the number of microbatches";
    if (!importer.request.deepspeed.empty())
      open = NameOf(batch.micro() == 0 ? kMicro : kAccumulation, importer.request);
    out.Error(Code::kBadInput,
              fmt::format("so {} cannot be resolved, and no model was written", open))
        .Help("change the sizes above");
  }
  throw Error(std::move(out));
}

}  // namespace

Sizes WriteSizes(Importer& importer) {
  WriteCluster(importer);
  WriteStatedBatch(importer);
  Facts& facts = importer.facts;
  if (facts.rounds_batch_down) RoundBatchDown(importer);
  v1::Model& model = importer.result.model;
  Diagnostics faults;
  const std::optional<Sizes> sizes = ResolveSizes(model, SourceMap(), faults);
  if (!sizes) ThrowInUsersTerms(faults, importer);
  model.mutable_batch()->set_global(sizes->global_batch());
  model.mutable_batch()->set_micro(sizes->micro);
  model.mutable_batch()->set_accumulation(sizes->accumulation);
  if (facts.optimizer_copies.value > 1)
    facts.method.shard = sizes->dp * sizes->cp / facts.optimizer_copies.value;
  return *sizes;
}

}  // namespace ppc::importer
