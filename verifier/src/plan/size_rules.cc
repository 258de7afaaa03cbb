#include <fmt/format.h>

#include "plan/declaration_rules.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

void CheckLimit(const ProofContext& context, int layer, int index) {
  const std::string& name = context.job.layers[layer].name;
  const auto& [condition, reason] = context.job.layers[layer].limits[index];
  const Location where = LocateInLayer(context.source, layer, name, "limits", index);
  const std::string text = Quoted(condition.ToString());
  const auto example = context.FindMicrobatch(
      Or(LacksValue(context.job, condition), Not(condition)), text + " always holds", where);
  if (!example) return;
  Diagnostic& error =
      context.out
          .Error(Code::kShapeMismatch,
                 fmt::format("layer {} works only where {}, but the job has other sizes",
                             Quoted(name), text))
          .At(where);
  context.ShowExample(*example, condition.Names(), error);
  const bool is_short = condition.Names().contains("b") &&
                        example->values.at("b") != context.job.feed(example->phase).micro;
  error.Note(reason.empty() ? "" : "the reason for the limit: " + reason)
      .Help(is_short
                ? fmt::format(
                      "make the layer work for these sizes, or set {}.last_batch to DROP or PAD",
                      example->phase == Phase::kEval ? "eval_set" : "train_set")
                : "make the layer work for these sizes; or rule them out, with another microbatch "
                  "size, "
                  "a narrower symbol or an `assume`");
}

}  // namespace

void CheckLayerLimits(const ProofContext& context) {
  std::set<std::string> checked;
  for (int layer = 0; layer < std::ssize(context.job.layers); ++layer) {
    const std::vector<LimitSpec>& limits = context.job.layers[layer].limits;
    for (int i = 0; i < std::ssize(limits); ++i) {
      if (checked.insert(limits[i].condition.ToString()).second) CheckLimit(context, layer, i);
    }
  }
}

void SizeRule::CheckModel() {
  const Job& job = context_.job;
  const SourceMap& source = context_.source;
  Check(job.data, [&](int i) { return LocateData(source, i, job.data[i].name); });
  for (int i = 0; i < std::ssize(job.layers); ++i) {
    const LayerSpec& layer = job.layers[i];
    Check(layer.inputs,
          [&](int m) { return LocateMember(source, i, layer.name, Side::kInput, m); });
    Check(layer.outputs,
          [&](int m) { return LocateMember(source, i, layer.name, Side::kOutput, m); });
  }
  for (int i = 0; i < std::ssize(job.ties); ++i) {
    Check({job.ties[i].parameter}, [&](int) { return LocateTie(source, i); });
  }
}

void SizeRule::Check(const Tuple& tuple, const std::function<Location(int)>& locate) {
  const int64_t errors = context_.out.error_count();
  std::string key;
  for (int member = 0; member < std::ssize(tuple); ++member) {
    const std::string text = tuple[member].ToString();
    key += text + ";";
    if (seen_.insert(text).second) CheckTensor(tuple[member], locate(member));
  }
  if (tuple.empty() || !seen_.insert(key).second || context_.out.error_count() > errors) return;
  std::vector<Expr> fault;
  for (const TensorType& member : tuple) {
    for (const Expr& size : member.shape) fault.push_back(LessEqual(0, size));
  }
  fault.push_back(Not(Defined(SlotBytes(tuple))));
  const Location where = locate(0);
  if (const auto example = context_.WithCostedRanges().FindMicrobatch(
          AllOf(fault), "the size in bytes fits in 64 bits", where)) {
    Diagnostic& error = context_.out.Error(Code::kBadInput, "the size in bytes overflows 64 bits")
                            .At(where)
                            .Help("check the shapes, and the largest values of their symbols");
    context_.ShowExample(*example, SlotBytes(tuple).Names(), error);
  }
}

void SizeRule::CheckTensor(const TensorType& type, const Location& where) {
  for (const Expr& size : type.shape) {
    const std::string text = Quoted(size.ToString());
    const auto example =
        context_.FindMicrobatch(Or(LacksValue(context_.job, size), Less(size, 0)),
                                fmt::format("the size {} is always 0 or more", text), where);
    if (!example) continue;
    const Lookup lookup = LookupIn(example->values);
    const std::optional<int64_t> value = Evaluate(size, lookup);
    Diagnostic& error =
        context_.out
            .Error(Code::kBadInput, fmt::format("the size {} {}", text,
                                                value ? fmt::format("is negative: {}", *value)
                                                      : WhyUndefined(size, lookup)))
            .At(where)
            .Help("correct the size, narrow the range of its symbols, or add an `assume`");
    context_.ShowExample(*example, size.Names(), error);
  }
}

}  // namespace ppc
