#include "model/analyze_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/stage_memory.h"
#include "ppc/schemas/text.h"
#include "ppc/v1/model.pb.h"

namespace ppc {
namespace {

using Members = google::protobuf::RepeatedPtrField<v1::Memory::Member>;

class LayerReader {
 public:
  LayerReader(const v1::Layer& layer, const LayerSpec& spec, const Job& job, Location where,
              Diagnostics& out)
      : layer_(layer), spec_(spec), job_(job), where_(std::move(where)), out_(out) {}

  LayerMemory Read(bool any_recomputed) {
    const v1::Cost& cost = layer_.cost();
    const v1::Memory& given = cost.memory();
    LayerMemory memory{
        .own_activation_bytes =
            Own(cost.activation_bytes(), given.shared_activation_bytes(), "activation_bytes"),
        .own_weight_grad_bytes =
            Own(cost.weight_grad_bytes(), given.shared_weight_grad_bytes(), "weight_grad_bytes"),
        .forward = ReadPass(given.forward()),
        .backward = ReadPass(given.backward()),
        .backward_input =
            ReadPass(given.has_backward_input() ? given.backward_input() : given.backward()),
        .backward_weight =
            ReadPass(given.has_backward_weight() ? given.backward_weight() : given.backward()),
        .inputs = ReadMembers(given.inputs(), spec_.inputs, "inputs"),
        .outputs = ReadMembers(given.outputs(), spec_.outputs, "outputs"),
        .opaque = given.opaque(),
        .replay_bytes = Bytes(given.replay_bytes()),
        .packed_gradients = given.packed_gradients(),
        .packed_bytes = Bytes(given.packed_bytes())};
    if (given.has_eval_bytes()) memory.eval_bytes = Bytes(given.eval_bytes());
    if (!given.has_backward_input()) {
      LayerMemory::Pass& pass = memory.backward_input;
      for (int64_t* bytes : {&pass.bytes, &pass.with_outputs, &pass.with_gradients}) {
        *bytes = SaturatingAdd(*bytes, memory.own_weight_grad_bytes);
      }
    }
    for (size_t i = 0; i < memory.inputs.size(); ++i) {
      memory.inputs[i].copied =
          layer_.module().writes_input() && (any_recomputed || !spec_.inputs[i].requires_grad);
    }
    return memory;
  }

  WideInt total() const { return total_; }

 private:
  void Refuse(std::string message, std::string help) {
    out_.Error(Code::kBadInput, std::move(message)).At(where_).Help(std::move(help));
  }

  int64_t Bytes(uint64_t bytes) {
    total_ += bytes;
    return Saturate(bytes);
  }

  int64_t Own(uint64_t all, uint64_t shared, std::string_view field) {
    if (shared <= all) return Bytes(all - shared);
    Refuse(fmt::format("shared_{0} is larger than {0}, of which it is a part", field),
           fmt::format("count those bytes in {} too", field));
    return 0;
  }

  LayerMemory::Pass ReadPass(const v1::Memory::Pass& pass) {
    return {Bytes(pass.bytes()),
            Bytes(pass.has_bytes_with_outputs() ? pass.bytes_with_outputs() : pass.bytes()),
            Bytes(pass.has_bytes_with_gradients() ? pass.bytes_with_gradients() : pass.bytes()),
            Bytes(pass.waiting_bytes()), Bytes(pass.finishing_bytes())};
  }

  std::vector<LayerMemory::Member> ReadMembers(const Members& given, const Tuple& types,
                                               std::string_view side) {
    const bool listed = given.size() == std::ssize(types);
    if (!listed && !given.empty()) {
      Refuse(fmt::format("the layer's memory lists {} {}, but the layer has {}", given.size(), side,
                         types.size()),
             "give one entry for each, in order, or none");
    }
    std::vector<LayerMemory::Member> members;
    for (int i = 0; i < std::ssize(types); ++i) {
      const v1::Memory::Member& member = listed ? given[i] : v1::Memory::Member::default_instance();
      const int64_t bytes = Bytes(job_.Largest(types[i].Bytes(), Phase::kTrain));
      members.push_back({.type_bytes = bytes,
                         .gradient_bytes = types[i].requires_grad ? Bytes(bytes) : 0,
                         .needed = static_cast<LayerMemory::Until>(member.needed()),
                         .strided = member.strided(),
                         .storage_bytes = Bytes(member.has_bytes() ? member.bytes() : bytes),
                         .frees_gradient = member.frees_gradient()});
      if (!v1::Memory::Until_IsValid(member.needed())) {
        Refuse("`needed` has a number that is none of its values",
               "write WEIGHT_GRADIENT, INPUT_GRADIENT or FORWARD");
      }
      if (member.has_view_of_input()) {
        members.back().view_of_input = Index(member.view_of_input(), spec_.inputs.size(), "input");
      }
      if (member.has_view_of_output()) {
        members.back().view_of_output = Index(member.view_of_output(), i, "output");
      }
    }
    return members;
  }

  std::optional<int> Index(uint32_t index, size_t count, std::string_view side) {
    if (index < count) return static_cast<int>(index);
    Refuse(fmt::format("view_of_{} is {}, but there is no such {} before it", side, index, side),
           "count from 0, or give the output's `bytes` instead");
    return std::nullopt;
  }

  const v1::Layer& layer_;
  const LayerSpec& spec_;
  const Job& job_;
  Location where_;
  Diagnostics& out_;
  WideInt total_ = 0;
};

// A tie's bytes are taken out of its layers', and counted once for each rank.
void CheckTies(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out) {
  std::vector<WideInt> tied(job.layers.size());
  for (int i = 0; i < model.ties_size(); ++i) {
    TieSpec& tie = job.ties[i];
    tie.parameter_bytes = Saturate(model.ties(i).parameter_bytes());
    const WideInt by_type = WideInt{job.Largest(tie.parameter.Bytes(), Phase::kTrain)} *
                            (tie.parameter.requires_grad ? 2 : 1);
    if (tie.parameter_bytes > 0 && tie.parameter_bytes < by_type) {
      out.Error(Code::kBadInput,
                fmt::format("the tie's parameter_bytes are less than the {} that its type takes",
                            ByteSize(Saturate(by_type))))
          .At(LocateTie(source, i))
          .Help("count the weight, its gradient and its optimizer state");
    }
    for (const int index : std::set(tie.layers.begin(), tie.layers.end())) {
      const bool declares_all = model.layers(index).cost().has_memory();
      tied[index] += std::max<WideInt>(tie.parameter_bytes, declares_all ? by_type : 0);
    }
  }
  for (int i = 0; i < model.layers_size(); ++i) {
    const LayerSpec& layer = job.layers[i];
    if (tied[i] <= layer.work.parameter_bytes) continue;
    out.Error(Code::kBadInput,
              fmt::format("the layer's ties take {}, which is more than its parameter_bytes",
                          ByteSize(Saturate(tied[i]))))
        .At(LocateLayer(source, i, layer.name))
        .Help("count a tied parameter in the parameter_bytes of each of its layers");
  }
}

}  // namespace

WideInt AnalyzeMemory(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out) {
  CheckTies(model, source, job, out);
  if (std::ranges::none_of(model.layers(),
                           [](const v1::Layer& layer) { return layer.cost().has_memory(); })) {
    return 0;
  }
  const bool any_recomputed = std::ranges::any_of(job.layers, &LayerSpec::recompute);
  WideInt total = 0;
  for (int i = 0; i < model.layers_size(); ++i) {
    LayerSpec& spec = job.layers[i];
    LayerReader reader(model.layers(i), spec, job, LocateLayer(source, i, spec.name), out);
    spec.memory = std::make_shared<const LayerMemory>(reader.Read(any_recomputed));
    total += reader.total() * spec.repeat;
  }
  return total;
}

}  // namespace ppc
